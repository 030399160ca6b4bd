//! A template's guest under some other monitor, for comparing that with keiki's.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use keiki_protocol::{Hello, JobId, Request, VERSION};

use crate::output::Collector;
use crate::sandbox::thaw_request;
use crate::session::{Answer, Broken, Session};
use crate::{Error, Job, Output, Result, Template};

/// How long the guest may be silent.
const PATIENCE: Duration = Duration::from_secs(900);

/// A control connection that the caller has made to keiki's init. It is served by the same code as
/// a [`Sandbox`](crate::Sandbox)'s. [`Template::boot_files`] has what the guest boots from.
pub struct Peer<'a> {
    template: &'a Template,
    session: Session,
    last_job: u32,
}

impl<'a> Peer<'a> {
    /// The vsock port on which init listens.
    pub const PORT: u32 = keiki_protocol::PORT;
    /// The host's vsock port at which it knocks when it has booted.
    pub const READY_PORT: u32 = keiki_protocol::READY_PORT;

    /// Greets the guest, and gives it the time and entropy, in one write with the first job.
    pub fn new(template: &'a Template, stream: UnixStream) -> Result<Self> {
        let mut session = Session::new(stream);
        session.tell(&Request::Hello(Hello { version: VERSION }));
        session.tell(&thaw_request(&crate::sandbox::new_id()?, true)?);
        Ok(Self {
            template,
            session,
            last_job: 0,
        })
    }

    /// Runs `job` to its end.
    pub fn run(&mut self, job: &Job) -> Result<Output> {
        let root = &self.template.manifest.root;
        self.submit(|id| job.request(id, root, None))
    }

    /// Does all that keiki does to a booted template before it saves the warm snapshot.
    pub fn warm(&mut self) -> Result<()> {
        let template = self.template;
        let Output {
            outcome, stderr, ..
        } = self.submit(|id| template.start_request(id, template.language()))?;
        if outcome.status != 0 {
            return Err(Error::failed(
                "the template's interpreter",
                outcome,
                stderr.bytes,
            ));
        }
        self.run(&crate::warming::first_command())?;
        std::thread::sleep(crate::warming::SETTLE_TIME);
        self.session.tell(&Request::Freeze);
        while !matches!(self.session.answer, Some(Answer::Frozen(_))) {
            self.exchange()?;
        }
        Ok(())
    }

    fn submit(&mut self, request: impl FnOnce(JobId) -> Request<'static>) -> Result<Output> {
        self.last_job += 1;
        let id = JobId(self.last_job);
        self.session.tell(&request(id));
        self.session.track(id, None, None);
        let mut collector = Collector::default();
        loop {
            match self
                .session
                .take_event(Some(id))
                .map(|event| collector.take(event))
            {
                Some(Some(output)) => return Ok(output),
                Some(None) => {}
                None => self.exchange()?,
            }
        }
    }

    fn exchange(&mut self) -> Result<()> {
        let limit = Instant::now() + PATIENCE;
        let what = match self.session.exchange(Some(limit), &[]) {
            Ok(_) if Instant::now() < limit => return Ok(()),
            Ok(_) => "does not answer".into(),
            Err(Broken::Closed) => "closed its control connection".into(),
            Err(Broken::Protocol(what)) => what,
        };
        Err(Error::Crashed {
            what: format!("the peer's guest {what}"),
            console: Vec::new(),
        })
    }
}

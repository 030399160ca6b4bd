//! The loop: wait, take the host's requests, move the jobs on, and answer in one write.

use std::convert::Infallible;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use keiki_protocol::{
    Decoder, Error, Event, Failure, Frozen, Hello, JobId, Kind, PORT, Program, READY_PORT, Refusal,
    Request, Started, VERSION, Welcome,
};

use crate::connection::Connection;
use crate::error::{Context, Fatal, failure};
use crate::forwarding::Forwarder;
use crate::workload::{Work, Workload};
use crate::{boot, sys};

/// Init gets the processor even among thousands of busy processes.
const NICENESS: i32 = -20;

const LAST_SIGNAL: u32 = 64;

pub(crate) struct Server {
    workload: Workload,
    listener: OwnedFd,
    forwarder: Forwarder,
    child_signals: OwnedFd,
    host: Option<Connection>,
    requests: Decoder,
}

impl Server {
    pub(crate) fn new(changes: OwnedFd) -> Result<Self, Fatal> {
        let mut workload = Workload::new(changes)?;
        let child_signals = sys::child_signals().or_lacks("make a signalfd", "CONFIG_SIGNALFD")?;
        let listener =
            sys::listen_on_vsock(PORT).or_lacks("listen on vsock", "CONFIG_VIRTIO_VSOCKETS")?;
        for source in [&child_signals, &listener] {
            workload
                .guest
                .poller
                .watch(source)
                .or_fatal("watch a descriptor")?;
        }
        let forwarder = Forwarder::new(&mut workload.guest.poller)?;
        // The host need not answer, and one that cannot be reached finds the port by trying.
        let _ = sys::knock_on_vsock(READY_PORT);
        // A batch task does not preempt when it wakes. So a short job runs to its end, and its
        // output and status then leave together.
        sys::schedule(libc::SCHED_BATCH, NICENESS).or_fatal("set init's priority")?;
        Ok(Self {
            workload,
            listener,
            forwarder,
            child_signals,
            host: None,
            requests: Decoder::new(),
        })
    }

    pub(crate) fn serve(mut self) -> Result<Infallible, Fatal> {
        loop {
            let deadline = self.workload.deadline();
            let poller = &mut self.workload.guest.poller;
            poller.wait(deadline).or_fatal("wait for events")?;
            if poller.take_input(&self.child_signals) {
                let mut signal = [MaybeUninit::uninit(); size_of::<libc::signalfd_siginfo>()];
                // Only one can be pending, and it says nothing that waiting will not.
                let _ = rustix::io::read(&self.child_signals, &mut signal);
                self.workload.reap();
            }
            if let Some(host) = Connection::accept(&self.listener, &mut self.workload.guest.poller)
            {
                self.hang_up();
                self.host = Some(host);
            }
            self.forwarder.accept(&mut self.workload.guest);
            if self.take_requests().is_err() {
                self.hang_up();
            }
            self.workload
                .advance(self.host.as_mut().filter(|host| host.has_room()));
            if self.flush().is_err() {
                self.hang_up();
            }
        }
    }

    fn hang_up(&mut self) {
        self.host = None;
        self.requests = Decoder::new();
        self.workload.detach();
    }

    fn flush(&mut self) -> io::Result<()> {
        let Some(host) = &mut self.host else {
            return Ok(());
        };
        let poller = &mut self.workload.guest.poller;
        let had_room = host.has_room();
        host.flush(poller)?;
        if host.has_room() && !had_room {
            poller.come_back();
        }
        Ok(())
    }

    /// Fails if the connection is of no more use.
    fn take_requests(&mut self) -> io::Result<()> {
        let Some(host) = &mut self.host else {
            return Ok(());
        };
        host.receive(&mut self.requests, &mut self.workload.guest.poller)?;
        loop {
            match self.requests.next_request() {
                Ok(None) => return Ok(()),
                Ok(Some(request)) => {
                    let (kind, job) = request.address();
                    if let Err(failure) = obey(request, &mut self.workload, host) {
                        host.send(&refusal(kind, job, failure.message));
                    }
                }
                Err(error @ Error::Malformed { kind, job, .. }) => {
                    host.send(&refusal(kind, job, error.to_string()))
                }
                Err(error @ Error::TooLarge { kind, .. }) => {
                    host.send(&refusal(kind, JobId::NONE, error.to_string()));
                    host.flush(&mut self.workload.guest.poller)?;
                    return Err(io::ErrorKind::InvalidData.into());
                }
            }
        }
    }
}

/// Carries out one request, or says why not.
fn obey(
    request: Request<'_>,
    workload: &mut Workload,
    host: &mut Connection,
) -> Result<(), Failure> {
    let job = workload.jobs.get_mut(&request.address().1);
    match (request, job) {
        (Request::Hello(hello), _) => greet(hello, workload, host)?,
        _ if !host.is_greeted => return Err(failure("a connection must start with Hello")),
        (Request::Ping, _) => {
            workload.report_failures(host);
            host.send(&Event::Pong);
        }
        (Request::Freeze, _) => {
            workload.freeze();
            boot::free_pages::report();
            sys::map_own_pages();
            host.send(&Event::Frozen(Frozen {
                jobs: workload.job_ids(),
            }));
        }
        (Request::Thaw(thaw), _) => workload.thaw(&thaw)?,
        (Request::Shutdown, _) => boot::reboot(),
        (Request::Refresh(refresh), _) => workload.guest.workspace.refresh(refresh),
        (Request::Arrange(arrange), _) => workload.guest.workspace.arrange(&arrange)?,
        (Request::Network(network), _) => {
            (workload.guest.gateway).open(network, &workload.guest.null)?
        }
        (Request::List(list), _) => host.send(&Event::Listing(workload.list(list))),
        (Request::EndContext(context), _) => workload.end_context(&context),
        (Request::File(id, file), _) => workload.accept(id, Work::File(file))?,
        (Request::Exec(id, exec), _) => {
            let is_announced = exec.announce;
            workload.accept(id, Work::Exec(exec))?;
            let program = workload.jobs.get(&id).and_then(|it| it.program.as_ref());
            if let Some(&Program { pid, .. }) = program.filter(|_| is_announced) {
                host.send(&Event::Started(id, Started { pid }));
            }
        }
        (Request::StartInterpreter(id, recipe), _) => {
            workload.accept(id, Work::StartInterpreter(recipe))?
        }
        (Request::Cell(id, cell), _) => workload.accept(id, Work::Cell(cell))?,
        (Request::Unknown(_, kind), _) => {
            return Err(failure(format_args!("the kind {kind} is unknown")));
        }
        (Request::Attach(id), None) => return Err(failure(format_args!("there is no job {id}"))),
        // These may have crossed the job's end on the wire.
        (_, None) => {}
        (Request::Attach(_), Some(job)) => job.attach(),
        (Request::Detach(_), Some(job)) => job.move_to_background(),
        (Request::Resize(id, window), Some(_)) => workload.resize(id, window),
        (Request::Signal(id, signal), Some(_)) => match signal.number {
            number @ 1..=LAST_SIGNAL => workload.signal(id, number.cast_signed()),
            number => return Err(failure(format_args!("there is no signal {number}"))),
        },
        (Request::Kill(id), Some(job)) => {
            job.mark_killed();
            workload.signal(id, libc::SIGKILL);
        }
        (Request::Credit(_, credit), Some(job)) => job.grant(credit),
        (Request::Stdin(_, data), Some(job)) => job.input.push(data)?,
        (Request::StdinEnd(_), Some(job)) => job.input.end(),
    }
    Ok(())
}

fn greet(hello: Hello, workload: &Workload, host: &mut Connection) -> Result<(), Failure> {
    if hello.version == 0 {
        return Err(failure("versions start at 1"));
    }
    host.is_greeted = true;
    host.send(&Event::Welcome(Welcome {
        version: hello.version.min(VERSION),
        release: env!("CARGO_PKG_VERSION").into(),
        jobs: workload.job_ids(),
        frozen: workload.is_frozen(),
    }));
    Ok(())
}

fn refusal(kind: Kind, job: JobId, message: String) -> Event<'static> {
    Event::Refused(
        job,
        Refusal {
            kind: kind.0,
            message,
        },
    )
}

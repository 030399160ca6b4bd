//! What is done to a booted template before it is frozen, and to a pool's clones.

use std::path::Path;
use std::time::{Duration, Instant};

use keiki_protocol::{Arrange, JobId, Request, StartInterpreter};
use keiki_recipe::{Ready, Start};

use crate::boot::CANCEL_TIME;
use crate::layout::DEFAULT_PATH;
use crate::metadata::Metadata;
use crate::output::Tail;
use crate::{Build, Error, Event, Job, Language, Program, Result, Sandbox, Snapshot, Template};

/// How long the interpreter may take to import its modules.
pub(crate) const WARM_TIME: Duration = Duration::from_secs(900);
/// The kernel tidies up after a process for a while, which every clone would otherwise do for itself.
pub(crate) const SETTLE_TIME: Duration = Duration::from_millis(300);
/// Enough for a crowded, emulated host.
const FIRST_JOB_TIME: Duration = Duration::from_secs(120);
/// Where the empty workspace waits while the start command needs the files beneath it.
const ASIDE: &str = "/run/keiki/workspace";

impl Template {
    pub(crate) fn prepare(&self, sandbox: &mut Sandbox, build: &Build<'_>) -> Result<()> {
        let root = &self.manifest.root;
        sandbox.warm_network()?;
        if let Some(workdir) = root.workdir().filter(|it| !it.starts_with(DEFAULT_PATH)) {
            sandbox.files().user("0:0").make_directory(workdir)?;
        }
        if let Some(start) = &self.manifest.traits.start {
            build.step("running the start command");
            let is_covered = self
                .workspace_from()
                .is_some_and(|it| it.starts_with(DEFAULT_PATH));
            move_workspace(sandbox, Some(ASIDE).filter(|_| is_covered))?;
            // The workspace cannot be written to yet.
            let directory = root
                .workdir()
                .or(self.workspace_from())
                .unwrap_or("/tmp".as_ref());
            run_until_ready(sandbox, start, directory, build)?;
            move_workspace(sandbox, Some(DEFAULT_PATH).filter(|_| is_covered))?;
        }
        if self.has_warm_interpreter() {
            build.step("warming the interpreter");
        }
        for language in Language::ALL {
            let id = sandbox.next_id();
            sandbox.submit(id, &self.start_request(id, language), None, Some(WARM_TIME))?;
            sandbox.await_success(id, "the template's interpreter", build)?;
        }
        run_first(sandbox, first_command(), build)?;
        std::thread::sleep(SETTLE_TIME);
        Ok(())
    }

    /// Of the languages, at most one is warm. The others start when their first cell comes.
    pub(crate) fn start_request(&self, id: JobId, language: Language) -> Request<'static> {
        let root = &self.manifest.root;
        let rehearsal = root.rehearsal.clone().filter(|_| language == root.language);
        let start = StartInterpreter {
            argv: vec![language.program().into()],
            env: root.env(),
            user: root.settings.user.clone(),
            preload: (rehearsal.as_ref()).map_or(Vec::new(), |_| self.preload().into()),
            language: language.on_the_wire(),
            lazy: rehearsal.is_none(),
            rehearsal: rehearsal.unwrap_or_default(),
            ..StartInterpreter::default()
        };
        Request::StartInterpreter(id, start)
    }
}

/// Fills caches that every later command uses, even in an image that lacks the program.
pub(crate) fn first_command() -> Job {
    Job::command(["true"])
}

/// Runs a job that only warms what later ones use. A command's own failure is none of the template's.
pub(crate) fn run_first(sandbox: &mut Sandbox, mut job: Job, build: &Build<'_>) -> Result<()> {
    job.timeout = Some(FIRST_JOB_TIME);
    let id = sandbox.start(&job)?;
    match sandbox.await_success(id, "the template's first job", build) {
        Err(Error::Failed { .. })
            if matches!(job.program, Program::Command(_)) && sandbox.catch_up().is_ok() =>
        {
            Ok(())
        }
        done => done,
    }
}

fn move_workspace(sandbox: &mut Sandbox, to: Option<&str>) -> Result<()> {
    let Some(path) = to else { return Ok(()) };
    sandbox.wake()?;
    let (workspace, mounts) = (path.into(), Vec::new());
    sandbox
        .session
        .tell(&Request::Arrange(Arrange { workspace, mounts }));
    sandbox.catch_up()
}

/// Leaves the command in the background. It may also put a server there itself, and exit.
fn run_until_ready(
    sandbox: &mut Sandbox,
    start: &Start,
    directory: &Path,
    build: &Build<'_>,
) -> Result<()> {
    let (began, mut said) = (Instant::now(), Tail::default());
    let mut job = Job::command(&start.argv);
    job.directory = Some(directory.into());
    let mut running = Some(sandbox.start(&job)?);
    loop {
        build.check()?;
        let pause = Instant::now() + CANCEL_TIME;
        while let Some(event) = sandbox.next_event(Some(pause), &[])? {
            match event {
                Event::Output(_, _, bytes) => said.push(&bytes),
                Event::Finished(_, outcome) if outcome.status == 0 => running = None,
                Event::Finished(_, outcome) => {
                    return Err(Error::failed("the start command", outcome, said));
                }
                Event::InputRoom(_) | Event::Started(..) => {}
            }
            if Instant::now() > pause {
                break;
            }
        }
        let left = start.timeout.saturating_sub(began.elapsed());
        match check(sandbox, start.ready.as_ref(), left, build) {
            Ok(()) => return running.map_or(Ok(()), |id| sandbox.detach(id).map(drop)),
            Err(Error::Failed { .. } | Error::Port { .. }) if began.elapsed() < start.timeout => {}
            Err(error @ (Error::Failed { .. } | Error::Port { .. })) => {
                return Err(Error::NotReady {
                    seconds: start.timeout.as_secs_f64(),
                    output: said.into(),
                    source: error.into(),
                });
            }
            Err(error) => return Err(error),
        }
    }
}

fn check(
    sandbox: &mut Sandbox,
    ready: Option<&Ready>,
    time: Duration,
    build: &Build<'_>,
) -> Result<()> {
    match ready {
        None => Ok(()),
        Some(Ready::Port(port)) => sandbox.connect_to_port(*port).map(drop),
        Some(Ready::Command(argv)) => {
            let mut job = Job::command(argv);
            job.timeout = Some(time.max(Duration::from_secs(1)));
            let id = sandbox.start(&job)?;
            sandbox.await_success(id, "the readiness check", build)
        }
        Some(other) => Err(Error::Invalid(format!("cannot wait for {other:?}"))),
    }
}

impl Snapshot {
    /// Runs the job that stands for any first job, unless a user's code may be running.
    pub(crate) fn rehearse(&self, sandbox: &mut Sandbox) -> Result<()> {
        let Metadata { root, pristine, .. } = &self.0.metadata;
        let job = match (&root.rehearsal, root.language) {
            _ if !pristine => return Ok(()),
            (Some(cell), Language::Python) => {
                // In a namespace of its own, it leaves no name behind.
                let (body, last) = cell.rsplit_once('\n').unwrap_or(("", cell));
                let (body, last) = (serde_json::json!(body), serde_json::json!(last));
                Job::code(format!(
                    "(lambda names: exec({body}, names) or eval({last}, names))({{}})"
                ))
            }
            _ => self.first_job(),
        };
        // A first job may bring variables, such as stand-ins. This has the pages for that copied.
        let mut with_variable = job.clone();
        with_variable
            .env
            .push(("KEIKI_REHEARSAL".into(), "1".into()));
        run_first(sandbox, with_variable, &Build::unattended())?;
        run_first(sandbox, job, &Build::unattended())
    }

    pub(crate) fn first_job(&self) -> Job {
        (self.0.metadata.root.rehearsal.as_ref()).map_or_else(first_command, Job::code)
    }
}

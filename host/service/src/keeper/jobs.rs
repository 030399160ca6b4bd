//! A keeper's jobs: their start, their input, their readers and their record.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, Bytes};
use keiki_audit::{Digests, job_start};
use keiki_protocol::{FileAction, FileJob};
use keiki_sandbox::{Event, Job, JobId, Outcome};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::oneshot;

use super::feed::{Feeder, feed};
use super::{Feed, Keeper, Piece, Trail};
use crate::error::{Refusal, Reply};
use crate::telemetry::{Parent, Span};

/// The jobs of one sandbox, and the readers and waiting writers of one job.
const MAX_JOBS: usize = 1024;
const MAX_CLIENTS: usize = 64;
/// Of one sandbox: its commands as they are kept, and the input that its jobs have yet to take.
const MAX_KEPT_BYTES: usize = 8 << 20;
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// Of what the audit log has whole.
const MAX_NAMES_BYTES: usize = 32 << 10;

/// A command as its client described it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ProcessConfig {
    pub(crate) cmd: String,
    pub(crate) args: Vec<String>,
    pub(crate) envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cwd: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Process {
    /// Zero until the guest has said.
    pub(crate) pid: u32,
    pub(crate) config: ProcessConfig,
    pub(crate) tag: Option<String>,
    pub(crate) has_terminal: bool,
    pub(crate) has_input: bool,
}

/// Decides what becomes of a job that nobody reads any more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Role {
    /// It runs on, and can be found again.
    Process(Process),
    /// It is interrupted.
    Cell,
    /// It is killed.
    File,
}

impl Role {
    fn bytes(&self) -> usize {
        let Self::Process(Process { config, tag, .. }) = self else {
            return 0;
        };
        let variables = config.envs.iter().flat_map(|(name, value)| [name, value]);
        let texts = config
            .args
            .iter()
            .chain(variables)
            .chain([&config.cmd])
            .chain(&config.cwd)
            .chain(tag);
        texts.map(|it| it.len() + size_of::<String>()).sum()
    }
}

pub(super) struct Tracked {
    pub(super) role: Role,
    /// Its id in the audit log, unless it only looks.
    pub(super) run: Option<String>,
    span: Option<Span>,
    feeders: Vec<Feeder>,
    is_held: bool,
    is_abandoned: bool,
    /// What is yet to be sent, and who waits for that. Nothing stands for the end.
    input: VecDeque<(Option<Bytes>, oneshot::Sender<()>)>,
    digests: Digests,
}

impl Tracked {
    pub(super) fn new(role: Role, run: Option<String>) -> Self {
        Self {
            role,
            run,
            span: None,
            feeders: Vec::new(),
            is_held: false,
            is_abandoned: false,
            input: VecDeque::new(),
            digests: Default::default(),
        }
    }

    /// With its outcome, or else with what has become of its sandbox.
    pub(super) fn record_end(&mut self, end: Result<&Outcome, &str>, trail: &Trail) {
        let details = self.digests.job_end(end);
        if let Some(span) = self.span.take() {
            let reason = details.get("reason").and_then(|it| it.as_str());
            span.end(end.ok().map(|it| it.status), reason.unwrap_or_default());
        }
        if let Some(run) = &self.run {
            trail.note(run, "exit", &details);
        }
    }
}

impl Keeper {
    pub(crate) fn start(&mut self, job: &Job, role: Role, parent: &Parent) -> Reply<Feed> {
        self.check_room()?;
        let kept: usize = self.jobs.values().map(|it| it.role.bytes()).sum();
        let names: usize = job.env.iter().map(|it| it.0.len()).sum();
        if names + job.user.as_ref().map_or(0, String::len) > MAX_NAMES_BYTES {
            return Err(Refusal::bad(format_args!(
                "env: the names, with the user's, have over {} KiB",
                MAX_NAMES_BYTES >> 10
            )));
        } else if kept + role.bytes() > MAX_KEPT_BYTES {
            return Err(Refusal::too_many(format_args!(
                "a sandbox's running commands have at most {} MiB of text",
                MAX_KEPT_BYTES >> 20
            )));
        }
        let (kind, mut details) = job_start(job).ok_or_else(|| Refusal::unserved("such jobs"))?;
        details.insert("trace".into(), json!(parent.trace_id()));
        let run = self.trail.begin(kind, &details)?;
        let span = self.trail.span(kind, &run, parent);
        let mut tracked = Tracked {
            span,
            ..Tracked::new(role, Some(run))
        };
        let id = (self.sandbox.start(job))
            .inspect_err(|_| tracked.record_end(Err("refused"), &self.trail))?;
        self.jobs.insert(id, tracked);
        self.follow(id)
    }

    pub(crate) fn start_file_job(&mut self, job: FileJob) -> Reply<Feed> {
        self.check_room()?;
        let action = match job.action() {
            FileAction::Read => Some("read"),
            FileAction::Write => Some("write"),
            FileAction::Move => Some("move"),
            FileAction::Remove => Some("remove"),
            FileAction::MakeDirectory => Some("mkdir"),
            _ => None,
        };
        let (path, to) = (
            String::from_utf8_lossy(&job.path),
            String::from_utf8_lossy(&job.to),
        );
        let details =
            |action| json!({ "action": action, "path": path, "to": to, "user": job.user });
        let run = action
            .map(|it| self.trail.begin("file", &details(it)))
            .transpose()?;
        let id = self.sandbox.start_file_job(job)?;
        self.jobs.insert(id, Tracked::new(Role::File, run));
        self.follow(id)
    }

    /// The job's events from now on.
    pub(crate) fn follow(&mut self, id: JobId) -> Reply<Feed> {
        let bell = self.bell.clone();
        let job = self.client_of(id, |it| it.feeders.len())?;
        let (feeder, feed) = feed(&bell, id, job.run.clone().unwrap_or_default());
        job.feeders.push(feeder);
        Ok(feed)
    }

    /// Queues input, or its end. The answer comes when the guest has room for it, or fails if the
    /// job ends first.
    pub(crate) fn give(&mut self, id: JobId, bytes: Option<Bytes>) -> Reply<oneshot::Receiver<()>> {
        let queued = self
            .jobs
            .values()
            .flat_map(|it| &it.input)
            .flat_map(|it| &it.0);
        if queued.chain(&bytes).map(Bytes::len).sum::<usize>() > MAX_QUEUED_BYTES {
            return Err(Refusal::too_many(format_args!(
                "a sandbox has at most {} MiB of input unread",
                MAX_QUEUED_BYTES >> 20
            )));
        }
        let (post, sent) = oneshot::channel();
        self.client_of(id, |it| it.input.len())?
            .input
            .push_back((bytes, post));
        Ok(sent)
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = (JobId, &Process)> {
        self.jobs.iter().filter_map(|(id, job)| match &job.role {
            Role::Process(process) if process.pid != 0 => Some((*id, process)),
            _ => None,
        })
    }

    fn check_room(&self) -> Reply<()> {
        match self.jobs.len() {
            ..MAX_JOBS => Ok(()),
            _ => Err(Refusal::too_many(format_args!(
                "a sandbox runs at most {MAX_JOBS} jobs at once"
            ))),
        }
    }

    fn client_of(&mut self, id: JobId, count: fn(&Tracked) -> usize) -> Reply<&mut Tracked> {
        match self.jobs.get_mut(&id) {
            Some(job) if count(job) < MAX_CLIENTS => Ok(job),
            Some(_) => Err(Refusal::too_many(format_args!(
                "a process has at most {MAX_CLIENTS} clients at once"
            ))),
            None => Err(Refusal::not_found("the process has ended")),
        }
    }

    pub(super) fn tend_jobs(&mut self) {
        let sandbox = &mut self.sandbox;
        for (&id, job) in &mut self.jobs {
            job.feeders.retain(Feeder::is_read);
            let is_full = job.feeders.iter().any(Feeder::is_full);
            if std::mem::replace(&mut job.is_held, is_full) != is_full {
                sandbox.hold_back(id, is_full);
            }
            if job.feeders.is_empty() && !std::mem::replace(&mut job.is_abandoned, true) {
                // If the sandbox has died, its next event says so.
                let _ = match job.role {
                    Role::Process(_) => Ok(()),
                    Role::Cell => sandbox.signal(id, Signal::INT.as_raw()),
                    Role::File => sandbox.signal(id, Signal::KILL.as_raw()),
                };
            }
            while let Some((mut bytes, post)) = job.input.pop_front() {
                match &mut bytes {
                    None => sandbox.close_input(id),
                    Some(rest) => {
                        let taken = sandbox.write_input(id, rest);
                        job.digests.stdin.update(rest.split_at(taken).0);
                        rest.advance(taken);
                    }
                }
                if bytes.as_ref().is_some_and(|rest| !rest.is_empty()) {
                    job.input.push_front((bytes, post));
                    break;
                }
                let _ = post.send(());
            }
        }
    }

    pub(super) fn pass_on(&mut self, event: Event) {
        let (id, piece) = match event {
            Event::Started(id, pid) => (id, Piece::Started(pid)),
            Event::Output(id, stream, bytes) => (id, Piece::Output(stream, bytes.into())),
            Event::Finished(id, outcome) => (id, Piece::End(outcome)),
            _ => return,
        };
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        match (&piece, &mut job.role) {
            (Piece::Started(pid), Role::Process(process)) => process.pid = *pid,
            (Piece::Output(stream, bytes), _) if job.run.is_some() => {
                job.digests.update(*stream, bytes)
            }
            (Piece::End(outcome), role) => {
                let is_told = !matches!(role, Role::File) && !job.feeders.is_empty();
                let denied = is_told.then(|| self.sandbox.take_denials());
                if let Some(piece) = denied.filter(|it| !it.is_empty()).map(Piece::Denied) {
                    job.feeders.iter().for_each(|it| it.push(&piece));
                }
                job.record_end(Ok(outcome), &self.trail);
            }
            _ => {}
        }
        job.feeders.iter().for_each(|it| it.push(&piece));
        if matches!(piece, Piece::End(_)) {
            self.jobs.remove(&id);
        }
    }
}

//! A request that has been let into a live sandbox: as whom it acts, and its jobs on files.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use keiki_protocol::{FileAction, FileJob, Message};
use keiki_sandbox::{Job, JobId, Outcome, Program, Reason, Stream, printable};

use crate::depot::home_of;
use crate::error::{Refusal, Reply};
use crate::fleet::Slot;
use crate::keeper::{Feed, Handle, Piece};
use crate::request::{Query, header};

/// What a job's description of files may come to.
const MAX_OUTPUT_BYTES: usize = 16 << 20;
const MAX_PATH_BYTES: usize = 4095;

#[derive(Clone)]
pub(super) struct Visit {
    pub(super) slot: Arc<Slot>,
    pub(super) handle: Handle,
    user: String,
    home: String,
    /// Where its jobs start.
    pub(super) directory: String,
}

impl<S: Sync> FromRequestParts<S> for Visit {
    type Rejection = Refusal;

    /// A request names its user in its query, or as the name of Basic auth.
    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        let mut visit = parts
            .extensions
            .remove::<Self>()
            .ok_or_else(Refusal::gone)?;
        let by_header = || {
            let login = BASE64_STANDARD
                .decode(header(&parts.headers, "authorization")?.strip_prefix("Basic ")?)
                .ok()?;
            Some(str::from_utf8(&login).ok()?.split(':').next()?.to_owned())
        };
        // A signature covers only the query's user.
        let named = match parts.uri.path() {
            "/files" => Query::parse(parts.uri.query().unwrap_or_default())
                .get("username")
                .map(str::to_owned),
            _ => by_header(),
        };
        if let Some(user) = named.filter(|it| *it != visit.user) {
            let passwd = visit
                .output_of(visit.file_job(FileAction::Read, "/etc/passwd")?)
                .await
                .unwrap_or_default();
            let home = home_of(&user, &passwd).ok_or_else(|| {
                Refusal::unauthorized(format_args!("the sandbox has no user {user:?}"))
            })?;
            if visit.directory == visit.home {
                visit.directory.clone_from(&home);
            }
            (visit.user, visit.home) = (user, home);
        }
        Ok(visit)
    }
}

impl Visit {
    pub(super) fn new(slot: Arc<Slot>) -> Reply<Self> {
        let (handle, nature) = (slot.handle()?, slot.record().nature.clone());
        Ok(Self {
            slot,
            handle,
            user: nature.user,
            home: nature.home,
            directory: nature.directory,
        })
    }

    /// A relative path starts in the user's home, as one with `~` does.
    pub(super) fn resolve(&self, path: &str) -> Reply<PathBuf> {
        if path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return Err(Refusal::bad(format_args!(
                "path: it has a NUL, or over {MAX_PATH_BYTES} bytes"
            )));
        }
        let rest = path
            .strip_prefix("~/")
            .unwrap_or(if path == "~" { "" } else { path });
        Ok(Path::new(&self.home).join(rest).components().collect())
    }

    /// With the sandbox's variables, and then `env`.
    pub(super) fn job(
        &self,
        program: Program,
        env: &BTreeMap<String, String>,
        directory: Option<&str>,
    ) -> Reply<Job> {
        let (mut job, record) = (Job::new(program), self.slot.record());
        let own = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &record.id)];
        let given = record
            .wish
            .env
            .iter()
            .chain(env)
            .map(|(name, value)| (&**name, &**value));
        job.env = own
            .into_iter()
            .chain(given)
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        job.directory = Some(
            self.resolve(
                directory
                    .filter(|it| !it.is_empty())
                    .unwrap_or(&self.directory),
            )?,
        );
        job.user = Some(self.user.clone());
        Ok(job)
    }

    pub(super) fn file_job(&self, action: FileAction, path: &str) -> Reply<FileJob> {
        Ok(FileJob {
            action: action.into(),
            path: self.resolve(path)?.into_os_string().into_encoded_bytes(),
            user: self.user.clone(),
            detailed: true,
            ..FileJob::default()
        })
    }

    pub(super) async fn start(&self, job: FileJob) -> Reply<FileTask> {
        let path = printable(&job.path);
        let (id, feed) = self.handle.call(|it| it.start_file_job(job)).await?;
        Ok(FileTask {
            id,
            feed,
            path,
            said: Vec::new(),
        })
    }

    pub(super) async fn output_of(&self, job: FileJob) -> Reply<Vec<u8>> {
        self.start(job).await?.rest().await
    }

    /// Sends a job some input or its end, and waits for room. Returns false if the job has ended.
    pub(super) async fn give(&self, id: JobId, bytes: Option<Bytes>) -> Reply<bool> {
        match self.handle.call(move |it| it.give(id, bytes)).await {
            Ok(sent) => Ok(sent.await.is_ok()),
            Err(refusal) if refusal.status == StatusCode::NOT_FOUND => Ok(false),
            Err(refusal) => Err(refusal),
        }
    }
}

/// A job on files. Dropping it kills the job.
pub(super) struct FileTask {
    pub(super) id: JobId,
    pub(super) feed: Feed,
    path: String,
    said: Vec<u8>,
}

impl FileTask {
    /// More of its output, or nothing once it has succeeded.
    pub(super) async fn next(&mut self) -> Reply<Option<Bytes>> {
        const MAX_SAID_BYTES: usize = 1024;
        loop {
            match self.feed.next().await? {
                Piece::Output(Stream::Stdout, bytes) => return Ok(Some(bytes)),
                Piece::Output(_, bytes) => self
                    .said
                    .extend(bytes.iter().take(MAX_SAID_BYTES - self.said.len())),
                Piece::End(outcome) if outcome.status == 0 => return Ok(None),
                Piece::End(outcome) => return Err(self.explain(&outcome)),
                Piece::Started(_) => {}
            }
        }
    }

    pub(super) async fn rest(mut self) -> Reply<Vec<u8>> {
        let mut output = Vec::new();
        while let Some(bytes) = self.next().await? {
            output.extend(bytes);
            if output.len() > MAX_OUTPUT_BYTES {
                return Err(Refusal::bad(format_args!(
                    "{}: it holds too much to describe at once",
                    self.path
                )));
            }
        }
        Ok(output)
    }

    fn explain(&self, outcome: &Outcome) -> Refusal {
        let error = match (&outcome.error, outcome.reason) {
            (Some(why), _) => std::io::Error::other(why.clone()),
            (_, Reason::Exited) if self.said.is_empty() => {
                std::io::Error::from_raw_os_error(outcome.status.into())
            }
            (_, Reason::Exited) => std::io::Error::other(printable(&self.said)),
            _ => std::io::Error::other("the work on it was killed"),
        };
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::AlreadyExists => StatusCode::CONFLICT,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => StatusCode::FORBIDDEN,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::BAD_REQUEST,
        };
        Refusal::new(status, format_args!("{}: {error}", self.path))
    }
}

/// Takes the next message off a job's `output`, if all of it has come.
pub(super) fn take_message<M: Message + Default>(output: &mut &[u8]) -> Option<M> {
    let mut rest = *output;
    let message = M::decode_length_delimited(&mut rest).ok()?;
    *output = rest;
    Some(message)
}

/// The one message that a job has written.
pub(super) fn only_message<M: Message + Default>(mut output: &[u8]) -> Reply<M> {
    take_message(&mut output).ok_or_else(|| {
        Refusal::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the guest's answer is malformed",
        )
    })
}

//! A job on files, from its client's side.

use std::io::ErrorKind;

use axum::http::StatusCode;
use bytes::Bytes;
use keiki_protocol::{FileJob, Message};
use keiki_sandbox::{JobId, Outcome, Reason, Stream, printable};

use super::{Feed, Handle, Piece};
use crate::error::{Refusal, Reply};

/// What a job's description of files may come to.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

impl Handle {
    pub(crate) async fn work_on_files(&self, job: FileJob) -> Reply<FileTask> {
        let path = printable(&job.path);
        let feed = self.call(|it| it.start_file_job(job)).await?;
        Ok(FileTask {
            id: feed.id,
            feed,
            path,
            said: Vec::new(),
        })
    }

    /// Sends a job some input or its end, and waits for room. Returns false if the job has ended.
    pub(crate) async fn give(&self, id: JobId, bytes: Option<Bytes>) -> Reply<bool> {
        match self.call(move |it| it.give(id, bytes)).await {
            Ok(sent) => Ok(sent.await.is_ok()),
            Err(refusal) if refusal.status == StatusCode::NOT_FOUND => Ok(false),
            Err(refusal) => Err(refusal),
        }
    }
}

/// A job on files. Dropping it kills the job.
pub(crate) struct FileTask {
    pub(crate) id: JobId,
    pub(crate) feed: Feed,
    path: String,
    said: Vec<u8>,
}

impl FileTask {
    /// More of its output, or nothing once it has succeeded.
    pub(crate) async fn next(&mut self) -> Reply<Option<Bytes>> {
        const MAX_SAID_BYTES: usize = 1024;
        loop {
            match self.feed.next().await? {
                Piece::Output(Stream::Stdout, bytes) => return Ok(Some(bytes)),
                Piece::Output(_, bytes) => self
                    .said
                    .extend(bytes.iter().take(MAX_SAID_BYTES - self.said.len())),
                Piece::End(outcome) if outcome.status == 0 => return Ok(None),
                Piece::End(outcome) => return Err(self.explain(&outcome)),
                Piece::Started(_) | Piece::Denied(_) => {}
            }
        }
    }

    pub(crate) async fn rest(mut self) -> Reply<Vec<u8>> {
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
pub(crate) fn take_message<M: Message + Default>(output: &mut &[u8]) -> Option<M> {
    let mut rest = *output;
    let message = M::decode_length_delimited(&mut rest).ok()?;
    *output = rest;
    Some(message)
}

/// The one message that a job has written.
pub(crate) fn only_message<M: Message + Default>(mut output: &[u8]) -> Reply<M> {
    take_message(&mut output).ok_or_else(|| {
        Refusal::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the guest's answer is malformed",
        )
    })
}

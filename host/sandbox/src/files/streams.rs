//! A job that works on files, as something to read from or write to.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use keiki_protocol::{FileAction, JobId, Message};

use crate::output::Tail;
use crate::{Error, Event, Outcome, Reason, Result, Sandbox, Stream, printable};

/// How long such a job may be silent. Removing a huge tree says nothing meanwhile.
const PATIENCE: Duration = Duration::from_secs(900);
/// Room for two paths of the greatest length.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// What has come from the job so far.
pub(super) struct Progress {
    pub(super) id: JobId,
    action: FileAction,
    path: PathBuf,
    output: VecDeque<u8>,
    said: Tail,
    pub(super) outcome: Option<Outcome>,
}

/// Dropping it before the job's end kills the job.
pub(super) struct Task<'a> {
    sandbox: &'a mut Sandbox,
    progress: Progress,
    /// When to give up, unless more of a file has moved by then.
    limit: Option<Instant>,
}

/// The bytes of a guest's file. Its errors hold an [`Error`].
pub struct FileReader<'a>(pub(super) Task<'a>);

/// Takes bytes for the guest. Its errors hold an [`Error`].
#[must_use = "only `finish` says whether all was written"]
pub struct FileWriter<'a>(pub(super) Task<'a>);

impl Progress {
    /// Takes in one event. Returns false if `limit` has passed first.
    pub(super) fn advance(
        &mut self,
        sandbox: &mut Sandbox,
        limit: Option<Instant>,
    ) -> Result<bool> {
        if !sandbox.session.is_tracking(self.id) {
            return Err(self.failure(io::Error::other("the sandbox has been rolled back")));
        }
        match sandbox.event(Some(self.id), limit, &[])? {
            // A job that takes input has no output, so there it would only pile up.
            Some(Event::Output(_, Stream::Stdout, bytes)) if self.has_output() => {
                self.output.extend(bytes)
            }
            Some(Event::Output(_, _, bytes)) => self.said.push(&bytes),
            Some(Event::Finished(_, outcome)) => self.outcome = Some(outcome),
            Some(Event::InputRoom(_) | Event::Started(..)) => {}
            None => return Ok(false),
        }
        Ok(true)
    }

    fn has_output(&self) -> bool {
        use FileAction::{Export, List, Read, Stat, Watch};
        matches!(self.action, Export | List | Read | Stat | Watch)
    }

    /// The next message, if all of it has come.
    pub(super) fn take_message<M: Message + Default>(&mut self) -> Result<Option<M>> {
        let mut rest = &*self.output.make_contiguous();
        let length = rest.len();
        match M::decode_length_delimited(&mut rest) {
            Ok(message) => {
                let used = length - rest.len();
                self.output.drain(..used);
                Ok(Some(message))
            }
            Err(_) if length < MAX_MESSAGE_BYTES => Ok(None),
            Err(_) => Err(self.failure(ErrorKind::InvalidData.into())),
        }
    }

    /// Whether the job has ended, which is an error unless it has succeeded.
    pub(super) fn has_ended(&self) -> Result<bool> {
        let Some(outcome) = &self.outcome else {
            return Ok(false);
        };
        let said = printable(&Vec::from(self.said.clone()));
        Err(
            self.failure(match (&outcome.error, outcome.reason, outcome.status) {
                (Some(why), ..) => io::Error::other(why.clone()),
                (_, Reason::Exited, 0) => return Ok(true),
                (_, Reason::Exited, _) if !said.is_empty() => io::Error::other(said),
                (_, Reason::Exited, errno) => io::Error::from_raw_os_error(errno.into()),
                (_, Reason::Oom, _) => ErrorKind::OutOfMemory.into(),
                _ => io::Error::other("it was killed"),
            }),
        )
    }

    fn failure(&self, source: io::Error) -> Error {
        let action = match self.action {
            FileAction::Stat | FileAction::Usage => "examine",
            FileAction::Read => "read",
            FileAction::Write => "write",
            FileAction::List => "list",
            FileAction::Move => "move",
            FileAction::Remove => "remove",
            FileAction::MakeDirectory => "make the directory",
            FileAction::Watch => "watch",
            FileAction::Unpack => "unpack files beneath",
            FileAction::Export => "gather the changes beneath",
        };
        let path = self.path.clone();
        Error::GuestFile {
            action,
            path,
            source,
        }
    }

    fn new(id: JobId, action: FileAction, path: &Path) -> Self {
        Self {
            id,
            action,
            path: path.into(),
            output: VecDeque::new(),
            said: Tail::default(),
            outcome: None,
        }
    }
}

impl<'a> Task<'a> {
    pub(super) fn new(
        sandbox: &'a mut Sandbox,
        id: JobId,
        action: FileAction,
        path: &Path,
    ) -> Self {
        let progress = Progress::new(id, action, path);
        Self {
            sandbox,
            progress,
            limit: None,
        }
    }

    /// Lets the job outlive this.
    pub(super) fn release(mut self) -> Progress {
        let nothing = Progress::new(JobId::NONE, self.progress.action, "".as_ref());
        std::mem::replace(&mut self.progress, nothing)
    }

    pub(super) fn failure(&self, source: io::Error) -> Error {
        self.progress.failure(source)
    }

    /// Waits for one event. Returns false if the job had already succeeded.
    fn wait(&mut self) -> Result<bool> {
        if self.progress.has_ended()? {
            return Ok(false);
        }
        let limit = *self.limit.get_or_insert(Instant::now() + PATIENCE);
        let had = self.progress.output.len();
        if Instant::now() > limit || !self.progress.advance(self.sandbox, Some(limit))? {
            return Err(self.failure(ErrorKind::TimedOut.into()));
        }
        self.limit.take_if(|_| {
            self.progress.output.len() > had && self.progress.action != FileAction::Stat
        });
        Ok(true)
    }

    pub(super) fn message<M: Message + Default>(&mut self) -> Result<Option<M>> {
        loop {
            let message = self.progress.take_message()?;
            if message.is_some() || !self.wait()? {
                return Ok(message);
            }
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        while self.wait()? {
            self.progress.output.clear();
        }
        Ok(())
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.sandbox.abandon(self.progress.id);
    }
}

impl Read for FileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.0.progress.output.is_empty() && self.0.wait().map_err(Error::into_io)? {}
        self.0.progress.output.read(buffer)
    }
}

impl FileWriter<'_> {
    /// Waits until the guest has written everything.
    pub fn finish(self) -> Result<()> {
        self.0.sandbox.close_input(self.0.progress.id);
        self.0.finish()
    }
}

impl Write for FileWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            let taken = self.0.sandbox.write_input(self.0.progress.id, bytes);
            if taken > 0 || bytes.is_empty() {
                self.0.limit = None;
                return Ok(taken);
            } else if !self.0.wait().map_err(Error::into_io)? {
                // It has all that it needs, as an archive does before its padding.
                return Ok(bytes.len());
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

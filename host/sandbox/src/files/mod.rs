//! The guest's files, at any path. The guest does the work, so its own links and rights apply.

mod streams;
mod watch;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use keiki_protocol::{Entry, FileAction, FileJob, JobId, Request};

use self::streams::Task;
pub use self::streams::{FileReader, FileWriter};
pub use self::watch::{FileChange, FileEvent, Watch};
use crate::{Error, Result, Sandbox};

/// A sandbox's files. A relative path starts where jobs do.
pub struct Files<'a> {
    sandbox: &'a mut Sandbox,
    user: String,
    owner: String,
}

/// What a path is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Link,
    /// A device, a FIFO or a socket.
    Other,
}

/// Describes a file. The guest chose its paths: show them with [`printable`](crate::printable).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// Where it is.
    pub path: PathBuf,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes.
    pub bytes: u64,
    /// Its permissions, with the set-id and sticky bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written.
    pub modified: SystemTime,
    /// What a link holds.
    pub target: Option<PathBuf>,
}

impl Sandbox {
    /// The guest's files, as the template's user may reach them.
    pub fn files(&mut self) -> Files<'_> {
        Files {
            user: self.origin.metadata.root.settings.user.clone(),
            owner: String::new(),
            sandbox: self,
        }
    }

    /// Starts work on files as a job like any other, for a caller that cannot wait for it.
    /// `docs/protocol.md` says what its streams hold.
    #[doc(hidden)]
    pub fn start_file_job(&mut self, job: FileJob) -> Result<JobId> {
        let id = self.next_id();
        self.submit(id, &Request::File(id, job), None, None)?;
        self.hold_back(id, false);
        Ok(id)
    }
}

impl Files<'_> {
    /// The same, as `USER` or `USER:GROUP` may reach them.
    #[must_use]
    pub fn user(mut self, user: &str) -> Self {
        self.user = user.into();
        self
    }

    /// Gives new directories and unpacked files to `owner`.
    pub(crate) fn owner(mut self, owner: &str) -> Self {
        self.owner = owner.into();
        self
    }

    /// Streams a file from `offset` on. A file that cannot be opened fails at the first read.
    pub fn open(&mut self, path: impl AsRef<Path>, offset: u64) -> Result<FileReader<'_>> {
        let job = FileJob {
            offset,
            ..FileJob::default()
        };
        self.begin(FileAction::Read, path.as_ref(), job)
            .map(FileReader)
    }

    /// A whole file, unless it has over `max_bytes`.
    pub fn read(&mut self, path: impl AsRef<Path>, max_bytes: u64) -> Result<Vec<u8>> {
        let (mut bytes, path) = (Vec::new(), path.as_ref());
        let mut reader = self.open(path, 0)?.take(max_bytes.saturating_add(1));
        reader.read_to_end(&mut bytes).map_err(Error::from_io)?;
        match bytes.len() as u64 > max_bytes {
            true => Err(Error::Invalid(format!(
                "{path:?} has over {max_bytes} bytes"
            ))),
            false => Ok(bytes),
        }
    }

    /// Empties a file, or makes it and its parents, and streams into it.
    pub fn create(&mut self, path: impl AsRef<Path>) -> Result<FileWriter<'_>> {
        self.begin(FileAction::Write, path.as_ref(), FileJob::default())
            .map(FileWriter)
    }

    /// Makes `bytes` the whole of a file.
    pub fn write(&mut self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
        let mut writer = self.create(path)?;
        writer.write_all(bytes.as_ref()).map_err(Error::from_io)?;
        writer.finish()
    }

    /// Unpacks the tar archive that is streamed in beneath `directory`.
    pub fn unpack(&mut self, directory: impl AsRef<Path>) -> Result<FileWriter<'_>> {
        self.begin(FileAction::Unpack, directory.as_ref(), FileJob::default())
            .map(FileWriter)
    }

    /// All changes to the root as an OCI layer. What jobs have left running is killed first.
    pub(crate) fn export(&mut self) -> Result<FileReader<'_>> {
        self.begin(FileAction::Export, "/".as_ref(), FileJob::default())
            .map(FileReader)
    }

    /// Describes `path` itself, even if it is a link.
    pub fn stat(&mut self, path: impl AsRef<Path>) -> Result<FileInfo> {
        let mut task = self.begin(FileAction::Stat, path.as_ref(), FileJob::default())?;
        let entry = task.message::<Entry>()?;
        let entry = entry.ok_or_else(|| task.failure(io::ErrorKind::InvalidData.into()))?;
        task.finish().map(|()| entry.into())
    }

    /// Streams what is in a directory, by name, and in the `depth` levels of directories beneath.
    pub fn list(
        &mut self,
        path: impl AsRef<Path>,
        depth: u32,
    ) -> Result<impl Iterator<Item = Result<FileInfo>>> {
        let job = FileJob {
            depth,
            ..FileJob::default()
        };
        let mut task = Some(self.begin(FileAction::List, path.as_ref(), job)?);
        Ok(std::iter::from_fn(move || {
            let next = task.as_mut()?.message::<Entry>();
            task.take_if(|_| next.is_err());
            next.transpose().map(|it| it.map(FileInfo::from))
        }))
    }

    /// Moves a file or a directory, between file systems too, and makes the new path's parents.
    pub fn rename(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let job = FileJob {
            to: bytes(to.as_ref()),
            ..FileJob::default()
        };
        self.begin(FileAction::Move, from.as_ref(), job)?.finish()
    }

    /// Removes a file, or a directory and all that is in it.
    pub fn remove(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.begin(FileAction::Remove, path.as_ref(), FileJob::default())?
            .finish()
    }

    /// Makes a directory and its parents, unless they are there.
    pub fn make_directory(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.begin(FileAction::MakeDirectory, path.as_ref(), FileJob::default())?
            .finish()
    }

    /// Watches a file, or a directory's entries and those of the `depth` levels beneath. Every
    /// change that the guest makes after this returns is reported.
    pub fn watch(&mut self, path: impl AsRef<Path>, depth: u32) -> Result<Watch> {
        let job = FileJob {
            depth,
            ..FileJob::default()
        };
        Watch::new(self.begin(FileAction::Watch, path.as_ref(), job)?)
    }

    fn begin(&mut self, action: FileAction, path: &Path, rest: FileJob) -> Result<Task<'_>> {
        let sandbox = &mut *self.sandbox;
        let directory = (sandbox.origin.metadata.root).directory(&sandbox.attachment.layout);
        let job = FileJob {
            action: action.into(),
            path: bytes(path),
            directory: directory.map(bytes).unwrap_or_default(),
            user: self.user.clone(),
            owner: self.owner.clone(),
            ..rest
        };
        let id = sandbox.next_id();
        sandbox.submit(id, &Request::File(id, job), None, None)?;
        Ok(Task::new(sandbox, id, action, path))
    }
}

impl From<Entry> for FileInfo {
    fn from(entry: Entry) -> Self {
        let kind = match entry.mode & libc::S_IFMT {
            libc::S_IFREG => FileKind::File,
            libc::S_IFDIR => FileKind::Directory,
            libc::S_IFLNK => FileKind::Link,
            _ => FileKind::Other,
        };
        let span = Duration::from_nanos(entry.modified_nanos.unsigned_abs());
        Self {
            path: path_of(entry.path),
            kind,
            bytes: entry.size,
            mode: entry.mode & !libc::S_IFMT,
            uid: entry.uid,
            gid: entry.gid,
            modified: match entry.modified_nanos {
                ..0 => SystemTime::UNIX_EPOCH - span,
                0.. => SystemTime::UNIX_EPOCH + span,
            },
            target: (kind == FileKind::Link).then(|| path_of(entry.target)),
        }
    }
}

fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

fn path_of(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

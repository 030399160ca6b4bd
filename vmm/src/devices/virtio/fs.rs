//! virtio-fs (virtio 1.2, section 5.11): carries FUSE requests to the workspace's server.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use keiki_workspace::{Binding, Mode, Reply, Request, Server, State};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::buffers::{Buffers, Transfer};
use super::{Device, Queue, Work};
use crate::devices::meter::Meter;
use crate::error::{Context, Error, Result};
use crate::jail::landlock;
use crate::{Failure, fatal};

/// The name by which a guest mounts the workspace.
pub const WORKSPACE_TAG: &str = "workspace";
/// The longest name.
pub const MAX_TAG_BYTES: usize = 36;
const REQUEST_QUEUES: u32 = 1;

pub(crate) struct Fs {
    server: Server,
    /// The name of a share, whose directory is saved with it. The workspace has none.
    tag: Option<String>,
    /// A binding that the serving thread has yet to take up, and whether to use Landlock for it.
    pending: Option<(Binding, bool)>,
}

impl Fs {
    pub(crate) fn new(server: Server) -> Self {
        Self {
            server,
            tag: None,
            pending: None,
        }
    }

    /// Serves `binding` under the name `tag`, and expects the same files there after a restore.
    pub(crate) fn share(server: Server, tag: &str, binding: Binding) -> Self {
        Self {
            server,
            tag: Some(tag.into()),
            pending: Some((binding, true)),
        }
    }

    /// Takes effect when the serving thread next wakes, so a job that never looks there pays nothing.
    pub(crate) fn bind(&mut self, binding: Binding, use_landlock: bool) {
        self.pending = Some((binding, use_landlock));
    }

    pub(crate) fn changes(&self) -> u64 {
        self.server.changes()
    }

    /// For the serving thread to call before it looks at the queues.
    pub(crate) fn take_up_binding(&mut self) {
        if let Some((binding, use_landlock)) = self.pending.take()
            && let Err(error) = self.take_up(binding, use_landlock)
        {
            fatal::exit(format_args!("{}", Failure::from(error)));
        }
    }

    fn take_up(&mut self, binding: Binding, use_landlock: bool) -> Result<()> {
        if use_landlock {
            let mut directory = binding.directory.as_ref().map(AsFd::as_fd);
            let written = directory.take_if(|_| binding.mode == Mode::WriteThrough);
            let writable = written.or(binding.scratch.as_ref().map(AsFd::as_fd));
            landlock::confine(directory, writable.as_slice())
                .context("apply Landlock to the workspace")?;
        }
        self.server.bind(binding).context("attach the workspace")
    }
}

impl Device for Fs {
    const NAME: &'static str = "virtio-fs";
    const ID: u32 = VIRTIO_ID_FS;
    /// The queue for FORGET, then one for requests with room for several of a mebibyte.
    const QUEUE_SIZES: &'static [u16] = &[256, 1024];
    const STATE_VERSION: u16 = 1;

    type State = State;

    fn config(&self) -> Vec<u8> {
        let mut config = Vec::from(self.tag.as_deref().unwrap_or(WORKSPACE_TAG));
        config.resize(MAX_TAG_BYTES, 0);
        config.extend(REQUEST_QUEUES.to_le_bytes());
        config
    }

    fn process(&mut self, queues: &mut [Queue], _: &Meter) -> Work {
        for queue in queues {
            while let Some(mut chain) = queue.pop()? {
                let mut request = Cursor {
                    buffers: &chain.readable,
                    position: 0,
                };
                let written = self.server.handle(&mut request, &mut chain.writable);
                queue.complete(chain, written)?;
            }
        }
        Ok(())
    }

    /// The next FUSE_INIT starts a new session.
    fn reset(&mut self) {}

    fn save(&self) -> Result<State> {
        if self.tag.is_some() {
            return self.server.save_share().context("save a shared directory");
        }
        if self
            .pending
            .as_ref()
            .is_some_and(|(binding, _)| binding.directory.is_some())
        {
            return Err(Error::Config(
                "a sandbox with a workspace directory cannot be saved".into(),
            ));
        }
        self.server.save().context("save the workspace")
    }

    fn restore(&mut self, state: State) -> Result<()> {
        self.server = Server::restore(state).map_err(|e| Error::InvalidState(e.to_string()))?;
        Ok(())
    }
}

struct Cursor<'a> {
    buffers: &'a Buffers,
    position: usize,
}

impl io::Read for Cursor<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.remaining());
        let (bytes, _) = bytes.split_at_mut(len);
        (self.buffers.read_at(self.position, bytes)).map_err(io::Error::other)?;
        self.position += len;
        Ok(len)
    }
}

impl Request for Cursor<'_> {
    fn remaining(&self) -> usize {
        self.buffers.len() - self.position
    }

    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let bytes = self.position..self.position.saturating_add(len);
        let written = (self.buffers).transfer(bytes, file, Transfer::ToFile(offset))?;
        self.position += written;
        Ok(written)
    }
}

impl Reply for Buffers {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn write_at(&mut self, position: usize, bytes: &[u8]) -> io::Result<()> {
        Buffers::write_at(self, position, bytes).map_err(io::Error::other)
    }

    fn read_from_file(
        &mut self,
        position: usize,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let bytes = position..position.saturating_add(len);
        self.transfer(bytes, file, Transfer::FromFile(offset))
    }
}

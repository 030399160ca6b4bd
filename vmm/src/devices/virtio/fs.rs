//! virtio-fs (virtio 1.2, section 5.11): carries FUSE requests to the workspace's server.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Barrier};

use keiki_workspace::{Binding, Mode, Reply, Request, Server, State};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::buffers::{Buffers, Transfer};
use super::mmio::Mmio;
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
/// After so many, the guest hears of its answers, and the other queue is looked at.
const REQUESTS_PER_TURN: usize = 8;

pub(crate) struct Fs {
    server: Server,
    /// The name of a share. The workspace has none.
    tag: Option<String>,
    /// A binding that the serving thread has yet to take up, and whether to use Landlock for it.
    pending: Option<(Binding, bool)>,
    /// Somebody waits here for the serving thread to tend the server.
    errand: Option<Arc<Barrier>>,
    /// The packs of a state that is about to be restored in place.
    rollback: Option<Vec<OwnedFd>>,
}

impl Fs {
    pub(crate) fn new(server: Server) -> Self {
        Self {
            server,
            tag: None,
            pending: None,
            errand: None,
            rollback: None,
        }
    }

    /// Serves `binding` under the name `tag`, and expects the same files there after a restore.
    pub(crate) fn share(server: Server, tag: &str, binding: Binding) -> Self {
        Self {
            tag: Some(tag.into()),
            pending: Some((binding, true)),
            ..Self::new(server)
        }
    }

    /// Takes effect when the serving thread next wakes, so a job that never looks there pays nothing.
    pub(crate) fn bind(&mut self, binding: Binding, use_landlock: bool) {
        self.pending = Some((binding, use_landlock));
    }

    pub(crate) fn server(&self) -> &Server {
        &self.server
    }

    /// Makes the server ready to be saved, and its files immutable until [`Self::unseal`].
    pub(crate) fn seal(device: &Mmio<Self>) {
        let errand = device.with(|fs| {
            fs.errand = (fs.server.needs_rescue()).then(|| Arc::new(Barrier::new(2)));
            fs.errand.clone()
        });
        // Only the serving thread may open a file.
        if let Some(done) = errand {
            device.ring();
            done.wait();
        }
        device.with(|fs| fs.server.seal());
    }

    pub(crate) fn unseal(&mut self) {
        self.server.unseal();
    }

    /// The next state to be restored is an earlier one of this server's, with these packs.
    pub(crate) fn expect_rollback(&mut self, packs: Vec<OwnedFd>) {
        self.rollback = Some(packs);
    }

    /// For the serving thread to call before it looks at the queues.
    pub(crate) fn attend(&mut self) {
        if let Some((binding, use_landlock)) = self.pending.take()
            && let Err(error) = self.take_up(binding, use_landlock)
        {
            fatal::exit(format_args!("{}", Failure::from(error)));
        }
        if let Some(done) = self.errand.take() {
            self.server.tend();
            done.wait();
        }
    }

    fn take_up(&mut self, binding: Binding, use_landlock: bool) -> Result<()> {
        if use_landlock {
            let mut directory = binding.directory.as_ref().map(AsFd::as_fd);
            let written = directory.take_if(|_| binding.mode == Mode::WriteThrough);
            let writable = written
                .into_iter()
                .chain(binding.scratch.as_ref().map(AsFd::as_fd));
            let readable = directory
                .into_iter()
                .chain(binding.mounts.iter().map(AsFd::as_fd));
            landlock::confine(&Vec::from_iter(readable), &Vec::from_iter(writable))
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
            let mut served = 0;
            while let Some(mut chain) = queue.pop()? {
                let mut request = Cursor {
                    buffers: &chain.readable,
                    position: 0,
                };
                let written = self.server.handle(&mut request, &mut chain.writable);
                queue.complete(chain, written)?;
                // What takes no reply is quick, and comes by the thousand.
                served += usize::from(written > 0);
                if served == REQUESTS_PER_TURN {
                    queue.ask_for_another_turn();
                }
            }
        }
        Ok(())
    }

    /// The next FUSE_INIT starts a new session.
    fn reset(&mut self) {}

    fn save(&self) -> Result<State> {
        self.server.save().context(match self.tag {
            Some(_) => "save a shared directory",
            None => "save the workspace",
        })
    }

    fn restore(&mut self, state: State) -> Result<()> {
        let restored = match (self.rollback.take(), &mut self.pending) {
            (Some(packs), None) => self.server.revert(state, packs),
            (packs, pending) => {
                if let Some(((binding, _), packs)) = pending.as_mut().zip(packs) {
                    binding.packs = packs;
                }
                Server::restore(state).map(|server| self.server = server)
            }
        };
        restored.map_err(|error| Error::InvalidState(error.to_string()))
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

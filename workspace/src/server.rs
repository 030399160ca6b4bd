//! A server's life: made or restored unbound, bound once, then asked until it is dropped.

use crate::binding::{Binding, Mode, Owner};
use crate::handles::{HandleId, Handles};
use crate::host::Host;
use crate::inodes::NodeId;
use crate::layer::Store;
use crate::limits::Limits;
use crate::transport::{Reply, Request};
use crate::tree::Tree;
use crate::{Error, fuse};

/// Every system call that a [`Server`] can make, its drop included, for a seccomp filter.
///
/// Left out are the allocator's, those that [`Request`] and [`Reply`] make, and the
/// `fcntl(F_GETFD)` with which debug builds check a descriptor before closing it. The server
/// uses no other `fcntl` command.
pub const SYSCALLS: &[libc::c_long] = &[
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_copy_file_range,
    libc::SYS_fallocate,
    libc::SYS_fchmod,
    libc::SYS_fchownat,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_getdents64,
    libc::SYS_linkat,
    libc::SYS_lseek,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_newfstatat,
    libc::SYS_openat2,
    libc::SYS_readlinkat,
    libc::SYS_renameat2,
    libc::SYS_sendfile,
    libc::SYS_symlinkat,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];

/// One guest's workspace.
#[derive(Debug)]
pub struct Server {
    pub(crate) owner: Owner,
    /// There is none until the server is bound.
    pub(crate) mode: Option<Mode>,
    pub(crate) tree: Tree,
    pub(crate) handles: Handles,
}

impl Server {
    /// An unbound server. It shows an empty, read-only root and lets the guest cache nothing, so
    /// a guest that is frozen in this state sees the directory as soon as one is bound.
    pub fn new(owner: Owner) -> Self {
        Self::with_limits(owner, &Limits::default())
    }

    /// Like [`Server::new`], with other limits than the default ones. They are not saved.
    pub fn with_limits(owner: Owner, limits: &Limits) -> Self {
        Self {
            owner,
            mode: None,
            tree: Tree::new(NodeId::FIRST_FREE, limits),
            handles: Handles::new(HandleId::FIRST, limits),
        }
    }

    /// Puts a directory behind the guest's mount, at the cost of one `stat` and one allocation.
    pub fn bind(&mut self, binding: Binding) -> Result<(), Error> {
        if self.mode.is_some() {
            return Err(Error::AlreadyBound);
        }
        if binding.mode == Mode::WriteThrough && binding.directory.is_none() {
            return Err(Error::NoDirectory);
        }
        if binding.mode == Mode::Copy && binding.scratch.is_none() {
            return Err(Error::NoScratch);
        }
        let host = binding.directory.map(Host::new).transpose();
        self.tree.host = host.map_err(|errno| Error::Directory(errno.into()))?;
        self.tree.store = binding.scratch.map(Store::new);
        self.mode = Some(binding.mode);
        Ok(())
    }

    /// Answers one request, and returns the length of the reply. That is zero for requests that
    /// take no reply, and for those too broken to be given one.
    pub fn handle(&mut self, request: &mut impl Request, reply: &mut impl Reply) -> usize {
        let len = fuse::exchange(self, request, reply);
        self.tree.settle();
        len
    }

    /// The number of paths at which `copy` mode holds a change. It is zero exactly if dropping
    /// the server would throw nothing away. What lies in a moved or removed directory is not
    /// counted again.
    pub fn changes(&self) -> u64 {
        self.tree.layer.changes(&self.tree.inodes)
    }

    /// Makes the files now in the scratch directory immutable, so that forks can share them. The
    /// guest's next write to one of them goes to a new copy.
    pub fn seal(&mut self) {
        if let Some(store) = &mut self.tree.store {
            store.seal();
        }
    }
}

//! A server's life: made or restored unbound, bound once, then asked until it is dropped.

use std::os::fd::OwnedFd;

use crate::binding::{Binding, Mode, Owner};
use crate::handles::{HandleId, Handles};
use crate::host::{Host, Hosts};
use crate::inodes::NodeId;
use crate::limits::Limits;
use crate::transport::{Reply, Request};
use crate::tree::Tree;
use crate::volume::Volume;
use crate::{Error, MAX_MOUNTS, MAX_PACKS, Masked, fuse};

/// Every system call that a [`Server`] can make, its drop included, for a seccomp filter.
///
/// Left out are the allocator's, those that [`Request`] and [`Reply`] make, and the
/// `fcntl(F_GETFD)` with which debug builds check a descriptor before closing it. The server
/// uses no other `fcntl` command.
///
/// Only [`Server::bind`], [`Server::handle`] and [`Server::tend`] make any but `close`.
pub const SYSCALLS: &[libc::c_long] = &[
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_copy_file_range,
    libc::SYS_fallocate,
    libc::SYS_fchmod,
    libc::SYS_fchownat,
    libc::SYS_fgetxattr,
    libc::SYS_flistxattr,
    libc::SYS_fremovexattr,
    libc::SYS_fsetxattr,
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
    libc::SYS_pread64,
    libc::SYS_pwrite64,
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
    pub(crate) limits: Limits,
    /// Whether [`Server::tend`] has run since the last request or seal.
    is_tended: bool,
}

impl Server {
    /// An unbound server. It shows an empty, read-only root and lets the guest cache nothing, so
    /// a guest that is frozen in this state sees the directory as soon as one is bound.
    pub fn new(owner: Owner) -> Self {
        Self::with_limits(owner, &Limits::default())
    }

    /// Like [`Server::new`], with other limits than the default ones. They are not saved.
    pub fn with_limits(owner: Owner, limits: &Limits) -> Self {
        let tree = Tree::new(NodeId::FIRST_FREE.0, limits);
        Self::assemble(owner, limits, tree, Handles::new(HandleId::FIRST, limits))
    }

    pub(crate) fn assemble(owner: Owner, limits: &Limits, tree: Tree, handles: Handles) -> Self {
        Self {
            owner,
            mode: None,
            tree,
            handles,
            limits: *limits,
            is_tended: false,
        }
    }

    /// Puts directories behind the guest's mount, at the cost of one `stat` for each.
    ///
    /// If an earlier [`Server::revert`] brought packs, the binding's are not used.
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
        self.attach(binding)
    }

    pub(crate) fn attach(&mut self, binding: Binding) -> Result<(), Error> {
        self.ensure_bindable(Some(binding.mode), &binding.packs)?;
        if binding.mounts.len() > MAX_MOUNTS {
            return Err(Error::TooManyMounts);
        }
        let workspace = binding.directory.map(|it| Host::new(Volume::WORKSPACE, it));
        let mounts = Volume::mounts().zip(binding.mounts).enumerate();
        let mounts = mounts.map(|(index, (volume, root))| {
            Host::new(volume, root).map_err(|errno| Error::Mount(index, errno.into()))
        });
        self.tree.hosts = Hosts {
            workspace: (workspace.transpose()).map_err(|errno| Error::Directory(errno.into()))?,
            mounts: mounts.collect::<Result<_, _>>()?,
        };
        self.tree.store.scratch = binding.scratch;
        self.tree.store.offer_packs(binding.packs);
        self.tree.quota = binding.quota;
        self.tree.secrets.masks = binding.masks;
        self.mode = Some(binding.mode);
        Ok(())
    }

    pub(crate) fn ensure_bindable(
        &self,
        mode: Option<Mode>,
        packs: &[OwnedFd],
    ) -> Result<(), Error> {
        if packs.len() > MAX_PACKS {
            return Err(Error::TooManyPacks);
        }
        let mut records = self.tree.layer.records();
        if mode == Some(Mode::WriteThrough) && records.any(|(_, it)| !it.is_removed()) {
            return Err(Error::LayerInWriteThrough);
        }
        Ok(())
    }

    /// Answers one request, and returns the length of the reply. That is zero for requests that
    /// take no reply, and for those too broken to be given one.
    pub fn handle(&mut self, request: &mut impl Request, reply: &mut impl Reply) -> usize {
        self.is_tended = false;
        self.tree.store.sweep();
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

    /// The secret files and directories that the guest has looked up or listed, up to a mebibyte
    /// of paths.
    pub fn masked(&self) -> Vec<Masked> {
        let report = self.tree.secrets.report.iter();
        let masked = report.map(|(path, treatment)| Masked {
            mount: path.volume.mount(),
            path: path.bytes,
            treatment,
        });
        masked.collect()
    }

    /// Whether [`Server::tend`] should run before a save: the guest has a file of the host open,
    /// which may have been deleted.
    pub fn needs_rescue(&self) -> bool {
        !self.is_tended && self.tree.at_risk().next().is_some()
    }

    /// Copies to the scratch directory each open file that no name leads to any more, so that it
    /// can be saved. It opens files, so it is for the thread that calls [`Server::handle`].
    pub fn tend(&mut self) {
        self.tree.store.sweep();
        for node in self.tree.at_risk().collect::<Vec<_>>() {
            // A file that the guest deleted stays pinned, and the save says so.
            let _ = self.tree.rescue(node);
        }
        self.tree.settle();
        self.is_tended = true;
    }

    /// Keeps every present data file as it is until [`Server::unseal`], so that the owner can read
    /// them while the guest runs on. A write goes to a copy meanwhile, and a removal waits.
    pub fn seal(&mut self) {
        self.is_tended = false;
        self.tree.store.seal();
    }

    /// Lets the sealed files be removed again. One that is written to first gets a new id.
    pub fn unseal(&mut self) {
        self.tree.store.unseal();
    }
}

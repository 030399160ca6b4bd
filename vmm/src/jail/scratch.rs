//! Each monitor's directory for the files that its guest writes to a copied workspace.
//!
//! They are in the launcher's working directory. A monitor holds a lock on its own, so one that is
//! not locked belongs to nobody.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::rand::{GetRandomFlags, getrandom};

use super::Ids;

const PRIVATE: u32 = 0o700;

pub(super) struct Scratch {
    pub(super) name: String,
    pub(super) directory: OwnedFd,
    pub(super) mount: Option<OwnedFd>,
}

pub(super) fn enter(root: &Path) -> io::Result<()> {
    std::env::set_current_dir(root).or_else(|_| {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(PRIVATE)
            .create(root)?;
        std::env::set_current_dir(root)
    })
}

/// Makes a locked directory for `owner`. A `detached` one is a mount, which `..` cannot leave.
pub(super) fn create(owner: Option<Ids>, detached: bool) -> io::Result<Scratch> {
    loop {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let name = format!("{:016x}", u64::from_le_bytes(random));
        fs::DirBuilder::new().mode(PRIVATE).create(&name)?;
        match open(name, owner, detached) {
            // Until it is locked, another launcher may sweep it away.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => return result,
        }
    }
}

fn open(name: String, owner: Option<Ids>, detached: bool) -> io::Result<Scratch> {
    let cloned = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = detached
        .then(|| open_tree(CWD, &name, cloned))
        .transpose()?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = File::from(match &mount {
        Some(mount) => openat(mount, ".", flags, Mode::empty())?,
        None => openat(CWD, &name, flags, Mode::empty())?,
    });
    directory.lock()?;
    if directory.metadata()?.nlink() == 0 {
        return Err(io::ErrorKind::NotFound.into());
    }
    if let Some(Ids { uid, gid }) = owner {
        std::os::unix::fs::fchown(&directory, Some(uid), Some(gid))?;
    }
    let directory = directory.into();
    Ok(Scratch {
        name,
        directory,
        mount,
    })
}

/// Removes the directory of a monitor that has exited. What cannot go now is swept later.
pub(super) fn remove(name: &str) {
    if fs::remove_dir(name).is_err() {
        in_background(|| _ = fs::remove_dir_all(name));
    }
}

/// A guest can leave any number of files, and the launcher has the next clone to make.
#[expect(unsafe_code, reason = "forks")]
pub(super) fn in_background(work: impl FnOnce()) {
    // SAFETY: only a launcher, which has one thread, has scratch directories.
    if unsafe { libc::fork() } == 0 {
        work();
        crate::fatal::exit_now(0);
    }
}

/// The room that the directories have, if they are in memory and so count against a cgroup's.
pub(super) fn bytes_in_memory() -> usize {
    let tmpfs = rustix::fs::statfs(".")
        .ok()
        .filter(|it| it.f_type == libc::TMPFS_MAGIC);
    tmpfs.map_or(0, |it| it.f_blocks as usize * it.f_bsize as usize)
}

/// Removes what a killed launcher has left.
pub(super) fn sweep() {
    for entry in fs::read_dir(".").into_iter().flatten().flatten() {
        if let Ok(directory) = File::open(entry.path())
            && directory.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

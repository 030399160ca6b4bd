//! Each monitor's directory for the files that its guest writes to a copied workspace.
//!
//! The monitor holds a lock on its directory, so one that is not locked belongs to nobody.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};

/// Makes a directory under `root`, and returns its path and its locked descriptor.
pub(super) fn create(root: &Path) -> io::Result<(PathBuf, OwnedFd)> {
    loop {
        let mut name = [0; 8];
        getrandom(&mut name, GetRandomFlags::empty())?;
        let path = root.join(format!("{:016x}", u64::from_le_bytes(name)));
        (fs::DirBuilder::new().recursive(true).mode(0o700)).create(&path)?;
        // Until it is locked, another launcher may sweep it away.
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => {
                let directory = opened?;
                directory.lock()?;
                if directory.metadata()?.nlink() > 0 {
                    return Ok((path, directory.into()));
                }
            }
        }
    }
}

/// Removes the directory of a monitor that has exited. What cannot go now is swept later.
pub(super) fn remove(path: &Path) {
    let _ = fs::remove_dir(path).or_else(|_| fs::remove_dir_all(path));
}

/// Removes what a killed launcher has left.
pub(super) fn sweep(root: &Path) {
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        if let Ok(directory) = File::open(entry.path())
            && directory.try_lock().is_ok()
        {
            remove(&entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_takes_only_what_no_monitor_holds() {
        let root = tempfile::tempdir().unwrap();
        let (held, _lock) = create(root.path()).unwrap();
        let abandoned = root.path().join("abandoned");
        fs::create_dir(&abandoned).unwrap();
        fs::write(abandoned.join("1"), "data").unwrap();
        sweep(root.path());
        assert!(held.exists() && !abandoned.exists());
    }
}

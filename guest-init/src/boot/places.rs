//! The paths that a root must have, whatever its image has there.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const PUBLIC: u32 = 0o755;
const SHARED: u32 = 0o1777;
pub(crate) const HOSTS: &str =
    "127.0.0.1\tlocalhost keiki\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// Makes `path` a directory of its own. A link could lead a mount anywhere.
pub(super) fn make_mount_point(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return made,
    }
    if path.symlink_metadata()?.is_dir() {
        return Ok(());
    }
    fs::remove_file(path).and_then(|()| fs::create_dir(path))
}

/// Makes the directories that programs write to.
pub(super) fn make_directories(root: &Path) -> io::Result<()> {
    provide(&root.join("tmp"), SHARED)?;
    provide(&root.join("run"), PUBLIC)?;
    // Images link /var/lock here. This fails if /run leads to somewhere that takes no files.
    let _ = provide(&root.join("run/lock"), SHARED);
    Ok(())
}

/// Lets the machine's own names be looked up, unless the image has a list of hosts.
pub(super) fn make_hosts(root: &Path) -> io::Result<()> {
    let path = root.join("etc/hosts");
    if path.metadata().is_ok_and(|it| it.len() > 0) {
        return Ok(());
    }
    provide(&root.join("etc"), PUBLIC)?;
    remove(&path)?;
    fs::write(path, HOSTS)
}

/// Keeps a directory, or a link to one, as it is.
fn provide(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    remove(path)?;
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Furnishes a root of which `prepare` has made each path, and has `check` look at it.
    fn with_root(name: &str, prepare: fn(&Path), check: fn(&Path)) {
        let root = std::env::temp_dir().join(format!("keiki-{name}-{}", std::process::id()));
        fs::create_dir_all(root.join("elsewhere")).unwrap();
        ["proc", "tmp", "run", "etc"]
            .iter()
            .for_each(|it| prepare(&root.join(it)));
        make_mount_point(root.join("proc")).unwrap();
        make_directories(&root).and(make_hosts(&root)).unwrap();
        assert!(root.join("proc").symlink_metadata().unwrap().is_dir());
        assert_eq!(mode(&root.join("run/lock")), SHARED);
        check(&root);
        fs::remove_dir_all(root).unwrap();
    }

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().permissions().mode() & 0o7777
    }

    fn hosts(root: &Path) -> String {
        fs::read_to_string(root.join("etc/hosts")).unwrap()
    }

    #[test]
    fn what_is_missing_or_no_directory_is_made() {
        let kinds: [fn(&Path); 4] = [
            |_| {},
            |path| fs::write(path, "a file").unwrap(),
            |path| symlink("nowhere", path).unwrap(),
            |path| symlink(path, path).unwrap(),
        ];
        for prepare in kinds {
            with_root("made", prepare, |root| {
                assert_eq!((mode(&root.join("tmp")), &*hosts(root)), (SHARED, HOSTS));
            });
        }
    }

    #[test]
    fn a_link_to_a_directory_is_kept_unless_it_is_to_be_mounted_on() {
        let prepare = |path: &Path| symlink("elsewhere", path).unwrap();
        with_root("linked", prepare, |root| {
            assert!(root.join("tmp").is_symlink() && root.join("elsewhere/hosts").is_file());
        });
    }

    #[test]
    fn an_images_own_hosts_are_kept_unless_there_are_none() {
        fn directory_with(path: &Path, hosts: &str) {
            fs::create_dir(path).unwrap();
            fs::write(path.join("hosts"), hosts).unwrap();
        }
        let (own, empty) = (
            |it: &Path| directory_with(it, "own"),
            |it: &Path| directory_with(it, ""),
        );
        with_root("own", own, |root| assert_eq!(hosts(root), "own"));
        with_root("empty", empty, |root| assert_eq!(hosts(root), HOSTS));
    }
}

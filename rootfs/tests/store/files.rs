//! Directories of the host, in and out.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use keiki_rootfs::Error;
use rustix::fs::XattrFlags;
use tar::EntryType;

use crate::archives::{ACL, tar};
use crate::rig::{Disk, Rig, job, outline, sh};

#[test]
fn a_directory_is_imported_with_its_links_unfollowed() {
    let rig = Rig::new();
    let script = "echo secret >outside; mkdir -p in/d; cd in; printf text >d/f; ln d/f hard
        ln -s ../outside out; ln -s .. up; mkfifo pipe; touch -d @5.25 d/f; chmod 4640 d/f";
    sh(&rig.path(""), script, b"");
    let _socket = UnixListener::bind(rig.path("in/socket")).unwrap();
    let acl = "system.posix_acl_access";
    rustix::fs::setxattr(rig.path("in/hard"), acl, ACL, XattrFlags::empty()).unwrap();

    let import = || rig.store.import_directory(&rig.path("in"), &job()).unwrap();
    let layer = import();
    assert_eq!(
        [import(), rig.import(&rig.export(&layer)).unwrap()],
        [layer.clone(), layer.clone()]
    );
    let image = rig.store.compose(&[layer], &job()).unwrap();
    assert_eq!(
        outline(&image),
        "d/ d/f=text hard=text out->../outside pipe= up->.."
    );
    let (file, host) = (
        &Disk::of(&image).walk()["d/f"],
        fs::metadata(rig.path("in/d/f")).unwrap(),
    );
    assert_eq!(
        (file.mode, file.links, file.mtime),
        (host.mode().into(), 2, (5, 250_000_000))
    );
    assert_eq!(file.owner, (host.uid().into(), host.gid().into()));
    assert!(file.xattrs.contains(&(2, String::new(), ACL.to_vec())));
}

#[test]
fn a_file_that_is_named_like_a_whiteout_is_refused_by_name() {
    let rig = Rig::new();
    sh(&rig.path(""), "mkdir in; touch in/.wh.x", b"");
    let error = rig
        .store
        .import_directory(&rig.path("in"), &job())
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("\".wh.x\" cannot be part of an image")
    );
}

#[test]
fn an_extracted_directory_is_the_callers_and_harmless() {
    let layer = tar()
        .file("elsewhere", "shared")
        .dir("srv/repo", 0o500)
        .pax(&[("uid", b"1234"), ("mtime", b"7.5")])
        .file_with("srv/repo/run", 0o6111, b"program")
        .link("srv/repo/again", "srv/repo/run")
        .link("srv/repo/sub/shared", "elsewhere")
        .symlink("srv/repo/out", "/etc")
        .special("srv/repo/disk", EntryType::Block, 8, 0)
        .symlink("testbed", "srv/repo");
    let rig = Rig::new();
    let image = rig.image(&[layer]);
    let copy = image.extract(Path::new("/testbed"), &job()).unwrap();
    let stat = |name| copy.join(name).symlink_metadata().unwrap();
    let (run, me) = (stat("run"), rustix::process::geteuid().as_raw());
    assert_eq!(
        (run.mode(), run.uid(), run.ino()),
        (0o100_511, me, stat("again").ino())
    );
    assert_eq!((run.mtime(), run.mtime_nsec()), (7, 500_000_000));
    assert_eq!(
        (stat(".").mode(), stat(".").mtime(), stat("out").mtime()),
        (0o40700, 1000, 1000)
    );
    assert_eq!(fs::read(copy.join("sub/shared")).unwrap(), b"shared");
    assert_eq!(fs::read_link(copy.join("out")).unwrap(), Path::new("/etc"));
    assert!(!copy.join("disk").exists());

    assert_eq!(image.extract(Path::new("/testbed"), &job()).unwrap(), copy);
    assert_eq!(stat("run").ino(), run.ino());
    let error = image.extract(Path::new("/elsewhere"), &job()).unwrap_err();
    assert!(matches!(error, Error::NoDirectory(_)));
    rig.store.prune(&[]).unwrap();
    assert!(!copy.exists());
}

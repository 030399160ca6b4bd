//! Downloads from a small archive in a directory, signed with a key made for the test.

#![cfg(test)]

use std::fs;
use std::path::Path;

use keiki_toolchain::debian::Archive;
use keiki_toolchain::{Error, Job, Tool};
use tempfile::TempDir;

fn archive_in(directory: &Path) -> Archive {
    let script = Tool::new("sh", "dash").call().dir(directory);
    let script = script.args(["-c", include_str!("make-archive.sh")]);
    script.run(&Job::unattended()).unwrap();
    Archive {
        mirror: format!("copy:{}", directory.display()),
        suite: "test".to_owned(),
        keyring: directory.join("keyring.gpg"),
    }
}

#[test]
fn a_metapackage_gives_the_newest_real_package() {
    let (site, dest, job) = (
        TempDir::new().unwrap(),
        TempDir::new().unwrap(),
        Job::unattended(),
    );
    let archive = archive_in(site.path());
    let package = archive.download("image", dest.path(), &job).unwrap();
    assert_eq!((&*package.name, &*package.version), ("image-2", "1:2~u1"));
    assert_eq!(fs::read_dir(&dest).unwrap().count(), 1);

    package.extract(dest.path(), &job).unwrap();
    let content = fs::read_to_string(dest.path().join("content")).unwrap();
    assert_eq!(content, "image-2\n");

    for name in ["absent", "imag."] {
        let result = archive.download(name, dest.path(), &job);
        assert!(matches!(result, Err(Error::UnknownPackage(_))));
    }
}

#[test]
fn an_archive_changed_after_signing_is_refused() {
    let (site, dest) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let archive = archive_in(site.path());
    let release = site.path().join("debian/dists/test/InRelease");
    let text = fs::read_to_string(&release).unwrap();
    fs::write(release, text.replace("Origin: keiki", "Origin: other")).unwrap();

    let result = archive.download("image", dest.path(), &Job::unattended());
    let message = result.unwrap_err().to_string();
    assert!(message.contains("not signed"), "{message}");
    assert_eq!(fs::read_dir(&dest).unwrap().count(), 0);
}

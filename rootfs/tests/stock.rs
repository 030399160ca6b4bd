//! Looks up stock images. The end-to-end tests run what is inside them.

#![cfg(test)]

use std::fs;

use keiki_rootfs::{STOCK, build_stock, fingerprint};
use keiki_toolchain::Job;
use tempfile::TempDir;

#[test]
fn an_unknown_name_is_answered_with_the_known_ones() {
    let cache = TempDir::new().unwrap();
    let error = build_stock("../ruby", cache.path(), &Job::unattended()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "there is no stock template named \"../ruby\"; keiki has: python"
    );
    assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);
}

#[test]
fn a_cached_image_is_returned_without_being_read() {
    let cache = TempDir::new().unwrap();
    for name in STOCK {
        let entry = format!("rootfs-{name}-{}", fingerprint(name).unwrap());
        let entry = cache.path().join(entry);
        fs::create_dir(&entry).unwrap();
        fs::write(entry.join("root.erofs"), "not what the digest says").unwrap();
        fs::write(entry.join("root.erofs.sha256"), "0123").unwrap();

        let image = build_stock(name, cache.path(), &Job::unattended()).unwrap();
        assert_eq!(image.path, entry.join("root.erofs"));
        assert_eq!((&*image.sha256, &*image.user), ("0123", "user"));
    }
}

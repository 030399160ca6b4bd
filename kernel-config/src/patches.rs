//! The changes in `patches/`, each of which says why it is needed.

use std::fs;
use std::path::Path;

use keiki_toolchain::{IoContext, Job, Tool};

use crate::Error;

pub(crate) const PATCH: Tool = Tool::new("patch", "patch");
pub(crate) const PATCHES: [&str; 6] = [
    include_str!("../patches/dax-reclaim.patch"),
    include_str!("../patches/fuse-expiry.patch"),
    include_str!("../patches/fuse-last-entry.patch"),
    include_str!("../patches/no-padding.patch"),
    include_str!("../patches/prompt-reporting.patch"),
    include_str!("../patches/quiet-interrupts.patch"),
];

pub(crate) fn apply(tree: &Path, job: &Job<'_>) -> Result<(), Error> {
    let path = tree.join("keiki.patch");
    fs::write(&path, PATCHES.concat()).cannot("write", &path)?;
    let options = [
        "--batch",
        "--forward",
        "--fuzz=0",
        "--strip=1",
        "--input=keiki.patch",
    ];
    Ok(PATCH.call().isolated().dir(tree).args(options).run(job)?)
}

//! The directory that a guest works in. It is the same for every server, and on every run.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use keiki_sandbox::Build;
use keiki_toolchain::Tool;

use super::FsSettings;
use crate::Result;
use crate::error::Context;

pub(super) const BLOCK_BYTES: usize = 4096;
/// What `git status --porcelain` says of the repository.
pub(super) const STATUS: &str = " M d0/d0/f0.c\n?? untracked";

const TAR: Tool = Tool::new("tar", "tar");
const GIT: Tool = Tool::new("git", "git");
const FILES_PER_DIRECTORY: usize = 20;
/// The share of a data file's blocks that a random job visits.
const BLOCKS_PER_VISIT: usize = 8;
/// Each is an argument of the job, and Linux limits those.
const MAX_VISITS: usize = 16_384;

/// Fills `directory` with all that `jobs.sh` names.
pub(super) fn create(directory: &Path, settings: &FsSettings, build: &Build<'_>) -> Result<()> {
    let repository = directory.join("repository");
    write_files(directory, &repository, settings).cannot("write the files to measure with")?;
    let inside = |tool: Tool, words: &str| {
        let call = tool.call().isolated().env("GIT_CONFIG_NOSYSTEM", "1");
        call.dir(&repository).args(words.split(' ')).run(build)
    };
    inside(
        TAR,
        "-cf ../source.tar --sort=name --mtime=@1000000000 --owner=0 --group=0 --numeric-owner \
         --mode=u=rwX,go=rX .",
    )?;
    // With the archive's times, git never doubts its index for being as new as a file.
    inside(TAR, "-xf ../source.tar")?;
    inside(GIT, "init --quiet --template=")?;
    inside(GIT, "-c core.compression=0 add .")?;
    inside(
        GIT,
        "-c user.name=keiki -c user.email=keiki@example.org -c gc.auto=0 commit --quiet -m Start",
    )?;
    [nth_file(&repository, 0), Ok(repository.join("untracked"))]
        .into_iter()
        .try_for_each(|path| fs::write(path?, "changed\n"))
        .cannot("change the repository")
}

fn write_files(directory: &Path, repository: &Path, settings: &FsSettings) -> io::Result<()> {
    fs::create_dir(directory)?;
    File::create(directory.join("hole"))?.set_len(settings.machine.memory_bytes)?;
    let mut data = BufWriter::new(File::create(directory.join("data"))?);
    for block in 0..settings.blocks() {
        let line = format!("{block:015}\n");
        data.write_all(line.repeat(BLOCK_BYTES / line.len()).as_bytes())?;
    }
    data.flush()?;
    fs::copy(directory.join("data"), directory.join("rewritten"))?;
    for index in 0..settings.source_files {
        // From 0.5 to 32 KiB, with 9 KiB as the mean.
        let text = format!("int f{index:07}(void) {{ return 0; }}\n").repeat(16 << (index % 7));
        fs::write(nth_file(repository, index)?, text)?;
    }
    let tree = directory.join("tree");
    (0..settings.walked_files)
        .try_for_each(|index| File::create(nth_file(&tree, index)?)?.set_len(walked_bytes(index)))
}

/// The path of a file two levels below `root`. The first in each directory makes that.
fn nth_file(root: &Path, index: usize) -> io::Result<PathBuf> {
    let leaf = index / FILES_PER_DIRECTORY;
    let directory = root.join(format!("d{}/d{leaf}", leaf / FILES_PER_DIRECTORY));
    if index.is_multiple_of(FILES_PER_DIRECTORY) {
        fs::create_dir_all(&directory)?;
    }
    Ok(directory.join(format!("f{index}.c")))
}

fn walked_bytes(index: usize) -> u64 {
    (index % BLOCK_BYTES) as u64
}

/// What a walk finds.
pub(super) fn census(settings: &FsSettings) -> String {
    let bytes: u64 = (0..settings.walked_files).map(walked_bytes).sum();
    format!("{} files, {bytes} bytes", settings.walked_files)
}

/// The blocks for a random job, each at most once, in an order that gives readahead nothing.
pub(super) fn scattered_blocks(settings: &FsSettings) -> Vec<usize> {
    let scramble = |block: &usize| {
        let mixed = (*block as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ (mixed >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9)
    };
    let mut blocks = Vec::from_iter(0..settings.blocks());
    blocks.sort_by_key(scramble);
    blocks.truncate((blocks.len() / BLOCKS_PER_VISIT).min(MAX_VISITS));
    blocks
}

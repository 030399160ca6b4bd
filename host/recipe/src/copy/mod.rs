//! A copy step: files of the host, as a tar stream for the guest to unpack.
//!
//! The cache key is the hash of that same stream without its times, so that nothing can shape the
//! image and be missing from the key.

mod archive;
mod context;
mod files;
mod ignore;
mod mode;
mod writer;

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tar::EntryType;

pub(crate) use context::Context;
pub(crate) use files::Source;
use files::{Content, Entry, Root};
pub(crate) use mode::Mode;
use writer::{Writer, header};
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use {archive::unpack, ignore::Ignore, writer::Writer as TarWriter};

use crate::error::{Place, Problem, Result};

/// A heredoc's mode, as in Docker.
const TEXT_MODE: u32 = 0o644;

/// Files to add to an image, as they were when the plan was made. One that has changed since is an
/// error to read.
#[derive(Clone, Debug)]
pub struct Copy {
    place: Place,
    sources: Arc<[Source]>,
    destination: PathBuf,
    /// Whether the destination is a directory whatever the image has there.
    fills_directory: bool,
    owner: String,
    mode: Mode,
}

/// What a stream is for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Image,
    /// Times are left out, and an archive stands for its members.
    Key,
}

impl Copy {
    pub(crate) fn new(
        place: Place,
        sources: Vec<Source>,
        destination: PathBuf,
        names_directory: bool,
        owner: String,
        mode: Mode,
    ) -> Self {
        let one_file = matches!(*sources, [Source::File { .. } | Source::Text { .. }]);
        let fills_directory = names_directory || !one_file;
        Self {
            place,
            sources: sources.into(),
            destination,
            fills_directory,
            owner,
            mode,
        }
    }

    /// The absolute path in the image that the step names.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// The directory that must exist before the tar is unpacked: the destination, or its parent
    /// where one file may become the destination. Docker makes what is missing of it for
    /// [`Self::owner`].
    pub fn directory(&self) -> &Path {
        let parent = self.destination.parent().filter(|_| !self.fills_directory);
        parent.unwrap_or(&self.destination)
    }

    /// `USER[:GROUP]` for every entry. If it is empty they keep the tar's ids, which are root's
    /// unless they come from an archive.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// Streams an uncompressed tar, whose names are full paths in the image without the leading
    /// slash. It has no entries for [`Self::directory`] or its parents, and no end after an error.
    ///
    /// `into_directory` says that the destination is a directory in the image already.
    pub fn write_tar(&self, into_directory: bool, out: &mut dyn Write) -> Result<()> {
        let into_directory = into_directory || self.fills_directory;
        self.write(into_directory, Purpose::Image, Writer::new(out))
            .map_err(|why| self.place.blame(why))
    }

    /// The SHA-256, in hex, of all that shapes the result except times: the step's cache key.
    pub fn digest(&self) -> Result<String> {
        let mut hash = Sha256::new();
        hash.update([self.fills_directory.into()]);
        // Neither holds a NUL.
        hash.update(
            [
                self.destination.as_os_str().as_bytes(),
                self.owner.as_bytes(),
                b"",
            ]
            .join(&0),
        );
        let mut hash = digest_io::IoWrapper(hash);
        self.write(true, Purpose::Key, Writer::new(&mut hash))
            .map_err(|why| self.place.blame(why))?;
        Ok(hex::encode(hash.0.finalize()))
    }

    fn write(
        &self,
        into_directory: bool,
        purpose: Purpose,
        mut out: Writer<'_>,
    ) -> Result<(), Problem> {
        let to = &self.destination;
        let file_path = |name: &Path| {
            if into_directory {
                to.join(name)
            } else {
                to.clone()
            }
        };
        for source in self.sources.iter() {
            match source {
                Source::File { root, name, entry } => {
                    self.write_entry(root, entry, &file_path(name.as_ref()), purpose, &mut out)?;
                }
                Source::Directory {
                    root,
                    path,
                    entries,
                } => {
                    for entry in entries {
                        let name = entry.path.strip_prefix(path).unwrap_or(&entry.path);
                        self.write_entry(root, entry, &to.join(name), purpose, &mut out)?;
                    }
                }
                Source::Archive { root, path, stamp } => root.read(path, *stamp, |file| {
                    if purpose == Purpose::Image {
                        return archive::unpack(file, path, to, &mut out);
                    }
                    // A type that no file has, so that unpacking differs from copying.
                    out.begin(
                        header(EntryType::Continuous, 0, 0, stamp.size),
                        to,
                        Path::new(""),
                    )?;
                    out.content(file, stamp.size, Problem::reading(path))
                })?,
                Source::Text { name, content } => {
                    let (mode, size) = (self.mode.apply(TEXT_MODE, false), content.len() as u64);
                    let path = file_path(name.as_ref());
                    out.begin(
                        header(EntryType::Regular, mode, 0, size),
                        &path,
                        Path::new(""),
                    )?;
                    out.content(content.as_bytes(), size, Problem::reading(&path))?;
                }
            }
        }
        out.finish()
    }

    fn write_entry(
        &self,
        root: &Root,
        entry: &Entry,
        to: &Path,
        purpose: Purpose,
        out: &mut Writer<'_>,
    ) -> Result<(), Problem> {
        let mtime = if purpose == Purpose::Image {
            entry.mtime
        } else {
            0
        };
        let mode = self
            .mode
            .apply(entry.mode, matches!(entry.content, Content::Directory));
        let no_link = Path::new("");
        match &entry.content {
            Content::Directory => {
                out.begin(header(EntryType::Directory, mode, mtime, 0), to, no_link)
            }
            Content::Link(target) => {
                out.begin(header(EntryType::Symlink, entry.mode, mtime, 0), to, target)
            }
            Content::File(stamp) => root.read(&entry.path, *stamp, |file| {
                out.begin(
                    header(EntryType::Regular, mode, mtime, stamp.size),
                    to,
                    no_link,
                )?;
                out.content(file, stamp.size, Problem::reading(&entry.path))
            }),
        }
    }
}

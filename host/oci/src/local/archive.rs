//! A tar file as a table of its members.
//!
//! The manifest may come last and the layers in any order, so members must be found again. A plain
//! file is read in place. One that is gzipped, or is a pipe, has its members copied to one nameless
//! file. Nothing is ever created under a member's name, and a link is only a key in the table, so
//! no name can lead out.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use keiki_toolchain::Job;
use tar::{Entries, Entry, EntryType};

use super::inside;
use crate::error::{Error, Result, cannot, heed, shown};
use crate::stream::{GZIP_MAGIC, Span, Watched, ZSTD_MAGIC};

const MAX_MEMBERS: u64 = 65_536;
const MAX_CONTENT_GIB: u64 = 256;
/// The tar library holds a member's long name and attributes in memory, however long they are.
const MAX_HEADER_KIB: u64 = 64;
/// An image's files have names of about 100 bytes. Longer ones than this are not remembered.
const MAX_NAME_BYTES: usize = 512;
const MAX_LINKS_FOLLOWED: usize = 16;
const COPY_BUFFER_BYTES: usize = 128 << 10;
const OTHER_COMPRESSIONS: [(&str, &[u8]); 3] =
    [("zstd", ZSTD_MAGIC), ("xz", b"\xfd7zXZ"), ("bzip2", b"BZh")];

pub(crate) struct Archive {
    file: Arc<File>,
    members: HashMap<String, Member>,
}

enum Member {
    File { offset: u64, bytes: u64 },
    Link(String),
}

impl Archive {
    pub(super) fn open(path: &Path, scratch: &Path, job: &Job) -> Result<Self> {
        let unreadable = cannot("read", path);
        let file = Arc::new(File::open(path).map_err(&unreadable)?);
        let metadata = file.metadata().map_err(&unreadable)?;
        let mut input = BufReader::new(&*file);
        let start = input.fill_buf().map_err(&unreadable)?;
        if let Some((name, _)) = OTHER_COMPRESSIONS.iter().find(|c| start.starts_with(c.1)) {
            return Err(Error::Invalid(format!(
                "it is compressed with {name}: unpack it, or use gzip"
            )));
        }
        let is_gzipped = start.starts_with(GZIP_MAGIC);
        if metadata.is_file() && !is_gzipped {
            (&*file).rewind().map_err(&unreadable)?;
            let members = list_in_place(&file, metadata.len(), job)?;
            return Ok(Self { file, members });
        }
        let input = Watched::new(input, job, "unpacking the archive".into(), metadata.len());
        let input: Box<dyn Read> = match is_gzipped {
            true => Box::new(MultiGzDecoder::new(input)),
            false => Box::new(input),
        };
        Self::copy(input, scratch, job)
    }

    fn copy(input: Box<dyn Read + '_>, scratch: &Path, job: &Job) -> Result<Self> {
        let unwritable = cannot("unpack the archive into", scratch);
        let file = Arc::new(tempfile::tempfile_in(scratch).map_err(&unwritable)?);
        let mut output = BufWriter::with_capacity(COPY_BUFFER_BYTES, Arc::clone(&file));
        let mut buffer = vec![0; COPY_BUFFER_BYTES];
        let mut end = 0;
        let allowance = Cell::new(0);
        let mut tar = tar::Archive::new(Rationed(input, &allowance));
        let members = list(tar.entries()?, &allowance, job, |entry| {
            let offset = end;
            while let count @ 1.. = entry.read(&mut buffer).map_err(damaged)? {
                let content = buffer.split_at(count).0;
                output.write_all(content).map_err(&unwritable)?;
                end += count as u64;
            }
            Ok((end - offset == entry.size()).then_some(offset))
        })?;
        output.flush().map_err(&unwritable)?;
        Ok(Self { file, members })
    }

    pub(super) fn find(&self, name: &str) -> Option<Span> {
        let mut name = &inside(name)?;
        for _ in 0..=MAX_LINKS_FOLLOWED {
            match *self.members.get(name)? {
                Member::Link(ref target) => name = target,
                Member::File { offset, bytes } => {
                    let file = Arc::clone(&self.file);
                    return Some(Span {
                        file,
                        offset,
                        bytes,
                    });
                }
            }
        }
        None
    }
}

fn list_in_place(file: &File, bytes: u64, job: &Job) -> Result<HashMap<String, Member>> {
    let allowance = Cell::new(0);
    let mut tar = tar::Archive::new(Rationed(file, &allowance));
    list(tar.entries_with_seek()?, &allowance, job, |entry| {
        let offset = entry.raw_file_position();
        Ok((offset.saturating_add(entry.size()) <= bytes).then_some(offset))
    })
}

/// Makes the table. `locate` says where a file's content will be, if all of it is there.
fn list<R: Read>(
    mut entries: Entries<R>,
    allowance: &Cell<u64>,
    job: &Job,
    mut locate: impl FnMut(&mut Entry<R>) -> Result<Option<u64>>,
) -> Result<HashMap<String, Member>> {
    let text = |name: &[u8]| {
        let name = str::from_utf8(name).ok()?;
        (name.len() <= MAX_NAME_BYTES).then(|| name.to_owned())
    };
    let mut members = HashMap::new();
    let mut total: u64 = 0;
    for _ in 0..=MAX_MEMBERS {
        heed(job)?;
        allowance.set(MAX_HEADER_KIB << 10);
        let Some(mut entry) = entries.next().transpose().map_err(damaged)? else {
            return Ok(members);
        };
        let bytes = entry.size();
        total = total.saturating_add(bytes);
        if total > MAX_CONTENT_GIB << 30 {
            return Err(Error::limit("the archive", MAX_CONTENT_GIB, "GiB"));
        }
        allowance.set(u64::MAX);
        let name = text(&entry.path_bytes()).and_then(|name| inside(&name));
        let target = entry.link_name_bytes().and_then(|target| text(&target));
        let member = match (entry.header().entry_type(), name.as_ref().zip(target)) {
            (EntryType::Regular, _) => match locate(&mut entry)? {
                Some(offset) => Some(Member::File { offset, bytes }),
                None => return Err(damaged(io::Error::other("it ends too soon"))),
            },
            (EntryType::Link, Some((_, target))) => inside(&target).map(Member::Link),
            (EntryType::Symlink, Some((name, target))) if !target.starts_with('/') => {
                inside(&format!("{name}/../{target}")).map(Member::Link)
            }
            _ => None,
        };
        members.extend(name.zip(member));
    }
    Err(Error::limit("the archive", MAX_MEMBERS, "files"))
}

fn damaged(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        let problem = shown(&error.to_string());
        Error::Invalid(format!("it is no tar file, or a damaged one: {problem}"))
    })
}

/// A reader that fails once it has used up an allowance of bytes.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        let over = || Error::limit("a header in the archive", MAX_HEADER_KIB, "KiB");
        self.1.set(left.ok_or_else(over)?);
        Ok(count)
    }
}

impl<R: Seek> Seek for Rationed<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

//! Where segments are, and how one is claimed. Segment 1,234 is `000000001/000000001234.jsonl`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::record::Link;
use crate::{Error, MAX_RECORD_BYTES, Record, Result};

pub(crate) const FIRST: u64 = 1;
pub(crate) const PER_SHARD: u64 = 1000;
const SHARD_DIGITS: usize = 9;
const SEGMENT_DIGITS: usize = 12;
/// How much of a segment's end to search: enough for most records, then for any and a torn one.
const TAIL_BYTES: [u64; 2] = [4096, 2 * MAX_RECORD_BYTES as u64 + 1];

pub(crate) fn shard_path(directory: &Path, shard: u64) -> PathBuf {
    directory.join(format!("{shard:0SHARD_DIGITS$}"))
}

pub(crate) fn path(directory: &Path, number: u64) -> PathBuf {
    shard_path(directory, number / PER_SHARD).join(format!("{number:0SEGMENT_DIGITS$}.jsonl"))
}

/// Retention may remove any file at any moment.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The numbers that name a directory's entries, in order. Other entries are not the log's.
fn numbered(directory: &Path, digits: usize, suffix: &str) -> Result<Vec<u64>> {
    let failed = Error::file("list", directory);
    let entries = if_present(fs::read_dir(directory)).map_err(&failed)?;
    let mut numbers = Vec::new();
    for entry in entries.into_iter().flatten() {
        let name = entry.map_err(&failed)?.file_name();
        let stem = (name.to_str().and_then(|it| it.strip_suffix(suffix)))
            .filter(|it| it.len() == digits && it.bytes().all(|it| it.is_ascii_digit()));
        numbers.extend(stem.and_then(|it| it.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// The segments' numbers in order, listed a shard at a time.
pub(crate) fn list(
    directory: &Path,
) -> Result<impl DoubleEndedIterator<Item = Result<u64>> + use<>> {
    let shards = numbered(directory, SHARD_DIGITS, "")?;
    let directory = directory.to_owned();
    Ok(shards.into_iter().flat_map(move |shard| {
        match numbered(&shard_path(&directory, shard), SEGMENT_DIGITS, ".jsonl") {
            Ok(all) => Vec::from_iter(all.into_iter().filter(|it| it / PER_SHARD == shard).map(Ok)),
            Err(error) => vec![Err(error)],
        }
    }))
}

/// Creates the next segment.
pub(crate) fn claim(directory: &Path) -> Result<(u64, File)> {
    let last = list(directory)?.next_back().transpose()?;
    let mut number = last.map_or(FIRST, |it| it + 1);
    let mut options = File::options();
    options.append(true).create_new(true).mode(0o600);
    loop {
        let path = path(directory, number);
        let created = if_present(options.open(&path)).transpose();
        let created = created.unwrap_or_else(|| {
            let shard = shard_path(directory, number / PER_SHARD);
            (DirBuilder::new().recursive(true).mode(0o700)).create(shard)?;
            options.open(&path)
        });
        match created {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            created => return Ok((number, created.map_err(Error::file("create", &path))?)),
        }
    }
}

/// How a segment ends.
pub(crate) enum Tail {
    Missing,
    /// It has no whole line, or its last is no record.
    Blank,
    Record(Link, Box<Record>),
}

/// Finds the last whole record in a segment's first `limit` bytes.
pub(crate) fn tail(directory: &Path, segment: u64, limit: u64) -> Result<Tail> {
    let path = path(directory, segment);
    let failed = Error::file("read", &path);
    let Some(file) = if_present(File::open(&path)).map_err(&failed)? else {
        return Ok(Tail::Missing);
    };
    let end = file.metadata().map_err(&failed)?.len().min(limit);
    for window in TAIL_BYTES {
        let start = end.saturating_sub(window);
        let mut text = vec![0; (end - start) as usize];
        match file.read_exact_at(&mut text, start) {
            // Its writer has just cut off a torn line. The zeros in its place read as one too.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            result => result.map_err(&failed)?,
        }
        let mut lines = text.rsplitn(3, |&it| it == b'\n');
        if let (Some(torn), Some(line)) = (lines.next(), lines.next())
            && (start == 0 || lines.next().is_some())
            && let Some(record) = Record::parse(line)
        {
            let link = Link {
                segment,
                bytes: end - torn.len() as u64,
                hash: record.hash.clone(),
            };
            return Ok(Tail::Record(link, record.into()));
        }
    }
    Ok(Tail::Blank)
}

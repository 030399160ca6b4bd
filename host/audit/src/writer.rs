//! The writing of one segment, from its opening record to its closing one.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::record::{Link, Own, VERSION};
use crate::segment::{self, Tail};
use crate::{Error, OWN_KIND, Record, Result, Scope};

const MAX_SEGMENT_BYTES: u64 = 16 << 20;
/// Retention relies on this: an older segment gets no more than its closing record.
pub(crate) const MAX_SEGMENT_AGE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug)]
pub(crate) struct Writer {
    pub(crate) number: u64,
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<File>,
    opened: SystemTime,
    /// The length of the whole records.
    bytes: u64,
    /// The hash of the last of them.
    hash: String,
    /// Whether a failed write may have left part of a line after them.
    torn: bool,
}

impl Writer {
    /// Claims a segment, which [`Self::begin`] must open.
    pub(crate) fn claim(directory: &Path) -> Result<Self> {
        let (number, file) = segment::claim(directory)?;
        Ok(Self {
            number,
            path: segment::path(directory, number),
            file: file.into(),
            opened: SystemTime::now(),
            bytes: 0,
            hash: String::new(),
            torn: false,
        })
    }

    /// Writes the opening record unless it is there. It also names `own`, the end of this writer's
    /// last segment, which other writers' segments named when it was shorter.
    pub(crate) fn begin(&mut self, directory: &Path, own: Option<&Link>) -> Result<()> {
        if self.bytes > 0 {
            return Ok(());
        }
        let mut follows = Vec::new();
        for number in (segment::FIRST..self.number).rev() {
            match segment::tail(directory, number, u64::MAX) {
                // One run under sudo must not stop all later ones from writing.
                Err(Error::File { source, .. }) if source.kind() == ErrorKind::PermissionDenied => {
                    continue;
                }
                Err(error) => return Err(error),
                Ok(Tail::Blank) => continue,
                Ok(Tail::Missing) => {}
                Ok(Tail::Record(link, _)) => follows.push(link),
            }
            break;
        }
        follows.extend(own.cloned());
        follows.dedup();
        self.hash = follows.first().map_or("", |it| &it.hash).into();
        self.note(&Own::Opened {
            version: VERSION,
            segment: self.number,
            follows,
        })
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.bytes >= MAX_SEGMENT_BYTES
            || (self.opened.elapsed()).is_ok_and(|age| age >= MAX_SEGMENT_AGE)
    }

    pub(crate) fn note(&mut self, own: &Own) -> Result<()> {
        self.append(Scope::default(), OWN_KIND, &json!(own))
    }

    pub(crate) fn append(&mut self, scope: Scope, kind: &str, details: &Value) -> Result<()> {
        let Record { mut line, hash, .. } = Record::seal(scope, kind, details, &self.hash)?;
        line.push('\n');
        let failed = Error::file("append to", &self.path);
        if self.torn {
            self.file.set_len(self.bytes).map_err(&failed)?;
        }
        let written = self.file.write_all(line.as_bytes());
        self.torn = written.is_err();
        written.map_err(failed)?;
        self.bytes += line.len() as u64;
        self.hash = hash;
        Ok(())
    }

    /// Returns the segment's end. If that cannot be a closing record, the segment stays open.
    pub(crate) fn close(&mut self) -> Option<Link> {
        (self.bytes > 0).then(|| {
            let _ = self.note(&Own::Closed);
            Link {
                segment: self.number,
                bytes: self.bytes,
                hash: self.hash.clone(),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_append_does_not_corrupt_what_follows() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = Writer::claim(directory.path()).unwrap();
        writer.begin(directory.path(), None).unwrap();
        let read_only = File::open(&writer.path).unwrap().into();
        let mut file = std::mem::replace(&mut writer.file, read_only);
        file.write_all(br#"{"unix_ms":1"#).unwrap();
        assert!(writer.append(Scope::default(), "a", &json!(1)).is_err());
        writer.file = file;
        writer.append(Scope::default(), "a", &json!(2)).unwrap();
        let report = crate::verify(directory.path()).unwrap();
        assert_eq!((report.records, report.torn), (2, 0));
    }

    #[test]
    fn a_segment_is_spent_after_a_day() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = Writer::claim(directory.path()).unwrap();
        assert!(!writer.is_spent());
        writer.opened -= MAX_SEGMENT_AGE;
        assert!(writer.is_spent());
    }
}

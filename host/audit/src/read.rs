//! Streams records, a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::record::unix_ms;
use crate::segment::{self, if_present};
use crate::{Error, MAX_RECORD_BYTES, Record, Result};

/// Which records to read: those that match every field that is set.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Who asked.
    pub tenant: Option<String>,
    /// A sandbox's id.
    pub sandbox: Option<String>,
    /// A run's id.
    pub run: Option<String>,
    /// What happened.
    pub kind: Option<String>,
    /// The first millisecond to include.
    pub since: Option<SystemTime>,
    /// The last millisecond to include.
    pub until: Option<SystemTime>,
}

impl Filter {
    fn admits(&self, record: &Record) -> bool {
        let is = |wanted: &Option<String>, value| wanted.as_ref().is_none_or(|it| it == value);
        is(&self.tenant, &record.tenant)
            && is(&self.sandbox, &record.sandbox)
            && is(&self.run, &record.run)
            && is(&self.kind, &record.kind)
            && self.since.is_none_or(|it| record.unix_ms >= unix_ms(it))
            && self.until.is_none_or(|it| record.unix_ms <= unix_ms(it))
    }
}

/// Reads records segment by segment, without checking their hashes. A damaged line is an error,
/// after which reading goes on. A missing directory is an empty log.
pub fn read(
    directory: &Path,
    filter: Filter,
) -> Result<impl Iterator<Item = Result<Record>> + use<>> {
    let numbers = segment::list(directory)?;
    let directory = directory.to_owned();
    let records = numbers.flat_map(move |number| {
        let (reader, error) = match number.and_then(|it| Reader::open(&directory, it)) {
            Ok(reader) => (reader, None),
            Err(error) => (None, Some(Err(error))),
        };
        reader.into_iter().flatten().chain(error)
    });
    Ok(records.filter(move |it| it.as_ref().map_or(true, |it| filter.admits(it))))
}

/// The whole records of one segment.
pub(crate) struct Reader {
    path: PathBuf,
    file: Option<BufReader<File>>,
    /// The number of the line that was read last.
    pub(crate) line: u64,
    /// Whether the file ended within a line.
    pub(crate) torn: bool,
}

impl Reader {
    pub(crate) fn open(directory: &Path, number: u64) -> Result<Option<Self>> {
        let path = segment::path(directory, number);
        let file = if_present(File::open(&path)).map_err(Error::file("read", &path))?;
        Ok(file.map(|file| Self {
            path,
            file: Some(BufReader::new(file)),
            line: 0,
            torn: false,
        }))
    }

    pub(crate) fn broken(&self, reason: impl Into<String>) -> Error {
        Error::Broken {
            path: self.path.clone(),
            line: self.line,
            reason: reason.into(),
        }
    }

    fn record(&mut self) -> Result<Option<Record>> {
        // The file is put back only after a whole line, so a failed read ends the segment.
        let Some(mut file) = self.file.take() else {
            return Ok(None);
        };
        let failed = Error::file("read", &self.path);
        let mut line = Vec::new();
        let mut bounded = file.by_ref().take(MAX_RECORD_BYTES as u64);
        bounded.read_until(b'\n', &mut line).map_err(&failed)?;
        self.line += 1;
        let record = if let Some(line) = line.strip_suffix(b"\n") {
            Record::parse(line).ok_or_else(|| self.broken("it is not a record"))
        } else if line.len() < MAX_RECORD_BYTES {
            self.torn = !line.is_empty();
            return Ok(None);
        } else {
            file.skip_until(b'\n').map_err(&failed)?;
            Err(self.broken("it is longer than 1 MiB"))
        };
        self.file = Some(file);
        record.map(Some)
    }
}

impl Iterator for Reader {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.record().transpose()
    }
}

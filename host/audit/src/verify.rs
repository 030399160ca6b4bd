//! Checks each segment's chain, the links between segments, and that retention explains any gap.

use std::path::Path;

use crate::read::Reader;
use crate::record::{Own, VERSION};
use crate::segment::{self, Tail};
use crate::{Error, Record, Result};

/// What an unbroken log holds.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// How many segments there are.
    pub segments: u64,
    /// How many whole records, with the log's own.
    pub records: u64,
    /// How many segments have no closing record: their writers are running, or were killed.
    pub open: u64,
    /// How many of those end within a line.
    pub torn: u64,
    /// The highest segment that retention has removed, or 0.
    pub pruned: u64,
    /// The hash of the last segment's last record, to be kept somewhere else.
    pub head: Option<String>,
}

/// Reads the whole log, which may be written meanwhile. [`Error::Broken`] names the first bad line
/// or, if there is none, a segment that is missing.
pub fn verify(directory: &Path) -> Result<Report> {
    let oldest = || segment::list(directory)?.next().transpose();
    loop {
        let before = oldest()?;
        let mut report = Report::default();
        let mut next = segment::FIRST;
        let mut last_gap = 0..0;
        for number in segment::list(directory)? {
            let number = number?;
            if let Some(reader) = Reader::open(directory, number)? {
                check_segment(directory, number, reader, &mut report)?;
                if number > next {
                    last_gap = next..number;
                }
                next = number + 1;
            }
        }
        let Some(missing) =
            (last_gap.start.max(report.pruned.saturating_add(1))..last_gap.end).next()
        else {
            return Ok(report);
        };
        // Otherwise retention ran meanwhile, and its record may be where this pass did not look.
        if oldest()? == before {
            return Err(Error::Broken {
                path: segment::path(directory, missing),
                line: 1,
                reason: "the segment is missing, and retention did not remove it".into(),
            });
        }
    }
}

fn check_segment(
    directory: &Path,
    number: u64,
    mut reader: Reader,
    report: &mut Report,
) -> Result<()> {
    let mut closed = false;
    while let Some(record) = reader.next().transpose()? {
        if !record.matches_its_hash() {
            return Err(reader.broken("the record does not match its hash"));
        } else if reader.line == 1 {
            check_opening(directory, number, &reader, &record)?;
        } else if closed {
            return Err(reader.broken("it follows the closing record"));
        } else if report.head.as_ref() != Some(&record.previous) {
            return Err(reader.broken("the record does not follow the one before it"));
        }
        match record.own() {
            Some(Own::Closed) => closed = true,
            Some(Own::Pruned { last, .. }) => report.pruned = report.pruned.max(last),
            _ => {}
        }
        report.records += 1;
        report.head = Some(record.hash);
    }
    if closed && reader.torn {
        return Err(reader.broken("it follows the closing record"));
    }
    report.segments += 1;
    report.open += u64::from(!closed);
    report.torn += u64::from(reader.torn);
    Ok(())
}

fn check_opening(directory: &Path, number: u64, reader: &Reader, record: &Record) -> Result<()> {
    let Some(Own::Opened {
        version: VERSION,
        segment,
        follows,
    }) = record.own()
    else {
        return Err(reader.broken(format!("it does not open a segment of version {VERSION}")));
    };
    if segment != number {
        return Err(reader.broken(format!("it was written as segment {segment}")));
    }
    for link in follows {
        match segment::tail(directory, link.segment, link.bytes)? {
            // That is a gap, which is judged once retention's records have been read.
            Tail::Missing => {}
            Tail::Record(found, _) if found == link => {}
            _ => {
                let earlier = segment::path(directory, link.segment);
                return Err(reader.broken(format!("{earlier:?} has lost the record that it names")));
            }
        }
    }
    Ok(())
}

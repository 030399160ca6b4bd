//! Which segments may go. No lock tells a killed writer from an idle one, so time does.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::SystemTime;

use crate::record::{Own, unix_ms};
use crate::segment::{self, PER_SHARD, Tail, if_present};
use crate::writer::MAX_SEGMENT_AGE;
use crate::{Error, Result};

/// The longest prefix of the segments below `own` that are finished and older than `time`.
pub(crate) fn expired(
    directory: &Path,
    own: u64,
    time: SystemTime,
) -> Result<Option<RangeInclusive<u64>>> {
    // The second day allows for another machine's clock.
    let abandoned = time.min(SystemTime::now() - 2 * MAX_SEGMENT_AGE);
    let mut expired: Option<RangeInclusive<u64>> = None;
    for number in segment::list(directory)? {
        let number = number?;
        let is_old = match segment::tail(directory, number, u64::MAX)? {
            Tail::Missing => continue,
            Tail::Record(_, last) => match last.own() {
                Some(Own::Closed) => last.unix_ms < unix_ms(time),
                _ => last.unix_ms < unix_ms(abandoned),
            },
            Tail::Blank => fs::metadata(segment::path(directory, number))
                .and_then(|it| it.modified())
                .is_ok_and(|it| it < abandoned),
        };
        if number >= own || !is_old {
            break;
        }
        expired = Some(expired.map_or(number, |it| *it.start())..=number);
    }
    Ok(expired)
}

/// Removes the segments up to `last`, oldest first, and counts them.
pub(crate) fn remove(directory: &Path, last: u64) -> Result<u64> {
    let mut removed = 0;
    for number in segment::list(directory)? {
        let number = number?;
        if number > last {
            break;
        }
        let path = segment::path(directory, number);
        let gone = if_present(fs::remove_file(&path)).map_err(Error::file("remove", &path))?;
        removed += u64::from(gone.is_some());
        if (number + 1) % PER_SHARD == 0 {
            // A shard stays if it holds a file that is not ours.
            let _ = fs::remove_dir(segment::shard_path(directory, number / PER_SHARD));
        }
    }
    Ok(removed)
}

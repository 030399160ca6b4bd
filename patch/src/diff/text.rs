//! Unified hunks. They are written here because imara-diff's printer takes only UTF-8.

use std::ops::Range;

use imara_diff::sources::byte_lines;

use super::{Output, edits};
use crate::Error;

const CONTEXT_LINES: u32 = 3;

pub(super) fn hunks(output: &mut Output, before: &[u8], after: &[u8]) -> Result<(), Error> {
    let [before, after]: [Vec<_>; 2] = [before, after].map(|text| byte_lines(text).collect());
    let edits = edits::find(&before, &after);
    let lines = |output: &mut Output, sign, all: &[&[u8]], range: Range<u32>| {
        let chosen = all
            .get(range.start as usize..range.end as usize)
            .unwrap_or_default();
        chosen.iter().try_for_each(|text| line(output, sign, text))
    };
    for group in edits.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT_LINES) {
        let (Some(first), Some(last)) = (group.first(), group.last()) else {
            continue;
        };
        let leading = first.before.start.min(CONTEXT_LINES);
        let trailing = (before.len() as u32 - last.before.end).min(CONTEXT_LINES);
        let old = first.before.start - leading..last.before.end + trailing;
        let new = first.after.start - leading..last.after.end + trailing;
        output.put(format!("@@ -{} +{} @@\n", span(&old), span(&new)))?;
        let mut next = old.start;
        for edit in group {
            lines(output, " ", &before, next..edit.before.start)?;
            lines(output, "-", &before, edit.before.clone())?;
            lines(output, "+", &after, edit.after.clone())?;
            next = edit.before.end;
        }
        lines(output, " ", &before, next..old.end)?;
    }
    Ok(())
}

/// Lines count from 1, and an empty span names the line before it.
fn span(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.start + 1),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn line(output: &mut Output, sign: &str, line: &[u8]) -> Result<(), Error> {
    output.put(sign)?;
    output.put(line)?;
    if !line.ends_with(b"\n") {
        output.put("\n\\ No newline at end of file\n")?;
    }
    Ok(())
}

//! Which lines differ, found in time proportional to their number.
//!
//! Myers's algorithm is quadratic on repetitive text, heuristics or not, so it only ever sees a
//! window. A longer file is first cut at lines that occur once on each side, as in a patience
//! diff, and what is still too long is cut evenly. A poor cut makes the patch longer, never wrong.

use std::collections::HashMap;

use imara_diff::{Algorithm, Diff, Hunk, InternedInput};

/// Both sides together.
const WINDOW_LINES: usize = 2000;

/// Consecutive lines of one version.
#[derive(Clone, Copy)]
struct Stretch<'a> {
    start: usize,
    lines: &'a [&'a [u8]],
}

impl Stretch<'_> {
    /// Takes `count` lines from the front.
    fn take(&mut self, count: usize) -> Self {
        let (lines, rest) = self.lines.split_at(count.min(self.lines.len()));
        let start = self.start;
        *self = Self {
            start: start + lines.len(),
            lines: rest,
        };
        Self { start, lines }
    }
}

pub(super) fn find(before: &[&[u8]], after: &[&[u8]]) -> Vec<Hunk> {
    let [mut old, mut new] = [before, after].map(|lines| Stretch { start: 0, lines });
    let mut edits = Vec::new();
    if before.len() + after.len() <= WINDOW_LINES {
        compare_window(old, new, &mut edits);
        return edits;
    }
    for (old_line, new_line) in longest_rising(&unique_pairs(before, after)) {
        compare(
            old.take(old_line - old.start),
            new.take(new_line - new.start),
            &mut edits,
        );
        old.take(1);
        new.take(1);
    }
    compare(old, new, &mut edits);
    edits
}

/// Compares stretches of any length, less their common ends, a window at a time.
fn compare(mut old: Stretch, mut new: Stretch, edits: &mut Vec<Hunk>) {
    while let ([old_rest @ .., a], [new_rest @ .., b]) = (old.lines, new.lines)
        && a == b
    {
        (old.lines, new.lines) = (old_rest, new_rest);
    }
    let common = old
        .lines
        .iter()
        .zip(new.lines)
        .take_while(|(a, b)| a == b)
        .count();
    old.take(common);
    new.take(common);
    let windows = (old.lines.len() + new.lines.len()).div_ceil(WINDOW_LINES);
    for left in (1..=windows).rev() {
        compare_window(
            old.take(old.lines.len() / left),
            new.take(new.lines.len() / left),
            edits,
        );
    }
}

fn compare_window(old: Stretch, new: Stretch, edits: &mut Vec<Hunk>) {
    let mut input = InternedInput::default();
    input.update_before(old.lines.iter().copied());
    input.update_after(new.lines.iter().copied());
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let (old_start, new_start) = (old.start as u32, new.start as u32);
    edits.extend(diff.hunks().map(|Hunk { before, after }| Hunk {
        before: old_start + before.start..old_start + before.end,
        after: new_start + after.start..new_start + after.end,
    }));
}

/// The two positions of each line that occurs once on each side, in the order of the first.
fn unique_pairs(before: &[&[u8]], after: &[&[u8]]) -> Vec<(usize, usize)> {
    let [old, new] = [before, after].map(|lines| {
        let mut positions = HashMap::new();
        for (position, &line) in lines.iter().enumerate() {
            positions
                .entry(line)
                .and_modify(|only| *only = None)
                .or_insert(Some(position));
        }
        positions
    });
    before
        .iter()
        .filter_map(|line| Some(((*old.get(line)?)?, (*new.get(line)?)?)))
        .collect()
}

/// A longest subsequence in which the second positions rise too, by patience sorting.
fn longest_rising(pairs: &[(usize, usize)]) -> Vec<(usize, usize)> {
    let mut tops: Vec<usize> = Vec::new();
    let mut piles = Vec::with_capacity(pairs.len());
    for &(_, position) in pairs {
        let pile = tops.partition_point(|&top| top < position);
        match tops.get_mut(pile) {
            Some(top) => *top = position,
            None => tops.push(position),
        }
        piles.push(pile);
    }
    let mut chosen = Vec::with_capacity(tops.len());
    for (&pair, pile) in pairs.iter().zip(piles).rev() {
        if pile + chosen.len() + 1 == tops.len() {
            chosen.push(pair);
        }
    }
    chosen.reverse();
    chosen
}

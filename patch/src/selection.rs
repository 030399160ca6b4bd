//! Choosing the changes that leave the sandbox.
//!
//! The cheap steps come first: names, then ignore rules, then sizes. Contents are read only once
//! their total is known to be within the limit.

use std::collections::BTreeSet;

use crate::blob::{Blob, Reader, read_start};
use crate::ignore::Ignores;
use crate::path::{PATH_BYTES, ancestors, is_in_git_directory, refusal};
use crate::{Change, Error, Kind, Side, Trees};

/// What to include.
#[non_exhaustive]
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Keep the new files that git would ignore.
    pub include_ignored: bool,
}

/// What was written, and what was not. Paths within a `.git` are in none of these.
#[non_exhaustive]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The paths that differ, sorted, deletions included. A rename is a deletion and a new file.
    pub changed: Vec<Change>,
    /// How many new files were left out as ignored.
    pub ignored: u64,
    /// The paths that were left out as unsafe or unusable, sorted, each with the reason.
    pub refused: Vec<(Vec<u8>, &'static str)>,
}

/// How many bytes the candidates may have.
pub(crate) struct SizeLimits {
    pub(crate) file: u64,
    pub(crate) total: u64,
}

/// A path that differs.
pub(crate) struct Entry {
    pub(crate) path: Vec<u8>,
    pub(crate) before: Option<Blob>,
    pub(crate) after: Option<Blob>,
}

pub(crate) fn select(
    reader: &mut Reader,
    options: &Options,
    limits: &SizeLimits,
) -> Result<(Vec<Entry>, Summary), Error> {
    let mut summary = Summary::default();
    let candidates = candidates(reader.trees, options, &mut summary)?;
    let sizes = measure(reader, &candidates, limits)?;
    let mut entries = Vec::new();
    for (change, [before_size, after_size]) in candidates.into_iter().zip(sizes) {
        let mut scan = |side, kind: Option<Kind>, size| {
            kind.map(|kind| reader.scan(side, &change.path, kind, size))
                .transpose()
        };
        let before = scan(Side::Before, change.before, before_size)?;
        let after = scan(Side::After, change.after, after_size)?;
        if before != after {
            entries.push(Entry {
                path: change.path.clone(),
                before,
                after,
            });
            summary.changed.push(change);
        }
    }
    summary.refused.sort();
    Ok((entries, summary))
}

/// The listed changes, less those that are excluded whatever their content.
fn candidates(
    trees: &mut dyn Trees,
    options: &Options,
    summary: &mut Summary,
) -> Result<Vec<Change>, Error> {
    let changes = list(trees)?;
    let mut ignores = (!options.include_ignored).then(|| Ignores::new(&changes));
    // The files of the patched tree: first those whose changes are left out, then the rest.
    let mut staying = BTreeSet::new();
    let mut kept = Vec::new();
    for change in changes {
        let link = [change.before, change.after].contains(&Some(Kind::Link));
        if is_in_git_directory(&change.path) {
            // Every use of git changes these, so they are not worth a report.
        } else if let Some(reason) = refusal(&change.path, link) {
            summary.refused.push((change.path.clone(), reason));
        } else if change.before.is_none()
            && let Some(ignores) = &mut ignores
            && ignores.covers(trees, &change.path)?
        {
            summary.ignored += 1;
        } else if change.after == Some(Kind::Link) && !has_valid_target(trees, &change.path)? {
            let reason = "no symbolic link can have its target";
            summary.refused.push((change.path.clone(), reason));
        } else {
            kept.push(change);
            continue;
        }
        staying.extend(change.before.map(|_| change.path));
    }
    kept.retain(|change| {
        if change.after.is_none() {
            return true;
        }
        let fits = !collides(&staying, &change.path);
        if fits {
            staying.insert(change.path.clone());
        } else {
            let reason = "a file that stays is above or beneath it";
            summary.refused.push((change.path.clone(), reason));
        }
        fits
    });
    Ok(kept)
}

fn list(trees: &mut dyn Trees) -> Result<Vec<Change>, Error> {
    let mut changes = trees.changes().map_err(Error::List)?;
    changes.retain(|change| change.before.is_some() || change.after.is_some());
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    changes.dedup();
    match changes.array_windows().find(|[a, b]| a.path == b.path) {
        Some([twice, _]) => Err(Error::Unstable {
            path: twice.path.clone(),
        }),
        None => Ok(changes),
    }
}

fn has_valid_target(trees: &mut dyn Trees, link: &[u8]) -> Result<bool, Error> {
    let target = read_start(trees, Side::After, link, PATH_BYTES as u64 + 1)?;
    Ok((1..=PATH_BYTES).contains(&target.len()) && !target.contains(&0))
}

/// Whether `path` and one of `files` cannot both exist, as one would be the other's directory.
fn collides(files: &BTreeSet<Vec<u8>>, path: &[u8]) -> bool {
    let directory = [path, b"/"].concat();
    let next = files.range::<Vec<u8>, _>(&directory..).next();
    next.is_some_and(|file| file.starts_with(&directory))
        || ancestors(path).any(|above| files.contains(above))
}

/// The sizes of both versions of each change.
fn measure(
    reader: &mut Reader,
    changes: &[Change],
    limits: &SizeLimits,
) -> Result<Vec<[u64; 2]>, Error> {
    let mut total = 0u64;
    let mut largest: (u64, &[u8]) = (0, b"");
    let mut sizes = Vec::with_capacity(changes.len());
    for Change {
        path,
        before,
        after,
    } in changes
    {
        let before = before.map_or(Ok(0), |_| reader.size(Side::Before, path))?;
        let after = after.map_or(Ok(0), |_| reader.size(Side::After, path))?;
        let size = before.max(after);
        if size > limits.file {
            return Err(Error::FileTooLarge {
                path: path.clone(),
                size,
                limit: limits.file,
            });
        }
        total = total.saturating_add(before + after);
        largest = largest.max((size, path));
        sizes.push([before, after]);
    }
    if total > limits.total {
        return Err(Error::TotalTooLarge {
            path: largest.1.to_vec(),
            limit: limits.total,
        });
    }
    Ok(sizes)
}

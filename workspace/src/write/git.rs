//! The parts of a repository that tell the host's git what to run.
//!
//! The rules go by path, apply to a `.git` at any depth, and ignore ASCII case, as some of the
//! host's file systems do.

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::inodes::{Inodes, NodeId, Place};

const REPOSITORY: &[&str] = &[".git"];
/// `commondir` sends git to another directory for the rest.
const SETTINGS: &[&str] = &["hooks", "config", "config.worktree", "commondir"];
/// These hold the settings of submodules and of linked work trees.
const INNER_REPOSITORIES: &[&str] = &["modules", "worktrees"];

/// Refuses to let something of type `kind` be made at `place`, or moved to or from it.
///
/// Inside a repository that goes for directories and links too, since either could carry
/// settings to where git looks for them.
pub(super) fn guard_move(inodes: &Inodes, place: &Place, kind: FileType) -> Result<()> {
    let path = inodes.path_to(place)?;
    let is_inside = path.iter().any(|name| is_one_of(name, REPOSITORY));
    refuse_if(is_protected(&path) || (is_inside && !kind.is_file()))
}

/// Refuses any change to what is at `place`.
pub(super) fn guard_place(inodes: &Inodes, place: &Place) -> Result<()> {
    refuse_if(is_protected(&inodes.path_to(place)?))
}

/// Refuses any change to `node` if one of its known names is protected.
pub(super) fn guard_node(inodes: &Inodes, node: NodeId) -> Result<()> {
    let places = inodes.get(node)?.places().iter();
    let mut paths = places.filter_map(|place| inodes.path_to(place).ok());
    refuse_if(paths.any(|path| is_protected(&path)))
}

fn is_protected(mut path: &[&[u8]]) -> bool {
    while let [name, rest @ ..] = path {
        if is_one_of(name, REPOSITORY) && is_setting(rest) {
            return true;
        }
        path = rest;
    }
    false
}

/// Judges a path relative to a `.git`. That itself counts, since it could be replaced whole.
fn is_setting(path: &[&[u8]]) -> bool {
    match path {
        [] => true,
        [first, rest @ ..] if is_one_of(first, INNER_REPOSITORIES) => {
            rest.iter().any(|name| is_one_of(name, SETTINGS))
        }
        [first, ..] => is_one_of(first, SETTINGS),
    }
}

fn is_one_of(name: &[u8], names: &[&str]) -> bool {
    names
        .iter()
        .any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
}

fn refuse_if(is_refused: bool) -> Result<()> {
    if is_refused { Err(Errno::PERM) } else { Ok(()) }
}

//! The names that are masked by default, and the format that each name implies.

use crate::Format;

const HIDDEN: &[&str] = &[".ssh", ".aws", ".keiki-keys"];
const GIT_CONFIGS: &[&str] = &["config", "config.worktree"];
/// Words that mark a `.env` file as one to copy and fill in.
const SAMPLES: &[&str] = &["example", "sample", "template", "tmpl", "tpl", "dist"];

pub(crate) fn may_match(name: &[u8]) -> bool {
    is_secret_file(name) || is_any(name, HIDDEN) || is_any(name, GIT_CONFIGS)
}

/// The length of the shortest leading part of `path` that is hidden or masked.
pub(crate) fn first_match(path: &[&[u8]], is_directory: bool) -> Option<usize> {
    let (name, parents) = path.split_last()?;
    let directories = if is_directory { path } else { parents };
    if let Some(index) = directories.iter().position(|name| is_any(name, HIDDEN)) {
        return Some(index + 1);
    }
    (!is_directory && (is_secret_file(name) || is_git_config(path))).then_some(path.len())
}

pub(crate) fn anchors(directory: &[&[u8]]) -> bool {
    holds_git_config(directory) || first_match(directory, true).is_some()
}

/// How to mask the file at `path`, whichever pattern chose it.
pub(crate) fn format(path: &[&[u8]]) -> Format {
    match path.last() {
        Some(name) if is_git_config(path) || is_any(name, &[".gitconfig"]) => Format::GitConfig,
        Some(name) => format_of_name(name).unwrap_or(Format::Opaque),
        None => Format::Opaque,
    }
}

fn is_secret_file(name: &[u8]) -> bool {
    format_of_name(name).is_some() && !is_sample(name)
}

fn format_of_name(name: &[u8]) -> Option<Format> {
    let is_env = |part: &[u8; 4]| is_any(part, &[".env"]);
    let starts_so = (name.split_first_chunk()).is_some_and(|(start, rest)| {
        is_env(start) && !rest.first().is_some_and(u8::is_ascii_alphanumeric)
    });
    if starts_so || name.last_chunk().is_some_and(is_env) || is_any(name, &[".envrc"]) {
        Some(Format::Env)
    } else if is_any(name, &[".npmrc"]) {
        Some(Format::Npmrc)
    } else if is_any(name, &[".pypirc"]) {
        Some(Format::Pypirc)
    } else if is_any(name, &[".netrc", "_netrc"]) {
        Some(Format::Netrc)
    } else if is_any(name, &[".git-credentials"]) {
        Some(Format::GitCredentials)
    } else {
        None
    }
}

/// `.env.example`, `.env.local.example` and `example.env`, but not `.env.example.com`.
fn is_sample(name: &[u8]) -> bool {
    let mut words = name.rsplit(|byte| b".-_".contains(byte));
    let last = words.find(|word| !is_any(word, &["env"]));
    last.is_some_and(|word| is_any(word, SAMPLES))
}

fn is_git_config(path: &[&[u8]]) -> bool {
    path.split_last()
        .is_some_and(|(name, parents)| is_any(name, GIT_CONFIGS) && holds_git_config(parents))
}

/// Whether this is a repository's directory, a submodule's or a worktree's, or could lead to one.
fn holds_git_config(directory: &[&[u8]]) -> bool {
    let mut parts = directory.rsplitn(2, |name| is_any(name, &[".git"]));
    let (Some(inside), Some(_)) = (parts.next(), parts.next()) else {
        return false;
    };
    // A submodule's name may have slashes, but its branch named `config` is no configuration.
    let in_refs = inside
        .array_windows()
        .any(|[refs, kind]| is_any(refs, &["refs"]) && is_any(kind, &["heads", "remotes", "tags"]));
    let nests = |name: &&[u8]| is_any(name, &["modules", "worktrees"]);
    !in_refs && inside.first().is_none_or(nests)
}

fn is_any(name: &[u8], names: &[&str]) -> bool {
    let mut names = names.iter();
    names.any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

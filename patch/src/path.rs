//! Which paths may leave the sandbox, and how they are written.
//!
//! The refusals cover those of `verify_path` in git's `read-cache.c` with both `core.protectNTFS`
//! and `core.protectHFS` set, since one such path makes `git apply` reject the whole patch.

use std::ops::RangeInclusive;

/// Linux's limit on a path or a link's target, without the final NUL.
pub(crate) const PATH_BYTES: usize = 4095;
const NAME_BYTES: usize = 255;

/// The code points that HFS+ skips when it compares names (Apple's Technical Note 1150).
const HFS_SKIPPED: [RangeInclusive<char>; 4] = [
    '\u{200c}'..='\u{200f}',
    '\u{202a}'..='\u{202e}',
    '\u{206a}'..='\u{206f}',
    '\u{feff}'..='\u{feff}',
];

/// A path as git prints it: in quotes and with C escapes, unless it is all plain ASCII.
pub fn quote(path: &[u8]) -> String {
    let mut text = String::with_capacity(path.len());
    for &byte in path {
        match byte {
            0x07 => text.push_str("\\a"),
            0x08 => text.push_str("\\b"),
            b'\t' => text.push_str("\\t"),
            b'\n' => text.push_str("\\n"),
            0x0b => text.push_str("\\v"),
            0x0c => text.push_str("\\f"),
            b'\r' => text.push_str("\\r"),
            b'"' => text.push_str("\\\""),
            b'\\' => text.push_str("\\\\"),
            b' '..=b'~' => text.push(char::from(byte)),
            _ => text.push_str(&format!("\\{byte:03o}")),
        }
    }
    if text.len() == path.len() {
        text
    } else {
        format!("\"{text}\"")
    }
}

pub(crate) fn parts(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// The paths of the directories above `path`, from the top down, without the root.
pub(crate) fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let slashes = path.iter().enumerate().filter(|(_, byte)| **byte == b'/');
    slashes.filter_map(|(end, _)| path.get(..end))
}

pub(crate) fn is_in_git_directory(path: &[u8]) -> bool {
    parts(path).any(|part| part == b".git")
}

/// Why the path cannot be used, if it cannot. `link` says that either tree has a link there.
pub(crate) fn refusal(path: &[u8], link: bool) -> Option<&'static str> {
    if path.contains(&0) || parts(path).any(|part| matches!(part, b"" | b"." | b"..")) {
        Some("it is not a path within the workspace")
    } else if path.len() > PATH_BYTES || parts(path).any(|part| part.len() > NAME_BYTES) {
        Some("its path is too long")
    } else if aliases(path).any(|name| matches!(&*name, b".git" | b"git~1")) {
        Some("it stands for .git on some file systems")
    } else if link && aliases(path).any(|name| is_gitmodules(&name)) {
        Some("git allows no symbolic link as .gitmodules")
    } else {
        None
    }
}

/// The names that the parts of a path stand for on NTFS and HFS+, in lower case.
fn aliases(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let ntfs = path.split(|byte| b"/\\".contains(byte)).map(ntfs_name);
    ntfs.chain(parts(path).map(hfs_name))
}

/// NTFS takes what follows a colon for a stream's name, and drops final dots and spaces.
fn ntfs_name(part: &[u8]) -> Vec<u8> {
    let mut name = part.split(|&byte| byte == b':').next().unwrap_or(part);
    while let [rest @ .., b'.' | b' '] = name {
        name = rest;
    }
    name.to_ascii_lowercase()
}

/// Git ends the name at the first sequence that it does not take for UTF-8.
fn hfs_name(part: &[u8]) -> Vec<u8> {
    let valid = part.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let name: String = valid
        .chars()
        .take_while(|letter| !matches!(letter, '\u{fffe}' | '\u{ffff}'))
        .filter(|letter| !HFS_SKIPPED.iter().any(|range| range.contains(letter)))
        .collect();
    name.to_ascii_lowercase().into_bytes()
}

/// Whether this is `.gitmodules` or one of the eight-letter names that NTFS may give it.
fn is_gitmodules(name: &[u8]) -> bool {
    const HASHED_STEM: &[u8] = b"gi7eba";
    let mut halves = name.splitn(2, |&byte| byte == b'~');
    match (halves.next(), halves.next()) {
        (Some(b"gitmod"), Some([b'1'..=b'4'])) => true,
        (Some(stem), Some([b'1'..=b'9', digits @ ..])) => {
            name.len() == 8
                && HASHED_STEM.starts_with(stem)
                && digits.iter().all(u8::is_ascii_digit)
        }
        _ => name == b".gitmodules",
    }
}

//! Users' files as text, and their text in messages.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Place, Result};
use crate::limits::FILE_BYTES;

/// The characters of a title, or of a quotation in a message.
const SHOWN_CHARS: usize = 72;

/// Reads enough of a file for [`decode`] to tell whether it is too large.
pub(crate) fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?
        .take(FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A user's `file` as text.
pub(crate) fn decode(file: &Path, bytes: &[u8]) -> Result<String> {
    if bytes.len() as u64 > FILE_BYTES {
        let mib = FILE_BYTES >> 20;
        let message = format!("the file is over the limit of {mib} MiB; shorten it");
        return Err(Place::line(file, 1).blame(message));
    }
    keiki_text::decode(bytes).map_err(|it| {
        Place::line(file, it.line).blame("this is not UTF-8 text; save the file as UTF-8")
    })
}

/// The text with nothing that a terminal would obey or hide.
pub(crate) fn escaped(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => out.push(c),
            _ => out.extend(c.escape_debug()),
        }
    }
    out
}

fn shortened(text: &str) -> String {
    let start: String = text.chars().take(SHOWN_CHARS).collect();
    escaped(&start) + if start.len() < text.len() { "..." } else { "" }
}

pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", shortened(text))
}

pub(crate) fn quoted_path(path: &Path) -> String {
    format!("`{}`", escaped(&path.to_string_lossy()))
}

/// One short line that stands for a step.
pub(crate) fn title(verb: &str, rest: &str) -> String {
    let words = [verb].into_iter().chain(rest.split_whitespace());
    shortened(&words.take(SHOWN_CHARS).collect::<Vec<_>>().join(" "))
}

/// The known name that `name` may be a slip for.
pub(crate) fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = shortened(name).to_lowercase();
    let distance = |known: &str| strsim::osa_distance(&name, &known.to_lowercase());
    let best = known.iter().copied().min_by_key(|known| distance(known))?;
    (distance(best) <= (best.len() / 3).max(1)).then_some(best)
}

/// The fix for an unknown name.
pub(crate) fn choose(name: &str, known: &[&str]) -> String {
    match nearest(name, known) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "remove it".into(),
        None => format!("use one of {}", known.join(", ")),
    }
}

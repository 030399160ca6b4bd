//! Reads files, sizes and durations as people write them.

#![forbid(unsafe_code)]

mod units;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

pub use units::{parse_duration, parse_size};

/// The whole of a file or a pipe, unless it has more than `limit` bytes.
pub fn read_bounded(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(limit) as usize + 1);
    if file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit {
        return Ok(bytes);
    }
    let problem = match limit.is_multiple_of(1 << 20) {
        true => format!("it is over {} MiB", limit >> 20),
        false => format!("it is over {limit} bytes"),
    };
    Err(io::Error::new(ErrorKind::FileTooLarge, problem))
}

/// A file that [`decode`] cannot read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is not UTF-8; save the file as UTF-8")]
pub struct NotText {
    /// The first line that is not text, from 1.
    pub line: usize,
}

/// A file as text: UTF-8, or whatever a byte-order mark says, with each line ending in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    // Beside line feeds a lone carriage return is data, as in a `sed` command that removes them.
    let text = text.replace(if text.contains('\n') { "\r\n" } else { "\r" }, "\n");
    let bad = |c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER);
    match text.lines().position(|line| line.contains(bad)) {
        Some(index) => Err(NotText { line: index + 1 }),
        None => Ok(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_from_every_editor_read_alike() {
        let wide = || "\u{feff}é\r\nb\r\n".encode_utf16();
        for bytes in [
            "é\nb\n".into(),
            "é\rb\r".into(),
            "\u{feff}é\r\nb\r\n".into(),
            Vec::from_iter(wide().flat_map(u16::to_le_bytes)),
            Vec::from_iter(wide().flat_map(u16::to_be_bytes)),
        ] {
            assert_eq!(decode(&bytes).unwrap(), "é\nb\n");
        }
    }

    #[test]
    fn a_file_is_read_up_to_its_limit_and_an_endless_one_is_refused() {
        let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"));
        let whole = std::fs::read(path).unwrap();
        let length = whole.len() as u64;
        assert_eq!(read_bounded(path, length).unwrap(), whole);
        let kind = read_bounded(path, length - 1).unwrap_err().kind();
        assert_eq!(kind, ErrorKind::FileTooLarge);
        let error = read_bounded(Path::new("/dev/zero"), 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "it is over 1 MiB");
    }

    #[test]
    fn another_encoding_is_refused_by_its_line() {
        assert_eq!(decode(b"a\nZ\xfcrich"), Err(NotText { line: 2 }));
        assert_eq!(decode(b"a\0\n\0"), Err(NotText { line: 1 }));
    }
}

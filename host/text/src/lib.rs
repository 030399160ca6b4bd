//! Reads files, sizes and durations as people write them.

#![forbid(unsafe_code)]

mod units;

pub use units::{parse_duration, parse_size};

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
    fn another_encoding_is_refused_by_its_line() {
        assert_eq!(decode(b"a\nZ\xfcrich"), Err(NotText { line: 2 }));
        assert_eq!(decode(b"a\0\n\0"), Err(NotText { line: 1 }));
    }
}

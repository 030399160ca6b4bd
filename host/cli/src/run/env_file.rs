//! Reads an `--env-file`: Docker's format, and what people add to it in `.env` files.
//!
//! A value without quotes is the rest of its line, up to a comment. Nothing is expanded.

use std::ffi::OsString;

use anyhow::{Result, anyhow, bail, ensure};

/// A name, and its value unless the caller's own is meant.
type Entry = (OsString, Option<OsString>);

pub(super) fn parse(bytes: &[u8]) -> Result<Vec<Entry>> {
    let text = keiki_text::decode(bytes)?.replace('\r', "\n");
    let mut entries = Vec::new();
    let mut rest = text.trim_start_matches('\u{feff}');
    while !rest.is_empty() {
        let (entry, after) = parse_entry(rest).map_err(|error| {
            let before = text.strip_suffix(rest).unwrap_or_default();
            anyhow!("line {}: {error}", before.matches('\n').count() + 1)
        })?;
        entries.extend(entry);
        rest = after;
    }
    Ok(entries)
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The entry at the start of `text`, if its first line has one, and what follows.
fn parse_entry(text: &str) -> Result<(Option<Entry>, &str)> {
    let (line, next_line) = split_line(text);
    if line.trim().is_empty() || line.trim_start().starts_with('#') {
        return Ok((None, next_line));
    }
    let name = line.split('=').next().unwrap_or_default().trim();
    let exported = name
        .strip_prefix("export")
        .filter(|it| it.starts_with(char::is_whitespace));
    let name = exported.unwrap_or(name).trim_start();
    let allowed = |c: char| c.is_alphanumeric() || "_.-".contains(c);
    ensure!(
        !name.is_empty() && name.chars().all(allowed),
        "expected NAME=VALUE"
    );
    let Some((_, value)) = text.split_once('=').filter(|_| line.contains('=')) else {
        return Ok((Some((name.into(), None)), next_line));
    };
    let start = value.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
    let (value, rest) = match start.chars().next() {
        Some(quote @ ('"' | '\'')) => unquote(start, quote)?,
        _ => (uncomment(split_line(value).0).trim().to_owned(), next_line),
    };
    Ok((Some((name.into(), Some(value.into()))), rest))
}

/// A `#` starts a comment only after a space, so that an address keeps its fragment.
fn uncomment(text: &str) -> &str {
    let mut heads = text.match_indices('#').map(|(at, _)| text.split_at(at).0);
    heads
        .find(|head| head.ends_with(char::is_whitespace))
        .unwrap_or(text)
}

/// Reads a quoted value, which may span lines. In double quotes, `\n`, `\"` and `\\` are escapes.
fn unquote(text: &str, quote: char) -> Result<(String, &str)> {
    let mut characters = text.chars();
    characters.next();
    let mut value = String::new();
    while let Some(character) = characters.next() {
        if character == quote {
            let (trailer, rest) = split_line(characters.as_str());
            let trailer = trailer.trim();
            ensure!(
                trailer.is_empty() || trailer.starts_with('#'),
                "text follows the closing quote"
            );
            return Ok((value, rest));
        }
        match (character, characters.clone().next()) {
            ('\\', Some(escaped @ ('n' | '"' | '\\'))) if quote == '"' => {
                value.push(if escaped == 'n' { '\n' } else { escaped });
                characters.next();
            }
            _ => value.push(character),
        }
    }
    bail!("the quote is never closed")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "# settings\nA=1\nexport B = \"two\\n\\\"lines\\\"\" # why\n\nC='x\ny'\nURL=a=b#c$d  # where\nEMPTY=\nOWN\nCITY=Zürich";

    fn read(bytes: &[u8]) -> Vec<String> {
        let show = |(name, value): Entry| format!("{}={value:?}", name.display());
        parse(bytes).unwrap().into_iter().map(show).collect()
    }

    #[test]
    fn quotes_exports_and_comments_are_understood() {
        let expected = [
            r#"A=Some("1")"#,
            r#"B=Some("two\n\"lines\"")"#,
            r#"C=Some("x\ny")"#,
            r#"URL=Some("a=b#c$d")"#,
            r#"EMPTY=Some("")"#,
            "OWN=None",
            r#"CITY=Some("Zürich")"#,
        ];
        assert_eq!(read(SAMPLE.as_bytes()), expected);
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let windows = format!("\u{feff}{}\r\n", SAMPLE.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(windows.as_bytes()), read(SAMPLE.as_bytes()));
        assert_eq!(read(&utf16), read(SAMPLE.as_bytes()));
    }

    #[test]
    fn a_mistake_is_named_by_its_line_and_never_quoted() {
        for (text, message) in [
            (&b"A=1\nsecret words"[..], "line 2: expected NAME=VALUE"),
            (b"A=1\n\nB=\"open\nC=2", "line 3: the quote is never closed"),
            (b"A='it's'", "line 1: text follows the closing quote"),
            (
                b"A=1\nB=Z\xfcrich",
                "line 2 is not UTF-8; save the file as UTF-8",
            ),
        ] {
            assert_eq!(parse(text).unwrap_err().to_string(), message);
        }
    }
}

//! Keeps the end of what the emulated kernel and QEMU say, to explain a crash.

use std::io::{self, Read, Write};

const KEPT_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 30;

/// Reads `console` to its end, in bounded memory, and returns its last lines, safe to print.
pub(crate) fn last_lines(mut console: impl Read) -> String {
    let mut tail = Tail(Vec::new());
    // However the console ends, what came before is the best account there is.
    let _ = io::copy(&mut console, &mut tail);

    let text = String::from_utf8_lossy(&tail.0);
    // The indented lines are stack frames, which would push the cause out of sight.
    let is_shown = |line: &&str| !line.is_empty() && !line.starts_with(' ');
    let lines: Vec<_> = text.lines().filter(is_shown).collect();
    let shown = lines.iter().skip(lines.len().saturating_sub(SHOWN_LINES));
    shown
        .map(|line| escape(line))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Spells out the characters that a terminal would obey.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

struct Tail(Vec<u8>);

impl Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend(bytes);
        if self.0.len() > 2 * KEPT_BYTES {
            self.0.drain(..self.0.len() - KEPT_BYTES);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_console_is_cut_to_its_end() {
        let console: String = (0..100_000).map(|n| format!("line {n}\r\n")).collect();
        let shown = last_lines(console.as_bytes());
        assert_eq!(shown.lines().count(), SHOWN_LINES);
        assert!(shown.ends_with("line 99998\nline 99999"));
    }

    #[test]
    fn control_characters_cannot_reach_the_terminal() {
        assert_eq!(
            last_lines(&b"\x1b[2Ja\rb\xff\n"[..]),
            "\\u{1b}[2Ja\\rb\u{fffd}"
        );
    }
}

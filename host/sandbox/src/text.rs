//! Showing a guest's text to a person.

use std::fmt::Write;

const QUOTED_LINES: usize = 25;
const PANIC: &[u8] = b"Kernel panic";
const MAX_LINE_CHARS: usize = 1000;

/// One line of untrusted bytes as text that can neither drive a terminal nor start another line.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    let decoded = String::from_utf8_lossy(bytes);
    for character in decoded.chars().take(MAX_LINE_CHARS) {
        match character {
            '\\' | '\'' | '"' | '\t' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    text
}

/// The end of a log, set off as a quotation after `introduction`. An empty log gives nothing.
pub(crate) fn last_lines(introduction: &str, log: &[u8]) -> String {
    let lines = log.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    let mut text = String::new();
    let (earlier, last) = lines.split_at(lines.len().saturating_sub(QUOTED_LINES));
    // A panic's reason comes before a long backtrace.
    let reason = (earlier.iter()).rfind(|line| line.windows(PANIC.len()).any(|it| it == PANIC));
    for line in reason.into_iter().chain(last) {
        if text.is_empty() {
            text = format!("; {introduction}:");
        }
        let _ = write!(text, "\n  | {}", printable(line));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_can_forge_no_line_and_drive_no_terminal() {
        let log = "ok é\r\n\x1b[2Jgone\rkeiki: \u{202e}fine\n\n";
        assert_eq!(
            last_lines("it said", log.as_bytes()),
            "; it said:\n  | ok é\n  | \\u{1b}[2Jgone\\rkeiki: \\u{202e}fine"
        );
        assert_eq!(last_lines("it said", b"\n"), "");
    }
}

//! git's configuration, in the syntax of git-config(1).
//!
//! A value is judged as git would decode it, so quotes and continued lines hide nothing, and is
//! written anew only if it held a secret.

use crate::STAND_IN;
use crate::rewrite::{LINE_ENDS, Rewrite, split_while, unescaped};
use crate::secret::{Care, is_name_char, mask_prose, mask_secret, mask_setting};

const COMMENT_MARKS: [char; 2] = ['#', ';'];
/// Signs that a credential helper is a script which prints its secret.
const INLINE_HELPER_SIGNS: &[&str] = &["password", "echo", "printf", "<<"];

pub(super) fn mask(file: &mut Rewrite) {
    let mut rest = file.text().trim_ascii_start();
    while !rest.is_empty() {
        let parsed = if rest.starts_with('[') {
            mask_header(file, rest)
        } else {
            mask_variable(file, rest)
        };
        let last = parsed.unwrap_or_else(|| {
            let (line, _) = split_while(rest, |c| !LINE_ENDS.contains(&c));
            match line.strip_prefix(COMMENT_MARKS) {
                Some(comment) => file.replace(comment, &mask_prose(comment, Care::Lenient)),
                None => file.mask_line(line),
            }
            line
        });
        rest = file.after(last).trim_ascii_start();
    }
}

/// Reads `[section]` or `[section "subsection"]`, and returns the closing bracket.
fn mask_header<'a>(file: &mut Rewrite<'a>, text: &'a str) -> Option<&'a str> {
    let (_, rest) = split_while(text.strip_prefix('[')?, is_name_char);
    let Some(quoted) = rest.trim_start_matches([' ', '\t']).strip_prefix('"') else {
        return rest.get(..1).filter(|&bracket| bracket == "]");
    };
    let (subsection, rest) = quoted.split_at(unescaped(quoted, '"').next()?);
    let close = rest.get(..2).filter(|&close| close == "\"]")?;
    if subsection.contains(LINE_ENDS) {
        return None;
    }
    // Any other is the name of a branch or a remote, however random it looks.
    if subsection.contains("://") || subsection.contains('@') {
        let name = subsection.replace('\\', "");
        let masked = mask_setting("", &name);
        if masked != name {
            file.replace(subsection, &masked.replace('"', "\\\""));
        }
    }
    Some(close)
}

/// Reads `name` or `name = value`, and returns the last part of it.
fn mask_variable<'a>(file: &mut Rewrite<'a>, text: &'a str) -> Option<&'a str> {
    let (name, rest) = split_while(text, |c| c.is_ascii_alphanumeric() || c == '-');
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        return None;
    }
    let rest = rest.trim_start_matches([' ', '\t']);
    let Some(rest) = rest.strip_prefix('=') else {
        let alone = rest.is_empty() || rest.starts_with(LINE_ENDS);
        let stray = Care::Wary.finds_token(name) || file.follows_masked_line(name);
        return (alone && !stray).then_some(name);
    };
    let (written, value) = decode(rest.trim_start_matches([' ', '\t']));
    match value {
        Some(value) => {
            let masked = mask_value(&name.to_ascii_lowercase(), &value);
            if masked != value {
                file.replace(written, &encode(&masked));
            }
        }
        None => file.replace(written, STAND_IN),
    }
    Some(written)
}

fn mask_value(name: &str, value: &str) -> String {
    match name {
        // These name a public key, a file or a program.
        "signingkey" | "sslkey" | "askpass" if !value.contains("PRIVATE") => value.to_owned(),
        "extraheader" => match value.split_once(": ") {
            Some((header, _)) if header.chars().all(is_name_char) => {
                format!("{header}: {STAND_IN}")
            }
            _ => mask_secret(value),
        },
        "helper" => {
            let inline = INLINE_HELPER_SIGNS.iter().any(|sign| value.contains(sign));
            let is_secret = inline || mask_setting(name, value) != value;
            if is_secret { STAND_IN } else { value }.to_owned()
        }
        _ => mask_setting(name, value),
    }
}

/// The value at the start of `text` as it is written, and as git reads it if git can.
fn decode(text: &str) -> (&str, Option<String>) {
    let (mut value, mut quoted, mut valid) = (String::new(), false, true);
    // The lengths of the text and of the value, less any trailing blanks.
    let (mut written, mut kept) = (0, 0);
    let mut rest = text.chars();
    let (mut after_blank, mut in_comment) = (false, false);
    while let Some(c) = rest.next().filter(|c| !LINE_ENDS.contains(c)) {
        match c {
            _ if in_comment => value.push(c),
            '#' | ';' if !quoted => {
                if after_blank {
                    break;
                }
                // To git this is a comment, but its writer may have meant it as part of a secret.
                in_comment = true;
                value.push(c);
            }
            '"' => quoted = !quoted,
            '\\' => match rest.next() {
                Some('\r') if rest.as_str().starts_with('\n') => _ = rest.next(),
                None | Some('\r' | '\n') => {}
                Some('n') => value.push('\n'),
                Some('t') => value.push('\t'),
                Some('b') => value.push('\x08'),
                Some(c @ ('"' | '\\')) => value.push(c),
                Some(_) => valid = false,
            },
            _ => value.push(c),
        }
        after_blank = !quoted && matches!(c, ' ' | '\t');
        if !after_blank {
            (written, kept) = (text.len() - rest.as_str().len(), value.len());
        }
    }
    value.truncate(kept);
    (
        text.split_at(written).0,
        (valid && !quoted).then_some(value),
    )
}

fn encode(value: &str) -> String {
    let escaped = value.replace('\\', "\\\\").replace('"', "\\\"");
    let escaped = escaped.replace('\n', "\\n");
    if value.contains(COMMENT_MARKS) || value.trim_ascii() != value {
        format!("\"{escaped}\"")
    } else {
        escaped
    }
}

//! `.netrc`: keywords and their values, laid out over lines in any way.

use crate::STAND_IN;
use crate::rewrite::{LINE_ENDS, Rewrite, split_while, unescaped, unquoted};
use crate::secret::{Care, mask_prose};

#[derive(Clone, Copy, PartialEq)]
enum Keyword {
    Default,
    Public,
    Login,
    Secret,
    Macro,
}

impl Keyword {
    fn parse(word: &str) -> Option<Self> {
        Some(match word.to_ascii_lowercase().as_str() {
            "default" => Self::Default,
            "machine" | "port" | "protocol" => Self::Public,
            "login" | "user" => Self::Login,
            "password" | "passwd" | "account" => Self::Secret,
            "macdef" => Self::Macro,
            _ => return None,
        })
    }
}

pub(super) fn mask(file: &mut Rewrite) {
    let mut rest = file.text().trim_ascii_start();
    while !rest.is_empty() {
        let (word, after) = split_while(rest, |c| !c.is_ascii_whitespace());
        let last = match Keyword::parse(word) {
            Some(Keyword::Default) => word,
            Some(Keyword::Macro) => mask_macro(file, word),
            Some(keyword) => mask_value(file, keyword, token(after)),
            None => {
                let line = rest_of_line(rest).trim_ascii_end();
                match line.strip_prefix('#') {
                    Some(comment) => mask_comment(file, comment),
                    None => file.mask_line(line),
                }
                line
            }
        };
        rest = file.after(last).trim_ascii_start();
    }
}

fn rest_of_line(text: &str) -> &str {
    split_while(text, |c| !LINE_ENDS.contains(&c)).0
}

/// The next value: up to a blank that is neither quoted nor escaped.
fn token(text: &str) -> &str {
    let text = text.trim_ascii_start();
    let quote = text.chars().next().filter(|c| matches!(c, '"' | '\''));
    let quoted = quote.map_or(0, |quote| {
        let close = unescaped(text, quote).nth(1);
        close.unwrap_or_else(|| rest_of_line(text).len())
    });
    let mut escaped = false;
    let (tail, _) = split_while(text.split_at(quoted).1, |c| {
        let inside = !c.is_ascii_whitespace() || (escaped && c == ' ');
        escaped = c == '\\' && !escaped;
        inside
    });
    text.split_at(quoted + tail.len()).0
}

/// Returns the value, with any further words that were taken to belong to it.
fn mask_value<'a>(file: &mut Rewrite<'a>, keyword: Keyword, mut value: &'a str) -> &'a str {
    let inside = unquoted(value);
    let is_odd = |c: char| c.is_ascii_whitespace() || "\"'\\".contains(c);
    let is_secret = match keyword {
        Keyword::Secret => true,
        Keyword::Login => inside.contains(LINE_ENDS) || mask_prose(inside, Care::Wary) != inside,
        _ => inside.contains(is_odd) || inside.contains('@'),
    };
    if !is_secret {
        return value;
    }
    // People write a password with spaces and no quotes.
    loop {
        let next = file.after(value).trim_start_matches([' ', '\t']);
        let (word, _) = split_while(next, |c| !c.is_ascii_whitespace());
        if word.is_empty() || word == "#" || Keyword::parse(word).is_some() {
            break;
        }
        value = file.span(value, word);
    }
    let inside = unquoted(value);
    if !inside.is_empty() {
        file.replace(inside, STAND_IN);
    }
    value
}

/// A macro is FTP commands up to an empty line, and may log in. Returns its last line.
fn mask_macro<'a>(file: &mut Rewrite<'a>, keyword: &'a str) -> &'a str {
    let name = rest_of_line(file.after(keyword));
    mask_comment(file, name);
    let mut body = file.lines_after(name).take_while(|line| !line.is_empty());
    let Some(first) = body.next() else {
        return name;
    };
    let body = file.span(first, body.last().unwrap_or(first));
    file.replace(body, STAND_IN);
    body
}

/// An entry that is commented out has nothing but a blank between keyword and secret.
fn mask_comment(file: &mut Rewrite, comment: &str) {
    let mut text = Rewrite::new(comment);
    let mut words = comment.split_ascii_whitespace();
    words.find(|word| Keyword::parse(word.trim_start_matches('#')) == Some(Keyword::Secret));
    if let Some(first) = words.next() {
        text.replace(text.span(first, comment.trim_ascii_end()), STAND_IN);
    }
    file.replace(comment, &mask_prose(&text.finish(), Care::Wary));
}

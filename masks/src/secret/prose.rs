//! Masks the secrets in text that has no format: a comment, or a command in a setting.

use super::names::{is_listed, names_credential};
use super::url::{is_scheme_char, mask_login};
use super::{Care, is_name_char, mask_url, mask_variable};
use crate::STAND_IN;
use crate::rewrite::{QUOTES, Rewrite, unquoted};

/// Words that a secret follows with nothing between.
const HERALDS: &str = "bearer sshpass";
/// How the paths and git references begin that may look random and be none.
const PATH_STARTS: &[&str] = &["/", "./", "../", "~/", "refs/", "+refs/", "origin/"];

/// Masks credentials in URLs, words that look like tokens, and all that follows `password:` or
/// the like. With [`Care::Wary`], any `name=` is treated as a variable's.
pub(crate) fn mask_prose(text: &str, care: Care) -> String {
    let mut prose = Rewrite::new(text);
    for word in text.split_ascii_whitespace() {
        let (lead, url) = split_at_url(word);
        let mut names = lead.split(|c| !is_name_char(c)).filter(|n| !n.is_empty());
        if let Some((name, value)) = names.find_map(|name| labelled(&prose, name, care)) {
            let label = prose.span(word, name);
            if care.finds_token(label) || label.contains('@') {
                prose.replace(prose.span(word, value), STAND_IN);
            } else {
                prose.replace(unquoted(value), &mask_variable(name, unquoted(value)));
            }
            break;
        }
        if url.is_empty() {
            mask_word(&mut prose, word, care);
            continue;
        }
        let masked = mask_url(url, care).filter(|_| !care.finds_token(lead));
        match masked {
            Some(masked) if masked.ends_with(&format!("://{STAND_IN}")) => {
                // What made the URL unreadable may be a space in its password.
                prose.replace(prose.span(url, text.trim_ascii_end()), &masked);
                break;
            }
            Some(masked) => prose.replace(url, &masked),
            None => prose.replace(word, STAND_IN),
        }
    }
    prose.finish()
}

/// What comes before the URL in `word`, and the URL less any closing punctuation.
fn split_at_url(word: &str) -> (&str, &str) {
    let Some((before, _)) = word.split_once("://") else {
        return (word, "");
    };
    let (lead, url) = word.split_at(before.trim_end_matches(is_scheme_char).len());
    (lead, url.trim_end_matches(|c| "\"'`)>,;.".contains(c)))
}

/// `name` and the rest of the text, if what stands between them makes that its value.
fn labelled<'a>(prose: &Rewrite<'a>, name: &'a str, care: Care) -> Option<(&'a str, &'a str)> {
    let after = prose.after(name);
    let next = after.trim_start_matches(QUOTES).trim_ascii_start();
    let is_option = name.starts_with('-') && names_credential(name);
    let value = if let Some(value) = next.strip_prefix('=') {
        // A row of signs underlines a heading.
        let assigns = (care == Care::Wary && !value.starts_with('=')) || names_credential(name);
        assigns.then_some(value)?
    } else if let Some(value) = [":", "is ", "was "]
        .iter()
        .find_map(|s| next.strip_prefix(s))
    {
        // In `git@secrets.example.com:path` the name is a host's.
        let is_host = prose.before(name).ends_with('@') && !value.starts_with(' ');
        (names_credential(name) && !is_host).then_some(value)?
    } else {
        (after.starts_with(' ') && (is_option || is_listed(name, HERALDS))).then_some(after)?
    };
    Some((name, value.trim_ascii())).filter(|(_, value)| !value.is_empty())
}

fn mask_word(prose: &mut Rewrite, word: &str, care: Care) {
    let is_path = care == Care::Lenient && PATH_STARTS.iter().any(|start| word.starts_with(start));
    match word.rsplit_once('@') {
        _ if is_path => {}
        // `git@host:path` and an email address stay, and `user:password@proxy` does not.
        Some((login, place)) if care == Care::Lenient || !care.finds_token(place) => {
            let login = login.trim_start_matches(QUOTES);
            if login.contains(':') || care.finds_token(login) {
                prose.replace(login, &mask_login(login, false));
            }
        }
        _ if care.finds_token(word) => prose.replace(word, STAND_IN),
        _ => {}
    }
}

//! `.pypirc`, as Python's `configparser` reads it: there are no quotes and no comments after a
//! value, and a line that is indented more than its name continues the value.

use crate::STAND_IN;
use crate::rewrite::{LINE_ENDS, Rewrite, split_while};
use crate::secret::{Care, is_name_char, mask_prose, mask_secret, mask_setting};

const COMMENT_MARKS: [char; 2] = ['#', ';'];

pub(super) fn mask(file: &mut Rewrite) {
    let mut lines = file.lines();
    while let Some(line) = lines.next() {
        let text = line.trim_ascii();
        if let Some(comment) = text.strip_prefix(COMMENT_MARKS) {
            file.replace(comment, &mask_prose(comment, Care::Wary));
        } else if let Some((name, first)) = parse(text) {
            let continuation = lines
                .clone()
                .filter(|next| !is_blank_or_comment(next))
                .take_while(|next| indent(next) > indent(line));
            let value = file.span(first, continuation.last().unwrap_or(first));
            let text = value.trim_ascii();
            file.replace(text, &mask_value(name, text));
            lines = file.lines_after(value);
        } else if let Some((_, rest)) = text.strip_prefix('[').and_then(|t| t.split_once(']')) {
            file.replace(rest, &mask_prose(rest, Care::Wary));
        } else if !text.is_empty() {
            file.mask_line(text);
        }
    }
}

fn parse(line: &str) -> Option<(&str, &str)> {
    let (name, rest) = split_while(line, is_name_char);
    let value = rest.trim_ascii_start().strip_prefix(['=', ':'])?;
    // The names that tools read are all plain words, so any other is a piece of a secret.
    let plain = !name.is_empty() && !Care::Wary.finds_token(name) && !value.starts_with('=');
    plain.then_some((name, value))
}

fn is_blank_or_comment(line: &str) -> bool {
    let text = line.trim_ascii();
    text.is_empty() || text.starts_with(COMMENT_MARKS)
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_ascii_start().len()
}

fn mask_value(name: &str, value: &str) -> String {
    match name.to_ascii_lowercase().as_str() {
        "index-servers" => {
            let mut list = Rewrite::new(value);
            for line in list.lines() {
                let is_name = line.trim_ascii().chars().all(is_name_char);
                if !is_name {
                    list.replace(line, &mask_prose(line, Care::Wary));
                }
            }
            list.finish()
        }
        _ if value.contains(LINE_ENDS) => STAND_IN.to_owned(),
        "username" => mask_prose(value, Care::Wary),
        "repository" | "realm" | "ca_cert" | "client_cert" => mask_setting(name, value),
        _ => mask_secret(value),
    }
}

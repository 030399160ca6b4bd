//! `.npmrc`. Most of it is ordinary settings, which must stay for npm to behave the same.

use super::assignments::Dialect;
use crate::STAND_IN;
use crate::rewrite::Rewrite;
use crate::secret::{Care, mask_secret, mask_setting};

pub(super) fn mask(file: &mut Rewrite) {
    let dialect = Dialect {
        comment_marks: &['#', ';'],
        name_punctuation: "_.-@/:[]${}~%",
        backslash_continues: false,
        is_harmless_line: is_section,
        mask_name,
        mask_value,
    };
    dialect.mask(file);
}

fn is_section(line: &str) -> bool {
    let name = line.strip_prefix('[').and_then(|l| l.strip_suffix(']'));
    name.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphabetic()))
}

/// A name such as `//host/path/:_authToken` is a URL, with the same places for a token.
fn mask_name(name: &str) -> String {
    match name.rsplit_once(':') {
        Some((registry, setting)) if registry.starts_with("//") => {
            let url = mask_setting("", &format!("https:{registry}"));
            let registry = url.strip_prefix("https:").unwrap_or(STAND_IN);
            format!("{registry}:{setting}")
        }
        // What was meant as `_authToken: value` has no name that could stay.
        _ if Care::Lenient.finds_token(name) => STAND_IN.to_owned(),
        _ => name.to_owned(),
    }
}

fn mask_value(name: &str, value: &str) -> String {
    let setting = name.rsplit(':').next().unwrap_or(name);
    let is_certificate = value.starts_with("-----BEGIN CERTIFICATE") && !value.contains("PRIVATE");
    match setting.trim_end_matches("[]") {
        "ca" | "cert" if is_certificate => value.to_owned(),
        // npm itself takes a leading underscore to mean private.
        _ if setting.starts_with('_') || Care::Lenient.finds_token(setting) => mask_secret(value),
        setting => mask_setting(setting, value),
    }
}

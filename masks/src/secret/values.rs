//! Masks one value, at three degrees of suspicion.

use super::names::{is_descriptive, is_listed, names_credential, sounds_secret};
use super::url::{mask_url, without_path};
use super::{Care, is_name_char, is_shouted, mask_prose};
use crate::STAND_IN;

const BOOLEANS: &str = "true false yes no on off 0 1 null none";
/// Values that many projects share. Any other word could be somebody's password.
const COMMON_WORDS: &str = "development dev production prod staging test testing local localhost \
    debug info warn warning error trace verbose silent default auto always never enabled disabled \
    require prefer disable public json text utf8 utf-8 utc en http https tls smtp file sync \
    memory redis postgres postgresql mysql sqlite";
const MAX_NUMBER_DIGITS: usize = 5;
const MAX_DESCRIPTION_BYTES: usize = 64;

/// A value that is known to be a credential. It stays only if it holds none.
pub(crate) fn mask_secret(value: &str) -> String {
    let harmless = value.is_empty() || is_listed(value, BOOLEANS) || is_reference(value);
    if harmless { value } else { STAND_IN }.to_owned()
}

/// An environment variable's value. It stays only if it is evidently harmless.
pub(crate) fn mask_variable(name: &str, value: &str) -> String {
    let sounds_secret = sounds_secret(name);
    let mask_one = |url| {
        let url = mask_url(url, Care::Wary)?;
        Some(if sounds_secret {
            without_path(&url)
        } else {
            url
        })
    };
    // Before an `@`, a comma may be part of a password.
    if !value.contains('@')
        && let Some(urls) = value.split(',').map(mask_one).collect::<Option<Vec<_>>>()
    {
        urls.join(",")
    } else {
        mask_one(value).unwrap_or_else(|| mask_word(name, value))
    }
}

/// Like [`mask_variable`], with no exception for URLs.
pub(super) fn mask_word(name: &str, value: &str) -> String {
    let is_number = value.len() <= MAX_NUMBER_DIGITS && value.parse::<f32>().is_ok();
    let is_description = is_descriptive(name)
        && value.len() <= MAX_DESCRIPTION_BYTES
        && value.chars().all(|c| is_name_char(c) || "/~".contains(c))
        && !Care::Wary.finds_token(value);
    if (is_number || is_description || is_listed(value, COMMON_WORDS)) && !sounds_secret(name) {
        value.to_owned()
    } else {
        mask_secret(value)
    }
}

/// A tool's setting. It stays unless its name or its looks give it away.
pub(crate) fn mask_setting(name: &str, value: &str) -> String {
    if names_credential(name) {
        return mask_secret(value);
    }
    mask_url(value, Care::Lenient).unwrap_or_else(|| mask_prose(value, Care::Lenient))
}

/// `${NAME}`, which the tool looks up in its environment.
pub(super) fn is_reference(value: &str) -> bool {
    let name = value.strip_prefix("${").and_then(|v| v.strip_suffix('}'));
    name.is_some_and(|name| is_shouted(name.trim_end_matches('?')))
}

//! Puts secrets in place of their stand-ins.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderValue};

use crate::Grant;
use crate::policy::Value;

/// A header full of stand-ins must not grow into megabytes.
const MAX_SUBSTITUTIONS: usize = 16;

/// Returns the names of the secrets that have gone into the `headers`.
pub(crate) fn substitute(headers: &mut HeaderMap, secrets: &[(&Grant, &Value)]) -> Vec<String> {
    let (mut left, mut used) = (MAX_SUBSTITUTIONS, Vec::new());
    let mut replace = |text: &str| {
        let (mut text, before) = (text.to_owned(), left);
        for (grant, value) in secrets {
            let stand_in = grant.stand_in();
            let count = text.matches(&stand_in).count().min(left);
            used.extend((count > 0).then(|| grant.name().to_owned()));
            (text, left) = (
                text.replacen(&stand_in, value.reveal(), count),
                left - count,
            );
        }
        (left < before).then_some(text)
    };
    for (name, value) in headers.iter_mut() {
        let Ok(text) = str::from_utf8(value.as_bytes()) else {
            continue;
        };
        let new = match login_in(text).filter(|_| name == AUTHORIZATION) {
            Some(login) => {
                replace(&login).map(|it| format!("Basic {}", BASE64_STANDARD.encode(it)))
            }
            None => replace(text),
        };
        if let Some(Ok(mut new)) = new.map(HeaderValue::try_from) {
            // This keeps it out of HTTP/2's compression, whose sizes could betray it.
            new.set_sensitive(true);
            *value = new;
        }
    }
    used
}

fn login_in(header: &str) -> Option<String> {
    let (_, encoded) = header
        .split_once(' ')
        .filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
}

//! Masks the secret parts of a URL, and keeps where it leads if that is certain.

use super::values::{is_reference, mask_word};
use super::{Care, is_name_char};
use crate::STAND_IN;
use crate::rewrite::split_while;

const MAX_PORT_DIGITS: usize = 5;

pub(super) fn is_scheme_char(c: char) -> bool {
    // The colon is for the likes of `jdbc:postgresql://` and `persistent::https://`.
    c.is_ascii_alphanumeric() || "+-.:".contains(c)
}

/// `text` without its credentials, tokens and parameters, if it starts as a URL does.
pub(crate) fn mask_url(text: &str, care: Care) -> Option<String> {
    let (scheme, rest) = text.split_once("://")?;
    if scheme.is_empty() || !scheme.chars().all(is_scheme_char) || care.finds_token(scheme) {
        return None;
    }
    let rest = mask_parts(scheme, rest, care);
    Some(format!(
        "{scheme}://{}",
        rest.as_deref().unwrap_or(STAND_IN)
    ))
}

/// `None` if the parts cannot be told apart, as when a password has an unescaped `/` or `#`.
fn mask_parts(scheme: &str, rest: &str, care: Care) -> Option<String> {
    let (authority, tail) = split_authority(rest);
    let (login, hosts) = match authority.rsplit_once('@') {
        Some((login, hosts)) => (mask_login(login, scheme.contains("ssh")) + "@", hosts),
        None => (String::new(), authority),
    };
    let (path, query) = split_while(tail, |c| c != '?' && c != '#');
    // npm's `/@scope` is the one `@` that is not taken for the end of a password.
    let is_scope = |before: &str| before.ends_with('/') && hosts.contains('.');
    if !path.rsplit('@').skip(1).all(is_scope)
        || query.contains('@')
        || !hosts.split(',').all(|host| is_host(host, care))
        || !hosts
            .split(',')
            .skip(1)
            .all(|host| host.contains(['.', ':']))
    {
        return None;
    }
    let is_odd = |c: char| match care {
        Care::Wary => !is_name_char(c) && !"/~@${}".contains(c),
        Care::Lenient => c == '=' || c == ';' || (c.is_ascii_whitespace() && !hosts.is_empty()),
    };
    let has_token = path.split("%20").any(|part| care.finds_token(part));
    let path = if has_token || path.contains(is_odd) || path.contains("://") {
        &format!("/{STAND_IN}")
    } else {
        path
    };
    Some(format!("{login}{hosts}{path}{}", mask_query(query)))
}

fn split_authority(rest: &str) -> (&str, &str) {
    split_while(rest, |c| !"/?#".contains(c))
}

/// Either half may be the token, except that SSH takes none for a user's name.
pub(super) fn mask_login(login: &str, is_ssh: bool) -> String {
    match login.split_once(':') {
        Some(("", _)) => format!(":{STAND_IN}"),
        Some(_) => format!("{STAND_IN}:{STAND_IN}"),
        None if is_ssh && !Care::Lenient.finds_token(login) => login.to_owned(),
        None => STAND_IN.to_owned(),
    }
}

fn is_host(host: &str, care: Care) -> bool {
    let (name, port) = match host.strip_prefix('[') {
        Some(address) => {
            let (_, rest) = split_while(address, |c| c.is_ascii_hexdigit() || ":.".contains(c));
            ("", rest.strip_prefix(']').unwrap_or(host))
        }
        None => split_while(host, |c| c != ':'),
    };
    let is_port = |port: &str| {
        is_reference(port)
            || (port.len() <= MAX_PORT_DIGITS && port.chars().all(|c| c.is_ascii_digit()))
    };
    let fits = |c: char| is_name_char(c) || !c.is_ascii() || "*${}".contains(c);
    name.chars().all(fits)
        && (care == Care::Lenient || !care.finds_token(name))
        && (port.is_empty() || port.strip_prefix(':').is_some_and(is_port))
}

/// Masks a query or a fragment, given with its `?` or `#`. All from the first parameter that is
/// not harmless goes, since a secret may hold an `&`.
fn mask_query(query: &str) -> String {
    let Some((mark, parameters)) = query.split_at_checked(1) else {
        return String::new();
    };
    let mut masked = mark.to_owned();
    for parameter in parameters.split_inclusive('&') {
        match parameter.split_once('=') {
            Some((name, value))
                if name.chars().all(is_name_char) && !Care::Wary.finds_token(name) =>
            {
                let value = value.strip_suffix('&').unwrap_or(value);
                if mask_word(name, value) != value {
                    return format!("{masked}{name}={STAND_IN}");
                }
                masked.push_str(parameter);
            }
            _ => return masked + STAND_IN,
        }
    }
    masked
}

/// A masked URL with a stand-in for all after its host, as a webhook's needs.
pub(super) fn without_path(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    match split_authority(rest) {
        (_, "" | "/") => url.to_owned(),
        (authority, _) => format!("{scheme}://{authority}/{STAND_IN}"),
    }
}

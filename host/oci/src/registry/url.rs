//! The little that a registry's client needs of URLs. The `url` crate would bring Unicode's tables.

use std::net::IpAddr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

use crate::error::{Error, Result};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// An absolute HTTP or HTTPS address. It has no `Display`, since its query may be a signature
/// that grants access: messages show the [`Url::authority`].
#[derive(Clone)]
pub(crate) struct Url(Uri);

impl Url {
    pub(super) fn parse(text: &str) -> Result<Self> {
        match text.parse::<Uri>() {
            Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => Ok(Self(uri)),
            _ => Err(Error::Invalid(
                "the registry pointed to something that is no HTTP or HTTPS address".into(),
            )),
        }
    }

    /// Resolves a `Location` (RFC 3986, section 5.2). Dot segments are left to the server.
    pub(super) fn join(&self, location: &str) -> Result<Self> {
        let scheme = self.0.scheme_str().unwrap_or_default();
        let origin = format!("{scheme}://{}", self.authority());
        let path = self.0.path();
        let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory);
        let first = location.split(['/', '?']).next().unwrap_or_default();
        Self::parse(&match location.as_bytes() {
            _ if first.contains(':') => location.to_owned(),
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{origin}{location}"),
            [b'?', ..] => format!("{origin}{path}{location}"),
            _ => format!("{origin}{directory}/{location}"),
        })
    }

    pub(super) fn with_query(&self, pairs: &[(&str, &str)]) -> Result<Self> {
        let joint = if self.0.query().is_some() { '&' } else { '?' };
        Self::parse(&format!("{}{joint}{}", self.0, form(pairs)))
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.0
    }

    pub(super) fn is_tls(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    pub(super) fn host(&self) -> String {
        self.0.host().unwrap_or_default().to_ascii_lowercase()
    }

    pub(super) fn port(&self) -> u16 {
        let default = if self.is_tls() { 443 } else { 80 };
        self.0.port_u16().unwrap_or(default)
    }

    /// The host, and the port if it was written.
    pub(super) fn authority(&self) -> String {
        match self.0.port_u16() {
            Some(port) => format!("{}:{port}", self.host()),
            None => self.host(),
        }
    }

    /// The host, if it is a literal address.
    pub(super) fn address(&self) -> Option<IpAddr> {
        self.host().trim_matches(['[', ']']).parse().ok()
    }

    pub(super) fn origin(&self) -> (bool, String, u16) {
        (self.is_tls(), self.host(), self.port())
    }

    pub(super) fn same_origin(&self, other: &Self) -> bool {
        self.origin() == other.origin()
    }
}

pub(super) fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// A query, or the body of a form.
pub(super) fn form(pairs: &[(&str, &str)]) -> String {
    let pair = |(key, value): &(_, &str)| format!("{key}={}", encode(value));
    pairs.iter().map(pair).collect::<Vec<_>>().join("&")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_relative_to_its_request() {
        let base = Url::parse("https://a.example:5000/v2/app/x?old").unwrap();
        for (location, whole) in [
            ("http://b.example/y?s=a:b", "http://b.example/y?s=a:b"),
            ("//b.example/y", "https://b.example/y"),
            ("/y?at=1:2", "https://a.example:5000/y?at=1:2"),
            ("y/sha256:0", "https://a.example:5000/v2/app/y/sha256:0"),
            ("?new=a:b", "https://a.example:5000/v2/app/x?new=a:b"),
        ] {
            assert_eq!(base.join(location).unwrap().uri(), whole);
        }
        assert!(base.join("file:///y").is_err());
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let base = Url::parse("https://a.example/").unwrap();
        let same = |text| base.same_origin(&Url::parse(text).unwrap());
        assert!(same("https://A.example:443/x"));
        assert!(!same("http://a.example:443/"));
        assert!(!same("https://a.example:444/"));
        assert!(!same("https://cdn.a.example/"));
        assert!(!same("https://a.example@b.example/"));
    }
}

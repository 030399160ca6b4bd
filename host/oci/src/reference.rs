//! An image's name in a registry, read as Docker reads it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::digest::Digest;
use crate::error::{Error, Result, shown};

pub(crate) const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";
const MAX_REPOSITORY_CHARS: usize = 255;
const MAX_TAG_CHARS: usize = 128;

/// `[HOST[:PORT]/]REPOSITORY[:TAG][@DIGEST]`. It is displayed with its defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reference {
    pub(crate) registry: String,
    pub(crate) repository: String,
    pub(crate) tag: Option<String>,
    pub(crate) digest: Option<Digest>,
}

impl Reference {
    /// Whether it has a digest, and so always names the same image.
    pub fn is_pinned(&self) -> bool {
        self.digest.is_some()
    }

    /// Its registry's host, and port if it has one: `docker.io` for Docker Hub.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The host and port that serve the registry.
    pub(crate) fn server(&self) -> &str {
        match self.registry.as_str() {
            DOCKER_HUB => DOCKER_HUB_SERVER,
            other => other,
        }
    }

    /// What to ask the registry for. Beside a digest, a tag is only a comment.
    pub(crate) fn version(&self) -> String {
        match &self.digest {
            Some(digest) => digest.to_string(),
            None => self.tag.clone().unwrap_or_default(),
        }
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |problem: &str| {
            Error::Invalid(format!("'{}' is no image's name: {problem}", shown(text)))
        };
        let rest = text.strip_prefix("docker://").unwrap_or(text);
        let (rest, digest) = match rest.split_once('@') {
            // Not repeated, because it looks like USER:PASSWORD@HOST/REPOSITORY.
            Some((_, after)) if after.contains('/') => {
                return Err(Error::Invalid(
                    "an image's name holds no login: use `docker login`".into(),
                ));
            }
            Some((rest, digest)) => (rest, Some(Digest::parse(digest)?)),
            None => (rest, None),
        };
        if rest.contains("://") {
            return Err(wrong("write it as HOST/REPOSITORY:TAG, with no scheme"));
        }
        let (registry, rest) = match rest.split_once('/') {
            Some((first, rest)) if looks_like_host(first) => (canonical_registry(first), rest),
            _ => (DOCKER_HUB.to_owned(), rest),
        };
        let (repository, tag) = match rest.split_once(':') {
            Some((repository, tag)) => (repository, Some(tag)),
            None => (rest, digest.is_none().then_some("latest")),
        };
        if !is_authority(&registry) {
            return Err(wrong(
                "it starts with no valid HOST or HOST:PORT; a path needs oci:, oci-archive: or \
                 docker-archive: before it",
            ));
        }
        if repository.len() > MAX_REPOSITORY_CHARS || !repository.split('/').all(is_component) {
            return Err(wrong(
                "a repository is up to 255 lower-case letters and digits, joined by . _ - or /",
            ));
        }
        if !tag.is_none_or(is_tag) {
            return Err(wrong(
                "a tag is up to 128 letters, digits and _ . -, and starts with neither . nor -",
            ));
        }
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        Ok(Self {
            registry,
            repository: format!("{}{repository}", if is_official { "library/" } else { "" }),
            tag: tag.map(str::to_owned),
            digest,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        if let Some(digest) = &self.digest {
            write!(f, "@{digest}")?;
        }
        Ok(())
    }
}

/// One spelling for each registry.
pub(crate) fn canonical_registry(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | DOCKER_HUB_SERVER => DOCKER_HUB.to_owned(),
        other => other.to_owned(),
    }
}

/// Docker also takes a capital letter for a sign of a host. Here that is an error, since the name
/// is displayed in lower case, and would then be read back as one on Docker Hub.
fn looks_like_host(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':'])
}

fn is_authority(text: &str) -> bool {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port),
        _ => (text, "443"),
    };
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let is_host = match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

fn is_component(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_joint =
        |joint: &str| matches!(joint, "." | "_" | "__") || joint.chars().all(|c| c == '-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_joint)
}

fn is_tag(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= MAX_TAG_CHARS
        && text.starts_with(is_word)
        && text.chars().all(|c| is_word(c) || c == '.' || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Reference {
        text.parse().unwrap()
    }

    #[test]
    fn defaults_are_filled_in_as_docker_does() {
        for (text, full) in [
            ("python", "docker.io/library/python:latest"),
            ("python:3.13-slim", "docker.io/library/python:3.13-slim"),
            ("docker://me/app", "docker.io/me/app:latest"),
            ("index.docker.io/node", "docker.io/library/node:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("Box:5000/a/b__c--d.e:_V1", "box:5000/a/b__c--d.e:_V1"),
            ("[::1]:5000/app", "[::1]:5000/app:latest"),
            ("[::1]/app", "[::1]/app:latest"),
        ] {
            assert_eq!(parse(text).to_string(), full);
            assert_eq!(parse(full), parse(text));
        }
        assert_eq!(parse("python").server(), "registry-1.docker.io");
    }

    #[test]
    fn a_digest_outranks_a_tag() {
        let digest = Digest::of(b"").to_string();
        let both = parse(&format!("a.example/app:1@{digest}"));
        assert_eq!(both.version(), digest);
        let bare = format!("a.example/app@{digest}");
        assert_eq!(parse(&bare).to_string(), bare);
    }

    #[test]
    fn a_wrong_name_says_which_part_is_wrong() {
        for (text, hint) in [
            ("", "a repository is"),
            ("Python", "lower-case"),
            ("Me/app", "lower-case"),
            ("a//b", "a repository is"),
            ("a.example/../b", "a repository is"),
            ("a___b", "a repository is"),
            ("app:", "a tag is"),
            ("app:-1", "a tag is"),
            ("app:1?x", "a tag is"),
            ("app@sha256:abc", "whole sha256"),
            ("box:99999/app", "HOST:PORT"),
            ("./image.tar", "docker-archive:"),
            ("https://a.example/app", "no scheme"),
            ("a\u{1b}[2J", "a\\u{1b}[2J"),
        ] {
            let error = text.parse::<Reference>().unwrap_err().to_string();
            assert!(error.contains(hint), "{text}: {error}");
        }
    }

    #[test]
    fn a_password_in_a_name_is_not_repeated() {
        let error = "me:sesame@a.example/app".parse::<Reference>().unwrap_err();
        assert!(!format!("{error:?}").contains("sesame"));
    }
}

//! Names for content. A digest is checked once, here, and is then safe in a path or a URL.

use std::fmt;

use sha2::{Digest as _, Sha256, Sha512};

use crate::error::{Error, Result, shown};

/// `sha256:` or `sha512:`, and the right number of lower-case hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Digest(String);

impl Digest {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let is_hex = |digits: &str| digits.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
        match text.split_once(':') {
            Some(("sha256", digits)) if digits.len() == 64 && is_hex(digits) => {}
            Some(("sha512", digits)) if digits.len() == 128 && is_hex(digits) => {}
            _ => {
                return Err(Error::Invalid(format!(
                    "'{}' is not a whole sha256 or sha512 digest",
                    shown(text)
                )));
            }
        }
        Ok(Self(text.to_owned()))
    }

    pub(crate) fn of(content: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(content);
        hasher.digest()
    }

    /// A hasher with this digest's algorithm.
    pub(crate) fn hasher(&self) -> Hasher {
        if self.0.starts_with("sha512:") {
            Hasher::Sha512(Sha512::new())
        } else {
            Hasher::default()
        }
    }

    /// Fails unless this names what `hasher` has seen.
    pub(crate) fn verify_hashed(&self, hasher: &Hasher) -> Result<()> {
        match hasher.digest() {
            found if found == *self => Ok(()),
            found => Err(self.mismatch(format!("its content has the digest {found}"))),
        }
    }

    /// Fails unless this names `content`.
    pub(crate) fn verify(&self, content: &[u8]) -> Result<()> {
        let mut hasher = self.hasher();
        hasher.update(content);
        self.verify_hashed(&hasher)
    }

    pub(crate) fn wrong_size(&self, promised: u64) -> Error {
        self.mismatch(format!("its size is not the promised {promised} bytes"))
    }

    fn mismatch(&self, found: String) -> Error {
        let digest = self.to_string();
        Error::Mismatch { digest, found }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A digest in the making.
pub(crate) enum Hasher {
    Sha256(Sha256),
    Sha512(Sha512),
}

impl Default for Hasher {
    fn default() -> Self {
        Self::Sha256(Sha256::new())
    }
}

impl Hasher {
    pub(crate) fn update(&mut self, content: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(content),
            Self::Sha512(hasher) => hasher.update(content),
        }
    }

    /// The digest of everything so far.
    pub(crate) fn digest(&self) -> Digest {
        Digest(match self {
            Self::Sha256(hasher) => format!("sha256:{}", hex::encode(hasher.clone().finalize())),
            Self::Sha512(hasher) => format!("sha512:{}", hex::encode(hasher.clone().finalize())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_checked_with_the_algorithm_that_names_it() {
        let digest =
            Digest::parse(&format!("sha512:{}", hex::encode(Sha512::digest("abc")))).unwrap();
        digest.verify(b"abc").unwrap();
        assert!(digest.verify(b"abd").is_err());
    }
}

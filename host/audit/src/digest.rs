//! What a record keeps of data that may be too large for it.

use serde::{Serialize, Serializer};
use serde_json::json;
use sha2::{Digest as _, Sha256};

/// Even if each byte needs a six-byte escape, several excerpts fit in a record.
const EXCERPT_BYTES: usize = 32 << 10;

/// A stream's size and hash so far, which serialize as `bytes` and `sha256`.
#[derive(Clone, Debug, Default)]
pub struct Digest {
    bytes: u64,
    hasher: Sha256,
}

impl Digest {
    /// Takes the stream's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.hasher.update(bytes);
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let sha256 = hex::encode(self.hasher.clone().finalize());
        json!({ "bytes": self.bytes, "sha256": sha256 }).serialize(serializer)
    }
}

/// A whole text's `bytes` and `sha256`, and its first 32 KiB as `text`.
#[derive(Clone, Debug, Serialize)]
pub struct Excerpt {
    #[serde(flatten)]
    whole: Digest,
    text: String,
}

impl Excerpt {
    /// What is not UTF-8 becomes U+FFFD, though not for the hash.
    pub fn of(text: &[u8]) -> Self {
        let mut whole = Digest::default();
        whole.update(text);
        let text = String::from_utf8_lossy(text.get(..EXCERPT_BYTES).unwrap_or(text)).into();
        Self { whole, text }
    }
}

//! The kinds of file that hold secrets, and how each is rewritten.
//!
//! Each reader follows its format loosely, since the tools disagree and people make mistakes, and
//! masks what it cannot place. Readers only replace spans, so the rest stays as it was written.

mod assignments;
mod credentials;
mod encoding;
mod env;
mod git_config;
mod netrc;
mod npmrc;
mod pypirc;

use serde::{Deserialize, Serialize};

use self::encoding::Encoding;
use crate::rewrite::{MASKED_LINE, Rewrite};

/// The size of the largest file that is masked value by value. A larger one is replaced whole, so
/// a caller need read no more than one byte beyond this.
pub const MAX_FILE_BYTES: usize = 1 << 20;

/// What stands in for every secret. It needs no quoting in any format, or in a URL.
pub const STAND_IN: &str = "masked-by-keiki";

/// A file that has not settled after this many is replaced whole. A well-formed one takes two.
const MAX_READINGS: usize = 4;

/// How a file's secrets are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// Assignments, as dotenv libraries and shells read them.
    Env,
    /// npm's settings.
    Npmrc,
    /// The settings of Python's upload tools.
    Pypirc,
    /// Logins by host, for curl, git and others.
    Netrc,
    /// The URLs that `git credential-store` keeps.
    GitCredentials,
    /// git's configuration.
    GitConfig,
    /// Anything else: the whole content is the secret.
    Opaque,
}

impl Format {
    /// The same file with [`STAND_IN`] for each secret. One with no secret comes back unchanged.
    /// One that is not text, or is over [`MAX_FILE_BYTES`], is replaced whole.
    pub fn mask(self, bytes: &[u8]) -> Vec<u8> {
        let read: fn(&mut Rewrite) = match self {
            _ if bytes.is_empty() => return Vec::new(),
            Self::Opaque => return format!("{STAND_IN}\n").into_bytes(),
            Self::Env => env::mask,
            Self::Npmrc => npmrc::mask,
            Self::Pypirc => pypirc::mask,
            Self::Netrc => netrc::mask,
            Self::GitCredentials => credentials::mask,
            Self::GitConfig => git_config::mask,
        };
        mask_text(bytes, read).unwrap_or_else(|| format!("{MASKED_LINE}\n").into_bytes())
    }
}

/// In a malformed file, masking one part can change how the next is read. So the result is read
/// again until it shows no secret.
fn mask_text(bytes: &[u8], read: fn(&mut Rewrite)) -> Option<Vec<u8>> {
    let fits = |bytes: &[u8]| bytes.len() <= MAX_FILE_BYTES;
    let (encoding, mut text) = fits(bytes).then(|| Encoding::decode(bytes))??;
    for _ in 0..MAX_READINGS {
        let mut file = Rewrite::new(&text);
        read(&mut file);
        let masked = file.finish();
        let bytes = Some(encoding.encode(&masked)).filter(|bytes| fits(bytes))?;
        if masked == text {
            return Some(bytes);
        }
        text = masked;
    }
    None
}

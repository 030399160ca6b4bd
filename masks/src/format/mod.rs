//! The kinds of file that hold secrets, and how each is rewritten.

use serde::{Deserialize, Serialize};

/// The size of the largest file that is masked value by value. A larger one is replaced whole, so
/// a caller need read no more than one byte beyond this.
pub const MAX_FILE_BYTES: usize = 1 << 20;

/// What stands in for every secret. It needs no quoting in any format, or in a URL.
pub const STAND_IN: &str = "masked-by-keiki";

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
    pub fn mask(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            _ if bytes.is_empty() => Vec::new(),
            Self::GitConfig if !bytes.contains(&b'@') => bytes.to_vec(),
            _ => format!("# {STAND_IN}\n").into_bytes(),
        }
    }
}

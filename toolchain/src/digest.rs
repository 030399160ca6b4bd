//! Names for content.

use std::fs::File;
use std::io;
use std::path::Path;

use digest_io::IoWrapper;
use sha2::{Digest, Sha256};

use crate::{Error, IoContext};

/// 64 bits: enough to tell one user's builds apart, and short enough for a directory's name.
const FINGERPRINT_DIGITS: usize = 16;

/// A short hexadecimal name for a build's inputs.
pub fn fingerprint<'a>(inputs: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = Sha256::new();
    for input in inputs {
        hasher.update(input.len().to_le_bytes());
        hasher.update(input);
    }
    let mut digits = hex::encode(hasher.finalize());
    digits.truncate(FINGERPRINT_DIGITS);
    digits
}

/// The SHA-256 of a file, in hexadecimal.
pub fn sha256_file(path: &Path) -> Result<String, Error> {
    let mut hasher = IoWrapper(Sha256::new());
    File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut hasher))
        .cannot("read", path)?;
    Ok(hex::encode(hasher.0.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_text_between_inputs_changes_the_fingerprint() {
        assert_eq!(fingerprint(["ab", "c"]), fingerprint(["ab", "c"]));
        assert_ne!(fingerprint(["ab", "c"]), fingerprint(["a", "bc"]));
    }
}

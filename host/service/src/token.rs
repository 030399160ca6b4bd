//! Names that nobody can guess.

use sha2::{Digest, Sha256};
use std::io;

use rustix::rand::{GetRandomFlags, getrandom};
use subtle::ConstantTimeEq;

/// So many random bytes, in hexadecimal.
pub(crate) fn random<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    // Up to 256 bytes always come whole.
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(hex(&bytes))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits
        .filter_map(|it| char::from_digit(it.into(), 16))
        .collect()
}

/// Takes as long wherever they differ.
pub(crate) fn is_same(given: &str, own: &str) -> bool {
    given.as_bytes().ct_eq(own.as_bytes()).into()
}

/// Opens a guest's own ports, and must not open more.
pub(crate) fn for_traffic(access_token: &str) -> String {
    hex(&Sha256::digest(format!("traffic {access_token}")))
}

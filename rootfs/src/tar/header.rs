//! The block that starts each entry of an archive.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, Result};

pub(super) const BLOCK_BYTES: usize = 512;
pub(super) const BLOCK: u64 = BLOCK_BYTES as u64;
pub(super) const USTAR: [u8; 8] = *b"ustar\x0000";

/// The values of [`Header::kind`].
pub(super) mod kind {
    pub(in crate::tar) const OLD_FILE: u8 = 0;
    pub(in crate::tar) const FILE: u8 = b'0';
    pub(in crate::tar) const HARD_LINK: u8 = b'1';
    pub(in crate::tar) const SYMLINK: u8 = b'2';
    pub(in crate::tar) const CHARACTER: u8 = b'3';
    pub(in crate::tar) const BLOCK: u8 = b'4';
    pub(in crate::tar) const DIRECTORY: u8 = b'5';
    pub(in crate::tar) const FIFO: u8 = b'6';
    pub(in crate::tar) const CONTIGUOUS: u8 = b'7';
    pub(in crate::tar) const PAX: u8 = b'x';
    pub(in crate::tar) const PAX_GLOBAL: u8 = b'g';
    pub(in crate::tar) const LONG_NAME: u8 = b'L';
    pub(in crate::tar) const LONG_LINK: u8 = b'K';
    pub(in crate::tar) const SPARSE: u8 = b'S';
    pub(in crate::tar) const LABEL: u8 = b'V';
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) name: [u8; 100],
    pub(super) mode: [u8; 8],
    pub(super) uid: [u8; 8],
    pub(super) gid: [u8; 8],
    pub(super) size: [u8; 12],
    pub(super) mtime: [u8; 12],
    pub(super) checksum: [u8; 8],
    pub(super) kind: u8,
    pub(super) link: [u8; 100],
    pub(super) magic: [u8; 8],
    owner_names: [u8; 64],
    pub(super) major: [u8; 8],
    pub(super) minor: [u8; 8],
    /// ustar has the start of a long name here, and GNU a sparse file's map.
    pub(super) rest: [u8; 167],
}

impl Header {
    /// The sum of its bytes, with spaces in place of the checksum.
    pub(super) fn sum(&self, value: fn(u8) -> i64) -> i64 {
        let sum = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i64>();
        sum(self.as_bytes()) - sum(&self.checksum) + sum(&[b' '; 8])
    }

    pub(super) fn is_sound(&self) -> bool {
        // Some old programs summed signed bytes.
        number::<i64>(&self.checksum)
            .is_ok_and(|it| it == self.sum(i64::from) || it == self.sum(|byte| (byte as i8).into()))
    }

    pub(super) fn path(&self) -> Vec<u8> {
        match text(self.rest.split_at(155).0) {
            prefix @ [_, ..] if self.magic.starts_with(b"ustar\0") => {
                [prefix, b"/", text(&self.name)].concat()
            }
            _ => text(&self.name).to_vec(),
        }
    }
}

/// A field up to its first NUL.
pub(super) fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A field in octal, or in GNU's two's complement if its top bit is set.
pub(super) fn number<T: TryFrom<i128>>(field: &[u8]) -> Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let signed = i128::from((first << 1) as i8 >> 1);
            Some((rest.iter()).fold(signed, |sum, &byte| sum << 8 | i128::from(byte)))
        }
        _ => text(field).trim_ascii().iter().try_fold(0, |sum, &digit| {
            Some(sum * 8 + i128::from(char::from(digit).to_digit(8)?))
        }),
    };
    (value.and_then(|value| value.try_into().ok()))
        .ok_or_else(|| Error::malformed("a number in a header is garbled or out of range"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_octal_or_twos_complement() {
        assert_eq!(number::<u32>(b"  644 \0\0").unwrap(), 0o644);
        assert_eq!(number::<u32>(&[0; 8]).unwrap(), 0);
        assert_eq!(number::<u64>(b"\x80\0\0\x01\0\0\0\0").unwrap(), 1 << 32);
        assert_eq!(number::<i64>(&[0xff; 12]).unwrap(), -1);
        assert!(number::<u64>(&[0xff; 12]).is_err());
        assert!(number::<u64>(b"\x80\x01\0\0\0\0\0\0\0\0\0\0").is_err());
        assert!(number::<u32>(b"0000008\0").is_err());
    }
}

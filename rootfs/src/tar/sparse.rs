//! The maps of sparse files, in the forms that the GNU tar manual's "Sparse Formats" describes.
//!
//! A map is offsets and lengths in turn. The archive holds only the stretches that it lists.

use super::header::{BLOCK, BLOCK_BYTES, Header, number};
use super::pax::decimal;
use super::read::Input;
use crate::limits::{SPARSE_EXTENTS, within};
use crate::{Error, Result};

const NUMBER_BYTES: usize = 12;
/// The most digits in a 64-bit number.
const DECIMAL_DIGITS: usize = 20;

fn garbled() -> Error {
    Error::malformed("a sparse file's map is garbled")
}

fn check_length(extents: u64) -> Result<()> {
    within("a sparse file", extents, SPARSE_EXTENTS as u64, "extents")
}

/// Reads the map that starts in an old GNU header and goes on in the blocks after it. Returns the
/// file's size too.
pub(super) fn read_old(header: &Header, input: &mut Input<'_>) -> Result<(Vec<u64>, u64)> {
    let mut map = Vec::new();
    // Returns whether another block follows.
    let mut take = |bytes: &[u8], extents: usize| {
        let (numbers, after) = bytes.split_at(2 * extents * NUMBER_BYTES);
        let before = map.len();
        for field in numbers.chunks(NUMBER_BYTES) {
            if field.first() != Some(&0) {
                map.push(number(field)?);
            }
        }
        check_length(map.len() as u64 / 2)?;
        match after.first() {
            Some(0) => Ok(false),
            _ if map.len() == before => Err(garbled()),
            _ => Ok(true),
        }
    };
    // Two times, an offset and five unused bytes come first.
    let rest = header.rest.split_at(41).1;
    let size = number(rest.split_at(97).1.split_at(NUMBER_BYTES).0)?;
    let mut goes_on = take(rest, 4)?;
    while goes_on {
        let mut block = [0; BLOCK_BYTES];
        input.fill(&mut block)?;
        goes_on = take(&block, 21)?;
    }
    Ok((map, size))
}

/// Reads the map that precedes the data in version 1.0: a count and then the numbers, a line each,
/// in whole blocks. Those are taken off `stored`.
pub(super) fn read_from_data(input: &mut Input<'_>, stored: &mut u64) -> Result<Vec<u64>> {
    let (mut map, mut count, mut digits) = (Vec::new(), None, Vec::new());
    loop {
        let mut block = [0; BLOCK_BYTES];
        *stored = stored.checked_sub(BLOCK).ok_or_else(garbled)?;
        input.fill(&mut block)?;
        for byte in block {
            match byte {
                b'\n' if count.is_none() => {
                    let extents = decimal(&std::mem::take(&mut digits))?;
                    check_length(extents)?;
                    count = Some(2 * extents as usize);
                }
                b'\n' => map.push(decimal(&std::mem::take(&mut digits))?),
                _ if digits.len() < DECIMAL_DIGITS => digits.push(byte),
                _ => return Err(garbled()),
            }
            if count == Some(map.len()) {
                return Ok(map);
            }
        }
    }
}

/// The extents of `map`, if they are in order, lie within `size` and come to `stored` bytes.
pub(super) fn extents(map: &[u64], size: u64, stored: u64) -> Result<&[[u64; 2]]> {
    let (extents, []) = map.as_chunks() else {
        return Err(garbled());
    };
    check_length(extents.len() as u64)?;
    let (mut end, mut total) = (0, 0);
    for &[offset, length] in extents {
        let next = offset.checked_add(length);
        end = (next.filter(|&next| offset >= end && next <= size)).ok_or_else(garbled)?;
        total += length;
    }
    (total == stored).then_some(extents).ok_or_else(garbled)
}

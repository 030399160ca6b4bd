//! Git's binary hunks: a whole file, deflated, in lines of base 85.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::Output;
use crate::blob::{Blob, Reader};
use crate::{Error, Side};

const LINE_BYTES: usize = 52;
const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// Writes one version of the current file. A missing one is written as empty.
pub(super) fn literal(
    reader: &mut Reader,
    output: &mut Output,
    side: Side,
    blob: Option<&Blob>,
) -> Result<(), Error> {
    output.put(format!("literal {}\n", blob.map_or(0, |blob| blob.size)))?;
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    if let Some(blob) = blob {
        reader.stream(side, output.path, blob, &mut |chunk| {
            deflater.write_all(chunk).map_err(Error::Output)?;
            let deflated = deflater.get_mut();
            let whole_lines = deflated.len() - deflated.len() % LINE_BYTES;
            output.put(encode(deflated.drain(..whole_lines).as_slice()))
        })?;
    }
    output.put(encode(&deflater.finish().map_err(Error::Output)?))?;
    output.put("\n")
}

/// Each line is a letter for its length, then five digits for every four bytes.
fn encode(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(bytes.len() / 3 * 4);
    for line in bytes.chunks(LINE_BYTES) {
        text.push(match line.len() as u8 {
            length @ ..=26 => b'A' + length - 1,
            length => b'a' + length - 27,
        });
        for group in line.chunks(4) {
            let value = u32::from_be_bytes([0, 1, 2, 3].map(|at| *group.get(at).unwrap_or(&0)));
            for place in [4, 3, 2, 1, 0] {
                text.extend(DIGITS.get((value / 85u32.pow(place) % 85) as usize));
            }
        }
        text.push(b'\n');
    }
    text
}

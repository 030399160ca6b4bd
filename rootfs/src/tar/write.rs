//! Writes a layer as a ustar archive, with PAX records for what does not fit.

use std::io::{BufWriter, Write};

use keiki_toolchain::Job;
use zerocopy::{FromZeros, IntoBytes};

use super::header::{BLOCK, BLOCK_BYTES, Header, USTAR, kind};
use super::{OPAQUE, WHITEOUT, pax};
use crate::entry::{Attributes, Change, Content, Device, Entry, join, split};
use crate::layer::Layer;
use crate::piece::CHUNK_BYTES;
use crate::{Error, LayerId, Result, Store};

impl Store {
    /// Writes `layer` as an uncompressed OCI layer. The bytes are always the same, and importing
    /// them gives the same id.
    pub fn export(&self, layer: &LayerId, out: &mut dyn Write, job: &Job<'_>) -> Result<()> {
        let layer = Layer::open(self, layer)?;
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, out);
        let mut write = |bytes: &[u8]| out.write_all(bytes).map_err(Error::Write);
        for entry in layer.entries()? {
            job.check()?;
            write(&headers(&entry))?;
            if let Change::Add(_, Content::File { offset, size }) = entry.change {
                layer.data.stream(offset, size, job, |done, chunk| {
                    job.count("exporting a layer", offset + done, layer.data.seal.bytes);
                    write(chunk)
                })?;
                write(padding(size))?;
            }
        }
        write(&[0; 2 * BLOCK_BYTES])?;
        out.flush().map_err(Error::Write)
    }
}

fn padding(size: u64) -> &'static [u8] {
    ([0; BLOCK_BYTES].split_at((size.wrapping_neg() % BLOCK) as usize)).0
}

/// All that precedes an entry's contents.
fn headers(Entry { path, change }: &Entry) -> Vec<u8> {
    let (mut name, mut link, mut size, mut device) = (path.clone(), &[][..], 0, Device::default());
    let none = Attributes::default();
    let (attributes, kind) = match change {
        Change::Add(attributes, content) => {
            let kind = match content {
                Content::File { size: bytes, .. } => {
                    size = *bytes;
                    kind::FILE
                }
                Content::Directory => {
                    name.extend_from_slice(if path.is_empty() { b"./" } else { b"/" });
                    kind::DIRECTORY
                }
                Content::Symlink(target) => {
                    link = target;
                    kind::SYMLINK
                }
                Content::Character(number) => {
                    device = *number;
                    kind::CHARACTER
                }
                Content::Block(number) => {
                    device = *number;
                    kind::BLOCK
                }
                Content::Fifo => kind::FIFO,
            };
            (attributes, kind)
        }
        Change::HardLink(attributes, target) => {
            link = target;
            (attributes, kind::HARD_LINK)
        }
        Change::Whiteout => {
            let (directory, deleted) = split(path);
            name = join(directory, &[WHITEOUT, deleted].concat());
            (&none, kind::FILE)
        }
        Change::Opaque => {
            name = join(path, OPAQUE);
            (&none, kind::FILE)
        }
    };

    let mut header = Header::new_zeroed();
    let mut records = Vec::new();
    for (key, field, text) in [
        ("path", &mut header.name, &*name),
        ("linkpath", &mut header.link, link),
    ] {
        if !put(field, text) {
            records.extend(pax::record(key.as_bytes(), text));
        }
    }
    for (key, field, value) in [
        ("size", &mut header.size[..], size),
        ("uid", &mut header.uid, attributes.uid.into()),
        ("gid", &mut header.gid, attributes.gid.into()),
    ] {
        if !put_octal(field, value) {
            records.extend(pax::record(key.as_bytes(), value.to_string().as_bytes()));
        }
    }
    let mtime = attributes.mtime;
    if !put_octal(&mut header.mtime, mtime.seconds as u64) || mtime.nanoseconds > 0 {
        records.extend(pax::record(b"mtime", pax::format_time(mtime).as_bytes()));
    }
    for (name, value) in &attributes.xattrs {
        records.extend(pax::record(&pax::xattr_key(name), value));
    }
    put_octal(&mut header.mode, attributes.mode.into());
    put_octal(&mut header.major, device.major.into());
    put_octal(&mut header.minor, device.minor.into());
    [extension(&records), seal(header, kind)].concat()
}

fn extension(records: &[u8]) -> Vec<u8> {
    if records.is_empty() {
        return Vec::new();
    }
    let (mut header, size) = (Header::new_zeroed(), records.len() as u64);
    put(&mut header.name, b"PaxHeader");
    put_octal(&mut header.size, size);
    [&seal(header, kind::PAX), records, padding(size)].concat()
}

fn seal(mut header: Header, kind: u8) -> Vec<u8> {
    (header.kind, header.magic) = (kind, USTAR);
    let checksum = format!("{:06o}\0 ", header.sum(i64::from));
    put(&mut header.checksum, checksum.as_bytes());
    header.as_bytes().to_vec()
}

/// Writes as much of `text` as fits, and returns whether all did.
fn put(field: &mut [u8], text: &[u8]) -> bool {
    field
        .iter_mut()
        .zip(text)
        .for_each(|(to, from)| *to = *from);
    text.len() <= field.len()
}

/// Writes `value`, or zero if it does not fit, and returns whether it did.
fn put_octal(field: &mut [u8], value: u64) -> bool {
    let digits = field.len() - 1;
    let fits = value >> (3 * digits) == 0;
    let value = if fits { value } else { 0 };
    put(field, format!("{value:0digits$o}").as_bytes());
    fits
}

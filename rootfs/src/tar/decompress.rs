//! Undoes an archive's compression, which is told by its first bytes.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use keiki_toolchain::Job;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use zerocopy::FromBytes;

use super::header::{BLOCK, Header};
use super::read::decoding;
use crate::limits::{TRAILING_BYTES, WINDOW_BYTES, within};
use crate::{Error, Limits, Result};

const BUFFER_BYTES: usize = 64 << 10;
/// What headers and padding add to an entry, generously.
const ENTRY_BYTES: u64 = 8 * BLOCK;
/// What xz's decoder needs beside its window.
const XZ_STATE_KIB: u32 = 1024;

/// Has `unpack` read the plain archive in `input`, and then reads `input` to its end.
pub(super) fn with_plain(
    input: &mut dyn Read,
    limits: Limits,
    job: &Job<'_>,
    unpack: impl FnOnce(&mut dyn Read) -> Result<()>,
) -> Result<()> {
    let headers = limits.entries.saturating_mul(ENTRY_BYTES);
    let mut source = Source {
        input,
        job,
        bytes: 0,
        limit: (limits.bytes.saturating_add(headers)).saturating_add(TRAILING_BYTES),
        has_ended: false,
        failure: None,
    };
    let result = decode(&mut source, unpack);
    source.failure.map_or(result, Err)
}

fn decode(source: &mut Source<'_>, unpack: impl FnOnce(&mut dyn Read) -> Result<()>) -> Result<()> {
    let mut start = Vec::new();
    (source.take(BLOCK).read_to_end(&mut start)).map_err(decoding)?;
    let mut raw = BufReader::with_capacity(BUFFER_BYTES, start.as_slice().chain(source));
    let plain: Box<dyn Read + '_> = match *start {
        // A plain archive starts with a name, which could look like any of the others.
        _ if Header::ref_from_bytes(&start).is_ok_and(Header::is_sound) => Box::new(&mut raw),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(&mut raw)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd::new(&mut raw))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            let kib = (WINDOW_BYTES >> 10) + XZ_STATE_KIB;
            Box::new(lzma_rust2::XzReader::new_mem_limit(&mut raw, true, kib))
        }
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(&mut raw)),
        _ => Box::new(&mut raw),
    };
    unpack(&mut BufReader::with_capacity(BUFFER_BYTES, plain))?;
    io::copy(&mut raw, &mut io::sink()).map_err(decoding)?;
    Ok(())
}

/// The caller's reader. A decoder may read for ever and yield nothing, so the job and a limit are
/// checked here; and a decoder may reword an error, so the real one is kept here.
struct Source<'a> {
    input: &'a mut dyn Read,
    job: &'a Job<'a>,
    bytes: u64,
    limit: u64,
    has_ended: bool,
    failure: Option<Error>,
}

impl Source<'_> {
    fn read_checked(&mut self, buffer: &mut [u8]) -> Result<usize> {
        while !self.has_ended && !buffer.is_empty() {
            self.job.check()?;
            let bytes = match self.input.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                read => read.map_err(Error::Read)?,
            };
            self.has_ended = bytes == 0;
            self.bytes += bytes as u64;
            return within("the archive", self.bytes, self.limit, "bytes").map(|()| bytes);
        }
        Ok(0)
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            match self.read_checked(buffer) {
                Ok(bytes) => return Ok(bytes),
                Err(error) => self.failure = Some(error),
            }
        }
        Err(ErrorKind::Other.into())
    }
}

/// A stream of any number of frames (RFC 8878, section 3). ruzstd's own reader stops after one.
struct Zstd<R> {
    raw: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn new(raw: R) -> Self {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(WINDOW_BYTES.into());
        Self { raw, frame }
    }

    fn failure(&mut self, error: FrameDecoderError) -> io::Error {
        match self.raw.fill_buf() {
            Ok([]) => ErrorKind::UnexpectedEof.into(),
            _ => io::Error::other(error),
        }
    }

    fn start_frame(&mut self) -> io::Result<()> {
        use FrameDecoderError::ReadFrameHeaderError as InHeader;
        match self.frame.reset(&mut self.raw) {
            Err(InHeader(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                let mut skipped = (&mut self.raw).take(length.into());
                io::copy(&mut skipped, &mut io::sink())?;
                match skipped.limit() {
                    0 => Ok(()),
                    _ => Err(ErrorKind::UnexpectedEof.into()),
                }
            }
            started => started.map_err(|error| self.failure(error)),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one = BlockDecodingStrategy::UptoBlocks(1);
                let decoded = self.frame.decode_blocks(&mut self.raw, one);
                decoded.map_err(|error| self.failure(error))?;
                continue;
            }
            let stated = self.frame.get_checksum_from_data();
            if stated.is_some() && stated != self.frame.get_calculated_checksum() {
                return Err(io::Error::other("a zstd frame has the wrong checksum"));
            }
            if self.raw.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.start_frame()?;
        }
        self.frame.read(buffer)
    }
}

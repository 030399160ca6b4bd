//! Reading a request's arguments and writing its reply, within the bounds of each.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{InHeader, OutHeader};
use crate::data::{Piece, Source};
use crate::name::Name;
use crate::transport::{Reply, Request};

/// Room for the longest strings that a request can rightly end with: a name and a link's target.
const MAX_STRING_BYTES: usize = Name::MAX_BYTES + 1 + libc::PATH_MAX as usize;
/// What the holes in a packed file are read from.
static ZEROS: [u8; 4096] = [0; 4096];

/// What follows a request's header.
pub(super) struct Arguments<'a> {
    request: &'a mut dyn Request,
    remaining: usize,
}

impl<'a> Arguments<'a> {
    /// Reads the header. If that misstates the request's length, there are no arguments.
    pub(super) fn after_header(request: &'a mut dyn Request) -> Result<(InHeader, Self)> {
        let remaining = request.remaining();
        let mut arguments = Self { request, remaining };
        let header: InHeader = arguments.fixed()?;
        let stated = (header.len as usize).checked_sub(size_of::<InHeader>());
        arguments.remaining = stated.filter(|&it| it <= arguments.remaining).unwrap_or(0);
        Ok((header, arguments))
    }

    pub(super) fn fixed<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        self.claim(size_of::<T>())?;
        let mut value = T::new_zeroed();
        self.request
            .read_exact(value.as_mut_bytes())
            .map_err(|_| Errno::INVAL)?;
        Ok(value)
    }

    /// The name that makes up the rest of the request.
    pub(super) fn name(&mut self) -> Result<Name> {
        Name::new(&self.strings()?)
    }

    /// The name and the further string that make up the rest of the request.
    pub(super) fn name_and_string(&mut self) -> Result<(Name, Vec<u8>)> {
        let bytes = self.strings()?;
        let mut strings = bytes.split(|&byte| byte == 0);
        match (strings.next(), strings.next(), strings.next()) {
            (Some(name), Some(string), None) => Ok((Name::new(name)?, string.to_vec())),
            _ => Err(Errno::INVAL),
        }
    }

    /// The string and the `len` bytes after it that make up the rest of the request.
    pub(super) fn string_and_bytes(&mut self, len: usize) -> Result<(Vec<u8>, Vec<u8>)> {
        self.claim(len)?;
        let (string, mut bytes) = (self.strings()?, vec![0; len]);
        self.request
            .read_exact(&mut bytes)
            .map_err(|_| Errno::INVAL)?;
        Ok((string, bytes))
    }

    /// Writes the next `len` bytes to `file`. The count is short only if the host's was.
    pub(super) fn write_to(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> Result<usize> {
        let mut done = 0;
        while done < len {
            match self
                .request
                .write_to_file(file, offset + done as u64, len - done)
            {
                Ok(0) => break,
                Ok(written) => done += written,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) if done > 0 => break,
                Err(error) => return Err(errno_of(&error)),
            }
        }
        Ok(done)
    }

    /// Sets the next `len` bytes aside, if the request has that many.
    pub(super) fn claim(&mut self, len: usize) -> Result<()> {
        self.remaining = self.remaining.checked_sub(len).ok_or(Errno::INVAL)?;
        Ok(())
    }

    /// The rest of the request, less the NUL that must end it.
    pub(super) fn strings(&mut self) -> Result<Vec<u8>> {
        if self.remaining > MAX_STRING_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        let mut bytes = vec![0; std::mem::take(&mut self.remaining)];
        self.request
            .read_exact(&mut bytes)
            .map_err(|_| Errno::INVAL)?;
        match bytes.pop() {
            Some(0) => Ok(bytes),
            _ => Err(Errno::INVAL),
        }
    }
}

/// A reply in the making. Its header is written last, when the length is known.
pub(super) struct Answer<'a> {
    reply: &'a mut dyn Reply,
    len: usize,
}

impl<'a> Answer<'a> {
    pub(super) fn new(reply: &'a mut dyn Reply) -> Self {
        let len = size_of::<OutHeader>();
        Self { reply, len }
    }

    /// How many more bytes fit.
    pub(super) fn room(&self) -> usize {
        self.reply.capacity().saturating_sub(self.len)
    }

    pub(super) fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<()> {
        let bytes = value.as_bytes();
        // Not by `room`, which is also zero if the header does not fit.
        if self.len + bytes.len() > self.reply.capacity() {
            return Err(Errno::INVAL);
        }
        self.reply
            .write_at(self.len, bytes)
            .map_err(|error| errno_of(&error))?;
        self.len += bytes.len();
        Ok(())
    }

    /// Adds `len` bytes of `source`, or fewer if it ends: that is what the guest takes a short
    /// read to mean.
    pub(super) fn read_from(&mut self, source: &Source, offset: u64, len: usize) -> Result<()> {
        if len > self.room() {
            return Err(Errno::INVAL);
        }
        let (start, end) = (self.len, self.len + len);
        while self.len < end {
            let at_most = |available: u64| available.min((end - self.len) as u64) as usize;
            match source.piece(offset + (self.len - start) as u64) {
                Piece::File {
                    file,
                    position,
                    len,
                } => {
                    let len = at_most(len);
                    match self.reply.read_from_file(self.len, file, position, len) {
                        Ok(0) => break,
                        Ok(read) => self.len += read,
                        Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                        Err(error) => return Err(errno_of(&error)),
                    }
                }
                Piece::Zeros(len) => self.put(ZEROS.get(..at_most(len)).unwrap_or(&ZEROS))?,
                Piece::Bytes(bytes) => self.put(bytes.get(..end - self.len).unwrap_or(bytes))?,
                Piece::End => break,
            }
        }
        Ok(())
    }

    /// Writes the header, and returns the reply's length, or zero if not even the header fits.
    pub(super) fn finish(self, unique: u64, outcome: Result<()>) -> usize {
        let (len, error) = match outcome {
            Ok(()) => (self.len, 0),
            Err(errno) => (size_of::<OutHeader>(), -errno.raw_os_error()),
        };
        let header = OutHeader {
            len: len as u32,
            error,
            unique,
        };
        if len > self.reply.capacity() || self.reply.write_at(0, header.as_bytes()).is_err() {
            return 0;
        }
        len
    }
}

fn errno_of(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

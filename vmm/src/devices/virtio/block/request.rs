//! One request to a disk, which is checked once, as it is parsed (virtio 1.2, section 5.2.6).

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Instant;

use virtio_bindings::virtio_blk::*;
use zerocopy::IntoBytes;

use super::disk::{Disk, SECTOR_BYTES};
use crate::devices::meter::Meter;
use crate::devices::virtio::buffers::{Buffers, Transfer};
use crate::devices::virtio::queue::{Chain, Queue};
use crate::devices::virtio::{Violation, Work};

const HEADER_BYTES: usize = 16;
/// The first sector, the number of sectors and flags, in a request to discard or to write zeros.
const RANGE_BYTES: usize = 16;
static ZEROS: [u8; 1 << 16] = [0; _];

/// What may be asked of a disk.
#[derive(Clone, Copy)]
pub(super) struct Medium {
    pub(super) sectors: u64,
    pub(super) read_only: bool,
    /// Whether it discards, and writes zeros.
    pub(super) erases: bool,
}

impl Medium {
    /// Where so many `bytes` from `sector` on begin, if they are whole sectors of the disk.
    fn offset(self, sector: u64, bytes: usize) -> Option<u64> {
        let end = sector.checked_add(bytes as u64 / SECTOR_BYTES)?;
        let fits = end <= self.sectors && (bytes as u64).is_multiple_of(SECTOR_BYTES);
        fits.then(|| sector * SECTOR_BYTES)
    }

    /// The one range that follows the header of `request`, with no flags but the `allowed` ones.
    fn erasure(self, request: &Buffers, allowed: u32) -> Work<Option<Action>> {
        let mut range = [0u64; 2];
        request.read_at(HEADER_BYTES, range.as_mut_bytes())?;
        let [sector, rest] = range.map(u64::from_le);
        let (sectors, flags) = (rest as u32, (rest >> u32::BITS) as u32);
        if request.len() != HEADER_BYTES + RANGE_BYTES || flags & !allowed != 0 {
            return Ok(Some(Action::Refuse(VIRTIO_BLK_S_UNSUPP)));
        }
        let bytes = sectors as usize * SECTOR_BYTES as usize;
        Ok((self.offset(sector, bytes)).map(|offset| Action::Erase(offset, bytes)))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Action {
    /// From this byte of the disk.
    Read(u64),
    Write(u64),
    /// So many bytes from there.
    Erase(u64, usize),
    Flush,
    Identify,
    /// With this status.
    Refuse(u32),
}

pub(super) struct Request {
    pub(super) action: Action,
    chain: Chain,
    /// The status is the last writable byte.
    status_at: usize,
    began: Instant,
}

impl Request {
    pub(super) fn parse(chain: Chain, disk: Medium) -> Work<Self> {
        let mut header = [0u64; 2];
        chain.readable.read_at(0, header.as_mut_bytes())?;
        let [kind, sector] = header.map(u64::from_le);
        let status_at = (chain.writable.len().checked_sub(1)).ok_or(Violation::ShortBuffer)?;
        let offset = |bytes| disk.offset(sector, bytes);
        let action = match kind as u32 {
            VIRTIO_BLK_T_IN => offset(status_at).map(Action::Read),
            VIRTIO_BLK_T_OUT if disk.read_only => None,
            VIRTIO_BLK_T_OUT => offset(chain.readable.len() - HEADER_BYTES).map(Action::Write),
            VIRTIO_BLK_T_DISCARD if disk.erases => disk.erasure(&chain.readable, 0)?,
            VIRTIO_BLK_T_WRITE_ZEROES if disk.erases => {
                disk.erasure(&chain.readable, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP)?
            }
            VIRTIO_BLK_T_FLUSH => Some(Action::Flush),
            VIRTIO_BLK_T_GET_ID => Some(Action::Identify),
            _ => Some(Action::Refuse(VIRTIO_BLK_S_UNSUPP)),
        };
        Ok(Self {
            action: action.unwrap_or(Action::Refuse(VIRTIO_BLK_S_IOERR)),
            chain,
            status_at,
            began: Instant::now(),
        })
    }

    /// The guest's buffers, and the part of them that is read from or written to the disk.
    pub(super) fn data(&self) -> (&Buffers, Range<usize>) {
        let Chain {
            readable, writable, ..
        } = &self.chain;
        match self.action {
            Action::Read(_) => (writable, 0..self.status_at),
            Action::Write(_) => (readable, HEADER_BYTES..readable.len()),
            _ => (readable, 0..0),
        }
    }

    pub(super) fn data_bytes(&self) -> usize {
        self.data().1.len()
    }

    pub(super) fn needs_the_host(&self) -> bool {
        matches!(
            self.action,
            Action::Read(_) | Action::Write(_) | Action::Flush
        )
    }

    /// Does it on this thread, and returns whether it succeeded.
    pub(super) fn perform(&self, disk: &Disk) -> bool {
        let transfer = |offset, how: fn(u64) -> Transfer| {
            self.transfer(0..self.data_bytes(), &disk.file, offset, how)
        };
        match self.action {
            Action::Read(offset) => transfer(offset, Transfer::FromFile).is_ok(),
            Action::Write(offset) => transfer(offset, Transfer::ToFile).is_ok(),
            Action::Flush => disk.file.sync_data().is_ok(),
            Action::Identify => {
                let mut serial = disk.serial.clone().into_bytes();
                serial.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                serial.len() <= self.status_at && self.chain.writable.write_at(0, &serial).is_ok()
            }
            Action::Erase(..) | Action::Refuse(_) => false,
        }
    }

    /// Moves this `part` of the data, all of which has its place in `file` from `offset` on.
    pub(super) fn transfer(
        &self,
        mut part: Range<usize>,
        file: &File,
        offset: u64,
        how: fn(u64) -> Transfer,
    ) -> io::Result<()> {
        let (buffers, data) = self.data();
        while !part.is_empty() {
            let rest = data.start + part.start..data.start + part.end;
            match buffers.transfer(rest, file.as_fd(), how(offset + part.start as u64))? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                moved => part.start += moved,
            }
        }
        Ok(())
    }

    /// Answers this `part` of a read with zeros.
    pub(super) fn clear(&self, part: Range<usize>) -> io::Result<()> {
        part.clone().step_by(ZEROS.len()).try_for_each(|start| {
            let zeros = ZEROS.get(..part.end - start).unwrap_or(&ZEROS);
            (self.chain.writable.write_at(start, zeros)).map_err(io::Error::other)
        })
    }

    pub(super) fn finish(self, ok: bool, queue: &mut Queue, meter: &Meter) -> Work {
        let mut status = if ok {
            VIRTIO_BLK_S_OK
        } else {
            VIRTIO_BLK_S_IOERR
        };
        let flow = match self.action {
            Action::Read(_) => Some(&meter.to_guest),
            Action::Write(_) => Some(&meter.from_guest),
            Action::Flush | Action::Erase(..) => Some(&meter.other),
            Action::Identify => None,
            Action::Refuse(refusal) => {
                meter.invalid.add(1);
                status = refusal;
                None
            }
        };
        if let Some(flow) = flow {
            flow.count(ok.then(|| self.data_bytes()));
            flow.time(self.began);
        }
        self.chain
            .writable
            .write_at(self.status_at, &[status as u8])?;
        queue.complete(self.chain, self.status_at + 1)
    }
}

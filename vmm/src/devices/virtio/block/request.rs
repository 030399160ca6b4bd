//! One request to a disk, which is checked once, as it is parsed (virtio 1.2, section 5.2.6).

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

#[derive(Clone, Copy)]
pub(super) enum Action {
    /// From this byte of the disk.
    Read(u64),
    Write(u64),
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
    pub(super) fn parse(chain: Chain, disk: &Disk) -> Work<Self> {
        let mut header = [0u64; 2];
        chain.readable.read_at(0, header.as_mut_bytes())?;
        let [kind, sector] = header.map(u64::from_le);
        let status_at = (chain.writable.len().checked_sub(1)).ok_or(Violation::ShortBuffer)?;
        let offset = |bytes: usize| {
            let end = sector.checked_add(bytes as u64 / SECTOR_BYTES)?;
            let fits = end <= disk.sectors && (bytes as u64).is_multiple_of(SECTOR_BYTES);
            fits.then(|| sector * SECTOR_BYTES)
        };
        let action = match kind as u32 {
            VIRTIO_BLK_T_IN => offset(status_at).map(Action::Read),
            VIRTIO_BLK_T_OUT if disk.read_only => None,
            VIRTIO_BLK_T_OUT => offset(chain.readable.len() - HEADER_BYTES).map(Action::Write),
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
        match self.action {
            Action::Read(offset) => self.transfer(disk, offset, Transfer::FromFile),
            Action::Write(offset) => self.transfer(disk, offset, Transfer::ToFile),
            Action::Flush => disk.file.sync_data().is_ok(),
            Action::Identify => {
                let mut serial = disk.serial.clone().into_bytes();
                serial.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                serial.len() <= self.status_at && self.chain.writable.write_at(0, &serial).is_ok()
            }
            Action::Refuse(_) => false,
        }
    }

    fn transfer(&self, disk: &Disk, mut offset: u64, how: fn(u64) -> Transfer) -> bool {
        let (buffers, mut rest) = self.data();
        while !rest.is_empty() {
            let Ok(moved @ 1..) = buffers.transfer(rest.clone(), disk.file.as_fd(), how(offset))
            else {
                return false;
            };
            rest.start += moved;
            offset += moved as u64;
        }
        true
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
            Action::Flush => Some(&meter.other),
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

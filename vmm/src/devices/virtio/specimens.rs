//! One device of each kind, for tests and fuzzers.

#![allow(clippy::unwrap_used, reason = "only tests and fuzzers make these")]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keiki_snapshot::{Layer, MemoryMap, PAGE_SIZE};
use keiki_workspace::{Owner, Server};
use vm_memory::GuestAddress;

use super::balloon::{Balloon, BalloonSpec};
use super::block::{Block, Disk, DriveSpec, Layers, MIN_DISK_BYTES, ScratchDisk};
use super::entropy::Entropy;
use super::fs::Fs;
use super::net::{InterfaceSpec, Net, Responder, Tap};
use super::pmem::Pmem;
use crate::devices::limiter::{Limiter, Limits};

pub(crate) const OWNER: Owner = Owner { uid: 7, gid: 8 };

pub(crate) fn pmem() -> Pmem {
    Pmem::new(GuestAddress(1 << 32), 2 << 20)
}

pub(crate) fn fs() -> Fs {
    Fs::new(Server::new(OWNER))
}

#[cfg(test)]
pub(crate) fn block() -> Block {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 20).unwrap();
    block_on(file.path(), false, false).unwrap()
}

/// A host may forbid the io_uring that an `asynchronous` one needs.
pub(crate) fn block_on(path: &Path, read_only: bool, asynchronous: bool) -> Option<Block> {
    let spec = DriveSpec {
        disk: Disk::open(path, read_only).unwrap().into(),
        flushes: true,
        asynchronous,
        limits: Limits::default(),
    };
    Block::new(&spec).ok()
}

/// Over one layer, which holds blocks 1 and 2 and cannot be written.
pub(crate) fn scratch_disk() -> ScratchDisk {
    let layer = Layer {
        data: (1..3).into(),
        ..Layer::default()
    };
    let map = MemoryMap {
        pages: MIN_DISK_BYTES as usize / PAGE_SIZE,
        layers: vec![layer],
    };
    let layers = Layers::new(&map, vec![File::open("/dev/zero").unwrap()]).unwrap();
    ScratchDisk::new(layers.beneath(tempfile::tempfile().unwrap()))
}

pub(crate) fn entropy() -> Entropy {
    Entropy(Limiter::new(Limits::default()).unwrap())
}

/// With all four queues.
pub(crate) fn balloon() -> Balloon {
    let spec = BalloonSpec {
        statistics_interval: Some(Duration::from_secs(3600)),
        free_page_reporting: true,
        ..BalloonSpec::default()
    };
    Balloon::new(spec).unwrap()
}

/// With the host's end. A datagram socket keeps frames apart just as a TAP does.
pub(crate) fn net(responder: Option<Box<dyn Responder>>) -> (Net, UnixDatagram) {
    let (near, far) = UnixDatagram::pair().unwrap();
    far.set_nonblocking(true).unwrap();
    let tap = Arc::new(Tap {
        file: OwnedFd::from(far).into(),
        name: String::new(),
    });
    let spec = InterfaceSpec {
        tap,
        mac: None,
        mtu: None,
        to_guest: Limits::default(),
        from_guest: Limits::default(),
        responder,
    };
    (Net::new(spec).unwrap(), near)
}

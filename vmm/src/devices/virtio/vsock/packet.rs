//! The header of a vsock packet (virtio 1.2, section 5.10.6).

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const HOST_CID: u64 = 2;
/// The address of a sandbox.
pub(super) const GUEST_CID: u64 = 3;
pub(super) const STREAM: u16 = 1;
pub(super) const HEADER_BYTES: usize = size_of::<Header>();
/// The most that Linux puts in a packet, or takes from one.
pub(super) const MAX_PAYLOAD_BYTES: usize = 64 << 10;

pub(super) mod op {
    pub(in super::super) const REQUEST: u16 = 1;
    pub(in super::super) const RESPONSE: u16 = 2;
    pub(in super::super) const RESET: u16 = 3;
    pub(in super::super) const SHUTDOWN: u16 = 4;
    pub(in super::super) const DATA: u16 = 5;
    pub(in super::super) const CREDIT_UPDATE: u16 = 6;
    pub(in super::super) const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a shutdown: what its sender will do no more.
pub(super) const NO_RECEIVE: u32 = 1;
pub(super) const NO_SEND: u32 = 2;
pub(super) const NEITHER: u32 = NO_RECEIVE | NO_SEND;

/// What identifies a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ports {
    pub(super) host: u32,
    pub(super) guest: u32,
}

impl Ports {
    /// Stands for any port in a guest, so no connection has it.
    pub(super) const ANY: u32 = u32::MAX;

    /// Both in one number, which sorts as they do.
    pub(super) const fn key(self) -> u64 {
        (self.host as u64) << u32::BITS | self.guest as u64
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) src_cid: U64,
    pub(super) dst_cid: U64,
    pub(super) src_port: U32,
    pub(super) dst_port: U32,
    pub(super) len: U32,
    pub(super) kind: U16,
    pub(super) op: U16,
    pub(super) flags: U32,
    pub(super) buf_alloc: U32,
    pub(super) fwd_cnt: U32,
}

impl Header {
    pub(super) fn to_guest(ports: Ports, op: u16) -> Self {
        Self {
            src_cid: HOST_CID.into(),
            dst_cid: GUEST_CID.into(),
            src_port: ports.host.into(),
            dst_port: ports.guest.into(),
            kind: STREAM.into(),
            op: op.into(),
            ..Self::default()
        }
    }

    /// The connection of a packet from the guest `cid`, unless it is addressed to some other machine.
    pub(super) fn ports(&self, cid: u64) -> Option<Ports> {
        (self.src_cid == cid && self.dst_cid == HOST_CID).then_some(Ports {
            host: self.dst_port.get(),
            guest: self.src_port.get(),
        })
    }
}

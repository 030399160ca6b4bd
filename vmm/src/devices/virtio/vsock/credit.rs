//! Flow control in both directions (virtio 1.2, section 5.10.6.3). All counters wrap.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::packet::Header;

/// How much a guest may send ahead of the host's reader, on each connection.
pub(super) const WINDOW_BYTES: u32 = 256 << 10;
/// Linux also charges each queued packet for its `sk_buff`, and some versions reset a connection
/// that stays within its bytes with too many packets. This is the largest such charge.
const PACKET_CHARGE_BYTES: u32 = 1024;
/// No more than this is in flight, whatever buffer a guest claims to have.
const MAX_GUEST_BUFFER_BYTES: u32 = 4 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Credit {
    guest_buffer: u32,
    guest_consumed: u32,
    sent: u32,
    /// The value of `sent` after each packet that the guest may still hold.
    packet_ends: VecDeque<u32>,
    /// The guest's bytes that the host's socket has taken.
    forwarded: u32,
    /// The value of `forwarded` that the guest knows.
    announced: u32,
}

impl Credit {
    /// Takes in the figures that every packet from the guest carries.
    pub(super) fn learn(&mut self, header: &Header) {
        self.guest_buffer = header.buf_alloc.get().min(MAX_GUEST_BUFFER_BYTES);
        self.guest_consumed = header.fwd_cnt.get();
        let (sent, unread) = (self.sent, self.unread());
        let is_read = |end: &mut u32| sent.wrapping_sub(*end) >= unread;
        while self.packet_ends.pop_front_if(is_read).is_some() {}
    }

    fn unread(&self) -> u32 {
        self.sent.wrapping_sub(self.guest_consumed)
    }

    fn free_bytes(&self) -> u32 {
        self.guest_buffer.saturating_sub(self.unread())
    }

    /// How many bytes the next packet may hold.
    pub(super) fn available(&self) -> usize {
        // A packet into an empty buffer is free, or a tiny buffer would never get one.
        let charged = match self.packet_ends.len() {
            0 => 0,
            queued => (queued + 1) * PACKET_CHARGE_BYTES as usize,
        };
        (self.free_bytes() as usize).saturating_sub(charged)
    }

    /// Whether only the charge for packets stands in the way. The guest knows nothing of that, so
    /// it may see no reason to report its progress.
    pub(super) fn is_stalled_on_packets(&self) -> bool {
        self.available() == 0 && self.free_bytes() > 0
    }

    pub(super) fn spend(&mut self, bytes: usize) {
        self.sent = self.sent.wrapping_add(bytes as u32);
        self.packet_ends.push_back(self.sent);
    }

    pub(super) fn forward(&mut self, bytes: usize) {
        self.forwarded = self.forwarded.wrapping_add(bytes as u32);
    }

    /// Whether enough has been forwarded to be worth a packet of its own. Linux keeps to the
    /// smaller of our window and its own buffer.
    pub(super) fn is_update_due(&self) -> bool {
        self.forwarded.wrapping_sub(self.announced) > WINDOW_BYTES.min(self.guest_buffer) / 2
    }

    /// Adds our figures to a packet for the guest.
    pub(super) fn announce(&mut self, header: &mut Header) {
        header.buf_alloc = WINDOW_BYTES.into();
        header.fwd_cnt = self.forwarded.into();
        self.announced = self.forwarded;
    }
}

//! The SYN that begins a connection, and the two answers to it (RFC 791 and RFC 9293).

use std::net::{Ipv4Addr, SocketAddrV4};

/// Both headers with all their options.
pub(super) const MAX_SYN_BYTES: usize = 120;
const HEADER_BYTES: usize = 20;
const TCP: u8 = libc::IPPROTO_TCP as u8;
const RESET_AND_ACK: u8 = 0x14;

pub(super) struct Syn {
    pub(super) from: SocketAddrV4,
    pub(super) to: SocketAddrV4,
    pub(super) sequence: u32,
    /// Without any data, which the program sends again.
    tcp_header: Vec<u8>,
}

impl Syn {
    pub(super) fn parse(packet: &[u8]) -> Option<Self> {
        let word =
            |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        let tcp = packet.get(4 * usize::from(packet.first()? & 0xf)..)?;
        let ports = word(tcp, 0)?;
        Some(Self {
            from: SocketAddrV4::new(Ipv4Addr::from(word(packet, 12)?), (ports >> 16) as u16),
            to: SocketAddrV4::new(Ipv4Addr::from(word(packet, 16)?), ports as u16),
            sequence: word(tcp, 4)?,
            tcp_header: tcp.get(..4 * usize::from(tcp.get(12)? >> 4))?.into(),
        })
    }

    pub(super) fn again(&self) -> Vec<u8> {
        packet(self.from, self.to, self.tcp_header.clone())
    }

    /// What a closed port answers.
    pub(super) fn reset(&self) -> Vec<u8> {
        let ports = [self.to.port(), self.from.port()].map(u16::to_be_bytes);
        let numbers = [0, self.sequence.wrapping_add(1)].map(u32::to_be_bytes);
        let rest = [
            (HEADER_BYTES as u8 / 4) << 4,
            RESET_AND_ACK,
            0,
            0,
            0,
            0,
            0,
            0,
        ];
        packet(
            self.to,
            self.from,
            [ports.as_flattened(), numbers.as_flattened(), &rest].concat(),
        )
    }
}

/// Loopback leaves TCP's checksum undone, and a raw socket's packet needs one. The kernel fills in
/// the length and the checksum of the IP header.
fn packet(from: SocketAddrV4, to: SocketAddrV4, mut tcp: Vec<u8>) -> Vec<u8> {
    const CHECKSUM: std::ops::Range<usize> = 16..18;
    let addresses = [from.ip().octets(), to.ip().octets()].concat();
    tcp.resize(tcp.len().max(HEADER_BYTES), 0);
    tcp.splice(CHECKSUM, [0; 2]);
    let covered = [&addresses[..], &[0, TCP, 0, tcp.len() as u8], &tcp].concat();
    let sum: u32 = (covered.as_chunks().0.iter())
        .map(|it| u32::from(u16::from_be_bytes(*it)))
        .sum();
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    tcp.splice(CHECKSUM, (!fold(fold(sum)) as u16).to_be_bytes());
    [
        &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0],
        &addresses[..],
        &tcp,
    ]
    .concat()
}

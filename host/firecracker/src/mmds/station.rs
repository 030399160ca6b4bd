//! The metadata service's place on a guest's Ethernet.
//!
//! A guest may ask for its address by ARP, or send to it through a gateway. So the station goes by
//! the IP address alone, and answers to whichever hardware address spoke last.

use std::net::Ipv4Addr;
use std::time::Duration;

use keiki_vmm::standalone::Responder;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol,
    Ipv4Packet,
};

use super::Service;
use super::tcp::Server;
use crate::metrics::MMDS;

/// Firecracker's, which a guest may have been told to expect.
const HARDWARE_ADDRESS: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
/// Where a frame has its type, an IPv4 packet's destination, and the address that ARP asks for.
const TYPE: std::ops::Range<usize> = 12..14;
const IP_DESTINATION: std::ops::Range<usize> = 30..34;
const ARP_TARGET: std::ops::Range<usize> = 38..42;

pub(crate) struct Station {
    address: Ipv4Addr,
    guest: EthernetAddress,
    arp_reply: Option<Vec<u8>>,
    server: Server,
}

impl Station {
    pub(crate) fn new(address: Ipv4Addr, service: Service) -> Self {
        Self {
            address,
            guest: EthernetAddress::BROADCAST,
            arp_reply: None,
            server: Server::new(address, service),
        }
    }

    fn answer_arp(&mut self, payload: &[u8]) -> Option<()> {
        let request = ArpRepr::parse(&ArpPacket::new_checked(payload).ok()?).ok()?;
        let ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            ..
        } = request
        else {
            return None;
        };
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: HARDWARE_ADDRESS,
            source_protocol_addr: self.address,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        reply.emit(&mut ArpPacket::new_unchecked(
            self.arp_reply.insert(vec![0; reply.buffer_len()]),
        ));
        Some(())
    }

    fn take(&mut self, frame: &[u8]) -> Option<()> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        self.guest = frame.src_addr();
        if frame.ethertype() == EthernetProtocol::Arp {
            return self.answer_arp(frame.payload());
        }
        let is_tcp =
            Ipv4Packet::new_checked(frame.payload()).ok()?.next_header() == IpProtocol::Tcp;
        is_tcp.then(|| self.server.receive(frame.payload()))
    }
}

impl Responder for Station {
    fn claims(&self, head: &[u8]) -> bool {
        let place = match head.get(TYPE) {
            Some([0x08, 0x00]) => IP_DESTINATION,
            Some([0x08, 0x06]) => ARP_TARGET,
            _ => return false,
        };
        head.get(place) == Some(&self.address.octets())
    }

    fn receive(&mut self, frame: &[u8]) {
        self.take(frame)
            .map_or(&MMDS.unusual_frames, |()| &MMDS.frames_in)
            .add(1);
    }

    fn transmit(&mut self) -> Option<Vec<u8>> {
        let (kind, payload) = match self.arp_reply.take() {
            Some(reply) => (EthernetProtocol::Arp, reply),
            None => (EthernetProtocol::Ipv4, self.server.transmit()?),
        };
        let frame = [
            &self.guest.0[..],
            &HARDWARE_ADDRESS.0,
            &u16::from(kind).to_be_bytes(),
            &payload,
        ]
        .concat();
        MMDS.frames_out.add(1);
        MMDS.bytes_out.add(frame.len() as u64);
        Some(frame)
    }

    fn patience(&mut self) -> Option<Duration> {
        self.server.patience()
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::wire::TcpPacket;

    use super::*;
    use crate::mmds::service::tests::service;

    fn syn(port: u16) -> Vec<u8> {
        let ethernet = [[2; 6], [4; 6]].concat();
        let ip = [
            8, 0, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 2, 169, 254, 169, 254,
        ];
        let tcp = [
            0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 0xff, 0xff, 0, 0, 0, 0,
        ];
        [&ethernet[..], &ip, &port.to_be_bytes(), &tcp].concat()
    }

    #[test]
    fn after_a_flood_and_damaged_frames_a_caller_is_still_answered() {
        let mut station = Station::new(Ipv4Addr::new(169, 254, 169, 254), service("V1"));
        for port in 1..2000 {
            let mut frame = syn(port);
            assert!(station.claims(&frame[..42]));
            station.receive(&frame);
            let at = usize::from(port) % frame.len();
            frame[at] = (port / 7) as u8;
            station.receive(&frame);
            station.receive(&frame[..at]);
        }
        assert!(std::iter::from_fn(|| station.transmit()).count() < 500);

        station.receive(&syn(7777));
        let mut replies = std::iter::from_fn(|| station.transmit());
        let reply = replies
            .find(|it| TcpPacket::new_unchecked(&it[34..]).dst_port() == 7777)
            .unwrap();
        assert!(reply.starts_with(&[4; 6]) && TcpPacket::new_unchecked(&reply[34..]).syn());
    }
}

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use proptest::prelude::*;
use zerocopy::FromBytes;

use super::credit::WINDOW_BYTES;
use super::packet::{HOST_CID, NEITHER, NO_SEND};
use super::*;
use crate::devices::virtio::driver::Driver;
use crate::devices::virtio::mmio::Transport;

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const PORT: u32 = 52;

/// A guest with one connection, which always has one buffer of two descriptors on offer.
struct Guest {
    driver: Driver<Vsock>,
    ports: Ports,
    buffer: u32,
    consumed: u32,
}

fn socket_pair() -> (UnixStream, OwnedFd) {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    (near, far.into())
}

fn read_all(host: &mut UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let ended =
        host.read_to_end(&mut bytes).map_err(|error| error.kind()) != Err(ErrorKind::WouldBlock);
    (bytes, ended)
}

impl Guest {
    fn connected(buffer: u32) -> (Self, UnixStream) {
        let mut guest = Self {
            driver: Driver::cold(Vsock::new(None).unwrap()),
            ports: Ports { host: 0, guest: 0 },
            buffer,
            consumed: 0,
        };
        // The host knocks before the driver is there.
        let host = guest.knock(true);
        guest.driver.start();
        guest.driver.offer(TO_GUEST, &[], &[30, 4066]);
        assert!(guest.receive().is_none());
        guest.send(op::RESET, 0, b"");
        guest.accept();
        (guest, host)
    }

    fn knock(&mut self, keep: bool) -> UnixStream {
        let (near, far) = socket_pair();
        self.driver
            .device
            .with(|vsock| vsock.connect(PORT, far, keep))
            .unwrap();
        near
    }

    fn accept(&mut self) {
        let (request, _) = self.receive().unwrap();
        assert_eq!(
            (request.op.get(), request.dst_port.get()),
            (op::REQUEST, PORT)
        );
        self.ports = Ports {
            host: request.src_port.get(),
            guest: PORT,
        };
        self.send(op::RESPONSE, 0, b"");
    }

    fn header(&self, op: u16) -> Header {
        Header {
            src_cid: GUEST_CID.into(),
            dst_cid: HOST_CID.into(),
            src_port: self.ports.guest.into(),
            dst_port: self.ports.host.into(),
            buf_alloc: self.buffer.into(),
            fwd_cnt: self.consumed.into(),
            ..Header::to_guest(self.ports, op)
        }
    }

    fn send(&mut self, op: u16, flags: u32, payload: &[u8]) {
        let header = Header {
            len: (payload.len() as u32).into(),
            flags: flags.into(),
            ..self.header(op)
        };
        let (first, second) = payload.split_at(payload.len() / 3);
        self.driver
            .offer(FROM_GUEST, &[header.as_bytes(), first, second], &[]);
        self.driver.device.process().unwrap();
        self.driver.take(FROM_GUEST).unwrap();
    }

    fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        self.driver.device.process().unwrap();
        let packet = self.driver.take(TO_GUEST)?;
        self.driver.offer(TO_GUEST, &[], &[30, 4066]);
        let (header, payload) = Header::read_from_prefix(&packet).unwrap();
        assert_eq!(header.len.get() as usize, payload.len());
        Some((header, payload.to_vec()))
    }

    fn expect(&mut self, op: u16, flags: u32, payload: &[u8]) {
        let (header, got) = self.receive().unwrap();
        assert_eq!(
            (header.op.get(), header.flags.get(), &got[..]),
            (op, flags, payload)
        );
    }

    fn connections(&self) -> usize {
        self.driver.device.with(|vsock| vsock.connections.len())
    }
}

#[test]
fn the_reply_arrives_after_the_host_closes_its_write_side() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    host.write_all(b"question").unwrap();
    host.shutdown(Shutdown::Write).unwrap();
    guest.expect(op::DATA, 0, b"question");
    guest.expect(op::SHUTDOWN, NO_SEND, b"");
    guest.send(op::DATA, 0, b"answer");
    guest.send(op::SHUTDOWN, NEITHER, b"");
    guest.expect(op::RESET, 0, b"");
    assert_eq!(read_all(&mut host), (b"answer".to_vec(), true));
    assert_eq!(guest.connections(), 0);
}

#[test]
fn the_reply_arrives_after_the_guest_closes_its_write_side() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    guest.send(op::DATA, 0, b"question");
    guest.send(op::SHUTDOWN, NO_SEND, b"");
    assert_eq!(read_all(&mut host), (b"question".to_vec(), true));
    host.write_all(b"answer").unwrap();
    drop(host);
    guest.expect(op::DATA, 0, b"answer");
    guest.expect(op::SHUTDOWN, NEITHER, b"");
    assert_eq!(guest.connections(), 0);
}

#[test]
fn a_refused_connection_ends_and_an_unknown_one_is_reset() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    guest.send(op::RESET, 0, b"");
    assert_eq!(read_all(&mut host), (Vec::new(), true));
    assert!(guest.receive().is_none());
    guest.send(op::REQUEST, 0, b"");
    guest.expect(op::RESET, 0, b"");
}

#[test]
fn small_packets_stop_short_of_the_guests_limit_and_then_ask_for_credit() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    let mut queued = 0;
    while {
        host.write_all(&[7; 200]).unwrap();
        guest
            .receive()
            .is_some_and(|(header, _)| header.op == op::DATA)
    } {
        queued += 1;
    }
    assert!(queued > 100 && queued * (200 + 1024) <= 1 << 18, "{queued}");

    while guest
        .receive()
        .is_none_or(|(header, _)| header.op != op::CREDIT_REQUEST)
    {
        let events = guest
            .driver
            .device
            .with(|vsock| vsock.events.as_fd().try_clone_to_owned())
            .unwrap();
        let mut watched = [rustix::event::PollFd::new(
            &events,
            rustix::event::PollFlags::IN,
        )];
        rustix::event::poll(&mut watched, None).unwrap();
    }
    guest.consumed = 100 * 200;
    guest.send(op::CREDIT_UPDATE, 0, b"");
    assert_eq!(guest.receive().unwrap().0.op, op::DATA);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset_and_what_was_taken_still_arrives() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    let mut sent = 0;
    while guest
        .receive()
        .is_none_or(|(header, _)| header.op != op::RESET)
    {
        guest.send(op::DATA, 0, &[1; 1 << 16]);
        sent += 1 << 16;
    }
    let mut received = 0;
    while let len @ 1.. = read_all(&mut host).0.len() {
        received += len;
        guest.driver.device.process().unwrap();
    }
    assert_eq!((received, guest.connections()), (sent - (1 << 16), 0));
}

#[test]
fn a_request_on_a_connection_that_has_closed_but_still_drains_is_reset() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    while (guest.receive()).is_none_or(|(header, _)| header.op != op::RESET) {
        guest.send(op::DATA, 0, &[1; 1 << 16]);
    }
    assert_eq!(guest.connections(), 1);
    guest.send(op::REQUEST, 0, b"");
    guest.expect(op::RESET, 0, b"");

    read_all(&mut host);
    guest.driver.device.process().unwrap();
    assert!(!read_all(&mut host).0.is_empty(), "the backlog is kept");
}

#[test]
fn a_copy_carries_on_with_the_kept_connection_and_resets_the_others() {
    let (mut source, mut first_host) = Guest::connected(1 << 18);
    let kept = source.ports;
    first_host.write_all(b"before").unwrap();
    source.expect(op::DATA, 0, b"before");
    let mut other_host = source.knock(false);
    source.accept();

    let (mut second_host, heir) = socket_pair();
    let mut copy = Guest {
        driver: source.driver.copy(Vsock::new(Some(heir)).unwrap()),
        ports: kept,
        ..source
    };
    let (reset, _) = copy.receive().unwrap();
    assert_eq!(
        (reset.op.get(), reset.src_port.get()),
        (op::RESET, source.ports.host)
    );
    second_host.write_all(b"after").unwrap();
    copy.expect(op::DATA, 0, b"after");
    copy.send(op::DATA, 0, b"from the copy");
    source.send(op::DATA, 0, b"from the source");
    assert_eq!(read_all(&mut second_host).0, b"from the copy");
    assert_eq!(read_all(&mut other_host).0, b"from the source");
    assert_eq!(read_all(&mut first_host), (Vec::new(), false));
}

#[test]
fn a_saved_connection_that_no_device_would_have_is_refused() {
    let restore = |host: u32, backlog: usize, credit_op: u16| {
        let (open, credit, shutdowns) = (3u8, [0u8; 6], [0u8; 3]);
        let backlog = vec![0u8; backlog];
        let kept = (
            (host, PORT),
            open,
            credit,
            backlog,
            shutdowns,
            Some(credit_op),
        );
        let bytes = postcard::to_stdvec(&(Some(kept), [0u8; 2])).unwrap();
        let mut device = Vsock::new(Some(socket_pair().1)).unwrap();
        device
            .restore(postcard::from_bytes(&bytes).unwrap())
            .is_ok()
    };
    assert!(restore(1, WINDOW_BYTES as usize, op::CREDIT_UPDATE));
    assert!(!restore(1, WINDOW_BYTES as usize + 1, op::CREDIT_UPDATE));
    assert!(!restore(Ports::ANY, 0, op::CREDIT_UPDATE));
    // The device would try for ever to send data that it does not have.
    assert!(!restore(1, 0, op::DATA));
}

#[test]
fn a_packet_that_claims_more_than_it_holds_fails_the_device() {
    let (mut guest, mut host) = Guest::connected(1 << 18);
    let header = Header {
        len: u32::MAX.into(),
        ..guest.header(op::DATA)
    };
    (guest.driver).offer(FROM_GUEST, &[header.as_bytes(), b"short"], &[]);
    let failure = guest.driver.device.process().unwrap_err();
    assert_eq!(failure.violation, Violation::ShortBuffer);
    assert_eq!(read_all(&mut host), (Vec::new(), false));
}

#[test]
fn resets_for_a_guest_that_takes_none_do_not_pile_up() {
    let (mut guest, _host) = Guest::connected(1 << 18);
    for port in 0..MAX_PENDING_RESETS as u32 + 9 {
        guest.ports.host = port;
        guest.send(op::REQUEST, 0, b"");
    }
    let pending = guest.driver.device.with(|vsock| vsock.resets.len());
    assert_eq!((pending, guest.connections()), (MAX_PENDING_RESETS, 1));
}

#[derive(Clone, Debug)]
enum Step {
    HostWrites(usize),
    HostReads,
    GuestWrites(u32),
    GuestReceives,
    GuestReads,
}

fn pattern(from: usize, len: usize) -> Vec<u8> {
    (from..from + len).map(|n| (n % 251) as u8).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

    #[test]
    fn both_streams_arrive_whole_and_within_credit_in_any_order(
        buffer in prop_oneof![Just(500u32), Just(1 << 14), Just(1 << 18)],
        steps in prop::collection::vec(prop_oneof![
            2 => (1..20_000usize).prop_map(Step::HostWrites),
            1 => Just(Step::HostReads),
            8 => (1..=65_536u32).prop_map(Step::GuestWrites),
            6 => Just(Step::GuestReceives),
            1 => Just(Step::GuestReads),
        ], 0..80),
    ) {
        let (mut guest, mut host) = Guest::connected(buffer);
        let (mut host_sent, mut guest_sent, mut forwarded) = (0, 0, 0);
        let (mut host_got, mut guest_got) = (Vec::new(), Vec::new());
        let draining = [Step::HostReads, Step::GuestReads, Step::GuestReceives].into_iter().cycle();
        for (number, step) in steps.iter().cloned().chain(draining.take(100_000)).enumerate() {
            match step {
                Step::HostWrites(len) => host_sent += host.write(&pattern(host_sent, len)).unwrap_or(0),
                Step::HostReads => host_got.extend(read_all(&mut host).0),
                Step::GuestWrites(len) => {
                    let len = len.min(WINDOW_BYTES - (guest_sent as u32 - forwarded)) as usize;
                    guest.send(op::DATA, 0, &pattern(guest_sent, len));
                    guest_sent += len;
                }
                Step::GuestReceives => if let Some((header, payload)) = guest.receive() {
                    forwarded = header.fwd_cnt.get();
                    guest_got.extend(payload);
                    prop_assert!(guest_got.len() as u32 - guest.consumed <= buffer);
                },
                Step::GuestReads => {
                    guest.consumed = guest_got.len() as u32;
                    guest.send(op::CREDIT_UPDATE, 0, b"");
                }
            }
            if number >= steps.len() && (host_got.len(), guest_got.len()) == (guest_sent, host_sent) {
                break;
            }
        }
        prop_assert!(host_got == pattern(0, guest_sent) && guest_got == pattern(0, host_sent));
    }
}

#[test]
fn a_guest_reaches_its_owner_only_at_the_switchboard_and_only_by_the_owners_socket() {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    let (mut owner, far) = socket_pair();
    let device = Vsock::new(None)
        .unwrap()
        .with_switchboard(Some(far))
        .unwrap();
    let mut guest = Guest {
        driver: Driver::cold(device),
        ports: Ports {
            host: PORT,
            guest: 0,
        },
        buffer: 4096,
        consumed: 0,
    };
    guest.driver.start();
    guest.driver.offer(TO_GUEST, &[], &[30, 4066]);
    let next = |guest: &mut Guest| {
        guest
            .receive()
            .map(|(it, _)| (it.op.get(), it.dst_port.get()))
    };
    guest.send(op::REQUEST, 0, b"");
    assert_eq!(next(&mut guest), Some((op::RESET, 0)));

    // The first is withdrawn, and however many follow, the owner is asked for few at a time.
    for port in 1..100 {
        guest.ports = Ports {
            host: SWITCHBOARD_PORT,
            guest: port,
        };
        guest.send(op::REQUEST, 0, b"");
    }
    guest.ports.guest = 1;
    guest.send(op::RESET, 0, b"");
    assert_eq!((read_all(&mut owner).0.len(), next(&mut guest)), (16, None));

    let ((mut near, far), mut space) = (socket_pair(), [MaybeUninit::uninit(); 64]);
    let (mut rights, sockets) = (SendAncillaryBuffer::new(&mut space), [far.as_fd()]);
    rights.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(
        &owner,
        &[io::IoSlice::new(&[0])],
        &mut rights,
        SendFlags::empty(),
    )
    .unwrap();
    assert_eq!(next(&mut guest), Some((op::RESPONSE, 2)));
    guest.ports.guest = 2;
    guest.send(op::DATA, 0, b"out");
    assert_eq!(read_all(&mut near).0, b"out");

    drop(owner);
    let refused = std::iter::from_fn(|| next(&mut guest)).filter(|it| it.0 == op::RESET);
    assert_eq!(refused.count(), 97);
}

//! What is admitted, what is carried, and what is on record.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use keiki_egress::{Policy, Verdict};

use crate::mock::Mock;
use crate::rig::{Client, PUBLIC, Rig, policy};

#[test]
fn a_denied_name_is_never_resolved_and_its_denial_names_the_rule() {
    let rig = Rig::new(policy(&["*.a.test:443"]));
    assert!(rig.dial("X.A.test.", 0).is_ok());
    for (host, port, told) in [
        (
            "xa.test",
            0,
            "denied xa.test: no rule admits it; --allow xa.test would admit it",
        ),
        (
            "x.a.test",
            22,
            "denied x.a.test:22: no rule admits it; --allow x.a.test:22 would admit it",
        ),
        (
            "0x7f.1",
            443,
            "denied 127.0.0.1:443: it is a loopback address; --allow 127.0.0.1:443 would admit it",
        ),
        (
            "\x1b[2J\n.a.test",
            0,
            "denied \\u{1b}[2J\\n.a.test: it is neither a host's name nor an address",
        ),
    ] {
        assert_eq!(rig.dial(host, port).unwrap_err(), told);
    }
    rig.dial("xa.test", 0).unwrap_err();
    assert_eq!((rig.asked().len(), rig.gate.take_denials().len()), (0, 4));
    assert!(Rig::new(Policy::default()).dial("a.test", 443).is_err());
}

#[test]
fn a_name_that_turns_private_is_refused_and_only_a_checked_address_is_dialled() {
    let rig = Rig::with_uplink(policy(&["public", "127.0.0.0/8:7070"]), |it| {
        it.guard_api(7070)
    });
    let _listener = rig.listen(22);
    let lead_to = |addresses: &str| {
        let addresses = addresses.split(' ').map(|it| it.parse().unwrap()).collect();
        rig.world
            .0
            .lock()
            .unwrap()
            .names
            .insert("a.test", addresses);
    };
    lead_to("10.0.0.1 93.184.215.14");
    let _stream = rig.dial("a.test", 22).unwrap();
    assert_eq!(rig.asked(), ["a.test", "93.184.215.14:22"]);

    for (address, port, words) in [
        (
            "::ffff:169.254.169.254",
            22,
            "a metadata address; --allow 169.254.169.254:22",
        ),
        ("fd00::1", 22, "a private address; --allow '[fd00::1]:22'"),
        ("127.0.0.1", 7070, "keiki's own API"),
    ] {
        lead_to(address);
        let told = rig.dial("a.test", port).unwrap_err();
        assert!(told.contains(words), "{told}");
        assert_eq!(rig.asked(), ["a.test"]);
    }
    assert!(
        rig.dial("b.test", 23)
            .unwrap_err()
            .starts_with("could not reach b.test:23: ")
    );
}

#[test]
fn a_tunnel_lets_the_server_speak_first_closes_by_halves_and_is_recorded() {
    let rig = Rig::new(policy(&["a.test"]));
    let (listener, mut guest) = (rig.listen(22), rig.dial("a.test", 22).unwrap());
    let server = thread::spawn(move || {
        let (mut stream, mut bytes) = (listener.accept().unwrap().0, Vec::new());
        stream.write_all(b"hi").unwrap();
        stream.read_to_end(&mut bytes).unwrap();
        stream.write_all(&bytes).unwrap();
    });
    guest.read_exact(&mut [0; 2]).unwrap();
    let (bytes, mut back) = (
        Vec::from_iter((0..3_000_000u32).map(|it| (it % 251) as u8)),
        Vec::new(),
    );
    guest.write_all(&bytes).unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    guest.read_to_end(&mut back).unwrap();
    server.join().unwrap();
    assert!(back == bytes);
    let it = rig.events.recv().unwrap();
    assert_eq!(
        (&*it.sandbox, &*it.host, it.address, it.port),
        ("box", "a.test", Some(PUBLIC.into()), Some(22))
    );
    assert_eq!(
        (it.sent_bytes, it.received_bytes, it.verdict),
        (3_000_000, 3_000_002, Verdict::Allowed)
    );
}

#[tokio::test]
async fn tls_and_port_80_must_ask_for_the_admitted_site() {
    let rig = Rig::new(policy(&["a.test"]));
    let (secure, plain) = (Mock::mirror(Some("a.test")), Mock::mirror(None));
    rig.serve(443, secure.port);
    rig.serve(80, plain.port);
    for (name, words) in [
        ("b.test", "asks for another server, b.test"),
        ("1.1.1.1", "names no server"),
    ] {
        rig.tls("a.test", name, "h2").await.unwrap_err();
        assert!(rig.next_event().ends_with(words));
    }
    let stream = rig.tls("a.test", "a.test", "h2").await.unwrap();
    let certificate = &stream.get_ref().1.peer_certificates().unwrap()[0];
    assert!(certificate.windows(14).any(|it| it == b"mock authority"));

    let mut client = Client::over(rig.dial_async("a.test", 80)).await;
    assert!(client.ask("GET A.test:80 /", &[]).await.starts_with("200"));
    assert!(
        client
            .ask("GET b.test /other", &[])
            .await
            .starts_with("403")
    );
    assert!(
        client
            .ask("GET a.test http://b.test/other", &[])
            .await
            .starts_with("403")
    );
    assert!(!plain.heard().contains("other"));
}

#[test]
fn a_new_policy_cuts_only_what_it_no_longer_admits_and_closing_cuts_all() {
    let rig = Rig::new(policy(&["a.test", "b.test"]));
    let listener = rig.listen(22);
    let [mut a, mut b] = ["a.test", "b.test"]
        .map(|host| (rig.dial(host, 22).unwrap(), listener.accept().unwrap().0));
    rig.set(policy(&["b.test"]));
    assert_eq!(
        a.1.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert!(rig.next_event().starts_with("denied a.test:22"));
    b.0.write_all(b"x").unwrap();
    b.1.read_exact(&mut [0]).unwrap();

    let Rig { gate, events, .. } = rig;
    drop(gate);
    assert_eq!(events.try_recv().unwrap().to_string(), "allowed b.test:22");
    assert_eq!(
        b.1.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn connections_and_bytes_have_limits() {
    let mut limited = policy(&["a.test"]);
    (limited.limits.connections, limited.limits.bytes) = (1, 1 << 20);
    let rig = Rig::new(limited);
    let (listener, mut guest) = (rig.listen(22), rig.dial("a.test", 22).unwrap());
    assert!(
        rig.dial("a.test", 22)
            .unwrap_err()
            .ends_with("limit of 1 open connections")
    );
    let server =
        thread::spawn(move || io::copy(&mut io::repeat(1), &mut listener.accept().unwrap().0));
    assert!(io::copy(&mut guest, &mut io::sink()).unwrap() <= 1 << 20);
    server.join().unwrap().unwrap_err();
    assert!(rig.next_event().ends_with("limit of 1048576 bytes"));
    assert!(
        rig.dial("a.test", 22)
            .unwrap_err()
            .ends_with("limit of 1048576 bytes")
    );
}

/// A slow host only takes longer.
#[test]
fn what_is_over_a_rate_waits() {
    let mut paced = policy(&["a.test"]);
    (paced.limits.rate, paced.limits.bandwidth) =
        (20.try_into().unwrap(), 1_000_000.try_into().ok());
    let (rig, began) = (Rig::new(paced), Instant::now());
    (0..30).for_each(|_| drop(rig.dial("a.test", 0).unwrap()));
    assert!(began.elapsed() >= Duration::from_millis(500));

    let (listener, mut guest, began) = (
        rig.listen(22),
        rig.dial("a.test", 22).unwrap(),
        Instant::now(),
    );
    thread::spawn(move || listener.accept().unwrap().0.write_all(&vec![0; 1_500_000]));
    assert_eq!(io::copy(&mut guest, &mut io::sink()).unwrap(), 1_500_000);
    assert!(began.elapsed() >= Duration::from_millis(500));
}

#[test]
fn a_hello_that_is_split_or_has_an_odd_version_is_checked_too() {
    let rig = Rig::new(policy(&["a.test"]));
    let listener = rig.listen(443);
    for hello in [
        [0x16, 0, 0, 0, 4, 1, 0, 0, 0],
        [0x15, 3, 1, 0, 4, 1, 0, 0, 0],
    ] {
        let (mut guest, mut server) = (
            rig.dial("a.test", 443).unwrap(),
            listener.accept().unwrap().0,
        );
        for byte in hello {
            // The gate may have seen enough. If it has not, let it read each byte alone.
            let _ = guest.write_all(&[byte]);
            thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(
            server.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        assert!(rig.next_event().ends_with("no server name can be read"));
    }
}

#[test]
fn a_guest_that_vanishes_is_a_reset_and_one_that_ends_its_side_is_answered() {
    let (rig, mock) = (Rig::new(policy(&["a.test"])), Mock::mirror(None));
    let listener = rig.listen(22);
    drop(rig.dial("a.test", 22).unwrap());
    assert_eq!(
        listener
            .accept()
            .unwrap()
            .0
            .read(&mut [0])
            .unwrap_err()
            .kind(),
        ErrorKind::ConnectionReset
    );

    rig.serve(80, mock.port);
    let mut guest = rig.dial("a.test", 80).unwrap();
    guest
        .write_all(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
        .unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    assert!(
        io::read_to_string(guest)
            .unwrap()
            .starts_with("HTTP/1.1 200")
    );
}

//! A TAP device and the metadata service, in a network namespace that holds nothing else.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use rustix::thread::UnshareFlags;
use serde_json::json;

use super::guest::Guest;
use super::monitor::{Monitor, until};
use super::snapshots::{load, save};
use crate::fixture::pattern;

crate::tests![
    tcp_crosses_a_tap_and_goes_on_in_a_copy_on_another,
    the_guest_reads_its_metadata
];

/// The host's address on every TAP. The metadata service is in the same subnet.
pub(super) const HOST: &str = "169.254.7.1";

/// Runs `test` on a thread whose sockets and children are in a new namespace, with the TAP `name`.
/// That belongs to the user of the tests' jails.
pub(super) fn with_tap(name: &str, test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            #[expect(unsafe_code, reason = "makes a namespace")]
            // SAFETY: only unsharing the descriptors could be unsound.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            let script = format!(
                "PATH=$PATH:/usr/sbin; ip tuntap add {name} mode tap user 4242 && ip link set {name} address 06:00:00:00:00:01 up && \
                 ip address add {HOST}/16 dev {name}"
            );
            assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
            test();
        });
    });
}

/// Answers every HTTP request with `body`, and returns the URL.
pub(super) fn serve(body: Vec<u8>) -> String {
    let listener = TcpListener::bind((HOST, 8000)).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .find(String::is_empty);
            let head = format!("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    format!("http://{HOST}:8000/")
}

fn attach(monitor: &Monitor) {
    let interface = json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:02", "mtu": 1400});
    monitor.send("PUT /network-interfaces/eth0", interface);
}

fn boot(monitor: &Monitor) -> Guest {
    let mut guest = Guest::boot(monitor);
    guest.python(
        "import fcntl, socket, struct
SET_FLAGS, SET_ADDRESS, UP = 0x8914, 0x8916, 1
fcntl.ioctl(socket.socket(), SET_ADDRESS, struct.pack('16sH2x4s16x', b'eth0', socket.AF_INET, bytes([169, 254, 7, 2])))
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack('16sH22x', b'eth0', UP))",
    );
    guest
}

fn tcp_crosses_a_tap_and_goes_on_in_a_copy_on_another() {
    with_tap("tap0", || {
        let (monitor, data) = (Monitor::new(), pattern(4 << 20));
        attach(&monitor);
        let (mut guest, url) = (boot(&monitor), serve(data.clone()));
        assert_eq!(
            guest.sh("cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu"),
            "06:00:00:00:00:02\n1400"
        );
        guest.sh(&format!("curl -sSo /tmp/data {url}"));
        let listener = TcpListener::bind((HOST, 9000)).unwrap();
        guest.sh(&format!("bash -c 'cat /tmp/data > /dev/tcp/{HOST}/9000' &"));
        let mut returned = Vec::new();
        std::io::copy(&mut listener.accept().unwrap().0, &mut returned).unwrap();
        assert!(returned == data);
        for direction in ["rx", "tx"] {
            let [bytes, packets] = ["bytes", "packets"]
                .map(|it| monitor.metric("net_eth0", &format!("{direction}_{it}_count")));
            assert!(
                bytes / packets > 1500,
                "{direction} was not offloaded: {bytes} bytes in {packets}"
            );
        }

        let limiter = json!({"bandwidth": {"size": 100_000, "refill_time": 1u64 << 40}});
        monitor.send(
            "PATCH /network-interfaces/eth0",
            json!({"iface_id": "eth0", "rx_rate_limiter": limiter}),
        );
        guest.sh(&format!("curl -so /dev/null {url} &"));
        until(|| (monitor.metric("net", "rx_rate_limiter_throttled") > 0).then_some(()));
        save(&monitor, "Full", "memory");

        with_tap("tap1", || {
            let (copy, url) = (Monitor::new(), serve(b"elsewhere".into()));
            load(
                &copy,
                &monitor,
                "memory",
                json!({"network_overrides": [{"iface_id": "eth0", "host_dev_name": "tap1"}]}),
            );
            copy.send("PATCH /network-interfaces/eth0", json!({"iface_id": "eth0", "rx_rate_limiter": {"bandwidth": {"size": 0, "refill_time": 0}}}));
            assert_eq!(
                Guest::at(&copy.path("vsock")).sh(&format!("curl -sS {url}")),
                "elsewhere"
            );
        });
    });
}

fn the_guest_reads_its_metadata() {
    with_tap("tap0", || {
        let (monitor, long) = (Monitor::new(), "x".repeat(40_000));
        attach(&monitor);
        monitor.send(
            "PUT /mmds/config",
            json!({"version": "V2", "network_interfaces": ["eth0"], "ipv4_address": "169.254.7.9"}),
        );
        monitor.send(
            "PUT /mmds",
            json!({"latest": {"name": "first", "long": long}}),
        );
        let mut guest = boot(&monitor);
        let token = guest.sh(
            "curl -sSX PUT -H 'X-metadata-token-ttl-seconds: 600' 169.254.7.9/latest/api/token",
        );
        let get = |path: &str| {
            format!(
                "curl -sS -w ' %{{http_code}}' -H 'X-metadata-token: {token}' 169.254.7.9/{path}"
            )
        };
        monitor.send("PATCH /mmds", json!({"latest": {"name": "second"}}));
        assert_eq!(
            guest.sh(&get("latest/name 169.254.7.9/latest/long")),
            format!("second 200{long} 200")
        );

        save(&monitor, "Full", "memory");
        with_tap("tap0", || {
            let copy = Monitor::new();
            load(&copy, &monitor, "memory", json!({}));
            assert_eq!(copy.get("/mmds"), json!({}));
            assert!(
                Guest::at(&copy.path("vsock"))
                    .sh(&get("latest"))
                    .ends_with(" 401")
            );
        });
    });
}

//! What the `api` target in `fuzz/` does to this crate. Each function panics when it has found a
//! fault. None opens a path or a device that its input names, and no frame leaves the process.

#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzzer learns of a fault"
)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use keiki_vmm::standalone::{CpuTemplate, Responder};
use serde::{Deserialize, Serialize};
use serde_json::json;
use smoltcp::wire::TcpPacket;

use super::server::Client;
use super::{Action, Setting, refusal, routes};
use crate::config::{self, Config, RateLimiter};
use crate::error::Result;
use crate::http::{Request, Response};
use crate::metrics;
use crate::mmds::{Service, Station, Store};
use crate::resources::Resources;

const MAX_BODY_BYTES: usize = 2000;
/// From the range for documentation.
const STATION: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const HARDWARE_ADDRESSES: [u8; 12] = [2; 12];
/// Where a frame's TCP starts, after its Ethernet and IPv4 headers.
const TCP_OFFSET: usize = 34;
/// A station that hears nothing more falls silent long before this many frames.
const MAX_FRAMES: usize = 10_000;

/// Has a client send these `chunks`, and returns for each request whether it had a route and a
/// fitting body.
pub fn serve_api(chunks: &mut dyn Iterator<Item = &[u8]>) -> Vec<bool> {
    let (mut near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    far.set_nonblocking(true).unwrap();
    let mut client = Client::new(far.try_clone().unwrap().into());
    let state = RefCell::new((Resources::default(), Store::new(MAX_BODY_BYTES), Vec::new()));
    let answer = |request: &Request| {
        let (resources, store, understood) = &mut *state.borrow_mut();
        let action = routes::parse(request);
        let resource = routes::resource(&request.path);
        metrics::count_request(&request.method, resource, action.is_err());
        understood.push(action.is_ok());
        let outcome = action.and_then(|action| perform(action, resources, store));
        outcome.map_or_else(|fault| refusal(&fault), |()| Response::NO_CONTENT)
    };
    for chunk in chunks {
        near.write_all(chunk).unwrap();
        loop {
            client.attend(MAX_BODY_BYTES, &answer).unwrap();
            let mut responses = Vec::new();
            let _ = near.read_to_end(&mut responses);
            if responses.is_empty() && rustix::io::ioctl_fionread(&far).unwrap() == 0 {
                break;
            }
        }
    }
    state.into_inner().2
}

/// The part of an action that needs nothing of the host.
fn perform(action: Action, resources: &mut Resources, store: &mut Store) -> Result<()> {
    let _ = (action.deprecation(), action.timed());
    match action {
        Action::PutMetadata(value) => store.put(value)?,
        Action::PatchMetadata(patch) => store.patch(&patch)?,
        Action::Query(_) => drop((store.whole(), json!(resources.config))),
        Action::Set(Setting::Machine(change)) => resources.set_machine(&change)?,
        Action::Set(Setting::Cpu(cpu)) => resources.cpu_template = cpu.into(),
        Action::Set(Setting::Pmem(pmem)) => resources.set_pmem(pmem)?,
        Action::Set(Setting::Mmds(mmds)) => resources.set_mmds(mmds)?,
        Action::Set(Setting::Entropy(entropy)) => {
            RateLimiter::limits(entropy.rate_limiter);
            resources.set_entropy(entropy);
        }
        Action::Set(Setting::Balloon(balloon)) => {
            balloon.spec();
            resources.set_balloon(balloon)?;
        }
        _ => {}
    }
    Ok(())
}

/// Reads a `--config-file`. What is accepted must be read back from a snapshot's description too.
pub fn read_configuration(text: &[u8]) {
    let Ok(mut config) = config::parse::<Config>(text) else {
        return;
    };
    let cpu = config.cpu_config.take().map(serde_json::from_value);
    let _ = cpu.map(|it| it.map(|cpu: config::Cpu| CpuTemplate::from(cpu)));
    config::parse::<Config>(&serde_json::to_vec(&config).unwrap()).unwrap();
}

/// One thing that a guest does on the metadata service's Ethernet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// It sends any frame.
    Frame(Vec<u8>),
    /// It sends an ARP request.
    AskForAddress,
    /// It sends a TCP segment.
    Segment {
        /// The guest's.
        port: u8,
        /// TCP's.
        flags: u8,
        /// How far its sequence and acknowledgement numbers are from the right ones.
        skew: (i32, i32),
        /// The room that it claims to have.
        window: u16,
        /// They are cut or padded to fit the header.
        options: Vec<u8>,
        /// Some of an HTTP request.
        payload: Vec<u8>,
    },
    /// It opens this many connections, and abandons them.
    Flood(u8),
    /// It takes all the frames that there are for it.
    Listen,
}

/// Takes the service, `v2` or not, through `steps`, and returns all that it sent over TCP.
pub fn serve_guest(v2: bool, steps: &[Step]) -> Vec<u8> {
    let mut store = Store::new(usize::MAX);
    let metadata = json!({"a": {"b": "text", "c": {}, "n": [1]}, "long": "x".repeat(20_000)});
    store.put(metadata).unwrap();
    let config = json!({"version": if v2 { "V2" } else { "V1" }, "network_interfaces": []});
    let config = serde_json::from_value(config).unwrap();
    let service = Service::new(&config, Arc::new(Mutex::new(store))).unwrap();
    let mut guest = Guest {
        station: Station::new(STATION, service),
        numbers: BTreeMap::new(),
        heard: Vec::new(),
    };
    steps.iter().for_each(|step| guest.perform(step));
    guest.heard
}

struct Guest {
    station: Station,
    /// For each port, the next sequence number and acknowledgement.
    numbers: BTreeMap<u16, (i32, i32)>,
    heard: Vec<u8>,
}

impl Guest {
    fn perform(&mut self, step: &Step) {
        match step {
            Step::Frame(frame) => self.send(frame),
            Step::AskForAddress => {
                let arp = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1, 2, 2, 2, 2, 2, 2];
                let (from, to) = (GUEST.octets(), STATION.octets());
                self.send(&[&HARDWARE_ADDRESSES[..], &arp, &from, &[0; 6], &to].concat());
            }
            Step::Segment {
                port,
                flags,
                skew,
                window,
                options,
                payload,
            } => {
                let mut rest = options.clone();
                rest.resize(options.len().next_multiple_of(4).min(40), 0);
                let (port, words) = (u16::from(*port), 5 + rest.len() as u8 / 4);
                rest.extend(payload);
                let (sequence, acknowledged) = self.numbers.entry(port).or_default();
                let tcp = [
                    &[port, 80].map(u16::to_be_bytes).concat()[..],
                    &sequence.wrapping_add(skew.0).to_be_bytes(),
                    &acknowledged.wrapping_add(skew.1).to_be_bytes(),
                    &[words << 4, *flags],
                    &window.to_be_bytes(),
                    &[0; 4],
                    &rest,
                ];
                *sequence = sequence.wrapping_add(payload.len() as i32);
                self.send_tcp(&tcp.concat());
            }
            Step::Flood(count) => {
                for port in 0..count % 64 {
                    self.send_tcp(&[
                        1, port, 0, 80, 0, 0, 0, 0, 0, 0, 0, 0, 80, 2, 9, 9, 0, 0, 0, 0,
                    ]);
                }
            }
            Step::Listen => self.listen(),
        }
    }

    fn send_tcp(&mut self, segment: &[u8]) {
        let [high, low] = (20 + segment.len() as u16).to_be_bytes();
        let ip = [8, 0, 0x45, 0, high, low, 0, 0, 0, 0, 64, 6, 0, 0];
        let (from, to) = (GUEST.octets(), STATION.octets());
        self.send(&[&HARDWARE_ADDRESSES[..], &ip, &from, &to, segment].concat());
    }

    /// A guest can change a frame after it has been claimed, so each is received.
    fn send(&mut self, frame: &[u8]) {
        self.station.claims(frame);
        self.station.receive(frame);
    }

    fn listen(&mut self) {
        let frames = std::iter::from_fn(|| self.station.transmit()).take(MAX_FRAMES);
        let frames = Vec::from_iter(frames);
        assert!(frames.len() < MAX_FRAMES);
        self.station.patience();
        for bytes in frames.iter().filter_map(|it| it.get(TCP_OFFSET..)) {
            if let Ok(segment) = TcpPacket::new_checked(bytes) {
                let end = segment.seq_number() + segment.segment_len();
                (self.numbers).insert(segment.dst_port(), (segment.ack_number().0, end.0));
                self.heard.extend(segment.payload());
            }
        }
    }
}

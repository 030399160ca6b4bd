//! vsock's packets, credit and connections, and the lines that callers send to its exchange.

use keiki_vmm::fuzzing::VsockStep::{self, *};
use keiki_vmm::fuzzing::{Packet, converse};

use crate::script::{encode, play};

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const RESET: u8 = 3;
const SHUTDOWN: u8 = 4;
const DATA: u8 = 5;
const CREDIT_REQUEST: u8 = 7;

pub(crate) fn run(input: &[u8]) {
    play(input, converse);
}

fn send(host_port: i32, op: u8, len: u16, more: u8) -> VsockStep {
    let packet = Packet {
        host_port,
        guest_port: 1,
        op,
        flags: 2,
        buffer: 4096,
        len,
        ..Packet::default()
    };
    Send(packet, more)
}

/// The owner's first connection, which snapshots keep.
fn opening() -> Vec<VsockStep> {
    let knock = send(9, RESET, 0, 0);
    vec![
        Connect(1, true),
        knock,
        Receive(99),
        send(0, RESPONSE, 0, 0),
    ]
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let talk = |port| {
        vec![
            Write(0, 300),
            Receive(200),
            Receive(200),
            send(port, DATA, 60_000, 5),
            Read(0),
            send(port, CREDIT_REQUEST, 0, 0),
            Receive(99),
            Migrate(Vec::new()),
            send(port, SHUTDOWN, 0, 0),
            Shut(0, false),
            Receive(99),
            Close(0),
            Receive(99),
            Reset,
        ]
    };
    let called = vec![
        Call(b"CONNECT 1\nhello".into()),
        Receive(99),
        send(0, RESPONSE, 0, 0),
    ];
    let port_one = 1 - (1 << 30);
    let calling = vec![send(port_one, REQUEST, 0, 0), Accept, Receive(99)];
    let damaged = vec![Migrate(vec![(30, 1)]), Receive(99)];
    vec![
        encode(false, &[opening(), talk(0)].concat()),
        encode(false, &[opening(), damaged].concat()),
        encode(true, &[called, talk(0)].concat()),
        encode(true, &[calling, talk(port_one)].concat()),
    ]
}

//! The MMIO transport and its queues, with each device behind them.

use keiki_vmm::fuzzing::Step::{self, *};
use keiki_vmm::fuzzing::{Kind, drive};

use crate::script::{encode, play, words};

const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

pub(crate) fn run(input: &[u8]) {
    play(input, drive);
}

fn ask(queue: u8, request: &[u32], room: &[u16]) -> Step {
    Offer(queue, vec![words(request)], room.into())
}

fn fuse(opcode: u32, node: u32, arguments: &[u32]) -> Step {
    let len = 40 + 4 * arguments.len() as u32;
    let header = [len, opcode, 1, 0, node, 0, 0, 0, 0, 0];
    ask(1, &[&header, arguments].concat(), &[16, 300])
}

fn requests() -> Vec<(Kind, Vec<Step>)> {
    let block = |read_only, asynchronous| {
        let write = Offer(0, vec![words(&[1, 0, 2, 0]), vec![9; 512]], vec![1]);
        let others = [0, 4, 8].map(|kind| ask(0, &[kind, 0, 1, 0], &[512, 1]));
        let kind = Kind::Block {
            read_only,
            asynchronous,
        };
        (kind, [&[write, Process][..], &others].concat())
    };
    let scratch_disk = vec![
        Offer(0, vec![words(&[1, 0, 16, 0]), vec![9; 4096]], vec![1]),
        ask(0, &[0, 0, 0, 0], &[16_384, 1]),
        Process,
        ask(0, &[11, 0, 0, 0, 8, 0, 16, 0], &[1]),
        ask(0, &[13, 0, 0, 0, 0, 0, 8, 1], &[1]),
    ];
    let balloon = vec![
        ask(0, &[3000, 3001], &[]),
        ask(1, &[3000], &[]),
        ask(2, &[5, 42, 0], &[]),
        ask(3, &[], &[8192]),
        Write(0x104, words(&[2])),
    ];
    let net = vec![
        ask(0, &[], &[20, 40_000]),
        ask(0, &[], &[40_000]),
        ask(1, &[1; 16], &[]),
        ask(1, &[2; 16], &[]),
        Arrive(vec![3; 70]),
    ];
    let packet = |op: u32, len| [3, 0, 2, 0, 1, 1 << 30, len, 1 | op << 16, 0, 4096, 0, 7];
    let vsock = vec![
        ask(1, &[0; 11], &[]),
        ask(0, &[], &[100]),
        Process,
        ask(1, &packet(2, 0), &[]),
        ask(1, &packet(5, 4), &[]),
        ask(0, &[], &[50, 50]),
        Arrive(vec![3; 9]),
    ];
    let fs = vec![
        fuse(26, 0, &[7, 38, 4096, 0]),
        fuse(35, 1, &[2, 0o100_644, 0, 0, 0x61]),
        Process,
        fuse(16, 2, &[1, 0, 0, 0, 4, 0, 0, 0, 0, 0, 7]),
        fuse(15, 2, &[1, 0, 0, 0, 99, 0, 0, 0, 0, 0]),
    ];
    vec![
        (Kind::Pmem { limited: true }, vec![ask(0, &[0], &[4])]),
        (Kind::Entropy { limited: true }, vec![ask(0, &[], &[64])]),
        (Kind::Balloon { eager: true }, balloon),
        block(false, false),
        block(false, true),
        block(true, false),
        (Kind::Net, net),
        (Kind::Vsock, vsock),
        (Kind::Fs, fs),
        (Kind::ScratchDisk, scratch_disk),
    ]
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let ending = [
        Process,
        Migrate(vec![(999, 0)]),
        Pause,
        Resume,
        Start(1 << 29),
        Store(0x9000, words(&[0xa000, 0, 64, WRITE.into()])),
        Describe(0, 0, (0x9000, 16, INDIRECT, 0)),
        Publish(0, 0),
        Process,
        Read(0x100, 4),
        // By their indices: a reset, the features, and one queue of the largest size.
        Set(28, 0),
        Set(9, 1),
        Set(8, 1),
        Set(14, 16),
        Set(32, 0x1000),
        Set(36, 0x1400),
        Set(40, 0x1800),
        Set(17, 1),
        Set(28, 15),
        Process,
    ];
    let seed = |(kind, steps): (Kind, Vec<Step>)| encode(kind, &[&steps[..], &ending].concat());
    requests().into_iter().map(seed).collect()
}

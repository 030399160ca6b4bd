//! Bulk transfer over vsock, to and from a server in the guest.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use crate::contenders::Field;
use crate::error::Context;
use crate::sample::{Measure, Sample, now};
use crate::{Result, Workload};

const TO_GUEST: Measure = Measure {
    name: "vsock to the guest",
    unit: "MiB/s",
};
const FROM_GUEST: Measure = Measure {
    name: "vsock from the guest",
    unit: "MiB/s",
};
const PORT: u32 = 5000;
const MIBS: usize = 4;
/// One transfer does the work of this many ordinary samples.
const RUNS_PER_TRANSFER: usize = 10;

/// For each order of a direction and a count of MiB, moves the data and then says how much it was.
const SERVER: &str = "import socket, threading
def serve(server):
    peer, _ = server.accept()
    reader, block = peer.makefile('rb'), bytearray(1 << 20)
    while order := reader.read(2):
        moved = 0
        for _ in range(order[1]):
            moved += reader.readinto(block) if order[0] else peer.send(block)
        peer.sendall(moved.to_bytes(8, 'little'))
server = socket.socket(socket.AF_VSOCK)
server.bind((socket.VMADDR_CID_ANY, 5000))
server.listen()
threading.Thread(target=serve, args=[server], daemon=True).start()";

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let mut served = Vec::new();
    for contender in &field.cloners {
        let (mut guest, ..) = field.first_result(&**contender, &Workload::code(SERVER, ""))?;
        served.push((contender.name(), guest.connect(PORT)?, guest));
    }
    let (mut block, mut samples) = (vec![1; 1 << 20], Vec::new());
    let right = Workload::code("", &(MIBS << 20).to_string());
    for measure in [TO_GUEST, FROM_GUEST] {
        samples.extend(field.rounds(
            measure,
            field.settings.runs.div_ceil(RUNS_PER_TRANSFER),
            |index| {
                let mut round = Vec::new();
                for (name, stream, _) in &mut served {
                    let began = now();
                    let moved =
                        transfer(stream, &mut block, measure == TO_GUEST).cannot("use vsock")?;
                    round.push(Sample::new(
                        measure,
                        name,
                        index,
                        MIBS as f64 / (now() - began).as_secs_f64(),
                    ));
                    right.check_text(name, 0, &moved.to_string(), b"")?;
                }
                Ok(round)
            },
        )?);
    }
    served.into_iter().for_each(|(_, _, guest)| guest.close());
    Ok(samples)
}

fn transfer(stream: &mut UnixStream, block: &mut [u8], to_guest: bool) -> io::Result<u64> {
    stream.write_all(&[to_guest.into(), MIBS as u8])?;
    for _ in 0..MIBS {
        match to_guest {
            true => stream.write_all(block)?,
            false => stream.read_exact(block)?,
        }
    }
    let mut moved = [0; 8];
    stream.read_exact(&mut moved)?;
    Ok(u64::from_le_bytes(moved))
}

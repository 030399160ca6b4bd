//! Bulk transfer to and from a server in the guest, and that over vsock.

use std::io::{self, Read, Write};

use crate::contenders::Field;
use crate::error::Context;
use crate::sample::{Measure, Sample, now};
use crate::{Result, Workload};

pub(crate) const PORT: u16 = 5000;
const MIBS: usize = 4;
/// One transfer does the work of this many ordinary samples.
pub(crate) const RUNS_PER_TRANSFER: usize = 10;

/// For each order of a direction and a count of MiB, moves the data and then says how much it was.
pub(crate) const SERVE: &str = "import socket
def serve(server):
    answer(server.accept()[0])
def answer(peer):
    reader, block = peer.makefile('rb'), bytearray(1 << 20)
    while order := reader.read(2):
        moved = 0
        for _ in range(order[1]):
            moved += reader.readinto(block) if order[0] else peer.send(block)
        peer.sendall(moved.to_bytes(8, 'little'))
";

/// A cell that leaves [`SERVE`] listening on vsock.
pub(crate) fn vsock_server() -> String {
    format!(
        "{SERVE}import threading
server = socket.socket(socket.AF_VSOCK)
server.bind((socket.VMADDR_CID_ANY, {PORT}))
server.listen()
threading.Thread(target=serve, args=[server], daemon=True).start()"
    )
}

pub(crate) fn over_vsock(field: &Field<'_>) -> Result<Vec<Sample>> {
    let server = vsock_server();
    let (mut guests, mut streams) = (Vec::new(), Vec::new());
    for contender in &field.cloners {
        let (mut guest, ..) = field.first_result(&**contender, &Workload::code(&server, ""))?;
        streams.push((contender.name(), guest.connect(PORT.into())?));
        guests.push(guest);
    }
    let samples = both_ways(
        field,
        ["vsock to the guest", "vsock from the guest"],
        &mut streams,
    );
    guests.into_iter().for_each(|guest| guest.close());
    samples
}

/// Measures each monitor's stream to [`SERVE`]: to the guest, and then from it.
pub(crate) fn both_ways(
    field: &Field<'_>,
    names: [&'static str; 2],
    streams: &mut [(&'static str, impl Read + Write)],
) -> Result<Vec<Sample>> {
    let (mut block, mut samples) = (vec![1; 1 << 20], Vec::new());
    let right = Workload::code("", &(MIBS << 20).to_string());
    for (name, to_guest) in names.into_iter().zip([true, false]) {
        let (measure, runs) = (
            Measure {
                name,
                unit: "MiB/s",
            },
            field.settings.runs.div_ceil(RUNS_PER_TRANSFER),
        );
        samples.extend(field.rounds(measure, runs, |index| {
            let mut round = Vec::new();
            for (monitor, stream) in &mut *streams {
                let began = now();
                let moved = transfer(stream, &mut block, to_guest)
                    .cannot("move data to or from the guest")?;
                round.push(Sample::new(
                    measure,
                    monitor,
                    index,
                    MIBS as f64 / (now() - began).as_secs_f64(),
                ));
                right.check_text(monitor, 0, &moved.to_string(), b"")?;
            }
            Ok(round)
        })?);
    }
    Ok(samples)
}

fn transfer(stream: &mut (impl Read + Write), block: &mut [u8], to_guest: bool) -> io::Result<u64> {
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

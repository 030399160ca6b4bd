//! TCP's throughput between a guest and its host, over a TAP device in a network namespace that
//! holds nothing else.

use std::net::TcpStream;
use std::thread;

use keiki_sandbox::Job;
use keiki_toolchain::Tool;
use rustix::thread::UnshareFlags;
use serde_json::json;

use crate::contenders::Field;
use crate::error::Context;
use crate::sample::Sample;
use crate::transfer::{self, PORT};
use crate::{Result, Workload, api};

const IP: Tool = Tool::new("ip", "iproute2");
const MEASURES: [&str; 2] = ["network to the guest", "network from the guest"];

/// Gives `eth0` the address in its argument, listens there, and leaves a child to serve.
const SERVER: &str = "import fcntl, os, struct, sys
server, (SET_FLAGS, SET_ADDRESS, UP) = socket.socket(), (0x8914, 0x8916, 1)
fcntl.ioctl(server, SET_ADDRESS, struct.pack('16sH2x4s16x', b'eth0', socket.AF_INET, socket.inet_aton(sys.argv[1])))
fcntl.ioctl(server, SET_FLAGS, struct.pack('16sH22x', b'eth0', UP))
server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
server.bind(('', int(sys.argv[2])))
server.listen()
os.fork() or serve(server)";

/// A namespace is a thread's, and its children's, so this has a thread of its own.
pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    thread::scope(|scope| scope.spawn(|| measure_alone(field)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn measure_alone(field: &Field<'_>) -> Result<Vec<Sample>> {
    #[expect(unsafe_code, reason = "makes a namespace")]
    // SAFETY: only unsharing the descriptors could be unsound.
    let unshared = unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) };
    unshared.cannot("make a network namespace; run this suite as root, or under `unshare -r`")?;

    let booters = api::booters(field, &field.settings.boot_machine, |index| {
        for arguments in [
            format!("tuntap add tap{index} mode tap"),
            format!("address add 192.168.{index}.1/24 dev tap{index}"),
            format!("link set tap{index} up"),
        ] {
            IP.call().args(arguments.split(' ')).run(field.build)?;
        }
        Ok(
            json!({"network-interfaces": [{"iface_id": "eth0", "host_dev_name": format!("tap{index}")}]}),
        )
    })?;
    let (mut guests, mut streams) = (Vec::new(), Vec::new());
    for (index, booter) in booters.iter().enumerate() {
        let (address, code) = (
            format!("192.168.{index}.2"),
            [transfer::SERVE, SERVER].concat(),
        );
        let mut job = Job::command(["python3", "-c", &code, &address, &PORT.to_string()]);
        job.user = Some("root".into());
        guests.push(
            field
                .first_result(
                    &**booter,
                    &Workload {
                        job,
                        expected: Some(String::new()),
                    },
                )?
                .0,
        );
        let stream =
            TcpStream::connect((address, PORT)).and_then(|it| it.set_nodelay(true).map(|()| it));
        streams.push((booter.name(), stream.cannot("reach the guest by TCP")?));
    }
    transfer::both_ways(field, MEASURES, &mut streams)
}

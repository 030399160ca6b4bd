//! Streams between the host and a server in the guest.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use keiki_sandbox::{Job, JobId, Sandbox};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::fixture::{
    ESCAPE_THE_FREEZER, eval, pattern, sandbox, save, sh, spawn, start_until_ready, succeeded,
    with_input,
};

crate::tests![
    a_bulk_transfer_survives_readers_that_pause,
    small_writes_to_a_slow_reader_all_arrive,
    a_reply_follows_a_half_close,
    a_port_with_no_listener_is_refused,
    clients_that_vanish_do_no_harm,
    a_save_under_traffic_disturbs_neither_source_nor_copy,
];

const PORT: u32 = 5000;
const LISTEN: &str = "import socket, threading, time
server = socket.socket(socket.AF_VSOCK)
server.bind((socket.VMADDR_CID_ANY, 5000))
server.listen(256)";
/// Serves each connection on a thread, and pauses now and then.
const ECHO: &str = "def echo(peer):
    count = 0
    try:
        while data := peer.recv(1 << 16):
            peer.sendall(data)
            if (count := count + 1) % 100 == 0:
                time.sleep(0.1)
    except OSError:
        pass
    peer.close()
def serve():
    while True:
        threading.Thread(target=echo, args=server.accept()[:1], daemon=True).start()
threading.Thread(target=serve, daemon=True).start()";

fn echoing() -> Sandbox {
    let mut sandbox = sandbox();
    eval(&mut sandbox, &format!("{LISTEN}\n{ECHO}"));
    sandbox
}

/// Starts `code`, which has the first connection as `peer`.
fn serve_once(sandbox: &mut Sandbox, code: &str) -> (JobId, UnixStream) {
    let code = format!("{LISTEN}\nprint('ready')\npeer, _ = server.accept()\n{code}");
    let id = start_until_ready(sandbox, &with_input(Job::code(code)));
    (id, sandbox.connect_to_vsock(PORT).unwrap())
}

/// Sends `data` through an echo server, and runs `meanwhile` halfway through reading it back.
fn assert_echoed(stream: &UnixStream, data: &[u8], meanwhile: impl FnOnce()) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = stream;
            writer.write_all(data).unwrap();
            writer.shutdown(Shutdown::Write).unwrap();
        });
        let (mut reader, mut echoed) = (stream, vec![0; data.len() / 2]);
        reader.read_exact(&mut echoed).unwrap();
        meanwhile();
        reader.read_to_end(&mut echoed).unwrap();
        assert!(echoed == data, "{} of {} bytes", echoed.len(), data.len());
    });
}

fn a_bulk_transfer_survives_readers_that_pause() {
    let mut sandbox = echoing();
    let stream = sandbox.connect_to_vsock(PORT).unwrap();
    assert_echoed(&stream, &pattern(32 << 20), || {
        drop(sh(&mut sandbox, "sleep 1"))
    });
}

fn small_writes_to_a_slow_reader_all_arrive() {
    let mut sandbox = sandbox();
    let code = "input()\nlist(peer.makefile('rb').read()) == [n % 256 for n in range(3000) for _ in range(200)]";
    let (id, mut stream) = serve_once(&mut sandbox, code);
    for number in 0..3000 {
        let mut room = [PollFd::new(&stream, PollFlags::OUT)];
        if poll(&mut room, Some(&Timespec::default())) == Ok(0) {
            // Only once everything on the way is full does the guest start to read.
            sandbox.write_input(id, b"go\n");
        }
        stream.write_all(&[number as u8; 200]).unwrap();
        // A round trip through the monitor keeps it from joining one write to the next.
        sandbox.workspace_changes().unwrap();
    }
    drop(stream);
    assert_eq!(
        succeeded(sandbox.wait(id).unwrap()).value().unwrap(),
        "True"
    );
}

fn a_reply_follows_a_half_close() {
    let mut sandbox = sandbox();
    let code = "peer.sendall(peer.makefile('rb').read().upper()); peer.close()";
    let (_, mut stream) = serve_once(&mut sandbox, code);
    stream.write_all(b"question").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), "QUESTION");
}

fn a_port_with_no_listener_is_refused() {
    let mut sandbox = sandbox();
    assert_eq!(
        sandbox
            .connect_to_vsock(PORT)
            .unwrap()
            .read(&mut [0])
            .unwrap(),
        0
    );
}

fn clients_that_vanish_do_no_harm() {
    let mut sandbox = echoing();
    for _ in 0..200 {
        let mut stream = sandbox.connect_to_vsock(PORT).unwrap();
        stream.write_all(b"half of a fra").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stream.write_all(b"me that nobody reads back").unwrap();
    }
    assert_eq!(sh(&mut sandbox, "echo alive"), "alive\n");
    assert_echoed(&sandbox.connect_to_vsock(PORT).unwrap(), b"whole", || {});
}

fn a_save_under_traffic_disturbs_neither_source_nor_copy() {
    let mut source = echoing();
    eval(&mut source, ESCAPE_THE_FREEZER);
    let chatter = source.start(&Job::command(["seq", "300000"])).unwrap();
    let stream = source.connect_to_vsock(PORT).unwrap();
    let mut saved = None;
    assert_echoed(&stream, &pattern(4 << 20), || {
        saved = Some(save(&mut source))
    });
    let counted = succeeded(source.wait(chatter).unwrap()).stdout.text();
    assert!(
        counted
            .lines()
            .map(|line| line.parse::<u32>().unwrap())
            .eq(1..=300_000)
    );

    let mut copy = spawn(&saved.unwrap().1);
    assert_echoed(
        &copy.connect_to_vsock(PORT).unwrap(),
        &pattern(1 << 20),
        || {},
    );
    // The thread that served the source's connection has been told of its end.
    eval(
        &mut copy,
        "while threading.active_count() > 2: time.sleep(0.01)",
    );
    copy.attach(chatter).unwrap();
    assert!(
        succeeded(copy.wait(chatter).unwrap())
            .stdout
            .text()
            .ends_with("\n300000\n")
    );
}

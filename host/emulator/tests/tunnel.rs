//! Both ends of the tunnel in one process, for the cases that need no boot.

#![cfg(test)]

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use keiki_emulator_agent::tunnel::{BACKLOG, Finisher, MAX_CONNECTIONS, Tunnel};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, getrlimit, setrlimit};

struct Rig {
    outer: Arc<TcpListener>,
    inner: TcpListener,
    port: UnixStream,
    finisher: Finisher,
    carrier: JoinHandle<io::Result<()>>,
}

impl Rig {
    fn new(patience: Duration) -> Self {
        let [outer, inner] = ["127.0.0.1:0"; 2].map(|any| TcpListener::bind(any).unwrap());
        rustix::net::listen(&inner, BACKLOG).unwrap();
        let outer = Arc::new(outer);
        let (near, far) = UnixStream::pair().unwrap();
        let port = far.try_clone().unwrap();
        let near = Tunnel::new(near.into(), vec![outer.clone()], Vec::new()).unwrap();
        let far = Tunnel::new(far.into(), Vec::new(), vec![inner.local_addr().unwrap()]).unwrap();
        thread::spawn(move || far.run(Duration::MAX));
        Self {
            outer,
            inner,
            port,
            finisher: near.finisher(),
            carrier: thread::spawn(move || near.run(patience)),
        }
    }

    fn client(&self) -> TcpStream {
        TcpStream::connect(self.outer.local_addr().unwrap()).unwrap()
    }

    fn connect(&self) -> (TcpStream, TcpStream) {
        (self.client(), self.inner.accept().unwrap().0)
    }
}

fn pass_a_byte(mut from: &TcpStream, mut to: &TcpStream) {
    let mut byte = [0];
    from.write_all(b"x").unwrap();
    to.read_exact(&mut byte).unwrap();
    assert_eq!(&byte, b"x");
}

/// Writes until everything on the way is full, and returns how much that took.
fn fill(rig: &Rig, mut writer: &TcpStream) -> u64 {
    let (client, server) = rig.connect();
    writer.set_nonblocking(true).unwrap();
    let (mut total, mut refusals) = (0, 0);
    while refusals < 100 {
        match writer.write(&[7; 1 << 16]) {
            Ok(written) => (total, refusals) = (total + written as u64, 0),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                // This gives both ends a turn, and shows that the stall holds up no other.
                pass_a_byte(&client, &server);
                pass_a_byte(&server, &client);
                refusals += 1;
            }
        }
        assert!(total < 256 << 20, "nothing pushes back");
    }
    total
}

fn count_to_end(mut reader: &TcpStream) -> Result<u64, ErrorKind> {
    io::copy(&mut reader, &mut io::sink()).map_err(|error| error.kind())
}

#[test]
fn a_stalled_connection_pushes_back_holds_up_no_other_and_loses_nothing() {
    let rig = Rig::new(Duration::MAX);
    let (client, server) = rig.connect();
    for (writer, reader) in [(&client, &server), (&server, &client)] {
        let written = fill(&rig, writer);
        writer.set_nonblocking(false).unwrap();
        writer.shutdown(Shutdown::Write).unwrap();
        assert_eq!(count_to_end(reader), Ok(written));
    }
}

#[test]
fn connections_past_the_limit_wait_for_one_to_close() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let rig = Rig::new(Duration::MAX);
    let mut pairs = Vec::from_iter((0..MAX_CONNECTIONS).map(|_| rig.connect()));
    let waiting = rig.client();
    for (client, server) in &pairs[..3] {
        pass_a_byte(client, server);
    }
    rig.inner.set_nonblocking(true).unwrap();
    assert_eq!(
        rig.inner.accept().unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    rig.inner.set_nonblocking(false).unwrap();
    pairs.pop();
    pass_a_byte(&waiting, &rig.inner.accept().unwrap().0);
}

#[test]
fn a_server_that_closes_without_reading_gives_its_answer_and_then_a_reset() {
    let rig = Rig::new(Duration::MAX);
    let (mut client, mut server) = rig.connect();
    client.write_all(b"request").unwrap();
    server.peek(&mut [0]).unwrap();
    server.write_all(b"refused").unwrap();
    drop(server);
    let mut answer = Vec::new();
    let ending = client.read_to_end(&mut answer).unwrap_err();
    assert_eq!(answer, b"refused");
    assert_eq!(ending.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_client_that_leaves_stops_the_server_writing() {
    let rig = Rig::new(Duration::MAX);
    let (_, mut server) = rig.connect();
    let error = io::copy(&mut io::repeat(0), &mut server).unwrap_err();
    let expected = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
    assert!(expected.contains(&error.kind()), "{error}");
}

#[test]
fn a_connection_that_nobody_takes_is_reset() {
    let rig = Rig::new(Duration::MAX);
    let client = rig.client();
    let mut queued = [PollFd::new(&rig.inner, PollFlags::IN)];
    poll(&mut queued, None).unwrap();
    drop(rig.inner);
    assert_eq!(count_to_end(&client), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_port_that_closes_resets_its_connections() {
    let rig = Rig::new(Duration::MAX);
    let (client, _server) = rig.connect();
    rig.port.shutdown(Shutdown::Both).unwrap();
    assert_eq!(count_to_end(&client), Err(ErrorKind::ConnectionReset));
    rig.carrier.join().unwrap().unwrap();
}

#[test]
fn finishing_delivers_all_that_was_written_and_waits_for_no_client_to_close() {
    let rig = Rig::new(Duration::MAX);
    let (client, server) = rig.connect();
    let written = fill(&rig, &server);
    drop(server);
    rig.finisher.finish();
    assert_eq!(count_to_end(&client), Ok(written));
    rig.carrier.join().unwrap().unwrap();
}

#[test]
fn finishing_gives_up_on_a_client_that_does_not_read() {
    let rig = Rig::new(Duration::ZERO);
    let (client, server) = rig.connect();
    fill(&rig, &server);
    rig.finisher.finish();
    rig.carrier.join().unwrap().unwrap();
    assert_eq!(count_to_end(&client), Err(ErrorKind::ConnectionReset));
}

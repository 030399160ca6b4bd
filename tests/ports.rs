//! Connections to a guest's TCP ports.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use keiki_sandbox::{Error, Job};

use crate::fixture::{pattern, sandbox, start_until_ready};
use crate::program::{keiki, spawn_until_ready};

crate::tests![
    connections_carry_exact_bytes_side_by_side_and_close_by_halves,
    the_command_line_publishes_a_port,
];

/// Answers each connection, once that has ended its side, with its bytes in reverse.
const SERVER: &str = "import socket, threading
def answer(client):
    with client:
        client.sendall(client.makefile('rb').read()[::-1])
server = socket.create_server(('127.0.0.1', 8000))
print('ready')
for _ in range(3):
    threading.Thread(target=answer, args=[server.accept()[0]]).start()";

fn connections_carry_exact_bytes_side_by_side_and_close_by_halves() {
    let mut sandbox = sandbox();
    let Err(Error::Port { source, .. }) = sandbox.connect_to_port(8000) else {
        panic!()
    };
    assert_eq!(source.kind(), ErrorKind::ConnectionRefused);

    start_until_ready(&mut sandbox, &Job::code(SERVER));
    let clients = [0, 1, 3_000_000].map(|length| {
        let (mut stream, mut bytes) = (sandbox.connect_to_port(8000).unwrap(), pattern(length));
        thread::spawn(move || {
            stream.write_all(&bytes).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
            let mut answer = Vec::new();
            stream.read_to_end(&mut answer).unwrap();
            bytes.reverse();
            answer == bytes
        })
    });
    assert_eq!(clients.map(|it| it.join().unwrap()), [true; 3]);
}

fn the_command_line_publishes_a_port() {
    let mut child = spawn_until_ready(&mut keiki(&["-p", "0:8000", "--code", SERVER]));
    let mut notices = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let line = notices
        .find(|it| it.starts_with("keiki: forwarding 127.0.0.1:"))
        .unwrap();
    for text in ["abc", "de", "the last answer outlives its job"] {
        let mut stream = TcpStream::connect(line.split(' ').nth(2).unwrap()).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(
            std::io::read_to_string(stream).unwrap(),
            String::from_iter(text.chars().rev())
        );
    }
    assert!(child.wait().unwrap().success());
}

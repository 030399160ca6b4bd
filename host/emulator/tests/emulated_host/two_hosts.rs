//! One caller on a terminal runs two hosts at once: one reads keys, and the other serves ports.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{env, process, thread};

use keiki_emulator::{Command, is_terminal, listener, shell_status, window_size};
use rustix::process::{Pid, Signal, ioctl_tiocsctty, kill_process, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::{line, prepare, qemu_of};

const CROWD: usize = 300;

/// Each line is one write, so the two hosts' lines do not mix.
const KEYS_SCRIPT: &str = r#"
    "$0" --two-hosts pty
    "$0" --two-hosts window
    "$0" --two-hosts window </dev/null
    for _ in 1 2; do echo "key $(head -c1 | od -An -tx1)"; done
    trap '"$0" --two-hosts window' WINCH
    trap 'exit 7' TERM
    sleep infinity &
    echo waiting
    while true; do wait; done
"#;

const PORTS_SCRIPT: &str = r#"
    trap 'echo "resized too"' WINCH
    "$0" --two-hosts serve &
    while wait $!; status=$?; ((status == 128 + 28)); do true; done
    exit $status
"#;

pub(crate) fn play(role: &str) {
    match role {
        "call" => call(),
        "pty" => use_a_pty(),
        "window" => println!(
            "{:?} {:?}",
            window_size(io::stdin()),
            window_size(io::stdout())
        ),
        _ => serve(),
    }
}

pub(crate) fn terminals_ports_and_signals_reach_two_hosts_at_once() {
    prepare();
    let (mut keyboard, terminal) = open_raw_pty();
    resize(&keyboard, 24, 80);
    let mut caller = process::Command::new(env::current_exe().unwrap())
        .args(["--two-hosts", "call"])
        .stdin(terminal.try_clone().unwrap())
        .stdout(terminal)
        .spawn()
        .unwrap();
    let screen = &mut BufReader::new(keyboard.try_clone().unwrap());
    let [echo, other]: [SocketAddr; 2] = [(); 2].map(|()| line(screen).parse().unwrap());

    // All of this happens during the boot.
    qemu_of(&caller);
    resize(&keyboard, 30, 100);
    keyboard.write_all(b"\x03").unwrap();
    let mut early = TcpStream::connect(other).unwrap();
    early.write_all(b"early").unwrap();

    assert_eq!(line(screen), "pty: true Some((5, 7)) typed");
    assert_eq!(line(screen), "Some((30, 100)) Some((30, 100))");
    assert_eq!(line(screen), "None Some((30, 100))");
    assert_eq!(line(screen), "key  03");
    keyboard.write_all(b"\r").unwrap();
    assert_eq!(line(screen), "key  0d");
    assert_eq!(line(screen), "waiting");

    // The server has closed its half, and still reads.
    let greeting = io::read_to_string(&early).unwrap();
    assert_eq!(greeting, format!("{other}, input: false, NotFound"));
    early.write_all(b" and late").unwrap();
    early.shutdown(Shutdown::Write).unwrap();
    assert_eq!(line(screen), "early and late");

    resize(&keyboard, 50, 132);
    let mut answers = [line(screen), line(screen)];
    answers.sort();
    assert_eq!(answers, ["Some((50, 132)) Some((50, 132))", "resized too"]);

    a_crowd_is_served_past_a_stalled_client(echo);

    let idle = TcpStream::connect(echo).unwrap();
    assert_eq!(exchange(&idle, b"idle"), b"idle");
    let last = TcpStream::connect(other).unwrap();
    assert!(read_to_end(&last) == pattern());
    assert_eq!(line(screen), "ports: 0");
    assert_eq!(read_to_end(&idle), b"");

    // The run that is left still has the signals.
    kill_process(Pid::from_child(&caller), Signal::TERM).unwrap();
    assert_eq!(line(screen), "keys: 7");
    keyboard.write_all(b"for the caller\n").unwrap();
    assert_eq!(line(screen), "for the caller");
    kill_process(Pid::from_child(&caller), Signal::TERM).unwrap();
    assert_eq!(shell_status(caller.wait().unwrap()), 128 + 15);
}

fn a_crowd_is_served_past_a_stalled_client(echo: SocketAddr) {
    let mut stalled = TcpStream::connect(echo).unwrap();
    stalled.set_nonblocking(true).unwrap();
    let full = io::copy(&mut io::repeat(0), &mut stalled).unwrap_err();
    assert_eq!(full.kind(), io::ErrorKind::WouldBlock);

    let crowd = Vec::from_iter((0..CROWD).map(|_| TcpStream::connect(echo).unwrap()));
    for (number, client) in crowd.iter().enumerate() {
        let message = number.to_le_bytes();
        assert_eq!(exchange(client, &message), message);
    }
    let bulk = TcpStream::connect(echo).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            (&bulk).write_all(&pattern()).unwrap();
            bulk.shutdown(Shutdown::Write).unwrap();
        });
        assert!(read_to_end(&bulk) == pattern());
    });
}

fn call() {
    setsid().unwrap();
    ioctl_tiocsctty(io::stdin()).unwrap();
    let listeners = ["127.0.0.1:0"; 2].map(|any| Arc::new(TcpListener::bind(any).unwrap()));
    for listener in &listeners {
        println!("{}", listener.local_addr().unwrap());
    }
    let bash = |script: &str| Command {
        args: vec![
            "-c".into(),
            script.into(),
            env::current_exe().unwrap().into(),
        ],
        memory_mib: 1024,
        ..Command::new("bash")
    };
    let ports = Command {
        stdin: false,
        listeners: listeners.into(),
        ..bash(PORTS_SCRIPT)
    };
    let emulator = prepare();
    let run = |command| shell_status(emulator.run(&command).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| println!("ports: {}", run(ports)));
        println!("keys: {}", run(bash(KEYS_SCRIPT)));
    });
    for typed in io::stdin().lines() {
        println!("{}", typed.unwrap());
    }
}

fn serve() {
    let (echo, other) = (listener(0).unwrap(), listener(1).unwrap());
    let (mut early, _) = other.accept().unwrap();
    let (address, beyond) = (other.local_addr().unwrap(), listener(2).unwrap_err().kind());
    let input = is_terminal(io::stdin());
    write!(early, "{address}, input: {input}, {beyond:?}").unwrap();
    early.shutdown(Shutdown::Write).unwrap();
    println!("{}", io::read_to_string(early).unwrap());

    thread::spawn(move || {
        for client in echo.incoming().map(Result::unwrap) {
            thread::spawn(move || io::copy(&mut &client, &mut &client));
        }
    });
    other.accept().unwrap().0.write_all(&pattern()).unwrap();
}

fn use_a_pty() {
    let (mut keyboard, terminal) = open_raw_pty();
    resize(&keyboard, 5, 7);
    keyboard.write_all(b"typed\n").unwrap();
    let (is_one, size) = (is_terminal(&terminal), window_size(&terminal));
    let typed = line(&mut BufReader::new(terminal));
    println!("pty: {is_one} {size:?} {typed}");
}

fn open_raw_pty() -> (File, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = openpt(flags).unwrap();
    unlockpt(&keyboard).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let mut modes = tcgetattr(&terminal).unwrap();
    modes.make_raw();
    tcsetattr(&terminal, OptionalActions::Now, &modes).unwrap();
    (keyboard.into(), terminal.into())
}

fn resize(terminal: impl AsFd, ws_row: u16, ws_col: u16) {
    let size = Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size).unwrap();
}

fn pattern() -> Vec<u8> {
    Vec::from_iter(0..=250).repeat(12_000)
}

fn exchange(mut client: &TcpStream, message: &[u8]) -> Vec<u8> {
    client.write_all(message).unwrap();
    read_to_end(client.take(message.len() as u64))
}

fn read_to_end(mut source: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).unwrap();
    bytes
}

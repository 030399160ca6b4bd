//! A guest's network. Every server is a mock on loopback.

#[path = "../../host/egress/tests/egress/mock.rs"]
mod mock;
pub(crate) mod tools;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::{fs, io, thread};

use keiki_sandbox::egress::{Direct, Policy, Uplink};
use keiki_sandbox::{Job, Network, Options, Pool, Sandbox};
use serde_json::Value;

use self::mock::{AUTHORITY, Mock};
use crate::fixture::{as_root, eval, sandbox, save, sh, shell, spawn, succeeded, warm};
use crate::program::{assert_refused, keiki, run, spawn_until_ready};

crate::tests![
    without_a_rule_even_root_reaches_nothing_and_each_denial_explains_itself,
    programs_connect_on_any_port_with_no_settings,
    copies_drop_open_connections_and_keep_the_policy,
    the_command_line_follows_its_policy_file_and_logs_each_connection,
];

/// What becomes of `work`: its value, or the name of its error.
const TRY: &str = "import socket
def attempt(work, *arguments):
    try: return work(*arguments)
    except OSError as error: return type(error).__name__
def connect(host, port): return socket.create_connection((host, port))
def echo(peer): peer.sendall(b'x'); return peer.recv(1)
";

/// Admits `rules`, whose names are all on loopback.
fn policy(rules: &[&str]) -> Policy {
    let mut policy = Policy::default();
    for name in ["a.test", "b.test"] {
        policy.pin(name, Ipv4Addr::LOCALHOST.into()).unwrap();
    }
    rules
        .iter()
        .for_each(|rule| _ = policy.allow(rule).unwrap());
    policy
}

/// For a host whose company's authority signs for the mocks.
fn options(policy: Policy) -> Options {
    let mut options = Options::default();
    options.network = Network::from(policy);
    options.network.uplink = Some(
        Uplink::new(Direct)
            .trust(AUTHORITY.pem().as_bytes())
            .unwrap()
            .into(),
    );
    options
}

/// The port of a server that sends back what it gets.
fn echo_server() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    port
}

fn without_a_rule_even_root_reaches_nothing_and_each_denial_explains_itself() {
    let (mock, mut sandbox) = (Mock::mirror(None), sandbox());
    let code = format!(
        "{TRY}
def by_vsock(host):
    with socket.socket(socket.AF_VSOCK) as peer:
        peer.connect((2, 1027))
        peer.sendall(({}).to_bytes(2, 'little') + bytes([len(host)]) + host)
        return peer.recv(1)
print(attempt(connect, 'a.test', 443), attempt(connect, '192.0.2.1', 80), by_vsock(b'127.1'),
    attempt(socket.socket(type=socket.SOCK_DGRAM).sendto, b'', ('192.0.2.1', 53)))",
        mock.port
    );
    let output = succeeded(
        sandbox
            .run(&as_root(Job::command(["python3", "-c", &code])))
            .unwrap(),
    );
    assert_eq!(
        output.stdout.text(),
        "gaierror ConnectionRefusedError b'\\x01' OSError\n"
    );
    let rules = Vec::from_iter(output.denied.into_iter().flat_map(|it| it.rule));
    assert_eq!(
        rules,
        [
            "a.test",
            "192.0.2.1:80",
            &format!("127.0.0.1:{}", mock.port)
        ]
    );
    assert_eq!(mock.connections(), 0);

    let (status, stdout, stderr) = run(&mut keiki(&[
        "--json", "--", "getent", "ahostsv4", "a.test",
    ]));
    assert_eq!(
        (status, &*stderr),
        (
            Some(2),
            "keiki: denied a.test: no rule admits it; --allow a.test would admit it\n"
        )
    );
    assert_eq!(
        serde_json::from_str::<Value>(&stdout).unwrap()["denied"][0]["rule"],
        "a.test"
    );
}

fn programs_connect_on_any_port_with_no_settings() {
    let (port, pool) = (echo_server(), Pool::new(warm().clone(), 1).unwrap());
    pool.wait_until_full().unwrap();
    let mut sandbox = pool.claim(&options(policy(&["a.test"]))).unwrap();
    drop(pool);
    let code = format!(
        "{TRY}import concurrent.futures, os, threading
own = socket.create_server(('', {port}))
def round_trip(length):
    sent = os.urandom(length)
    with connect('a.test', {port}) as peer:
        threading.Thread(target=lambda: (peer.sendall(b'.' + sent), peer.shutdown(socket.SHUT_WR))).start()
        return peer.makefile('rb').read() == b'.' + sent
kept = connect('a.test', {port})
all(concurrent.futures.ThreadPoolExecutor(20).map(round_trip, [3_000_000, *range(30)])), attempt(connect, 'a.test', 1)"
    );
    assert_eq!(
        eval(&mut sandbox, &code),
        "(True, 'ConnectionRefusedError')"
    );

    sandbox.set_policy(policy(&["b.test"])).unwrap();
    let code = format!(
        "attempt(kept.recv, 1), attempt(connect, 'a.test', {port}), echo(connect('b.test', {port}))"
    );
    assert_eq!(
        eval(&mut sandbox, &code),
        "('ConnectionResetError', 'gaierror', b'x')"
    );

    let kill = "carrier=$(pgrep -f 'exe carry$'); kill -9 $carrier; while [ -e /proc/$carrier ]; do :; done";
    succeeded(sandbox.run(&as_root(shell(kill))).unwrap());
    assert_eq!(
        eval(&mut sandbox, &format!("echo(connect('b.test', {port}))")),
        "b'x'"
    );
}

fn copies_drop_open_connections_and_keep_the_policy() {
    let (port, mut rules) = (echo_server(), policy(&["a.test"]));
    rules.broker("TOKEN@b.test", "a secret value").unwrap();
    let mut source = warm().spawn(&options(rules)).unwrap();
    eval(
        &mut source,
        &format!("{TRY}kept = connect('a.test', {port}); echo(kept)"),
    );
    let check = |copy: &mut Sandbox, token: &str| {
        let code = format!(
            "attempt(kept.recv, 1), echo(connect('a.test', {port})), attempt(connect, 'c.test', 1)"
        );
        assert_eq!(
            eval(copy, &code),
            "('ConnectionResetError', b'x', 'gaierror')"
        );
        assert_eq!(sh(copy, "printf %s $TOKEN''"), token);
    };
    let checkpoint = source.snapshot().unwrap();
    check(&mut spawn(&checkpoint), "keiki-TOKEN-stand-in");
    check(&mut spawn(&save(&mut source).1), "");
    assert_eq!(eval(&mut source, "echo(kept)"), "b'x'");
    source.rollback(&checkpoint).unwrap();
    check(&mut source, "keiki-TOKEN-stand-in");
}

fn the_command_line_follows_its_policy_file_and_logs_each_connection() {
    let (port, directory) = (echo_server(), tempfile::tempdir().unwrap());
    let command = |more: &[&str]| {
        let mut command = keiki(&[
            "--policy",
            "net.toml",
            "--add-host",
            "a.test:127.0.0.1",
            "--network-log",
            "log",
        ]);
        command.args(more).current_dir(directory.path());
        command
    };
    let write = |text| fs::write(directory.path().join("net.toml"), text).unwrap();
    write("allow = ['*']");
    assert_refused(
        &mut command(&["--", "true"]),
        "net.toml:1: cannot use the rule",
    );
    write("");
    let writes_through = [
        "--workspace",
        ".",
        "--workspace-mode",
        "write-through",
        "--",
        "true",
    ];
    assert_refused(&mut command(&writes_through), "the guest could change");

    let code = format!(
        "{TRY}attempt(connect, 'a.test', {port}); input('ready\\n'); echo(connect('a.test', {port}))"
    );
    let mut child = spawn_until_ready(&mut command(&["--code", &code]));
    let mut notices = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    write("allow = a.test");
    assert!(notices.any(|it| it.starts_with("keiki: kept the network as it was: net.toml:1")));
    write("allow = ['a.test']");
    assert!(notices.any(|it| it.contains("now follows")));
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let mut answer = String::new();
    child
        .stdout
        .take()
        .unwrap()
        .read_to_string(&mut answer)
        .unwrap();
    assert_eq!(
        (&*answer, child.wait().unwrap().code()),
        ("b'x'\n", Some(0))
    );

    let log = fs::read_to_string(directory.path().join("log")).unwrap();
    let events = Vec::from_iter(
        log.lines()
            .map(|it| serde_json::from_str::<Value>(it).unwrap()),
    );
    let (first, last) = (&events[0], events.last().unwrap());
    assert!(
        first["verdict"] == "denied" && first["host"] == "a.test",
        "{log}"
    );
    assert!(
        last["verdict"] == "allowed" && last["address"] == "127.0.0.1",
        "{log}"
    );
    assert!(
        last["port"] == port && last["sent_bytes"] == 1 && last["sandbox"].is_string(),
        "{log}"
    );
}

//! Init's control connection, as another host would use it from `docs/protocol.md`.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use keiki_protocol::{
    Decoder, Event, Exec, Header, Hello, JobId, Kind, PORT, Reason, Request, VERSION,
};
use keiki_sandbox::{Error, Sandbox};

use crate::fixture::{sandbox, sh};

crate::tests![
    hosts_that_vanish_in_mid_frame_do_no_harm,
    bad_requests_are_refused,
    a_job_outlives_its_connection_until_it_is_killed,
    shutdown_ends_the_machine,
];

const JOB: JobId = JobId(100);

struct Host {
    stream: UnixStream,
    decoder: Decoder,
}

impl Host {
    fn connect(sandbox: &mut Sandbox) -> Self {
        Self {
            stream: sandbox.connect_to_vsock(PORT).unwrap(),
            decoder: Decoder::new(),
        }
    }

    fn send(&mut self, request: &Request<'_>) {
        self.stream.write_all(&encode(request)).unwrap();
    }

    fn next(&mut self) -> Event<'_> {
        while !self.decoder.has_event() {
            assert_ne!(
                self.decoder.fill(|space| self.stream.read(space)).unwrap(),
                0
            );
        }
        self.decoder.next_event().unwrap().unwrap()
    }

    fn ask(&mut self, request: &Request<'_>) -> Event<'_> {
        self.send(request);
        self.next()
    }

    /// Returns the jobs that are running.
    fn greet(&mut self) -> Vec<u32> {
        match self.ask(&Request::Hello(Hello { version: VERSION })) {
            Event::Welcome(welcome) => welcome.jobs,
            other => panic!("{other:?}"),
        }
    }

    fn is_closed(&mut self) -> bool {
        !matches!(self.stream.read(&mut [0]), Ok(1))
    }
}

fn thawed() -> Sandbox {
    let mut sandbox = sandbox();
    sh(&mut sandbox, "true");
    sandbox
}

fn encode(request: &Request<'_>) -> Vec<u8> {
    let mut frame = Vec::new();
    request.encode(&mut frame).unwrap();
    frame
}

fn exec(argv: [&str; 2]) -> Request<'static> {
    Request::Exec(
        JOB,
        Exec {
            argv: argv.map(Vec::from).into(),
            ..Exec::default()
        },
    )
}

fn hosts_that_vanish_in_mid_frame_do_no_harm() {
    let mut sandbox = thawed();
    let frame = encode(&exec(["/bin/echo", "alive"]));
    for cut in (1..frame.len()).cycle().take(200) {
        let mut host = Host::connect(&mut sandbox);
        assert!(host.greet().is_empty());
        host.stream.write_all(&frame[..cut]).unwrap();
    }
    let mut host = Host::connect(&mut sandbox);
    host.greet();
    host.stream.write_all(&frame).unwrap();
    host.stream.shutdown(Shutdown::Write).unwrap();
    assert!(matches!(host.next(), Event::Stdout(JOB, b"alive\n")));
    assert!(matches!(host.next(), Event::Exit(JOB, exit) if exit.status() == 0));
}

fn bad_requests_are_refused() {
    let mut sandbox = thawed();
    let mut host = Host::connect(&mut sandbox);
    assert!(matches!(host.ask(&Request::Ping), Event::Refused(..)));
    host.greet();
    assert!(matches!(
        host.ask(&Request::Attach(JOB)),
        Event::Refused(JOB, _)
    ));
    assert!(matches!(
        host.ask(&Request::Unknown(JOB, Kind(0x7f))),
        Event::Refused(JOB, _)
    ));
    assert!(matches!(host.ask(&Request::Ping), Event::Pong));

    let mut header = Header::parse(&encode(&exec(["a", "b"]))).unwrap();
    header.length = u32::MAX;
    host.stream.write_all(&header.to_bytes()).unwrap();
    assert!(matches!(host.next(), Event::Refused(..)));
    assert!(host.is_closed());
}

fn a_job_outlives_its_connection_until_it_is_killed() {
    let mut sandbox = thawed();
    let mut first = Host::connect(&mut sandbox);
    first.greet();
    first.send(&exec(["/bin/sleep", "100000"]));
    assert!(matches!(first.ask(&Request::Ping), Event::Pong));

    let mut second = Host::connect(&mut sandbox);
    assert_eq!(second.greet(), [JOB.0]);
    assert!(first.is_closed());
    second.send(&Request::Attach(JOB));
    let end = second.ask(&Request::Kill(JOB));
    assert!(
        matches!(&end, Event::Exit(JOB, exit) if exit.reason() != Reason::Exited),
        "{end:?}"
    );
}

fn shutdown_ends_the_machine() {
    let mut sandbox = thawed();
    let mut host = Host::connect(&mut sandbox);
    host.greet();
    host.send(&Request::Shutdown);
    assert!(host.is_closed());
    // The guest's sockets close a moment before it resets.
    let error = std::iter::repeat_with(|| sandbox.statistics()).find_map(Result::err);
    assert!(matches!(error, Some(Error::Crashed { .. })), "{error:?}");
}

//! The frames between host and guest, and the host's side of their conversation.

use keiki_protocol::{
    Cell, Credit, Decoder, Event, Exec, Exit, Failure, Frozen, JobId, Limits, Refusal, Request,
    Stream, Thaw, Welcome,
};
use keiki_sandbox::fuzzing::{Step, converse};

use crate::script::{encode, play};

const STREAM: u8 = 0;
const SESSION: u8 = 1;
const JOB: JobId = JobId(1);

pub(crate) fn run(input: &[u8]) {
    match input {
        [STREAM, size, bytes @ ..] => {
            for decode in [events, requests] {
                let whole = decode(&mut [bytes].into_iter());
                assert_eq!(decode(&mut bytes.chunks(usize::from(*size) + 1)), whole);
                assert_eq!(decode(&mut [&whole[..]].into_iter()), whole);
            }
        }
        [SESSION, script @ ..] => play(script, |(), steps| converse(steps)),
        _ => {}
    }
}

/// Defines a function that encodes again the frames in some chunks, up to the first bad one.
macro_rules! recoder {
    ($name:ident, $next:ident) => {
        fn $name(chunks: &mut dyn Iterator<Item = &[u8]>) -> Vec<u8> {
            let (mut decoder, mut frames) = (Decoder::new(), Vec::new());
            for chunk in chunks {
                decoder.push(chunk);
                while let Some(frame) = decoder.$next().transpose() {
                    let Ok(frame) = frame else { return frames };
                    frame.encode(&mut frames).unwrap();
                }
            }
            frames
        }
    };
}
recoder!(events, next_event);
recoder!(requests, next_request);

fn from_guest() -> Vec<Vec<u8>> {
    let refusal = Refusal {
        kind: 1,
        message: "no\n".into(),
    };
    let value = br#"{"type":"value","data":{"text/plain":"42"}}"#;
    let frames = [
        Event::Welcome(Welcome::default()),
        Event::Pong,
        Event::Frozen(Frozen { jobs: vec![1, 2] }),
        Event::Stdout(JOB, b"out"),
        Event::Stderr(JOB, b"err"),
        Event::Results(JOB, value),
        Event::Credit(JOB, Credit::new(Stream::Stdin, 99)),
        Event::Exit(JOB, Exit::default()),
        Event::Failed(JobId(2), Failure::default()),
        Event::Refused(JobId(3), refusal),
    ];
    let encode = |frame: &Event<'_>| {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes).unwrap();
        bytes
    };
    frames.iter().map(encode).collect()
}

fn from_host() -> Vec<u8> {
    let exec = Exec {
        argv: vec![b"true".into()],
        limits: Some(Limits::default()),
        ..Exec::default()
    };
    let mut bytes = Vec::new();
    for request in [
        Request::Thaw(Thaw::default()),
        Request::Exec(JOB, exec),
        Request::Cell(JOB, Cell::default()),
        Request::Stdin(JOB, b"in"),
    ] {
        request.encode(&mut bytes).unwrap();
    }
    bytes
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let mut steps = vec![
        Step::Start(Some(false)),
        Step::Start(None),
        Step::Start(None),
    ];
    steps.extend([Step::Ping, Step::Input(1, 60_000), Step::GuestReads]);
    steps.extend([Step::Flood(1, 0, 300_000), Step::Take(Some(1))]);
    steps.extend(from_guest().into_iter().map(|it| Step::Hear(it, 0)));
    steps.push(Step::Take(None));
    vec![
        [vec![STREAM, 4], from_guest().concat()].concat(),
        [vec![STREAM, 4], from_host()].concat(),
        encode(SESSION, &steps),
    ]
}

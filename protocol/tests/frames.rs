//! Frames survive any chunking, and no bytes make the decoder misbehave.

use keiki_protocol::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn header(length: usize, kind: Kind) -> [u8; HEADER_BYTES] {
    Header {
        length: length as u32,
        kind,
        job: JobId(7),
    }
    .to_bytes()
}

fn decoder_of(parts: &[&[u8]]) -> Decoder {
    let mut decoder = Decoder::new();
    decoder.push(&parts.concat());
    decoder
}

/// One request of each kind, built from the given values.
fn requests<'a>(job: JobId, data: &'a [u8], text: &str, number: u32) -> Vec<Request<'a>> {
    let list = || vec![data.to_vec(), Vec::new()];
    let limits = Some(Limits {
        timeout_ms: number.into(),
        memory_bytes: u64::MAX,
        pids: number,
    });
    vec![
        Request::Hello(Hello { version: number }),
        Request::Ping,
        Request::Freeze,
        Request::Thaw(Thaw {
            unix_nanos: number.into(),
            entropy: data.into(),
            sandbox_id: text.into(),
            copy: true,
        }),
        Request::Shutdown,
        Request::Refresh(Refresh { flush: true }),
        Request::Arrange(Arrange {
            workspace: data.into(),
            mounts: vec![Mount {
                name: text.into(),
                path: data.into(),
            }],
        }),
        Request::Exec(
            job,
            Exec {
                argv: list(),
                user: text.into(),
                limits,
                ..Exec::default()
            },
        ),
        Request::StartInterpreter(
            job,
            StartInterpreter {
                env: list(),
                preload: vec![text.into()],
                ..Default::default()
            },
        ),
        Request::Cell(
            job,
            Cell {
                code: data.into(),
                args: list(),
                last: true,
                ..Cell::default()
            },
        ),
        Request::List(List { after: number }),
        Request::EndContext(Context {
            language: Language::JavaScript.into(),
            name: text.into(),
        }),
        Request::File(
            job,
            FileJob {
                action: FileAction::Move.into(),
                to: data.into(),
                ..FileJob::default()
            },
        ),
        Request::Detach(job),
        Request::Resize(
            job,
            Window {
                rows: number,
                columns: 1,
            },
        ),
        Request::Attach(job),
        Request::Signal(job, Signal { number }),
        Request::Kill(job),
        Request::Credit(job, Credit::new(Stream::Results, number)),
        Request::Stdin(job, data),
        Request::StdinEnd(job),
        Request::Unknown(job, Kind(0x7f)),
    ]
}

/// One event of each kind, built from the given values.
fn events<'a>(job: JobId, data: &'a [u8], text: &str, number: u32) -> Vec<Event<'a>> {
    vec![
        Event::Welcome(Welcome {
            version: number,
            release: text.into(),
            jobs: vec![job.0],
            frozen: true,
        }),
        Event::Pong,
        Event::Listing(Listing {
            programs: vec![Program {
                job: job.0,
                command: text.into(),
                ..Program::default()
            }],
            contexts: Vec::new(),
        }),
        Event::Frozen(Frozen {
            jobs: vec![job.0, number],
        }),
        Event::Refused(
            job,
            Refusal {
                kind: number,
                message: text.into(),
            },
        ),
        Event::Exit(
            job,
            Exit {
                reason: Reason::Oom.into(),
                code: number,
                signal: 9,
                ..Exit::default()
            },
        ),
        Event::Failed(
            job,
            Failure {
                class: FailureClass::NotFound.into(),
                message: text.into(),
            },
        ),
        Event::Credit(job, Credit::new(Stream::Stdin, number)),
        Event::Stdout(job, data),
        Event::Stderr(job, data),
        Event::Results(job, data),
        Event::Unknown(job, Kind(0xff)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x6b65_696b),
        failure_persistence: None,
        ..ProptestConfig::with_cases(128)
    })]

    #[test]
    fn requests_survive_any_chunking(
        job: u32, data in vec(any::<u8>(), 0..6000), text: String, number: u32, step in 1..9000usize,
    ) {
        let sent = requests(JobId(job), &data, &text, number);
        let mut wire = Vec::new();
        sent.iter().try_for_each(|request| request.encode(&mut wire))?;
        let (mut decoder, mut expected) = (Decoder::new(), sent.into_iter());
        for chunk in wire.chunks(step) {
            decoder.push(chunk);
            while let Some(request) = decoder.next_request()? {
                prop_assert_eq!(Some(request), expected.next());
            }
        }
        prop_assert!(decoder.is_empty() && expected.next().is_none());
    }

    #[test]
    fn events_arrive_exactly_when_their_last_byte_does(
        job: u32, data in vec(any::<u8>(), 0..600), text: String, number: u32,
    ) {
        let mut decoder = Decoder::new();
        for event in events(JobId(job), &data, &text, number) {
            let mut wire = Vec::new();
            event.encode(&mut wire)?;
            for byte in wire {
                prop_assert!(!decoder.has_event());
                decoder.push(&[byte]);
            }
            prop_assert!(decoder.has_event());
            prop_assert_eq!(decoder.next_event()?, Some(event));
        }
    }

    #[test]
    fn a_garbage_payload_costs_only_its_own_frame(kind in 0..0xb0u32, junk in vec(any::<u8>(), 0..64)) {
        let garbage = [&header(junk.len(), Kind(kind))[..], &junk].concat();
        let mut decoder = decoder_of(&[&garbage, &garbage, &header(0, Kind::PONG)]);
        prop_assert_ne!(decoder.next_event(), Ok(None));
        prop_assert_ne!(decoder.next_request(), Ok(None));
        prop_assert_eq!(decoder.next_event()?, Some(Event::Pong));
    }

    #[test]
    fn a_guest_cannot_grow_the_buffer_without_bound(lengths in vec(0..=MAX_DATA_BYTES, 1..12)) {
        let frame = |&length| [&header(length, Kind::STDOUT)[..], &vec![0; length]].concat();
        let wire = lengths.iter().map(frame).collect::<Vec<_>>().concat();
        let (mut decoder, mut rest, mut seen) = (Decoder::new(), wire.as_slice(), Vec::new());
        while !rest.is_empty() {
            decoder.fill(|space| {
                assert!((1..=2 * MAX_DATA_BYTES).contains(&space.len()));
                std::io::Read::read(&mut rest, space)
            })?;
            while let Some(Event::Stdout(_, data)) = decoder.next_event()? {
                seen.push(data.len());
            }
        }
        prop_assert_eq!(seen, lengths);
    }
}

#[test]
fn an_oversized_frame_is_an_error_as_soon_as_its_header_arrives() {
    let mut decoder = decoder_of(&[&header(MAX_DATA_BYTES + 1, Kind::WELCOME)]);
    assert!(decoder.has_event());
    assert!(matches!(decoder.next_event(), Err(Error::TooLarge { .. })));
}

#[test]
fn code_of_16_mib_fits_and_code_over_the_limit_is_not_sent() {
    let cell = |bytes| {
        Request::Cell(
            JobId(1),
            Cell {
                code: vec![b'#'; bytes],
                ..Cell::default()
            },
        )
    };
    let mut wire = Vec::new();
    let error = cell(MAX_REQUEST_BYTES).encode(&mut wire).unwrap_err();
    assert!(error.to_string().contains("the limit is 67108864"));
    assert!(wire.is_empty());

    cell(16 << 20).encode(&mut wire).unwrap();
    assert!(decoder_of(&[&wire]).next_request() == Ok(Some(cell(16 << 20))));
}

#[test]
fn fields_from_a_later_version_are_ignored() {
    let payload = [0x10, 3, 0x78, 1];
    let mut decoder = decoder_of(&[&header(payload.len(), Kind::EXIT), &payload]);
    let exit = Exit {
        code: 3,
        ..Exit::default()
    };
    assert_eq!(decoder.next_event(), Ok(Some(Event::Exit(JobId(7), exit))));
}

#[test]
fn statuses_follow_the_shell() {
    let status = |reason: Reason, code, signal| {
        Exit {
            reason: reason.into(),
            code,
            signal,
            ..Exit::default()
        }
        .status()
    };
    assert_eq!(status(Reason::Exited, 3, 0), 3);
    assert_eq!(status(Reason::Signal, 0, 15), 143);
    assert_eq!(status(Reason::Timeout, 0, 9), 124);
    assert_eq!(status(Reason::Oom, 0, 9), 137);
    assert_eq!(status(Reason::Exited, 256, 0), 255);
    assert_eq!(status(Reason::Signal, 0, u32::MAX), 255);
}

use std::io::{Read, Write};

use keiki_protocol::{Event as Frame, Exit, Failure};

use super::*;

const JOB: JobId = JobId(1);

fn turn(user: &str) -> Option<Turn> {
    Some(Turn {
        context: Context::unnamed(crate::Language::Python),
        user: user.into(),
        is_last: false,
    })
}

fn encode(frames: &[Frame<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    (frames.iter()).for_each(|frame| frame.encode(&mut bytes).unwrap());
    bytes
}

fn hear(frames: &[Frame<'_>]) -> (Session, Broken) {
    hear_bytes(encode(frames))
}

/// A session with one job, whose guest sends `bytes` and hangs up.
fn hear_bytes(bytes: Vec<u8>) -> (Session, Broken) {
    let (near, mut far) = UnixStream::pair().unwrap();
    std::thread::spawn(move || far.write_all(&bytes));
    let mut session = Session::new(near);
    session.track(JOB, None, None);
    loop {
        if let Err(broken) = session.exchange(None, &[]) {
            return (session, broken);
        }
    }
}

#[test]
fn output_beyond_the_window_ends_the_connection() {
    let frames = vec![Frame::Stdout(JOB, &[0; MAX_DATA_BYTES]); WINDOW / MAX_DATA_BYTES + 1];
    let (_, broken) = hear(&frames);
    assert_eq!(
        broken,
        Broken::Protocol("sent more output than it had credit for".into())
    );
}

#[test]
fn nothing_is_taken_for_a_job_after_its_end() {
    let (mut session, broken) = hear(&[
        Frame::Exit(JOB, Exit::default()),
        Frame::Stdout(JOB, b"late"),
    ]);
    assert!(matches!(broken, Broken::Protocol(what) if what.contains("not running")));
    assert!(matches!(
        session.take_event(None),
        Some(Event::Finished(JOB, _))
    ));
    assert_eq!(session.take_event(None), None);
}

#[test]
fn a_guest_cannot_grant_more_than_a_window() {
    let lavish = Frame::Credit(JOB, Credit::new(keiki_protocol::Stream::Stdin, u32::MAX));
    let (mut session, _) = hear(&[lavish.clone(), lavish]);
    assert_eq!(session.write_input(JOB, &vec![0; 3 * WINDOW]), WINDOW);
    assert_eq!(session.input_room(JOB), 0);
}

#[test]
fn a_queued_cells_clock_starts_with_its_turn() {
    let mut session = Session::new(UnixStream::pair().unwrap().0);
    session.track(JOB, turn("user"), None);
    session.track(JobId(2), turn("user"), Some(Duration::from_secs(1)));
    assert_eq!(session.jobs[&JobId(2)].deadline, None);
    session.finish(JOB, Exit::default().into()).unwrap();
    assert!(session.jobs[&JobId(2)].deadline.unwrap() < Instant::now() + RESTART_TIME / 2);
}

#[test]
fn a_cell_that_waits_for_a_new_interpreter_is_given_the_time() {
    let mut session = Session::new(UnixStream::pair().unwrap().0);
    (session.interpreters).insert(Context::unnamed(crate::Language::Python), "user".into());
    let began = Instant::now();
    session.track(JOB, turn("root"), Some(Duration::from_secs(1)));
    assert!(session.jobs[&JOB].deadline.unwrap() > began + RESTART_TIME);
}

fn complaint(broken: Broken) -> String {
    match broken {
        Broken::Protocol(what) => what,
        Broken::Closed => "closed".into(),
    }
}

#[test]
fn a_frame_that_is_malformed_or_lies_about_its_length_ends_the_connection() {
    let sound = encode(&[Frame::Exit(JOB, Exit::default())]);
    let claiming = |length: usize, payload: &[u8]| {
        [&(length as u32).to_le_bytes(), &sound[4..], payload].concat()
    };
    for (bytes, expected) in [
        (claiming(u32::MAX as usize, b""), "bad frame"),
        (claiming(MAX_DATA_BYTES + 1, b""), "bad frame"),
        (claiming(2, b"\xff\xff"), "bad frame"),
        (claiming(MAX_DATA_BYTES, b"short"), "closed"),
        (sound[..5].to_vec(), "closed"),
    ] {
        let (mut session, broken) = hear_bytes(bytes);
        assert!(complaint(broken).contains(expected));
        assert_eq!(session.take_event(None), None);
    }
}

#[test]
fn any_word_of_an_unknown_job_ends_the_connection() {
    let other = JobId(2);
    for frame in [
        Frame::Stdout(other, b"x"),
        Frame::Stderr(JobId::NONE, b""),
        Frame::Results(other, b"x"),
        Frame::Credit(other, Credit::default()),
        Frame::Exit(other, Exit::default()),
        Frame::Failed(other, Failure::default()),
        Frame::Refused(other, Default::default()),
    ] {
        let (mut session, broken) = hear(&[frame]);
        assert!(complaint(broken).contains("not running"));
        assert_eq!(session.take_event(None), None);
    }
}

/// A session with two jobs, and the guest's end of it.
fn connected() -> (Session, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    let mut session = Session::new(near);
    session.track(JOB, None, None);
    session.track(JobId(2), None, None);
    (session, far)
}

/// Output in the smallest pieces, each of which is an event.
fn crumbs() -> impl Iterator<Item = Frame<'static>> {
    [Frame::Stdout(JOB, b"x"), Frame::Stderr(JOB, b"x")]
        .into_iter()
        .cycle()
}

#[test]
fn endless_crumbs_of_output_end_the_connection() {
    let (mut session, _guest) = connected();
    let refusal = crumbs().find_map(|frame| session.take_frame(frame).err());
    assert_eq!(complaint(refusal.unwrap()), "sent too many frames");
}

/// If each frame or event were compared with those that wait, this would take hours.
#[test]
fn a_backlog_of_one_jobs_events_does_not_slow_another_job() {
    let (mut session, _guest) = connected();
    let (other, count) = (JobId(2), MAX_QUEUED_EVENTS as usize / 4);
    (crumbs().take(count)).for_each(|frame| session.take_frame(frame).unwrap());
    for _ in 0..count {
        (0..2).for_each(|_| {
            session
                .take_frame(Frame::Credit(other, Credit::default()))
                .unwrap()
        });
        assert_eq!(
            session.take_event(Some(other)),
            Some(Event::InputRoom(other))
        );
        assert_eq!(session.take_event(Some(other)), None);
    }
}

#[test]
fn events_come_in_the_order_of_their_arrival() {
    let (mut session, _guest) = connected();
    for (job, bytes) in [(2, b"a"), (2, b"b"), (1, b"c"), (2, b"d")] {
        session
            .take_frame(Frame::Stdout(JobId(job), bytes))
            .unwrap();
    }
    let output = |job, bytes: &[u8]| Event::Output(JobId(job), Stream::Stdout, bytes.into());
    assert_eq!(
        Vec::from_iter(std::iter::from_fn(|| session.take_event(None))),
        [output(2, b"ab"), output(1, b"c"), output(2, b"d")]
    );
}

/// Has the guest send a quarter of a window, and the caller take it.
fn pass_output(session: &mut Session) -> Result<(), Broken> {
    session.take_frame(Frame::Stdout(JOB, &[0; WINDOW / 4]))?;
    session.take_event(None).unwrap();
    Ok(())
}

#[test]
fn a_guest_that_never_reads_its_credit_cannot_make_it_pile_up() {
    let (mut session, _guest) = connected();
    session.write_input(JOB, &vec![0; WINDOW]);
    let refusal = (0..99).find_map(|_| pass_output(&mut session).err());
    assert!(complaint(refusal.unwrap()).contains("credit"));
}

#[test]
fn a_guest_that_reads_late_gets_all_its_credit() {
    let (mut session, mut guest) = connected();
    session.write_input(JOB, &vec![0; WINDOW]);
    (0..4).for_each(|_| pass_output(&mut session).unwrap());
    let (mut decoder, mut granted) = (Decoder::new(), 0);
    while granted < WINDOW_BYTES {
        session.flush();
        decoder.fill(|space| guest.read(space)).unwrap();
        while let Some(request) = decoder.next_request().unwrap() {
            if let Request::Credit(JOB, credit) = request {
                granted += credit.bytes;
            }
        }
    }
    assert_eq!(granted, WINDOW_BYTES);
}

#[test]
fn endless_output_past_the_timeout_makes_a_job_overdue() {
    let (mut session, _guest) = connected();
    session.jobs.get_mut(&JOB).unwrap().deadline = Some(Instant::now());
    for _ in 0..GRACE_BYTES / (WINDOW / 4) + 2 {
        pass_output(&mut session).unwrap();
    }
    assert_eq!(session.overdue(), Some(JOB));
}

#[test]
fn a_job_whose_output_is_held_back_keeps_its_grace() {
    let (mut session, _guest) = connected();
    session.set_private(JOB, true);
    let job = session.jobs.get_mut(&JOB).unwrap();
    job.events
        .push_back((0, Event::Output(JOB, Stream::Stdout, vec![0])));
    (job.deadline, job.grace) = (Some(Instant::now()), Duration::from_nanos(1));
    let overdue = [true, false].map(|is_held| {
        session.set_private(JOB, is_held);
        session
            .exchange(Some(Instant::now() + Duration::from_millis(1)), &[])
            .ok();
        session.overdue()
    });
    assert_eq!(overdue, [None, Some(JOB)]);
}

#[test]
fn a_cell_behind_a_detached_one_has_no_deadline_until_that_is_known_to_have_ended() {
    let mut session = Session::new(UnixStream::pair().unwrap().0);
    session.track(JOB, turn("user"), None);
    session.untrack(JOB);
    for id in [JobId(2), JobId(3)] {
        session.track(id, turn("user"), Some(Duration::from_secs(1)));
    }
    assert!(session.jobs[&JobId(2)].deadline.is_none() && session.cells().len() == 3);
    session.finish(JobId(2), Exit::default().into()).unwrap();
    assert!(session.jobs[&JobId(3)].deadline.is_some());
}

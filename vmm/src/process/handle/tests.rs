//! A monitor that a guest has broken into.

use std::io::{Read, Write};
use std::net::Shutdown;

use super::*;

/// A handle, and the monitor's end of its channel. There is no process to kill.
fn impostor() -> (Monitor, Channel) {
    let (near, far) = UnixStream::pair().unwrap();
    let no_process = tempfile::tempfile().unwrap().into();
    (
        Monitor::new(near, 0, no_process, String::new()),
        Channel(far),
    )
}

fn assert_is_ended(mut monitor: Monitor, why: &str) {
    assert!(monitor.ended.is_some());
    assert_eq!(monitor.release().unwrap_err().message, why);
}

#[test]
fn a_monitor_whose_answer_is_malformed_is_given_up() {
    let console_of_an_exabyte = [&[10, 0, 0, 0, 2][..], &[0xff; 8], &[0x0f]].concat();
    for (answer, why) in [
        (&[0xff; 4][..], NONSENSE),
        (&[0, 0, 0, 0], NONSENSE),
        (&[1, 0, 0, 0, 99], NONSENSE),
        (&console_of_an_exabyte, NONSENSE),
        (&[9, 0, 0, 0, 2], "the monitor was killed"),
        (&[9, 0], "the monitor was killed"),
    ] {
        let (mut monitor, mut far) = impostor();
        far.0.write_all(answer).unwrap();
        far.0.shutdown(Shutdown::Write).unwrap();
        assert_eq!(monitor.console().unwrap_err().message, why, "{answer:?}");
        assert_is_ended(monitor, why);
    }
}

#[test]
fn a_monitor_that_falls_silent_before_or_within_its_answer_is_given_up() {
    for start in [&[][..], &[9, 0, 0, 0, 2]] {
        let (mut monitor, mut far) = impostor();
        far.0.write_all(start).unwrap();
        let answer = monitor.ask(&Request::Console, &[], Duration::from_millis(1));
        assert!(answer.is_err());
        assert_is_ended(monitor, "the monitor does not answer");
    }
}

#[test]
fn an_answer_to_another_question_is_refused_and_its_descriptors_are_closed() {
    let (mut monitor, far) = impostor();
    let (mut kept, planted) = UnixStream::pair().unwrap();
    let answer: Reply = Reply::Changes(1);
    far.send(&answer, &[planted.as_fd(); 32]).unwrap();
    drop(planted);
    assert_eq!(monitor.console().unwrap_err().message, NONSENSE);
    assert_eq!(kept.read(&mut [0]).unwrap(), 0);
}

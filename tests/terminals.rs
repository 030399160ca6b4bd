//! Jobs that have a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use keiki_sandbox::{Event, Job, JobId, Sandbox, Terminal};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::fixture::{sandbox, sh, shell, succeeded};
use crate::program::keiki;

crate::tests![
    a_shell_has_job_control_and_an_editor,
    all_output_comes_before_the_end_and_input_can_end,
    the_command_line_lends_its_terminal_and_gives_it_back,
];

const PROMPT: &str = "ready> ";

fn on_a_terminal(mut job: Job) -> Job {
    job.terminal = Some(Terminal {
        rows: 30,
        columns: 100,
    });
    job
}

/// Types `keys`, and returns the screen's text up to `awaited`.
#[track_caller]
fn converse(sandbox: &mut Sandbox, id: JobId, keys: &str, awaited: &str) -> String {
    assert_eq!(sandbox.write_input(id, keys.as_bytes()), keys.len());
    let mut said = String::new();
    while !said.contains(awaited) {
        let limit = Instant::now() + Duration::from_secs(120);
        match sandbox.next_event(Some(limit), &[]).unwrap() {
            None => panic!("{awaited:?} never came: {said:?}"),
            Some(Event::Output(_, _, bytes)) => said += &String::from_utf8_lossy(&bytes),
            Some(Event::Finished(_, outcome)) => panic!("{outcome:?}: {said}"),
            _ => {}
        }
    }
    said
}

fn a_shell_has_job_control_and_an_editor() {
    let sandbox = &mut sandbox();
    let mut job = on_a_terminal(Job::command(["bash", "--norc"]));
    job.env.push(("PS1".into(), PROMPT.into()));
    let id = sandbox.start(&job).unwrap();
    assert!(!converse(sandbox, id, "", PROMPT).contains("job control"));
    assert!(
        converse(
            sandbox,
            id,
            "stty size; test -O $(tty) && echo $TERM\r",
            PROMPT
        )
        .contains("30 100\r\nxterm-256color")
    );

    // It has no child, since a shell whose child is stopped between `vfork` and `exec` never stops.
    let spinner = "sh -c 'trap \"echo go$((1))\" CONT; echo up$((1)); while :; do :; done'\r";
    converse(sandbox, id, spinner, "up1");
    assert!(converse(sandbox, id, "\x1a", PROMPT).contains("Stopped"));
    converse(sandbox, id, "fg\r", "go1");
    converse(sandbox, id, "\x03", PROMPT);
    assert!(converse(sandbox, id, "echo status $?\r", PROMPT).contains("status 130"));

    converse(sandbox, id, "nano /tmp/note\r", "Exit");
    converse(sandbox, id, "héllo\x0f", "Cancel");
    converse(sandbox, id, "\r", "Wrote");
    converse(sandbox, id, "\x18", PROMPT);
    sandbox.resize(
        id,
        Terminal {
            rows: 41,
            columns: 132,
        },
    );
    converse(sandbox, id, "stty size\r", "41 132");
    sandbox.write_input(id, b"exit 3\r");
    assert_eq!(sandbox.wait(id).unwrap().outcome.status, 3);
    assert_eq!(sh(sandbox, "cat /tmp/note"), "héllo\n");
}

fn all_output_comes_before_the_end_and_input_can_end() {
    let mut sandbox = sandbox();
    let output = succeeded(sandbox.run(&on_a_terminal(shell("seq 20000 >&2"))).unwrap());
    assert_eq!(
        output.stdout.text(),
        String::from_iter((1..=20000).map(|n| format!("{n}\r\n")))
    );

    let id = sandbox.start(&on_a_terminal(shell("wc -c"))).unwrap();
    sandbox.write_input(id, b"no line");
    sandbox.close_input(id);
    assert_eq!(sandbox.wait(id).unwrap().stdout.text(), "no line7\r\n");

    // A line editor changes modes after the end has come.
    let id = sandbox
        .start(&on_a_terminal(Job::command(["bash", "--norc"])))
        .unwrap();
    sandbox.write_input(id, b"sh -c 'exit 5'\n");
    sandbox.close_input(id);
    assert_eq!(sandbox.wait(id).unwrap().outcome.status, 5);
}

fn the_command_line_lends_its_terminal_and_gives_it_back() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&master).unwrap();
    let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let resize = |ws_row, ws_col| {
        let size = Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        termios::tcsetwinsize(&slave, size).unwrap();
    };
    let is_cooked = || {
        termios::tcgetattr(&slave)
            .unwrap()
            .local_modes
            .contains(LocalModes::ISIG)
    };
    resize(33, 77);

    let script =
        "trap 'stty size' WINCH; trap 'exit 7' INT; stty size; while :; do sleep 0.1; done";
    let stream = || Stdio::from(slave.try_clone().unwrap());
    let mut command = keiki(&["-t", "--", "sh", "-c", script]);
    let mut child = command
        .stdin(stream())
        .stdout(stream())
        .process_group(0)
        .spawn()
        .unwrap();
    let mut await_text = |text: &str| {
        let mut said = Vec::new();
        while !said.ends_with(text.as_bytes()) {
            said.push(0);
            master
                .read_exact(said.last_chunk_mut::<1>().unwrap())
                .unwrap();
        }
    };
    await_text("33 77\r\n");
    assert!(!is_cooked());
    resize(50, 160);
    kill_process(Pid::from_child(&child), Signal::WINCH).unwrap();
    await_text("50 160\r\n");
    master.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(7));
    assert!(is_cooked());
}

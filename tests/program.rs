//! Running the `keiki` program, and watching its processes.

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Output, Stdio};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::fixture::{repository, warm};

/// `make test` names the release build, which is several times quicker under emulation.
pub(crate) const KEIKI: &str = match option_env!("KEIKI_TESTED_PROGRAM") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_keiki"),
};

/// `keiki run`, with the warm snapshot already made.
pub(crate) fn keiki(args: &[&str]) -> Command {
    warm();
    let mut command = Command::new(KEIKI);
    command.arg("run").args(args).current_dir(repository());
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// The status, the output, and the errors apart from warnings about the layers that this host lacks.
pub(crate) fn summary(output: Output) -> (Option<i32>, String, String) {
    let is_expected = |line: &str| {
        warm().jail_gaps().iter().any(|gap| {
            line.starts_with(&format!(
                "keiki: warning: the jail goes without {}",
                gap.layer
            ))
        })
    };
    let (status, stdout, stderr) = whole_summary(output);
    let lines = stderr.split_inclusive('\n');
    (
        status,
        stdout,
        lines.filter(|line| !is_expected(line)).collect(),
    )
}

pub(crate) fn whole_summary(output: Output) -> (Option<i32>, String, String) {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

pub(crate) fn run(command: &mut Command) -> (Option<i32>, String, String) {
    summary(command.output().unwrap())
}

#[track_caller]
pub(crate) fn assert_refused(command: &mut Command, words: &str) {
    let (status, stdout, stderr) = run(command);
    assert_eq!((status, &*stdout), (Some(125), ""), "{stderr}");
    assert!(stderr.lines().last().unwrap().contains(words), "{stderr}");
}

/// Starts `command` with its input open, and waits until it has printed `ready`.
#[track_caller]
pub(crate) fn spawn_until_ready(command: &mut Command) -> Child {
    let streams = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let (mut child, mut said) = (streams.spawn().unwrap(), [0; 6]);
    let heard = child.stdout.as_mut().unwrap().read_exact(&mut said);
    if heard.is_err() || &said != b"ready\n" {
        panic!("{:?}", summary(child.wait_with_output().unwrap()));
    }
    child
}

/// Each process comes before its children.
pub(crate) fn descendants(pid: Pid) -> Vec<Pid> {
    let pid = pid.as_raw_pid();
    let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    let children = list
        .split_whitespace()
        .map(|id| Pid::from_raw(id.parse().unwrap()).unwrap());
    children
        .flat_map(|child| [vec![child], descendants(child)].concat())
        .collect()
}

pub(crate) fn parent(pid: i32) -> Pid {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("PPid:"));
    Pid::from_raw(line.unwrap().trim().parse().unwrap()).unwrap()
}

/// Processes whose exits can be waited for.
pub(crate) struct Exits(Vec<OwnedFd>);

impl Exits {
    pub(crate) fn new(pids: impl IntoIterator<Item = Pid>) -> Self {
        Self(Vec::from_iter(
            pids.into_iter()
                .flat_map(|pid| pidfd_open(pid, PidfdFlags::empty())),
        ))
    }

    /// All that `child` has started so far.
    pub(crate) fn of(child: &Child) -> Self {
        Self::new(descendants(Pid::from_child(child)))
    }

    pub(crate) fn wait(self) {
        assert!(!self.0.is_empty());
        for exit in self.0 {
            poll(&mut [PollFd::new(&exit, PollFlags::IN)], None).unwrap();
        }
    }
}

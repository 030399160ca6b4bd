//! Boots the emulated host six times, and checks everything that crosses its edge.
//!
//! `Emulator::run` uses its process's own streams and signals, so this binary has no test harness
//! and plays two parts: the test, and a caller whose streams the test holds.

#![expect(
    clippy::unwrap_used,
    reason = "without a harness, clippy does not know a test"
)]

mod two_hosts;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, ExitCode, Stdio};
use std::time::SystemTime;
use std::{env, thread};

use keiki_emulator::{Clock, Command, Emulator, shell_status};
use keiki_toolchain::Job;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use tempfile::TempDir;

const AWKWARD_NAME: &[u8] = b"a,b c\n\xff";

fn main() -> ExitCode {
    let args: Vec<_> = env::args_os().skip(1).collect();
    match args.as_slice() {
        [role, clock, script, writable @ ..] if role == "--call" => {
            let counting = clock == "Instructions";
            return call(&Command {
                args: vec![
                    "-euc".into(),
                    script.clone(),
                    env::current_exe().unwrap().into(),
                ],
                writable: writable.iter().map(PathBuf::from).collect(),
                clock: if counting {
                    Clock::Instructions
                } else {
                    Clock::Ordinary
                },
                fast_strings: counting,
                memory_mib: 1024,
                ..Command::new("bash")
            });
        }
        [role] if role == "--describe" => describe(),
        [part, role] if part == "--two-hosts" => two_hosts::play(role.to_str().unwrap()),
        _ => {
            two_hosts::terminals_ports_and_signals_reach_two_hosts_at_once();
            streams_files_signals_and_status_cross_over();
            a_crash_is_an_error_with_the_console();
            a_silent_host_is_still_interrupted_from_outside();
            a_killed_caller_leaves_no_qemu();
            a_signal_during_the_boot_ends_it();
            println!("the emulated host: ok");
        }
    }
    ExitCode::SUCCESS
}

fn streams_files_signals_and_status_cross_over() {
    let (top, shared_memory) = (
        TempDir::new().unwrap(),
        TempDir::new_in("/dev/shm").unwrap(),
    );
    let awkward = top.path().join(OsStr::from_bytes(AWKWARD_NAME));
    let nested = awkward.join("nested");
    fs::create_dir_all(&nested).unwrap();
    let script = format!(
        r#"
        cd {top}
        "$0" --describe
        echo $EPOCHREALTIME
        grep -qwE 'erms|fsrm' /proc/cpuinfo || echo no fast strings
        touch refused 2>/dev/null || echo read-only
        unshare --user --map-root-user true && echo user namespaces
        : >"$TMPDIR/file" && : >/dev/shm/private && echo temporary files

        cd a,*
        tee input >&2
        mv input nested/renamed
        echo shared >{shared_memory}/file

        on_signal() {{ yes || echo "yes ended with $?" >&2; echo last >late; exit 7; }}
        trap on_signal TERM
        sleep infinity &
        echo waiting
        wait
        "#,
        top = top.path().display(),
        shared_memory = shared_memory.path().display(),
    );
    let writable = [&nested, &awkward, &awkward, shared_memory.path()];
    let mut caller = start_caller(Clock::Ordinary, &script, &writable);

    let input: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 253) as u8).collect();
    let (mut stdin, mut stderr) = (caller.stdin.take().unwrap(), caller.stderr.take().unwrap());
    let sent = input.clone();
    thread::spawn(move || stdin.write_all(&sent));
    let errors = thread::spawn(move || {
        let mut errors = Vec::new();
        stderr.read_to_end(&mut errors).map(|_| errors)
    });

    let mut stdout = BufReader::new(caller.stdout.take().unwrap());
    assert_eq!(
        line(&mut stdout),
        "inside: true, KVM: Usable, terminal: false"
    );
    let inner_time: f64 = line(&mut stdout).parse().unwrap();
    let lag = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - inner_time;
    assert!((-0.1..30.0).contains(&lag), "the clock lags by {lag} s");
    for expected in [
        "no fast strings",
        "read-only",
        "user namespaces",
        "temporary files",
        "waiting",
    ] {
        assert_eq!(line(&mut stdout), expected);
    }
    drop(stdout);
    kill_process(Pid::from_child(&caller), Signal::TERM).unwrap();
    assert_eq!(caller.wait().unwrap().code(), Some(7));

    assert!(errors.join().unwrap().unwrap() == [&input, &b"yes ended with 141\n"[..]].concat());
    assert!(fs::read(nested.join("renamed")).unwrap() == input);
    assert_eq!(fs::read(awkward.join("late")).unwrap(), b"last\n");
    assert_eq!(
        fs::read(shared_memory.path().join("file")).unwrap(),
        b"shared\n"
    );
    assert!(!top.path().join("refused").exists());
}

fn a_crash_is_an_error_with_the_console() {
    let script = r"
        grep -qw erms /proc/cpuinfo # this caller asks for fast strings
        printf '<0>\033[2J\n' >/dev/console
        echo c >/proc/sysrq-trigger";
    let output = start_caller(Clock::Instructions, script, &[])
        .wait_with_output()
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert!(message.contains("the emulated host crashed"), "{message}");
    assert!(message.contains("sysrq triggered crash"), "{message}");
    assert!(!message.contains('\x1b'));
}

/// Without such interrupts, a host whose timer QEMU has overlooked never wakes.
fn a_silent_host_is_still_interrupted_from_outside() {
    let script = r#"
        ports=$(basename /sys/bus/virtio/drivers/virtio_console/virtio*)
        interrupts() { grep -w "$ports" /proc/interrupts | { read -r _ count _; echo "$count"; }; }
        for _ in 1 2 3 4 5; do
            before=$(interrupts)
            while [ "$(interrupts)" = "$before" ]; do ((SECONDS < 120)); sleep 0.1; done
        done
        "#;
    let mut caller = start_caller(Clock::Ordinary, script, &[]);
    // Its end would be news for the emulated host.
    let _stdin = caller.stdin.take();
    let output = caller.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn a_killed_caller_leaves_no_qemu() {
    let mut caller = start_caller(Clock::Ordinary, "echo running; sleep infinity", &[]);
    assert_eq!(
        line(&mut BufReader::new(caller.stdout.take().unwrap())),
        "running"
    );
    let qemu = pidfd_open(qemu_of(&caller), PidfdFlags::empty()).unwrap();
    caller.kill().unwrap();
    caller.wait().unwrap();

    let mut ended = [rustix::event::PollFd::new(
        &qemu,
        rustix::event::PollFlags::IN,
    )];
    let patience = rustix::event::Timespec {
        tv_sec: 60,
        tv_nsec: 0,
    };
    assert_eq!(rustix::event::poll(&mut ended, Some(&patience)), Ok(1));
}

fn a_signal_during_the_boot_ends_it() {
    let mut caller = start_caller(Clock::Ordinary, "sleep infinity", &[]);
    let qemu = qemu_of(&caller);
    kill_process(Pid::from_child(&caller), Signal::TERM).unwrap();
    assert_eq!(
        caller.wait().unwrap().code(),
        Some(128 + Signal::TERM.as_raw())
    );
    assert!(pidfd_open(qemu, PidfdFlags::empty()).is_err());
}

fn start_caller(clock: Clock, script: &str, writable: &[&Path]) -> Child {
    // Done here too, so that the caller's only child is QEMU.
    prepare();
    process::Command::new(env::current_exe().unwrap())
        .args(["--call", &format!("{clock:?}"), script])
        .args(writable)
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn line(stdout: &mut impl BufRead) -> String {
    stdout.lines().next().unwrap().unwrap()
}

/// Waits for the caller to start its child, which no event announces.
fn qemu_of(caller: &Child) -> Pid {
    let children = format!("/proc/{0}/task/{0}/children", caller.id());
    loop {
        let listed = io::read_to_string(File::open(&children).unwrap()).unwrap();
        match listed.trim().parse().ok().and_then(Pid::from_raw) {
            Some(qemu) => return qemu,
            None => thread::yield_now(),
        }
    }
}

fn prepare() -> Emulator {
    let default = || env::home_dir().unwrap().join(".local/share/keiki");
    let home = env::var_os("KEIKI_HOME").map_or_else(default, PathBuf::from);
    Emulator::prepare(&home.join("cache"), &Job::unattended()).unwrap()
}

fn call(command: &Command) -> ExitCode {
    ExitCode::from(prepare().run(command).map_or_else(
        |error| {
            eprintln!("{error}");
            125
        },
        shell_status,
    ))
}

fn describe() {
    println!(
        "inside: {}, KVM: {:?}, terminal: {}",
        keiki_emulator::is_inside(),
        keiki_emulator::probe(),
        keiki_emulator::is_terminal(io::stdout()),
    );
}

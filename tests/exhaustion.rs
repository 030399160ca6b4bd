//! Guests that take all they can. Each is ended or held back, while a neighbour goes on answering.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use keiki_sandbox::{
    Error, Event, Job, Options, Outcome, Reason, Sandbox, Snapshot, WorkspaceMode,
};
use tempfile::TempDir;

use crate::fixture::{
    CRASH_THE_KERNEL, as_root, eval, sh, shell, spawn, start_until_ready, warm_and_bare,
};
use crate::program::{keiki, run};
use crate::project::{options, project};

crate::tests![
    a_fork_bomb_is_held_until_its_timeout,
    a_memory_hog_that_cannot_be_killed_takes_only_its_own_machine,
    a_spinning_kernel_is_ended_at_the_timeout,
    a_disk_filler_stops_at_the_quota_and_at_the_machines_ram,
    a_flood_on_the_console_is_dropped,
    a_flood_on_vsock_is_held_back,
    a_flood_of_file_requests_is_served_in_bounded_memory,
    a_guests_text_forges_no_line_and_drives_no_terminal,
];

/// What a monitor may hold beside its guest's RAM in these tests.
const SLACK_KIB: u64 = 2048;
const FLOOD_TIME: Duration = Duration::from_secs(4);

fn small() -> &'static Snapshot {
    static SMALL: LazyLock<(TempDir, Snapshot)> = LazyLock::new(|| {
        let (home, template) = warm_and_bare();
        let snapshot = template.warm(&template.machine(), &keiki_sandbox::Build::unattended());
        (home, snapshot.unwrap())
    });
    &SMALL.1
}

/// The memory that a monitor has to itself, apart from its guest's RAM.
fn own_kib(sandbox: &mut Sandbox) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/smaps", sandbox.pid())).unwrap();
    let (mut total, mut ram) = (0, sandbox.statistics().unwrap().private_pages * 4);
    for line in maps.lines().filter_map(|it| it.strip_prefix("Anonymous:")) {
        total += line.trim_end_matches("kB").trim().parse::<u64>().unwrap();
    }
    // The guest has run between the two readings.
    ram = ram.min(total);
    total - ram
}

/// Runs `job`, which says `ready` when it is under way, and asks a neighbour things until it ends.
fn beside_a_neighbour(sandbox: &mut Sandbox, job: &Job) -> Result<Outcome, Error> {
    let mut neighbour = spawn(small());
    start_until_ready(sandbox, job);
    for round in 0.. {
        assert_eq!(
            eval(&mut neighbour, &format!("{round} + 0")),
            round.to_string()
        );
        let limit = Instant::now() + Duration::from_millis(500);
        while let Some(event) = sandbox.next_event(Some(limit), &[])? {
            if let Event::Finished(_, outcome) = event {
                assert_eq!(eval(&mut neighbour, "6 * 7"), "42");
                return Ok(outcome);
            }
        }
    }
    unreachable!()
}

/// Runs a script as root, which must leave the monitor no larger.
fn flood(sandbox: &mut Sandbox, script: &str) {
    let before = own_kib(sandbox);
    let outcome = beside_a_neighbour(sandbox, &as_root(shell(script))).unwrap();
    assert_eq!(outcome.status, 0, "{outcome:?}");
    let after = own_kib(sandbox);
    assert!(after < before + SLACK_KIB, "{before} KiB became {after}");
    assert_eq!(sh(sandbox, "echo alive"), "alive\n");
}

fn limited(mut job: Job) -> Job {
    job.timeout = Some(FLOOD_TIME);
    job
}

fn a_fork_bomb_is_held_until_its_timeout() {
    let mut sandbox = spawn(small());
    let bomb = r#"syswrite STDOUT, "ready\n"; defined fork or sleep 1 while 1"#;
    let mut job = limited(Job::command(["perl", "-e", bomb]));
    job.pids = Some(16);
    sh(&mut sandbox, "perl -e 1");
    let outcome = beside_a_neighbour(&mut sandbox, &job).unwrap();
    assert_eq!(outcome.reason, Reason::Timeout);
    let gone = "while pgrep perl >/dev/null; do :; done; echo none";
    assert_eq!(sh(&mut sandbox, gone), "none\n");
}

fn a_memory_hog_that_cannot_be_killed_takes_only_its_own_machine() {
    let hog = "echo $$ > /sys/fs/cgroup/cgroup.procs; echo 1 > /proc/sys/vm/panic_on_oom
        echo ready; exec tail /dev/zero";
    let error = beside_a_neighbour(&mut spawn(small()), &as_root(shell(hog))).unwrap_err();
    assert!(matches!(error, Error::Crashed { .. }), "{error}");
    assert!(error.to_string().contains("Out of memory"), "{error}");
}

fn a_spinning_kernel_is_ended_at_the_timeout() {
    let mut sandbox = spawn(small());
    // A kernel that is not to reboot after a panic spins.
    let spin = format!(
        "open('/proc/sys/kernel/panic', 'w').write('0'); print('ready', flush=True); input()\n{CRASH_THE_KERNEL}"
    );
    let mut job = as_root(crate::fixture::with_input(Job::command([
        "python3", "-c", &spin,
    ])));
    let saboteur = start_until_ready(&mut sandbox, &job);
    job = limited(shell("echo ready; exec sleep 100000"));
    sandbox.write_input(saboteur, b"go\n");
    let mut neighbour = spawn(small());
    let id = sandbox.start(&job).unwrap();
    assert_eq!(eval(&mut neighbour, "6 * 7"), "42");
    assert_eq!(sandbox.wait(id).unwrap().outcome.reason, Reason::Timeout);
    let after = sandbox.run(&shell("true")).unwrap_err().to_string();
    assert!(
        after.contains("did not stop a job") && after.contains("Kernel panic"),
        "{after}"
    );
    assert_eq!(eval(&mut neighbour, "6 * 7"), "42");
}

fn allocated(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).unwrap();
    (entries.map(|it| it.unwrap().metadata().unwrap().blocks() * 512)).sum()
}

fn a_disk_filler_stops_at_the_quota_and_at_the_machines_ram() {
    let directory = tempfile::tempdir().unwrap();
    let mut options = options(directory.path(), WorkspaceMode::WriteThrough);
    (options.quota_bytes, options.inodes) = (Some(4 << 20), Some(50));
    let mut sandbox = small().spawn(&options).unwrap();
    let fill = "echo ready; n=0; while true > $n; do cat /dev/zero > $n; n=$((n + 1)); done 2>/dev/null; true";
    flood(&mut sandbox, fill);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 50);
    assert!((3 << 20..5 << 20).contains(&allocated(directory.path())));

    let outside = sandbox
        .run(&shell("exec cat /dev/zero > ~/filler"))
        .unwrap();
    assert!(
        outside.stderr.text().contains("No space left"),
        "{outside:?}"
    );
    assert_eq!(eval(&mut sandbox, "6 * 7"), "42");
}

fn a_flood_on_the_console_is_dropped() {
    let mut sandbox = spawn(small());
    // Each byte is an exit, so this is only several times what the monitor keeps.
    flood(
        &mut sandbox,
        "echo ready; yes flood | head -c 32768 > /dev/console",
    );
    let error = sandbox.run(&as_root(Job::command(["python3", "-c", CRASH_THE_KERNEL])));
    assert!(
        matches!(&error, Err(Error::Crashed { console, .. }) if console.len() <= 8192),
        "{error:?}"
    );
}

fn a_flood_on_vsock_is_held_back() {
    let mut sandbox = spawn(small());
    let listen = "import socket
server = socket.socket(socket.AF_VSOCK)
server.bind((socket.VMADDR_CID_ANY, 5000))
server.listen()";
    eval(&mut sandbox, listen);
    let before = own_kib(&mut sandbox);
    let _unread = sandbox.connect_to_vsock(5000).unwrap();
    let flood = "print('ready', flush=True)
for port in range(300):
    with socket.socket(socket.AF_VSOCK) as caller:
        assert caller.connect_ex((socket.VMADDR_CID_HOST, port)) != 0
peer = server.accept()[0]
peer.settimeout(2)
try:
    peer.sendall(bytes(16 << 20))
except TimeoutError:
    pass
else:
    assert False, 'all of it was taken'";
    let outcome = beside_a_neighbour(&mut sandbox, &Job::code(flood)).unwrap();
    assert_eq!(outcome.status, 0, "{outcome:?}");
    assert!(own_kib(&mut sandbox) < before + SLACK_KIB);
}

fn a_flood_of_file_requests_is_served_in_bounded_memory() {
    let mut sandbox = small().spawn(&Options::default()).unwrap();
    // Any of these would outgrow the slack if the server kept its 4 KiB.
    let churn = r#"echo ready; perl -e 'for (1 .. 1000) {
        symlink("x" x 4000, "link$_") && readlink("link$_") && unlink("link$_") or die $!;
        stat "absent$_";
    }'"#;
    flood(&mut sandbox, churn);
}

fn a_guests_text_forges_no_line_and_drives_no_terminal() {
    let directory = project(&[(".env.\x1b[2J\nkeiki: forged", "TOKEN=hush\n")]);
    let places = tempfile::tempdir().unwrap();
    let patch = places.path().join("patch");
    let forge = r#"text=$(printf '\033[2J\rkeiki: forged\nkeiki: forged'); cat .env.* >/dev/null
        echo "$text" > /dev/console; mkdir .ssh; echo > ".ssh/$text"; mkfifo "$text""#;
    let crash = format!("import os; os.system({forge:?})\n{CRASH_THE_KERNEL}");
    for program in [["sh", "-c", forge], ["python3", "-c", &crash]] {
        let mut command = keiki(&["--console", "-u", "root", "--workspace"]);
        command.arg(directory.path()).arg("--patch").arg(&patch);
        let (_, _, stderr) = run(command.arg("--").args(program));
        assert!(stderr.contains(r"\u{1b}[2J\rkeiki: forged"), "{stderr}");
        for line in stderr.split_terminator('\n') {
            let is_plain = !line.chars().any(|it| it.is_control() && it != '\t');
            assert!(is_plain && !line.starts_with("keiki: forged"), "{stderr}");
        }
    }
}

//! Commands: their streams, signals, limits and ends.

use std::time::Duration;

use keiki_sandbox::{Captured, Error, Event, Job, Reason};

use crate::fixture::{
    CRASH_THE_KERNEL, as_root, pattern, sandbox, sh, shell, start_until_ready, succeeded,
    with_input,
};

crate::tests![
    a_command_gets_its_arguments_environment_directory_and_user,
    a_command_that_cannot_start_has_a_shells_status,
    a_background_child_does_not_hold_up_its_parent,
    a_timeout_ends_children_that_ignore_it_or_leave,
    the_host_enforces_a_timeout_that_the_guest_does_not,
    every_byte_goes_in_and_comes_back,
    endless_output_is_cut_and_can_be_stopped,
    open_input_does_not_hold_up_a_command,
    a_signal_reaches_the_command,
    a_memory_hog_is_killed_and_the_sandbox_lives,
    the_limits_on_memory_and_processes_hold,
    hundreds_of_orphans_leave_no_zombie,
    a_panic_is_reported_with_the_console,
];

const HOG: &str = "exec tail /dev/zero";

fn a_command_gets_its_arguments_environment_directory_and_user() {
    let mut sandbox = sandbox();
    let script = r#"printf '%s|' "$@" "$GREETING" "$PWD" "$(id -un)" "$HOME"; echo oops >&2"#;
    let mut job = Job::command(["sh", "-c", script, "sh", "a b", "", "$x"]);
    job.env.push(("GREETING".into(), "hé=llo".into()));
    let output = succeeded(sandbox.run(&job).unwrap());
    assert_eq!(
        output.stdout.text(),
        "a b||$x|hé=llo|/workspace|user|/home/user|"
    );
    assert_eq!(output.stderr.text(), "oops\n");

    job.directory = Some("/etc".into());
    let output = succeeded(sandbox.run(&as_root(job)).unwrap());
    assert!(output.stdout.text().ends_with("|/etc|root|/root|"));
    assert!(sh(&mut sandbox, "grep CapEff /proc/self/status").ends_with("\t0000000000000000\n"));
}

fn a_command_that_cannot_start_has_a_shells_status() {
    let mut sandbox = sandbox();
    let mut stranger = Job::command(["true"]);
    stranger.user = Some("nobody-at-all".into());
    for (job, status, named) in [
        (Job::command(["no-such-program"]), 127, "no-such-program"),
        (Job::command(["/etc/passwd"]), 126, "/etc/passwd"),
        (stranger, 125, "nobody-at-all"),
    ] {
        let outcome = sandbox.run(&job).unwrap().outcome;
        assert_eq!(outcome.status, status);
        assert!(outcome.error.unwrap().contains(named));
    }
}

fn a_background_child_does_not_hold_up_its_parent() {
    let mut sandbox = sandbox();
    let output = sandbox
        .run(&shell("sleep 100000 & echo hi; exit 3"))
        .unwrap();
    assert_eq!(
        (output.stdout.text(), output.outcome.status),
        ("hi\n".into(), 3)
    );
    assert_eq!(
        sh(
            &mut sandbox,
            "until pgrep -x sleep >/dev/null; do :; done; echo alive"
        ),
        "alive\n"
    );
}

fn a_timeout_ends_children_that_ignore_it_or_leave() {
    let mut sandbox = sandbox();
    let mut job = shell("trap '' TERM; setsid sleep 100000 & sleep 100000 & wait");
    job.timeout = Some(Duration::from_secs(1));
    let outcome = sandbox.run(&job).unwrap().outcome;
    assert_eq!((outcome.reason, outcome.status), (Reason::Timeout, 124));
    assert_eq!(sh(&mut sandbox, "pgrep -c -r S,R -x sleep || true"), "0\n");
}

fn the_host_enforces_a_timeout_that_the_guest_does_not() {
    let mut sandbox = sandbox();
    let stop_init = "mkdir /sys/fs/cgroup/cell; echo 1 > /sys/fs/cgroup/cell/cgroup.procs
        echo ready; read go; echo 1 > /sys/fs/cgroup/cell/cgroup.freeze";
    let saboteur = start_until_ready(&mut sandbox, &as_root(with_input(shell(stop_init))));
    let mut job = Job::command(["sleep", "100000"]);
    job.timeout = Some(Duration::from_secs(3));
    sandbox.write_input(saboteur, b"go\n");
    assert_eq!(sandbox.run(&job).unwrap().outcome.reason, Reason::Timeout);
    let after = sandbox.run(&Job::command(["true"])).unwrap_err();
    assert!(after.to_string().contains("did not stop a job"), "{after}");
}

fn every_byte_goes_in_and_comes_back() {
    let input = pattern(5 << 20);
    let mut sandbox = sandbox();
    let id = sandbox.start(&with_input(Job::command(["cat"]))).unwrap();
    let (mut rest, mut echoed) = (&input[..], Vec::new());
    loop {
        if !rest.is_empty() {
            rest = &rest[sandbox.write_input(id, rest)..];
            if rest.is_empty() {
                sandbox.close_input(id);
            }
        }
        match sandbox.next_event(None, &[]).unwrap() {
            Some(Event::Output(_, _, bytes)) => echoed.extend(bytes),
            Some(Event::Finished(..)) => break,
            _ => {}
        }
    }
    assert!(echoed == input);
    let split = sh(&mut sandbox, r"printf '\303'; sleep 0.1; printf '\251'");
    assert_eq!(split, "é");
}

fn endless_output_is_cut_and_can_be_stopped() {
    let mut sandbox = sandbox();
    let endless = sandbox.start(&Job::command(["cat", "/dev/zero"])).unwrap();
    // Nobody takes the first job's output meanwhile, and that holds up no other.
    let long = succeeded(sandbox.run(&shell("head -c 17M /dev/zero")).unwrap());
    assert!(long.stdout.truncated && long.stdout.bytes.len() == Captured::MAX_BYTES);
    sandbox.signal(endless, 9).unwrap();
    let held = sandbox.wait(endless).unwrap();
    assert_eq!(held.outcome.status, 137);
    assert!(held.stdout.bytes.len() < 4 << 20);
}

fn open_input_does_not_hold_up_a_command() {
    let mut sandbox = sandbox();
    let id = sandbox
        .start(&with_input(Job::command(["echo", "done"])))
        .unwrap();
    assert_eq!(succeeded(sandbox.wait(id).unwrap()).stdout.text(), "done\n");
}

fn a_signal_reaches_the_command() {
    let mut sandbox = sandbox();
    for (script, reason, status) in [
        ("echo ready; read never", Reason::Signal, 143),
        (
            "trap 'exit 9' TERM; echo ready; while :; do :; done",
            Reason::Exited,
            9,
        ),
    ] {
        let id = start_until_ready(&mut sandbox, &with_input(shell(script)));
        sandbox.signal(id, 15).unwrap();
        let outcome = sandbox.wait(id).unwrap().outcome;
        assert_eq!((outcome.reason, outcome.status), (reason, status));
    }
}

fn a_memory_hog_is_killed_and_the_sandbox_lives() {
    let (_home, template) = crate::fixture::bare();
    let snapshot = template.warm(&template.machine(), &keiki_sandbox::Build::unattended());
    let mut sandbox = crate::fixture::spawn(&snapshot.unwrap());
    for job in [
        shell(HOG),
        Job::code("hoard = [bytes([1]) * 2**20 for _ in range(256)]"),
    ] {
        let outcome = sandbox.run(&job).unwrap().outcome;
        assert_eq!((outcome.reason, outcome.status), (Reason::Oom, 137));
        assert_eq!(sh(&mut sandbox, "echo alive"), "alive\n");
    }
}

fn the_limits_on_memory_and_processes_hold() {
    let mut sandbox = sandbox();
    let mut hog = shell(HOG);
    hog.memory_bytes = Some(8 << 20);
    assert_eq!(sandbox.run(&hog).unwrap().outcome.reason, Reason::Oom);

    let mut breeder = shell("for n in 1 2 3 4 5 6 7 8; do sleep 100000 & echo $n; done");
    breeder.pids = Some(4);
    assert_eq!(sandbox.run(&breeder).unwrap().stdout.text(), "1\n2\n3\n");
}

fn hundreds_of_orphans_leave_no_zombie() {
    let mut sandbox = sandbox();
    for number in 0..200 {
        let outcome = sandbox
            .run(&shell(&format!("(: &); exit {number}")))
            .unwrap()
            .outcome;
        assert_eq!(outcome.status, number);
    }
    let settled = "while pgrep -r Z >/dev/null; do :; done; echo none";
    assert_eq!(sh(&mut sandbox, settled), "none\n");
}

fn a_panic_is_reported_with_the_console() {
    let error = sandbox()
        .run(&as_root(Job::command(["python3", "-c", CRASH_THE_KERNEL])))
        .unwrap_err();
    assert!(matches!(error, Error::Crashed { .. }), "{error}");
    assert!(error.to_string().contains("Kernel panic"), "{error}");
}

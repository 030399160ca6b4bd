//! What must work on every host. An emulator runs these, so each asks little of its guest.

use std::collections::HashSet;
use std::fs;

use keiki_sandbox::{Build, Job, Sandbox, Snapshot, WorkspaceMode};
use libtest_mimic::Trial;

use crate::Host;
use crate::fixture::{
    ESCAPE_THE_FREEZER, eval, hot, pattern, python, sandbox, save, sh, shell, spawn,
    start_until_ready, succeeded, warm, with_input,
};
use crate::project::{attach, project};

pub(crate) fn trials(host: Host) -> Vec<Trial> {
    macro_rules! trials {
        ($($check:ident),* $(,)?) => {
            vec![$(Trial::test(stringify!($check), move || {
                $check(host);
                Ok(())
            })),*]
        };
    }
    trials![
        the_host_is_the_one_that_was_asked_for,
        a_machine_boots_and_runs_commands,
        clones_are_jailed_and_go_their_own_ways,
        a_guest_gets_no_virtualisation_and_no_counters,
        a_copied_workspace_comes_out_as_a_patch,
        a_workspace_is_written_through,
        a_saved_sandbox_and_its_forks_go_on,
        a_rollback_restores_memory_files_and_processes,
        two_busy_cpus_keep_time_in_every_copy,
    ]
}

fn the_host_is_the_one_that_was_asked_for(host: Host) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let wanted = format!("{}.", host.linux.version);
    assert!(release.starts_with(&wanted), "{release}");
    let switch = host.emulator.kvm_options(host.has_nested_paging);
    let (module, name) = (
        host.emulator.kvm_module(),
        switch.split_once('=').unwrap().0,
    );
    let value = fs::read(format!("/sys/module/{module}/parameters/{name}")).unwrap();
    assert_eq!(value == b"Y\n", host.has_nested_paging);
}

fn a_machine_boots_and_runs_commands(_: Host) {
    let (template, build) = (python(), Build::unattended());
    let mut sandbox = template.boot(&template.machine(), &build).unwrap();
    let id = (sandbox.start(&with_input(shell("cat; sleep 0.1; exit 3")))).unwrap();
    sandbox.write_input(id, b"echoed");
    sandbox.close_input(id);
    let output = sandbox.wait(id).unwrap();
    assert_eq!(
        (output.outcome.status, &*output.stdout.text()),
        (3, "echoed")
    );
}

fn clones_are_jailed_and_go_their_own_ways(_: Host) {
    assert!(warm().jail_gaps().is_empty(), "{:?}", warm().jail_gaps());
    let mut clones = [warm(), warm(), hot()].map(spawn);
    let code =
        "import os, time; assert 'mark' not in dir(); mark = os.urandom(8); time.sleep(0.01); mark";
    let draws: HashSet<_> = clones.iter_mut().map(|it| eval(it, code)).collect();
    assert_eq!(draws.len(), clones.len());
}

fn a_guest_gets_no_virtualisation_and_no_counters(_: Host) {
    let mut sandbox = sandbox();
    let processor = sh(&mut sandbox, "cat /proc/cpuinfo");
    let flags: HashSet<_> = processor.split_whitespace().collect();
    assert!(flags.contains("tsc_deadline_timer"), "{processor}");
    assert!(flags.is_disjoint(&["vmx", "svm"].into()), "{processor}");
    let sources = sh(&mut sandbox, "ls /sys/bus/event_source/devices");
    assert!(!sources.lines().any(|it| it == "cpu"), "{sources}");
}

fn a_copied_workspace_comes_out_as_a_patch(_: Host) {
    let project = project(&[("notes", "host\n"), ("old", "old\n")]);
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    sh(&mut sandbox, "echo guest >> notes; rm old");
    let patch = String::from_utf8(sandbox.patch().unwrap().bytes).unwrap();
    assert!(
        patch.contains(" host\n+guest\n") && patch.contains("-old\n"),
        "{patch}"
    );
    assert_eq!(fs::read(project.path().join("notes")).unwrap(), b"host\n");
    assert!(project.path().join("old").exists());
}

fn a_workspace_is_written_through(_: Host) {
    let (project, bytes) = (project(&[]), pattern(3 << 20));
    fs::write(project.path().join("big"), &bytes).unwrap();
    let mut sandbox = attach(project.path(), WorkspaceMode::WriteThrough);
    sh(&mut sandbox, "mkdir out; cp big out; mv out done; rm big");
    assert!(fs::read(project.path().join("done/big")).unwrap() == bytes);
    assert!(!project.path().join("big").exists());
}

fn a_saved_sandbox_and_its_forks_go_on(_: Host) {
    const LOOK: &str = "zlib.crc32(data), open('notes').read()";
    let project = project(&[("notes", "host\n")]);
    let mut source = attach(project.path(), WorkspaceMode::Copy);
    sh(&mut source, "echo guest >> notes");
    eval(&mut source, "import os, zlib; data = os.urandom(1 << 20)");
    let seen = eval(&mut source, LOOK);
    let (_files, saved) = save(&mut source);
    let mut copies = source.fork(2).unwrap();
    copies.extend([spawn(&saved), source]);
    for copy in &mut copies {
        assert_eq!(eval(copy, LOOK), seen);
        eval(copy, "data = b''; open('notes', 'w').close()");
    }
}

/// The pages that it maps in between would show through a stale TLB or stale shadow page tables.
fn a_rollback_restores_memory_files_and_processes(host: Host) {
    const LOOK: &str = "set(area[::4096]), os.listdir(), open('file').read()";
    let mut sandbox = sandbox();
    let start = "import mmap, os; area = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)
area.write(b'a' * len(area)); open('file', 'w').write('kept')";
    eval(&mut sandbox, start);
    let (seen, snapshot) = (eval(&mut sandbox, LOOK), sandbox.snapshot().unwrap());
    for _ in 0..3 {
        let change = "area.madvise(mmap.MADV_DONTNEED); others = b'b' * len(area)
area[:] = others; os.rename('file', 'moved')";
        eval(&mut sandbox, change);
        start_until_ready(&mut sandbox, &shell("echo ready; exec sleep 600"));
        go_back(host, &mut sandbox, &snapshot);
        assert_eq!(eval(&mut sandbox, LOOK), seen);
        sh(&mut sandbox, "! grep -x sleep /proc/[0-9]*/comm");
    }
}

fn two_busy_cpus_keep_time_in_every_copy(host: Host) {
    let mut machine = python().machine();
    machine.cpus = 2;
    let mut sandbox = spawn(&python().warm(&machine, &Build::unattended()).unwrap());
    let code = format!(
        "{ESCAPE_THE_FREEZER}
import select, time
print('ready')
last = laps = 0
while not select.select([0], [], [], 0.02)[0] or (laps := laps + 1) < 10:
    for cpu in 0, 1:
        os.sched_setaffinity(0, [cpu])
        assert last <= (last := time.monotonic())"
    );
    let id = start_until_ready(&mut sandbox, &with_input(Job::code(code)));
    let snapshot = sandbox.snapshot().unwrap();
    let finish = |sandbox: &mut Sandbox| {
        sandbox.write_input(id, b"stop\n");
        succeeded(sandbox.wait(id).unwrap());
    };
    finish(&mut sandbox);
    go_back(host, &mut sandbox, &snapshot);
    for mut copy in [sandbox, spawn(&snapshot)] {
        copy.attach(id).unwrap();
        finish(&mut copy);
    }
}

/// Rolls back where that is possible. Elsewhere a fork takes the place of a sandbox that goes on.
fn go_back(host: Host, sandbox: &mut Sandbox, snapshot: &Snapshot) {
    let result = sandbox.rollback(snapshot);
    if host.has_nested_paging {
        return result.unwrap();
    }
    let refusal = result.unwrap_err().to_string();
    assert!(refusal.contains("needs nested paging"), "{refusal}");
    sh(sandbox, "true");
    *sandbox = spawn(snapshot);
}

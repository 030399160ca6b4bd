//! Branching a running sandbox, and rolling it back.

use std::collections::HashSet;
use std::fs;

use keiki_sandbox::{Build, Job, Options, Sandbox, WorkspaceMode};

use crate::fixture::{
    ESCAPE_THE_FREEZER, as_root, bare, eval, hot, sandbox, save, sh, shell, spawn,
    start_until_ready, succeeded, warm, with_input,
};
use crate::project::{attach, project};

crate::tests![
    each_fork_has_its_own_branch_and_randomness,
    the_parents_commands_carry_on_through_a_fork,
    open_files_go_on_in_every_copy_even_deleted_ones,
    a_rollback_restores_memory_files_and_processes,
    a_rollback_goes_forward_too_and_back_to_the_template,
    a_rollback_recovers_a_guest_that_has_hung,
    a_large_sandbox_is_branched_many_times_and_then_saved,
    a_machine_with_several_busy_cpus_rolls_back,
    write_through_and_foreign_snapshots_are_refused,
];

fn each_fork_has_its_own_branch_and_randomness() {
    let project = project(&[("notes", "host\n"), ("old", "")]);
    let mut parent = attach(project.path(), WorkspaceMode::Copy);
    sh(
        &mut parent,
        "echo parent >> notes; rm old; echo root > ~/file",
    );
    eval(&mut parent, "import os, random; random.random(); base = 40");
    let mut all = parent.fork(3).unwrap();
    let grandchild = all[0].fork(1).unwrap();
    all.extend(grandchild.into_iter().chain([parent]));

    let mut draws = HashSet::new();
    for (number, sandbox) in all.iter_mut().enumerate() {
        sh(sandbox, &format!("echo {number} | tee -a notes >> ~/file"));
        let drawn = eval(
            sandbox,
            &format!("base += {number}; os.urandom(8).hex(), random.random()"),
        );
        draws.extend(drawn.split(',').map(str::to_owned));
    }
    assert_eq!(draws.len(), 10);
    for (number, sandbox) in all.iter_mut().enumerate() {
        let files = format!("notes\nhost\nparent\n{number}\nroot\n{number}\n");
        assert_eq!(sh(sandbox, "ls; cat notes ~/file"), files);
        assert_eq!(eval(sandbox, "base"), (40 + number).to_string());
        let patch = String::from_utf8(sandbox.patch().unwrap().bytes).unwrap();
        assert!(patch.contains(&format!("+parent\n+{number}\n")), "{patch}");
    }
    assert_eq!(fs::read(project.path().join("notes")).unwrap(), b"host\n");
}

fn the_parents_commands_carry_on_through_a_fork() {
    let mut parent = sandbox();
    let counter = parent.start(&shell("seq 200000 | tee counted")).unwrap();
    let reader = start_until_ready(&mut parent, &with_input(shell("echo ready; cat")));
    parent.write_input(reader, b"before ");
    let mut forks = Vec::from_iter((0..3).flat_map(|_| parent.fork(1).unwrap()));
    parent.write_input(reader, b"after");
    parent.close_input(reader);

    assert_eq!(parent.wait(reader).unwrap().stdout.text(), "before after");
    let counted = succeeded(parent.wait(counter).unwrap()).stdout.text();
    assert!(
        counted
            .lines()
            .map(|it| it.parse::<u32>().unwrap())
            .eq(1..=200_000)
    );
    for fork in &mut forks {
        fork.attach(reader).unwrap();
        fork.write_input(reader, b"fork");
        fork.close_input(reader);
        assert!(fork.wait(reader).unwrap().stdout.text().ends_with("fork"));
        // It was not among the snapshot's jobs if it had ended by then.
        if fork.attach(counter).is_ok() {
            succeeded(fork.wait(counter).unwrap());
        }
        sh(fork, "seq 200000 | cmp - counted");
    }
}

/// Holds a file of the host, a new one, a deleted one of each kind, a mapping and a listing.
pub(crate) const OPEN_FILES: &str = "import mmap, os
names = ['old', 'new', 'old-gone', 'new-gone']
files = [open(name, 'a+b', buffering=0) for name in names]
for file in files: file.write(b'1')
os.remove('old-gone'); os.remove('new-gone')
shared = mmap.mmap(files[1].fileno(), 1); shared[0] = ord('m')
listing = os.scandir('.'); listed = [next(listing).name]";
pub(crate) const GO_ON: &str = "shared.flush()
for file in files: file.write(b'2'); file.seek(0)
[file.read() for file in files], sorted(listed + [it.name for it in listing])";
pub(crate) const WENT_ON: &str = "([b'old12', b'm2', b'gone12', b'12'], ['new', 'old'])";

fn open_files_go_on_in_every_copy_even_deleted_ones() {
    let project = project(&[("old", "old"), ("old-gone", "gone")]);
    let mut source = attach(project.path(), WorkspaceMode::Copy);
    eval(&mut source, OPEN_FILES);
    let (taken, (_files, saved)) = (source.snapshot().unwrap(), save(&mut source));
    assert_eq!(eval(&mut source, GO_ON), WENT_ON);
    for snapshot in [&taken, &saved] {
        assert_eq!(eval(&mut spawn(snapshot), GO_ON), WENT_ON);
        source.rollback(snapshot).unwrap();
        assert_eq!(eval(&mut source, GO_ON), WENT_ON);
    }
}

fn a_rollback_restores_memory_files_and_processes() {
    let project = project(&[("src/main.c", "int main;\n")]);
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    let look =
        "find . -type f | sort | xargs tail; cat ~/file; cat /proc/[0-9]*/comm | grep -cx sleep";
    sh(
        &mut sandbox,
        "echo kept | tee kept > ~/file; sleep 600 & while ! grep -qx sleep /proc/$!/comm; do :; done",
    );
    eval(
        &mut sandbox,
        "import os, time; value = 1; then = time.monotonic()",
    );
    let (before, snapshot) = (sh(&mut sandbox, look), sandbox.snapshot().unwrap());

    let mut draws = HashSet::new();
    for _ in 0..3 {
        draws.insert(eval(&mut sandbox, "value += 1; os.urandom(8)"));
        sh(
            &mut sandbox,
            "echo more | tee -a kept new >> ~/file; rm -r src",
        );
        let lost = start_until_ready(&mut sandbox, &shell("echo ready; exec sleep 600"));
        sandbox.rollback(&snapshot).unwrap();
        assert!(sandbox.wait(lost).is_err());
        assert_eq!(sh(&mut sandbox, look), before);
        let seen = eval(
            &mut sandbox,
            "time.sleep(0.01); value, time.monotonic() > then",
        );
        assert_eq!(seen, "(1, True)");
    }
    assert_eq!(draws.len(), 3);
    assert_eq!(
        sandbox.patch().unwrap().changes.written,
        ["kept"].map(std::path::PathBuf::from)
    );
}

fn a_rollback_goes_forward_too_and_back_to_the_template() {
    let mut sandbox = spawn(hot());
    let snapshots = Vec::from_iter((0..3).map(|step| {
        eval(
            &mut sandbox,
            &format!("import time; step = {step}; then = time.monotonic()"),
        );
        sh(&mut sandbox, &format!("echo {step} > step"));
        sandbox.snapshot().unwrap()
    }));
    for step in [0, 2, 1, 1] {
        sandbox.rollback(&snapshots[step]).unwrap();
        let seen = eval(
            &mut sandbox,
            "step, open('step').read(), time.monotonic() > then",
        );
        assert_eq!(seen, format!("({step}, '{step}\\n', True)"));
    }
    sandbox.rollback(hot()).unwrap();
    assert_eq!(
        eval(&mut sandbox, "import os; 'step' in dir(), os.listdir()"),
        "(False, [])"
    );
    sandbox.rollback(&snapshots[2]).unwrap();
    assert_eq!(sh(&mut sandbox, "cat step"), "2\n");
}

fn a_rollback_recovers_a_guest_that_has_hung() {
    let mut sandbox = sandbox();
    eval(&mut sandbox, "value = 1");
    let snapshot = sandbox.snapshot().unwrap();
    let hog = "import os
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(99))
os.write(1, b'ready\\n')
while True: pass";
    start_until_ready(
        &mut sandbox,
        &as_root(Job::command(["python3", "-Sc", hog])),
    );
    sandbox.rollback(&snapshot).unwrap();
    assert_eq!(eval(&mut sandbox, "value"), "1");
}

/// Its memory is mapped anew and not copied, and it passes the limits on layers and packs.
fn a_large_sandbox_is_branched_many_times_and_then_saved() {
    const CHECK: &str = "import os, zlib; zlib.crc32(b''.join(blocks)), sorted(os.listdir())";
    let grow = |sandbox: &mut Sandbox, step: usize| {
        let mebibytes = if step.is_multiple_of(5) { 33 } else { 1 };
        let code = format!(
            "blocks.append(bytes([{step} + 1]) * ({mebibytes} << 20))\nopen('{step}', 'w').write('x')"
        );
        eval(sandbox, &code);
    };
    let mut sandbox = sandbox();
    eval(&mut sandbox, "blocks = []");
    grow(&mut sandbox, 0);
    let (first, first_sum) = (sandbox.snapshot().unwrap(), eval(&mut sandbox, CHECK));
    for step in 1..10 {
        grow(&mut sandbox, step);
        sandbox = sandbox.fork(1).unwrap().remove(0);
    }
    let (sum, snapshot) = (eval(&mut sandbox, CHECK), sandbox.snapshot().unwrap());
    grow(&mut sandbox, 10);
    sandbox.rollback(&snapshot).unwrap();
    assert_eq!(eval(&mut sandbox, CHECK), sum);

    let mut resumed = spawn(&save(&mut sandbox).1);
    assert_eq!(eval(&mut resumed, CHECK), sum);
    assert_eq!(sh(&mut resumed, "cat *"), "x".repeat(10));
    assert_eq!(eval(&mut spawn(&first), CHECK), first_sum);
}

fn a_machine_with_several_busy_cpus_rolls_back() {
    let (_home, template) = bare();
    let mut machine = template.machine();
    machine.cpus = 2;
    let mut sandbox = spawn(&template.warm(&machine, &Build::unattended()).unwrap());
    let code = format!(
        "{ESCAPE_THE_FREEZER}
import itertools, select, time
print('ready')
times = [time.monotonic()]
for cpu in itertools.cycle([0, 1]):
    os.sched_setaffinity(0, [cpu])
    times.append(time.monotonic())
    if select.select([0], [], [], 0.001)[0] and len(times) > 20: break
times == sorted(times)"
    );
    let id = start_until_ready(&mut sandbox, &with_input(Job::code(code)));
    let snapshot = sandbox.snapshot().unwrap();
    for _ in 0..4 {
        sandbox.write_input(id, b"stop\n");
        assert_eq!(
            succeeded(sandbox.wait(id).unwrap()).value().unwrap(),
            "True"
        );
        sandbox.rollback(&snapshot).unwrap();
        sandbox.attach(id).unwrap();
    }
}

fn write_through_and_foreign_snapshots_are_refused() {
    let project = project(&[]);
    let mut through = attach(project.path(), WorkspaceMode::WriteThrough);
    let refusals = [
        through.fork(1).err(),
        through.snapshot().err(),
        through.rollback(warm()).err(),
    ];
    for refusal in refusals {
        assert!(refusal.unwrap().to_string().contains("writes through"));
    }
    sh(&mut through, "touch still-running");

    let (mut one, mut other) = (attach(project.path(), WorkspaceMode::Copy), sandbox());
    let snapshot = one.snapshot().unwrap();
    assert!(
        other
            .rollback(&snapshot)
            .unwrap_err()
            .to_string()
            .contains("its own")
    );
    assert_eq!(eval(&mut other, "1 + 1"), "2");
    let mut elsewhere = Options::default();
    elsewhere.workspace = Some(std::env::temp_dir());
    assert!(snapshot.spawn(&elsewhere).is_err());
}

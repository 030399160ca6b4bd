//! What clones and the copies of a saved sandbox share, and what they do not.

use std::collections::HashSet;
use std::time::SystemTime;

use keiki_sandbox::{Job, JobId, Sandbox, Snapshot};

use crate::fixture::{
    ESCAPE_THE_FREEZER, as_root, eval, hot, sandbox, save, sh, shell, spawn, start_until_ready,
    succeeded, warm, with_input,
};

crate::tests![
    clones_of_a_hot_snapshot_share_no_writes_and_save_only_their_own,
    clones_draw_different_random_numbers,
    copies_draw_different_numbers_from_generators_that_were_in_use,
    a_copy_gets_the_hosts_time_and_its_monotonic_clock_goes_on,
    every_copy_wakes_from_a_sleep,
    a_vector_loop_comes_out_the_same_in_every_copy,
    ten_clones_write_the_same_path,
    a_long_chain_of_saves_keeps_every_change,
];

const DRAW: &str = "import os, random, ssl, uuid, numpy
print(os.urandom(16).hex(), uuid.uuid4(), random.random(), numpy.random.rand(), ssl.RAND_bytes(16).hex())";

fn assert_all_differ(snapshot: &Snapshot) {
    let draws = (0..5).map(|_| {
        succeeded(spawn(snapshot).run(&Job::code(DRAW)).unwrap())
            .stdout
            .text()
    });
    let draws = draws.collect::<String>();
    assert_eq!(
        draws.split_whitespace().collect::<HashSet<_>>().len(),
        25,
        "{draws}"
    );
}

fn clones_draw_different_random_numbers() {
    assert_all_differ(warm());
}

fn copies_draw_different_numbers_from_generators_that_were_in_use() {
    let mut source = sandbox();
    eval(&mut source, DRAW);
    assert_all_differ(&save(&mut source).1);
}

fn a_copy_gets_the_hosts_time_and_its_monotonic_clock_goes_on() {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let mut source = sandbox();
    // As if the snapshot had been saved hours ago.
    succeeded(
        source
            .run(&as_root(shell("date -s '5 hours ago'")))
            .unwrap(),
    );
    eval(&mut source, "import time; then = time.monotonic()");
    let (_files, snapshot) = save(&mut source);

    for snapshot in [&snapshot, warm()] {
        let before = now();
        let seen: f64 = eval(&mut spawn(snapshot), "import time; time.time()")
            .parse()
            .unwrap();
        assert!(
            (before - 1.0..now() + 1.0).contains(&seen),
            "{seen} at {before}"
        );
    }
    assert_eq!(
        eval(&mut spawn(&snapshot), "0 < time.monotonic() - then"),
        "True"
    );
}

/// Sends the job, which is waiting for that, a line in the source and in each of `copies`.
fn finish_everywhere(mut source: Sandbox, id: JobId, copies: usize) -> Vec<String> {
    let (_files, snapshot) = save(&mut source);
    let copies = (0..copies).map(|_| {
        let mut copy = spawn(&snapshot);
        copy.attach(id).unwrap();
        copy
    });
    let finish = |mut sandbox: Sandbox| {
        sandbox.write_input(id, b"stop\n");
        succeeded(sandbox.wait(id).unwrap()).value().unwrap()
    };
    std::iter::once(source).chain(copies).map(finish).collect()
}

fn every_copy_wakes_from_a_sleep() {
    let code = format!(
        "{ESCAPE_THE_FREEZER}
import select, time
print('ready')
while not select.select([0], [], [], 0)[0]:
    time.sleep(0.05)
time.sleep(0.01)
'awake'"
    );
    let mut source = sandbox();
    let id = start_until_ready(&mut source, &with_input(Job::code(code)));
    assert_eq!(finish_everywhere(source, id, 8), ["'awake'"; 9]);
}

fn a_vector_loop_comes_out_the_same_in_every_copy() {
    let code = format!(
        "{ESCAPE_THE_FREEZER}
import numpy, select
matrix = numpy.arange(40_000.0).reshape(200, 200) % 17
sums = {{(matrix @ matrix).sum()}}
print('ready')
while not select.select([0], [], [], 0)[0]:
    sums.add((matrix @ matrix).sum())
len(sums)"
    );
    let mut source = sandbox();
    let id = start_until_ready(&mut source, &with_input(Job::code(code)));
    assert_eq!(finish_everywhere(source, id, 3), ["1"; 4]);
}

fn ten_clones_write_the_same_path() {
    const PATHS: &str = "/home/user/.bashrc /tmp/mine /workspace/mine";
    let read = |sandbox: &mut Sandbox| sh(sandbox, &format!("cat {PATHS} 2>&1 || true"));
    let original = read(&mut sandbox());
    let mut clones: Vec<_> = (0..10).map(|_| sandbox()).collect();
    for (number, clone) in clones.iter_mut().enumerate() {
        sh(
            clone,
            &format!("for path in {PATHS}; do echo {number} > $path; done"),
        );
    }
    for (number, clone) in clones.iter_mut().enumerate() {
        assert_eq!(read(clone), format!("{number}\n").repeat(3));
    }
    assert_eq!(read(&mut sandbox()), original);
}

/// It is longer than a snapshot's layers can be, so it has to start again from one on the way.
fn a_long_chain_of_saves_keeps_every_change() {
    let mut current = sandbox();
    eval(&mut current, "seen = []");
    for generation in 0..9 {
        eval(&mut current, &format!("seen.append({generation})"));
        current = spawn(&save(&mut current).1);
    }
    assert_eq!(eval(&mut current, "seen"), "[0, 1, 2, 3, 4, 5, 6, 7, 8]");
}

fn clones_of_a_hot_snapshot_share_no_writes_and_save_only_their_own() {
    let mut first = spawn(hot());
    eval(&mut first, "secret = numpy.arange(1000)");
    let (directory, saved) = save(&mut first);
    first.close();
    let stored = keiki_snapshot::Snapshot::open(&directory.path().join("snapshot")).unwrap();
    let pages = stored.memory.map().layers.last().unwrap().data.len();
    assert!(pages < 2048, "{pages}");

    assert_eq!(eval(&mut spawn(hot()), "'secret' in dir()"), "False");
    assert_eq!(eval(&mut spawn(&saved), "int(secret.sum())"), "499500");
}

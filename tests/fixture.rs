//! What the tests start from, and short ways to ask a guest something.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use keiki_sandbox::{
    Build, Event, Home, Job, JobId, Options, Output, Recipe, Sandbox, Snapshot, Template,
};
use tempfile::TempDir;

/// Python that takes its process out of the freezer's reach, so that a save finds it running.
pub(crate) const ESCAPE_THE_FREEZER: &str = "import os, subprocess
subprocess.run(['sudo', 'sh', '-c', f'echo {os.getpid()} > /sys/fs/cgroup/cgroup.procs'], check=True)";

/// Python for root. The kernel panics when init dies, and only a fault of its own making can kill init.
pub(crate) const CRASH_THE_KERNEL: &str = "import os
maps = [line.split() for line in open('/proc/1/maps')]
with open('/proc/1/mem', 'wb', buffering=0) as memory:
    start, end = (int(n, 16) for n in next(m[0] for m in maps if 'x' in m[1] and m[-1] == '/init').split('-'))
    memory.seek(start)
    memory.write(b'\\xf4' * (end - start))";

pub(crate) fn home() -> Home {
    Home::from_env().unwrap()
}

/// The stock template, unless a test that runs others names another in `KEIKI_TEST_TEMPLATE`.
pub(crate) fn python() -> Template {
    let name = std::env::var("KEIKI_TEST_TEMPLATE").unwrap_or("python".into());
    Template::open_or_build(&home(), &name, &Build::unattended()).unwrap()
}

/// Its image as one file.
pub(crate) fn flat_image() -> PathBuf {
    python().flat_image(&Build::unattended()).unwrap()
}

pub(crate) fn warm() -> &'static Snapshot {
    static WARM: LazyLock<Snapshot> = LazyLock::new(load);
    &WARM
}

/// The same snapshot, under a launcher that keeps it hot.
pub(crate) fn hot() -> &'static Snapshot {
    static HOT: LazyLock<Snapshot> = LazyLock::new(|| {
        let snapshot = load();
        snapshot.keep_hot().unwrap();
        snapshot
    });
    &HOT
}

pub(crate) fn load() -> Snapshot {
    python()
        .warm(&python().machine(), &Build::unattended())
        .unwrap()
}

pub(crate) fn sandbox() -> Sandbox {
    spawn(warm())
}

pub(crate) fn spawn(snapshot: &Snapshot) -> Sandbox {
    snapshot.spawn(&Options::default()).unwrap()
}

/// A new home, which shares the usual one's cache, and so must not be pruned.
pub(crate) fn own_home() -> (TempDir, Home) {
    let directory = tempfile::tempdir().unwrap();
    let own = Home::new(directory.path()).unwrap();
    std::os::unix::fs::symlink(home().cache(), own.cache()).unwrap();
    (directory, own)
}

/// Such a home, with a template `bare` that preloads nothing.
pub(crate) fn bare() -> (TempDir, Template) {
    let (directory, own) = own_home();
    let mut recipe = Recipe::stock("python");
    recipe.preload = Some(Vec::new());
    recipe.memory_bytes = Some(128 << 20);
    let template = Template::build(&own, "bare", &recipe, &Build::unattended()).unwrap();
    template.store().unwrap();
    (directory, template)
}

/// The same, with the template warm already.
pub(crate) fn warm_and_bare() -> (TempDir, Template) {
    static FIRST: LazyLock<TempDir> = LazyLock::new(|| {
        let (directory, template) = bare();
        let warm = template.warm(&template.machine(), &Build::unattended());
        warm.map(|_| directory).unwrap()
    });
    let (directory, template) = bare();
    let mut copy = std::process::Command::new("cp");
    copy.arg("-al").arg(FIRST.path().join("warm"));
    assert!(copy.arg(directory.path()).status().unwrap().success());
    (directory, template)
}

/// Saves `sandbox`, and loads the result.
pub(crate) fn save(sandbox: &mut Sandbox) -> (TempDir, Snapshot) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("snapshot");
    sandbox.save(&path).unwrap();
    (directory, Snapshot::open(&home(), &path).unwrap())
}

pub(crate) fn shell(script: &str) -> Job {
    Job::command(["sh", "-c", script])
}

pub(crate) fn as_root(mut job: Job) -> Job {
    job.user = Some("root".into());
    job
}

pub(crate) fn with_input(mut job: Job) -> Job {
    job.stdin = true;
    job
}

#[track_caller]
pub(crate) fn succeeded(output: Output) -> Output {
    assert_eq!(
        output.outcome.status,
        0,
        "{:?}: {}",
        output.outcome,
        output.stderr.text()
    );
    output
}

/// The value of a cell, or nothing if it has none.
#[track_caller]
pub(crate) fn eval(sandbox: &mut Sandbox, code: &str) -> String {
    succeeded(sandbox.run(&Job::code(code)).unwrap())
        .value()
        .unwrap_or_default()
}

/// What a shell script prints.
#[track_caller]
pub(crate) fn sh(sandbox: &mut Sandbox, script: &str) -> String {
    succeeded(sandbox.run(&shell(script)).unwrap())
        .stdout
        .text()
}

/// Starts `job`, and waits until it has printed `ready`.
#[track_caller]
pub(crate) fn start_until_ready(sandbox: &mut Sandbox, job: &Job) -> JobId {
    let id = sandbox.start(job).unwrap();
    let mut said = String::new();
    while !said.ends_with("ready\n") {
        match sandbox.next_event(None, &[]).unwrap() {
            Some(Event::Output(_, _, bytes)) => said += &String::from_utf8_lossy(&bytes),
            Some(Event::Finished(_, outcome)) => panic!("{outcome:?}: {said}"),
            _ => {}
        }
    }
    id
}

/// Bytes in which no piece can stand in for another nearby.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let block: Vec<u8> = (0..65_521u32)
        .map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect();
    let mut bytes = block.repeat(len.div_ceil(block.len()));
    bytes.truncate(len);
    bytes
}

pub(crate) fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

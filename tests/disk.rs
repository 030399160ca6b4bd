//! Where a guest's writes to its root go: to a scratch disk, or else to half of its RAM.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use keiki_sandbox::{Build, Home, Sandbox, Snapshot};
use tempfile::TempDir;

use crate::fixture::{as_root, bare, sh, shell, spawn, succeeded};

crate::tests![
    each_fork_and_rollback_has_its_own_disk,
    a_disk_is_saved_described_and_verified,
    a_full_disk_is_bounded_and_gives_its_space_back,
    a_build_boots_on_a_large_disk_that_costs_little,
    without_a_disk_the_root_holds_half_of_ram,
];

const MIB: u64 = 1 << 20;
const DISK_BYTES: u64 = 24 * MIB;

fn boot(disk_bytes: Option<u64>, kernel_args: &str) -> (TempDir, Sandbox) {
    let (home, template) = bare();
    let mut machine = template.machine();
    (machine.disk_bytes, machine.kernel_args) = (disk_bytes, kernel_args.into());
    (home, template.boot(&machine, &Build::unattended()).unwrap())
}

/// A machine whose disk has `/tmp/note`, which says `first`, and its home.
fn with_disk() -> &'static (Home, Snapshot) {
    static BOOTED: LazyLock<(TempDir, (Home, Snapshot))> = LazyLock::new(|| {
        let (directory, mut sandbox) = boot(Some(DISK_BYTES), "");
        write_note(&mut sandbox, "first");
        let home = Home::new(directory.path()).unwrap();
        (directory, (home, sandbox.save_as("first").unwrap()))
    });
    &BOOTED.1
}

fn root(sandbox: &mut Sandbox, script: &str) -> String {
    let output = sandbox.run(&as_root(shell(script))).unwrap();
    succeeded(output).stdout.text()
}

fn write_note(sandbox: &mut Sandbox, word: &str) {
    root(sandbox, &format!("echo {word} > /tmp/note; sync"));
}

/// What the disk says, and not the guest's cache.
fn note(sandbox: &mut Sandbox) -> String {
    let script = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /tmp/note";
    root(sandbox, script).trim_end().into()
}

fn each_fork_and_rollback_has_its_own_disk() {
    let (_, first) = with_disk();
    let mut sandbox = spawn(first);
    write_note(&mut sandbox, "second");
    root(&mut sandbox, "echo cached > /tmp/unsynced");
    let second = sandbox.snapshot().unwrap();
    let mut fork = spawn(&second);
    write_note(&mut sandbox, "third");
    assert_eq!(note(&mut fork), "second");
    assert_eq!(sh(&mut fork, "cat /tmp/unsynced"), "cached\n");
    write_note(&mut fork, "forked");
    assert_eq!(note(&mut sandbox), "third");

    let third = sandbox.snapshot().unwrap();
    root(&mut sandbox, "rm /tmp/note; sync");
    for (snapshot, word) in [(&second, "second"), (first, "first"), (&third, "third")] {
        sandbox.rollback(snapshot).unwrap();
        assert_eq!(note(&mut sandbox), word);
    }
    assert_eq!(note(&mut fork), "forked");
}

fn a_disk_is_saved_described_and_verified() {
    let (home, first) = with_disk();
    let mut sandbox = spawn(first);
    let sum = sh(
        &mut sandbox,
        "head -c 2M /dev/urandom | tee /tmp/data | cksum; sync",
    );
    // A save that fails leaves the disk as it was.
    assert!(sandbox.save(first.directory()).is_err());
    sandbox.snapshot().unwrap();
    write_note(&mut sandbox, "saved");
    let saved = sandbox.save_as("saved").unwrap();
    assert!(sandbox.disk_usage().unwrap() < 2 * MIB);
    write_note(&mut sandbox, "later");

    let mut copy = spawn(&Snapshot::named(home, "saved").unwrap());
    assert_eq!(note(&mut copy), "saved");
    assert_eq!(sh(&mut copy, "cksum < /tmp/data"), sum);
    let description = Snapshot::describe(home, "saved").unwrap();
    assert_eq!(description.machine.disk_bytes, Some(DISK_BYTES));
    Snapshot::verify(home, "saved").unwrap();

    let layer = saved.directory().join("disk-1");
    let layer = fs::File::options().write(true).open(layer).unwrap();
    let last = layer.metadata().unwrap().len() - 8;
    layer.write_all_at(b"damaged!", last).unwrap();
    let error = Snapshot::verify(home, "saved").unwrap_err().to_string();
    assert!(error.contains("disk-1"), "{error}");
}

fn assert_fills_up(sandbox: &mut Sandbox) {
    let filler = shell("exec dd if=/dev/zero of=/tmp/filler bs=1M");
    let said = sandbox.run(&filler).unwrap().stderr.text();
    assert!(said.contains("No space left on device"), "{said}");
}

fn a_full_disk_is_bounded_and_gives_its_space_back() {
    let mut sandbox = spawn(&with_disk().1);
    assert_fills_up(&mut sandbox);
    sh(&mut sandbox, "sync");
    let full = sandbox.disk_usage().unwrap();
    assert!(
        (DISK_BYTES * 3 / 4..DISK_BYTES + MIB).contains(&full),
        "{full}"
    );
    sh(&mut sandbox, "rm /tmp/filler; sync");
    let emptied = sandbox.disk_usage().unwrap();
    assert!(emptied < DISK_BYTES / 4, "{emptied}");
    assert_eq!(note(&mut sandbox), "first");
}

fn a_build_boots_on_a_large_disk_that_costs_little() {
    let (_home, mut sandbox) = boot(Some(64 << 30), "keiki.build");
    let script = "echo $(($(stat -fc '%a * %S' /) >> 30)); grep -c virtiofs /proc/mounts
        perl -e 'rename \"/usr/share\", \"/usr/moved\" or print \"$!\\n\"'; sync";
    let mut job = as_root(shell(script));
    job.directory = Some("/".into());
    let said = succeeded(sandbox.run(&job).unwrap()).stdout.text();
    assert_eq!(said, "61\n0\nInvalid cross-device link\n");
    assert!(sandbox.disk_usage().unwrap() < 16 * MIB);
}

fn without_a_disk_the_root_holds_half_of_ram() {
    let (_home, mut sandbox) = boot(None, "");
    let script = "stat -c %d / /tmp /run | uniq | wc -l; stat -c %a /tmp /run/lock
        getent hosts keiki >/dev/null && stat -fc %T /dev/shm
        perl -e 'sysopen my $file, \"/tmp\", 020200002 or die \"O_TMPFILE: $!\"'";
    assert_eq!(sh(&mut sandbox, script), "1\n1777\n1777\ntmpfs\n");

    assert_fills_up(&mut sandbox);
    let script = "awk -v bytes=$(stat -c %s /tmp/filler) \
        '/MemTotal/ { printf \"%.2f\", bytes / 1024 / $2 }' /proc/meminfo
        rm /tmp/filler; echo room > /tmp/note";
    assert_eq!(sh(&mut sandbox, script), "0.50");
}

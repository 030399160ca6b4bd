//! Machines of other shapes than the stock one, each booted from its kernel.

use keiki_sandbox::{Build, Error, Machine, Sandbox, Snapshot, Template};
use tempfile::TempDir;

use crate::fixture::{bare, eval, save, sh, spawn};

crate::tests![
    a_bzimage_boots_with_its_parameters,
    thirty_two_cpus_boot_and_are_cloned,
    memory_on_both_sides_of_the_hole_comes_back,
    a_guest_that_cannot_boot_says_why,
];

fn warm_with(change: impl FnOnce(&mut Machine, &Template)) -> (TempDir, Result<Snapshot, Error>) {
    let (home, template) = bare();
    let mut machine = template.machine();
    change(&mut machine, &template);
    (home, template.warm(&machine, &Build::unattended()))
}

fn boot(change: impl FnOnce(&mut Machine, &Template)) -> Sandbox {
    spawn(&warm_with(change).1.unwrap())
}

fn a_bzimage_boots_with_its_parameters() {
    let mut sandbox = boot(|machine, template| {
        machine.kernel = Some(template.kernel().with_file_name("bzImage"));
        machine.kernel_args = "orchid=blooming".into();
    });
    assert!(sh(&mut sandbox, "cat /proc/cmdline").contains("orchid=blooming"));
}

fn thirty_two_cpus_boot_and_are_cloned() {
    let mut sandbox = boot(|machine, _| machine.cpus = 32);
    let visit_each = "import os, time
for cpu in sorted(os.sched_getaffinity(0)):
    os.sched_setaffinity(0, [cpu])
    time.sleep(0.001)
cpu";
    assert_eq!(eval(&mut sandbox, visit_each), "31");
    let packages = "cat /sys/devices/system/cpu/cpu*/topology/physical_package_id | uniq";
    assert_eq!(sh(&mut sandbox, packages), "0\n");
}

/// The kernel lies beneath the hole, and takes a process's pages from above it first.
fn memory_on_both_sides_of_the_hole_comes_back() {
    let (_home, snapshot) = warm_with(|machine, _| machine.memory_bytes = 4 << 30);
    let mut full = spawn(&snapshot.unwrap());
    assert!(sh(&mut full, "sudo cat /proc/iomem").contains("100000000-13fffffff : System RAM"));
    let sum = eval(
        &mut full,
        "import os, zlib; data = os.urandom(8 << 20); zlib.crc32(data)",
    );
    let mut diff = spawn(&save(&mut full).1);
    assert_eq!(eval(&mut diff, "zlib.crc32(data)"), sum);
}

fn a_guest_that_cannot_boot_says_why() {
    let (home, refused) = warm_with(|machine, _| machine.kernel_args = "rdinit=/missing".into());
    let error = refused.err().unwrap();
    assert!(error.to_string().contains("Kernel panic"), "{error}");
    assert_eq!(
        std::fs::read_dir(home.path().join("warm/bare"))
            .unwrap()
            .count(),
        0
    );
}

//! Counts that a clone's speed and size rest on. Unlike times, they are the same on a busy host.
//!
//! A timer that fires in a clone adds to them, so each is the least of a few clones.

use keiki_sandbox::{Job, Options, Prefetch, Sandbox, Snapshot, Statistics};

use crate::fixture::{hot, sandbox, succeeded, warm};

crate::tests![
    a_first_result_stays_within_its_pages_faults_and_exits,
    a_further_cell_takes_few_exits,
    a_hot_clone_maps_huge_pages,
    a_clone_without_prefetch_touches_few_pages,
];

const JOB: &str = "numpy.ones(1000).sum()";
const CLONES: usize = 5;

const PRIVATE_PAGES: u64 = 420;
/// Without prefetch, there is one for each page that is touched.
const UNAIDED_FAULTS: u64 = 2200;
const FAULTS_AFTER_PRE_FAULTING: u64 = 120;
/// Doorbells are taken inside KVM, and the guest asks no device why it was interrupted.
const DEVICE_EXITS: u64 = 0;
const DEVICE_EXITS_PER_CELL: u64 = 0;

fn after_the_job(sandbox: &mut Sandbox) -> Statistics {
    succeeded(sandbox.run(&Job::code(JOB)).unwrap());
    sandbox.statistics().unwrap()
}

fn clones(snapshot: &Snapshot, prefetch: Prefetch) -> [Statistics; CLONES] {
    let mut options = Options::default();
    options.prefetch = prefetch;
    std::array::from_fn(|_| after_the_job(&mut snapshot.spawn(&options).unwrap()))
}

#[track_caller]
fn assert_within(budget: u64, what: &str, counts: [Option<u64>; CLONES]) {
    let Some(least) = counts.into_iter().min().flatten() else {
        assert!(!keiki_emulator::is_inside());
        return eprintln!("not checked, since this host's KVM does not count them: {what}");
    };
    println!("{what}: {least} of {budget}");
    assert!(least <= budget, "{what}: {counts:?}, of {budget}");
}

fn a_first_result_stays_within_its_pages_faults_and_exits() {
    let faults = if can_pre_fault() {
        FAULTS_AFTER_PRE_FAULTING
    } else {
        UNAIDED_FAULTS
    };
    for snapshot in [warm(), hot()] {
        let clones = clones(snapshot, Prefetch::On);
        let of = |count: fn(&Statistics) -> Option<u64>| clones.each_ref().map(count);
        assert_within(
            PRIVATE_PAGES,
            "private pages",
            of(|it| Some(it.private_pages)),
        );
        assert_within(DEVICE_EXITS, "device exits", of(|it| it.device_exits));
        assert_within(faults, "faults", of(|it| it.faults));
    }
}

fn a_clone_without_prefetch_touches_few_pages() {
    let faults = clones(warm(), Prefetch::Off).map(|it| it.faults);
    assert_within(UNAIDED_FAULTS, "faults", faults);
}

fn a_hot_clone_maps_huge_pages() {
    let mut sandbox = hot().spawn(&Options::default()).unwrap();
    after_the_job(&mut sandbox);
    let Ok(maps) = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", sandbox.pid())) else {
        assert!(!keiki_emulator::is_inside());
        return eprintln!("not checked, since the monitor's maps cannot be read");
    };
    let huge = maps.lines().find(|it| it.starts_with("ShmemPmdMapped:"));
    let has_some = !huge.unwrap().ends_with(" 0 kB");
    println!("{huge:?}; a real host may have none to give");
    assert!(has_some || !keiki_emulator::is_inside());
}

fn a_further_cell_takes_few_exits() {
    let mut sandbox = sandbox();
    let mut before = after_the_job(&mut sandbox).device_exits;
    let counts = std::array::from_fn(|_| {
        let after = after_the_job(&mut sandbox).device_exits;
        Some(after? - std::mem::replace(&mut before, after)?)
    });
    assert_within(DEVICE_EXITS_PER_CELL, "device exits", counts);
}

/// KVM can from Linux 6.11, with nested paging.
fn can_pre_fault() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release
        .split(['.', '-'])
        .map(|it| it.parse::<u32>().unwrap());
    let is_on = |name| std::fs::read(format!("/sys/module/{name}")).is_ok_and(|it| it == b"Y\n");
    (numbers.next(), numbers.next()) >= (Some(6), Some(11))
        && (is_on("kvm_intel/parameters/ept") || is_on("kvm_amd/parameters/npt"))
}

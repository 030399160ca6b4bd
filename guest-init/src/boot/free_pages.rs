//! Giving the memory that jobs have freed back to the host, which the kernel does by itself a moment
//! after they have.

use std::fs;

/// Left alone, the kernel lets its CPUs keep an eighth of RAM at hand, and reports none of that.
const FRACTION_AT_HAND: &str = "/proc/sys/vm/percpu_pagelist_high_fraction";
const BYTES_AT_HAND: u64 = 8 << 20;
const LEAST_FRACTION: u64 = 8;

/// From `prompt-reporting.patch`.
const FLUSH: &str = "/sys/module/page_reporting/parameters/flush";
/// A quarter of what starts a pass, so that no copy of a snapshot is on the brink of one.
const PAGES_WORTH_A_PASS: &str = "1024";

pub(super) fn keep_few_at_hand() {
    let ram = rustix::system::sysinfo();
    let fraction = ram.totalram * u64::from(ram.mem_unit) / BYTES_AT_HAND;
    // An older kernel has no such setting, and keeps few anyway.
    let _ = fs::write(FRACTION_AT_HAND, fraction.max(LEAST_FRACTION).to_string());
}

/// Reports now what the kernel would report soon. To be called between freezing the jobs and saying
/// so: a snapshot then holds no freed pages, and its copies have none to report.
pub(crate) fn report() {
    // A kernel other than keiki's reports in its own time.
    let _ = fs::write(FLUSH, PAGES_WORTH_A_PASS);
}

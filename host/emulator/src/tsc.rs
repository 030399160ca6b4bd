//! The rate of the emulated processor's time-stamp counter.
//!
//! On the ordinary clock, QEMU shows this machine's own counter. The emulated kernel would measure
//! it against emulated timers and get another answer on each boot, and a snapshot made in one boot
//! would then keep bad time in the next. So it is measured here, remembered, and dictated.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

/// The rate on the instruction clock, where the counter counts nanoseconds.
pub const INSTRUCTION_CLOCK_KHZ: u64 = 1_000_000;

const MEASURING_TIME: Duration = Duration::from_millis(10);

/// A remembered rate stands while measurements are within one part in this many. That covers
/// NTP's slewing of the reference, and is exceeded by another machine's processor.
const TOLERANCE: u64 = 1000;

/// This machine's rate: the one in the file `record` while that still holds, or else a new one.
pub(crate) fn stable_khz(record: &Path) -> u64 {
    settle(record, measure_khz())
}

fn settle(record: &Path, measured: u64) -> u64 {
    let remembered = fs::read_to_string(record)
        .ok()
        .and_then(|text| text.parse::<u64>().ok());
    remembered
        .filter(|khz| khz.abs_diff(measured) <= measured / TOLERANCE)
        .unwrap_or_else(|| {
            // A record that is torn or missing fails the test above, and is only written again.
            let _ = fs::write(record, measured.to_string());
            measured
        })
}

fn measure_khz() -> u64 {
    let (start, first) = sample();
    thread::sleep(MEASURING_TIME);
    let (end, last) = sample();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1000.0) as u64
}

/// The time and the counter at one moment: of a few tries, the one least disturbed.
fn sample() -> (Instant, u64) {
    let read = || {
        let before = counter();
        let now = Instant::now();
        (counter().wrapping_sub(before), now, before)
    };
    let (_, now, ticks) = (0..16).fold(read(), |best, _| best.min(read()));
    (now, ticks)
}

#[expect(unsafe_code, reason = "the intrinsic is declared unsafe")]
fn counter() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_survives_noise_but_not_a_new_processor() {
        let cache = tempfile::tempdir().unwrap();
        let record = cache.path().join("rate");
        assert_eq!(settle(&record, 2_000_000), 2_000_000);
        assert_eq!(settle(&record, 2_000_150), 2_000_000);
        assert_eq!(settle(&record, 2_400_000), 2_400_000);
        assert_eq!(settle(&record, 2_399_900), 2_400_000);
    }
}

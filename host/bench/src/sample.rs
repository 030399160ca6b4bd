//! One observation, and the clock that makes it.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

/// Something that is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Measure {
    #[serde(rename = "measure")]
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
}

impl Measure {
    pub(crate) const fn time(name: &'static str) -> Self {
        Self { name, unit: "ms" }
    }
}

/// A phase, and the moment at which it ended.
pub(crate) type Mark = (&'static str, Duration);

/// What a clone has cost the host. A count that cannot be had is `None`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Counts {
    /// Exits from the guest.
    pub(crate) exits: Option<u64>,
    /// Those of the exits that were for a page.
    pub(crate) guest_faults: Option<u64>,
    /// The page faults that the host's kernel served for the monitor, prefetched ones too.
    pub(crate) host_faults: Option<u64>,
    /// The pages that the monitor's process has to itself.
    pub(crate) private_pages: Option<u64>,
}

impl Counts {
    pub(crate) const NAMES: [&str; 4] = ["exits", "guest_faults", "host_faults", "private_pages"];

    pub(crate) fn values(&self) -> [Option<u64>; 4] {
        [
            self.exits,
            self.guest_faults,
            self.host_faults,
            self.private_pages,
        ]
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Sample {
    #[serde(flatten)]
    pub(crate) measure: Measure,
    pub(crate) monitor: &'static str,
    /// Its place in its series.
    pub(crate) index: usize,
    pub(crate) value: f64,
    /// Each phase and its milliseconds, in order.
    pub(crate) phases: Vec<(&'static str, f64)>,
    #[serde(flatten)]
    pub(crate) counts: Counts,
}

impl Sample {
    pub(crate) fn new(measure: Measure, monitor: &'static str, index: usize, value: f64) -> Self {
        Self {
            measure,
            monitor,
            index,
            value,
            phases: Vec::new(),
            counts: Counts::default(),
        }
    }

    /// The time from `began` to the last of `marks`.
    pub(crate) fn timed(
        measure: Measure,
        monitor: &'static str,
        index: usize,
        began: Duration,
        marks: &[Mark],
    ) -> Self {
        let mut previous = began;
        let mut lap = |end: Duration| {
            let end = end.max(previous);
            milliseconds(end - std::mem::replace(&mut previous, end))
        };
        let phases = marks
            .iter()
            .map(|(phase, end)| (*phase, lap(*end)))
            .collect();
        let total = marks
            .last()
            .map_or(0.0, |(_, end)| milliseconds(end.saturating_sub(began)));
        Self {
            phases,
            ..Self::new(measure, monitor, index, total)
        }
    }
}

/// `CLOCK_MONOTONIC`, which monitors stamp their phases with too.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

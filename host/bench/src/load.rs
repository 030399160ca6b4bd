//! Clones under load: how many a second, teardown included, or how long each takes at a set rate.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::Result;
use crate::contenders::{Contender, Field};
use crate::latency::SETTLE_TIME;
use crate::sample::{Measure, Sample, milliseconds, now};

const RATE: Measure = Measure {
    name: "sustained clones",
    unit: "per second",
};
const ARRIVALS: Measure = Measure::time("clone at the arrival rate");
/// The monitors take turns at this many batches.
const BATCHES: usize = 3;
const CLONES_PER_CLIENT: usize = 4;

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let settings = field.settings;
    // Pages that a live clone maps cannot leave the cache.
    if settings.cold_cache {
        return Ok(Vec::new());
    }
    let size = match settings.arrival_rate {
        Some(_) => settings.runs,
        None => CLONES_PER_CLIENT * settings.concurrency,
    };
    let measure = if settings.arrival_rate.is_some() {
        ARRIVALS
    } else {
        RATE
    };
    field.rounds(measure, BATCHES, |round| {
        let mut samples = Vec::new();
        for contender in &field.cloners {
            thread::sleep(SETTLE_TIME);
            let began = now();
            let times = batch(field, &**contender, size)?;
            let sample = |index, value| Sample::new(measure, contender.name(), index, value);
            match settings.arrival_rate {
                None => samples.push(sample(round, size as f64 / (now() - began).as_secs_f64())),
                Some(_) => samples.extend(
                    (round * size..)
                        .zip(times)
                        .map(|(index, time)| sample(index, time)),
                ),
            }
        }
        Ok(samples)
    })
}

/// Has the clients share `size` clones, each run and torn down. Returns each one's milliseconds from
/// when it was due, so that the wait for a free client counts.
fn batch(field: &Field<'_>, contender: &dyn Contender, size: usize) -> Result<Vec<f64>> {
    let (workload, rate) = (field.settings.workload(), field.settings.arrival_rate);
    let (began, next) = (now(), AtomicUsize::new(0));
    let client = || -> Result<Vec<f64>> {
        let mut times = Vec::new();
        while let number = next.fetch_add(1, Ordering::Relaxed)
            && number < size
        {
            let due = rate.map_or_else(now, |rate| {
                began + Duration::from_secs_f64(number as f64 / rate)
            });
            thread::sleep(due.saturating_sub(now()));
            let mut guest = contender.start()?;
            let output = guest.run(&workload.job)?;
            times.push(milliseconds(now() - due));
            workload.check(contender.name(), &output)?;
            guest.close();
        }
        Ok(times)
    };
    thread::scope(|scope| {
        let clients: Vec<_> = (0..field.settings.concurrency)
            .map(|_| scope.spawn(client))
            .collect();
        let ended = clients.into_iter().map(|it| {
            it.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        Ok(ended.collect::<Result<Vec<_>>>()?.concat())
    })
}

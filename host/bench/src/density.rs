//! Many clones alive at once. The monitors go one after the other, since they share the memory.

use std::thread;
use std::time::Duration;

use crate::contenders::{Contender, Field, Guest, KEIKI};
use crate::sample::{Measure, Sample, milliseconds, now};
use crate::{Result, host};

/// The drop in MemAvailable, against the number of clones. It is plotted, not summarised.
pub(crate) const GROWTH: Measure = Measure {
    name: "host memory",
    unit: "MiB",
};
const PER_CLONE: Measure = Measure {
    name: "host memory per clone",
    unit: "MiB",
};
const HOT: Measure = Measure {
    name: "host memory to keep it hot, once",
    unit: "MiB",
};
const FIRST: Measure = Measure::time("start of the first clones");
const LAST: Measure = Measure::time("start of the last clones");
const WAKE_UPS: Measure = Measure {
    name: "idle wake-ups",
    unit: "per second",
};

/// How many starts are compared at each end.
const END_CLONES: usize = 100;
/// How many clones are watched while idle.
const WATCHED_CLONES: usize = 20;
/// Long enough for a guest's work to die down, and for the host to free what has been torn down.
const SETTLE_TIME: Duration = Duration::from_secs(3);
const IDLE_TIME: Duration = Duration::from_secs(10);

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let each = field
        .cloners
        .iter()
        .map(|contender| fill(field, &**contender));
    let mut samples = each.collect::<Result<Vec<_>>>()?.concat();
    samples.extend(field.hot_mib.map(|mib| Sample::new(HOT, KEIKI, 0, mib)));
    Ok(samples)
}

fn fill(field: &Field<'_>, contender: &dyn Contender) -> Result<Vec<Sample>> {
    let (name, count, workload) = (
        contender.name(),
        field.settings.clones,
        field.settings.workload(),
    );
    let step = format!("starting {count} clones under {name}");
    // What all clones share is in the page cache before the count begins.
    field.first_result(contender, &workload)?.0.close();
    thread::sleep(SETTLE_TIME);
    let before = host::available_mib();

    let end = END_CLONES.min(count.div_ceil(2));
    let (mut guests, mut samples) = (Vec::new(), Vec::new());
    for index in 0..count {
        field.build.check()?;
        field.build.count(&step, index as u64, count as u64);
        let (guest, began, (_, answered)) = field.first_result(contender, &workload)?;
        guests.push(guest);
        let ends = [(FIRST, index < end), (LAST, index >= count - end)].into_iter();
        let time = milliseconds(answered - began);
        samples.extend(
            ends.filter(|(_, within)| *within)
                .map(|(measure, _)| Sample::new(measure, name, index, time)),
        );
        samples.push(Sample::new(
            GROWTH,
            name,
            index + 1,
            before - host::available_mib(),
        ));
    }
    samples.push(Sample::new(
        PER_CLONE,
        name,
        0,
        (before - host::available_mib()) / count as f64,
    ));

    field.build.step("watching them idle");
    samples.extend(
        wake_ups(&guests)
            .enumerate()
            .map(|(index, rate)| Sample::new(WAKE_UPS, name, index, rate)),
    );
    field.build.step("asking each of them again");
    for guest in &mut guests {
        field.build.check()?;
        workload.check(name, &guest.run(&workload.job)?)?;
    }
    close_together(guests);
    Ok(samples)
}

fn wake_ups(guests: &[Box<dyn Guest + '_>]) -> impl Iterator<Item = f64> {
    let watched = guests
        .iter()
        .step_by(guests.len().div_ceil(WATCHED_CLONES).max(1));
    let sleeps = || {
        Vec::from_iter(
            watched
                .clone()
                .map(|guest| (host::sleeps(guest.pid()), now())),
        )
    };
    thread::sleep(SETTLE_TIME);
    let before = sleeps();
    thread::sleep(IDLE_TIME);
    let rate = |((first, began), (last, ended)): ((u64, Duration), (u64, Duration))| {
        last.saturating_sub(first) as f64 / (ended - began).as_secs_f64()
    };
    before.into_iter().zip(sleeps()).map(rate)
}

/// Most of a teardown is waiting, so they all begin at once.
fn close_together(guests: Vec<Box<dyn Guest + '_>>) {
    for pid in guests
        .iter()
        .filter_map(|guest| rustix::process::Pid::from_raw(guest.pid()))
    {
        // Each has just answered, so the id is still its own.
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
    }
    guests.into_iter().for_each(|guest| guest.close());
}

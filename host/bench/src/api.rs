//! `keiki-vmm` beside Firecracker, both through Firecracker's API: boot, snapshot load, and the
//! monitor's own memory.

use keiki_sandbox::Machine;
use serde_json::{Value, json};

use crate::contenders::{Contender, Field, Firecracker};
use crate::latency::first_results;
use crate::sample::{Measure, Sample};
use crate::{Result, host};

const BOOT: Measure = Measure::time("boot, by the API");
const LOAD: Measure = Measure::time("snapshot load, by the API");
const MEMORY: Measure = Measure {
    name: "the monitor's own memory",
    unit: "MiB",
};
/// It hardly varies, so one sample stands for this many.
const RUNS_PER_MEMORY_SAMPLE: usize = 20;

/// Each monitor with the API, to boot `machine` with the further `devices` that are made for it.
pub(crate) fn booters<'a>(
    field: &Field<'a>,
    machine: &Machine,
    mut devices: impl FnMut(usize) -> Result<Value>,
) -> Result<Vec<Box<dyn Contender + 'a>>> {
    let mut booters: Vec<Box<dyn Contender>> = Vec::new();
    for (index, monitor) in field.settings.api_monitors().into_iter().enumerate() {
        booters.push(Box::new(Firecracker::booting(
            field.settings,
            monitor,
            machine,
            &devices(index)?,
        )?));
    }
    Ok(booters)
}

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let settings = field.settings;
    let booters = booters(field, &settings.boot_machine, |_| Ok(json!({})))?;
    let mut samples = first_results(field, BOOT, &booters, &settings.boot_workload())?;

    let warm = settings.template.warm(&settings.machine, field.build)?;
    let mut loaders: Vec<Box<dyn Contender>> = Vec::new();
    for monitor in settings.api_monitors() {
        loaders.push(Box::new(Firecracker::cloning(
            settings,
            monitor,
            &warm,
            field.build,
        )?));
    }
    samples.extend(first_results(field, LOAD, &loaders, &settings.workload())?);

    let memory = |booter: &dyn Contender, index| {
        let (guest, ..) = field.first_result(booter, &settings.boot_workload())?;
        Ok(Sample::new(
            MEMORY,
            booter.name(),
            index,
            host::own_mib(guest.pid())?,
        ))
    };
    let runs = settings.runs.div_ceil(RUNS_PER_MEMORY_SAMPLE);
    samples.extend(field.rounds(MEMORY, runs, |index| {
        booters.iter().map(|it| memory(&**it, index)).collect()
    })?);
    Ok(samples)
}

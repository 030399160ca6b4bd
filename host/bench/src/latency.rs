//! How long one thing takes on a host that is doing nothing else.

use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use keiki_sandbox::{Options, Pool, Program};

use crate::contenders::{Contender, Field, KEIKI, new_directory};
use crate::error::Context;
use crate::sample::{Measure, Sample, milliseconds, now};
use crate::{Result, Workload};

const BOOT: Measure = Measure::time("boot");
const CLONE: Measure = Measure::time("cold clone");
const PLAIN: Measure = Measure::time("cold clone, not kept hot");
const UNREHEARSED: Measure = Measure::time("cold clone, pandas group-by");
const CLAIM: Measure = Measure::time("claim from a pool");
const CLAIM_DIRECTORY: Measure = Measure::time("claim from a pool, with a directory");
const WHOLE_RUN: Measure = Measure::time("keiki run");
const FURTHER: Measure = Measure::time("further job");
const COMMAND: Measure = Measure::time("/bin/true");
pub(crate) const POOL_SIZE: usize = 4;
/// The kernel frees a monitor's namespaces after it has gone, which the next must not pay for.
pub(crate) const SETTLE_TIME: Duration = Duration::from_millis(40);
/// A guest goes on working for a moment after it has answered.
const TURN_TIME: Duration = Duration::from_millis(2);

pub(crate) fn boot(field: &Field<'_>) -> Result<Vec<Sample>> {
    first_results(field, BOOT, &field.booters, &field.settings.boot_workload())
}

pub(crate) fn clone(field: &Field<'_>) -> Result<Vec<Sample>> {
    let settings = field.settings;
    let mut samples = first_results(field, CLONE, &field.cloners, &settings.workload())?;
    if settings.workload.is_none() && settings.template.preload().iter().any(|it| it == "pandas") {
        samples.extend(first_results(
            field,
            UNREHEARSED,
            &field.cloners,
            &Workload::unrehearsed(),
        )?);
    }
    // None of these can be told to go without its working set or its cache.
    if settings.is_hot() {
        let plain = [field.plain_cloner()?];
        samples.extend(first_results(field, PLAIN, &plain, &settings.workload())?);
        let (directory, mut options) = (new_directory()?, Options::default());
        samples.extend(claims(field, CLAIM, &options)?);
        options.workspace = Some(directory.path().into());
        samples.extend(claims(field, CLAIM_DIRECTORY, &options)?);
        samples.extend(whole_runs(field)?);
    }
    Ok(samples)
}

pub(crate) fn first_results(
    field: &Field<'_>,
    measure: Measure,
    contenders: &[Box<dyn Contender + '_>],
    workload: &Workload,
) -> Result<Vec<Sample>> {
    let contenders = Vec::from_iter(contenders.iter().map(|it| &**it));
    first_results_of(field, measure, &contenders, workload)
}

pub(crate) fn first_results_of(
    field: &Field<'_>,
    measure: Measure,
    contenders: &[&dyn Contender],
    workload: &Workload,
) -> Result<Vec<Sample>> {
    let sample = |contender: &dyn Contender, index| {
        let (mut guest, began, answered) = field.first_result(contender, workload)?;
        let (mut marks, counts) = guest.account()?;
        marks.push(answered);
        guest.close();
        thread::sleep(SETTLE_TIME);
        Ok(Sample {
            counts,
            ..Sample::timed(measure, contender.name(), index, began, &marks)
        })
    };
    field.rounds(measure, field.settings.runs, |index| {
        contenders.iter().map(|it| sample(&**it, index)).collect()
    })
}

pub(crate) fn claims(
    field: &Field<'_>,
    measure: Measure,
    options: &Options,
) -> Result<Vec<Sample>> {
    let Some(snapshot) = field.snapshot.clone() else {
        return Ok(Vec::new());
    };
    let (pool, workload) = (Pool::new(snapshot, POOL_SIZE)?, field.settings.workload());
    field.rounds(measure, field.settings.runs, |index| {
        pool.wait_until_full()?;
        thread::sleep(SETTLE_TIME);
        let began = now();
        let mut sandbox = pool.claim(options)?;
        let claimed = ("start", now());
        let output = sandbox.run(&workload.job)?;
        let marks = [claimed, ("guest", now())];
        workload.check(KEIKI, &output)?;
        sandbox.close();
        Ok(vec![Sample::timed(measure, KEIKI, index, began, &marks)])
    })
}

fn whole_runs(field: &Field<'_>) -> Result<Vec<Sample>> {
    let (settings, workload) = (field.settings, field.settings.workload());
    let machine = &settings.machine;
    // `keiki run` has no way to ask for a size of RAM outright.
    if machine.memory_bytes != settings.template.machine().memory_bytes {
        return Ok(Vec::new());
    }
    let mut command = Command::new(&settings.keiki);
    command.args([
        "run",
        "--template",
        settings.template.name(),
        "--cpus",
        &machine.cpus.to_string(),
    ]);
    command
        .args(["--kernel-args", &machine.kernel_args])
        .stdin(Stdio::null());
    if let Some(kernel) = &machine.kernel {
        command.arg("--kernel").arg(kernel);
    }
    match &workload.job.program {
        Program::Code(code) => command.args(["--code", code]),
        Program::Command(argv) => command.arg("--").args(argv),
        _ => return Ok(Vec::new()),
    };
    let settle = field.cloners.first();
    field.rounds(WHOLE_RUN, settings.runs, |index| {
        let began = now();
        let output = command.output().cannot("run keiki")?;
        let time = milliseconds(now() - began);
        let (status, answer) = (
            output.status.code().unwrap_or(-1),
            String::from_utf8_lossy(&output.stdout),
        );
        workload.check_text(KEIKI, status, &answer, &output.stderr)?;
        // Its teardown is nobody's to wait for. It is over by the end of one that began later.
        if let Some(keiki) = settle {
            field.first_result(&**keiki, &workload)?.0.close();
        }
        thread::sleep(SETTLE_TIME);
        Ok(vec![Sample::new(WHOLE_RUN, KEIKI, index, time)])
    })
}

pub(crate) fn exec(field: &Field<'_>) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for (measure, workload) in [
        (FURTHER, field.settings.workload()),
        (COMMAND, Workload::empty_command()),
    ] {
        let names: Vec<_> = field.cloners.iter().map(|it| it.name()).collect();
        let mut guests = Vec::new();
        for contender in &field.cloners {
            guests.push(field.first_result(&**contender, &workload)?.0);
        }
        samples.extend(field.rounds(measure, field.settings.runs, |index| {
            let mut round = Vec::new();
            for (guest, name) in guests.iter_mut().zip(&names) {
                thread::sleep(TURN_TIME);
                let began = now();
                let output = guest.run(&workload.job)?;
                round.push(Sample::new(
                    measure,
                    name,
                    index,
                    milliseconds(now() - began),
                ));
                workload.check(name, &output)?;
            }
            Ok(round)
        })?);
        guests.into_iter().for_each(|guest| guest.close());
    }
    Ok(samples)
}

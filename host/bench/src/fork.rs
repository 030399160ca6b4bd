//! What it costs to branch a running sandbox, and to take it back to an earlier state.
//!
//! Firecracker does neither, so its nearest means stand in: a pause for a diff snapshot, and a new
//! process that loads the earlier snapshot.

use std::thread;

use keiki_sandbox::{Options, Sandbox, Snapshot};

use crate::contenders::{FIRECRACKER, Field, Firecracker, Guest, KEIKI};
use crate::latency::SETTLE_TIME;
use crate::sample::{Measure, Sample, milliseconds, now};
use crate::{Result, Workload};

const PAUSE: Measure = Measure::time("parent's pause, 8 MiB changed");
const FORK: Measure = Measure::time("fork to first result");
const ROLLBACK: Measure = Measure::time("rollback");
const ROLLBACK_RESULT: Measure = Measure::time("rollback to first result");
/// One sample does the work of this many ordinary ones.
const RUNS_PER_SAMPLE: usize = 5;

fn large_change() -> Workload {
    Workload::code("data = b'x' * (8 << 20)", "")
}

fn large_change_is_there() -> Workload {
    Workload::code("len(data), data[-1]", "(8388608, 120)")
}

fn small_change() -> Workload {
    Workload::code("mark = open('/workspace/mark', 'w').write('x')", "")
}

fn small_change_is_gone() -> Workload {
    let code = "import os; 'mark' in globals(), os.path.exists('/workspace/mark')";
    Workload::code(code, "(False, False)")
}

fn perform(monitor: &'static str, guest: &mut dyn Guest, workload: &Workload) -> Result<()> {
    workload.check(monitor, &guest.run(&workload.job)?)
}

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let (settings, build) = (field.settings, field.build);
    let warm = settings.template.warm(&settings.machine, build)?;
    let peer = (settings.firecracker.clone())
        .map(|program| Firecracker::cloning(settings, (FIRECRACKER, program), &warm, build))
        .transpose()?;

    let runs = settings.runs.div_ceil(RUNS_PER_SAMPLE);
    let mut samples = field.rounds(PAUSE, runs, |index| {
        let theirs = peer.iter().map(|peer| peers_pause(peer, index));
        fork(&warm, index)?
            .into_iter()
            .map(Ok)
            .chain(theirs)
            .collect()
    })?;

    let mut sandbox = warm.spawn(&Options::default())?;
    perform(KEIKI, &mut sandbox, &small_change_is_gone())?;
    let earlier = sandbox.snapshot()?;
    samples.extend(field.rounds(ROLLBACK, runs, |index| {
        let mut round = Vec::from(roll_back(&mut sandbox, &earlier, index)?);
        if let Some(peer) = &peer {
            let (guest, began, answered) = field.first_result(peer, &small_change_is_gone())?;
            guest.close();
            let time = milliseconds(answered.1 - began);
            round.push(Sample::new(ROLLBACK_RESULT, FIRECRACKER, index, time));
        }
        thread::sleep(SETTLE_TIME);
        Ok(round)
    })?);
    sandbox.close();
    Ok(samples)
}

fn fork(warm: &Snapshot, index: usize) -> Result<[Sample; 2]> {
    let mut parent = warm.spawn(&Options::default())?;
    perform(KEIKI, &mut parent, &large_change())?;
    let began = now();
    let snapshot = parent.snapshot()?;
    let saved = ("save", now());
    let mut child = snapshot.spawn(&Options::default())?;
    let started = ("start", now());
    perform(KEIKI, &mut child, &large_change_is_there())?;
    let marks = [saved, started, ("guest", now())];
    perform(KEIKI, &mut parent, &large_change_is_there())?;
    let pause = snapshot.pause_time().unwrap_or(saved.1 - began);
    child.close();
    parent.close();
    thread::sleep(SETTLE_TIME);
    Ok([
        Sample::new(PAUSE, KEIKI, index, milliseconds(pause)),
        Sample::timed(FORK, KEIKI, index, began, &marks),
    ])
}

fn peers_pause(peer: &Firecracker<'_>, index: usize) -> Result<Sample> {
    let mut parent = Box::new(peer.start_tracking()?);
    perform(FIRECRACKER, &mut *parent, &large_change())?;
    perform(FIRECRACKER, &mut *parent, &large_change_is_there())?;
    // This resets the guest's connections, so nothing more can be asked of it.
    let pause = peer.save_changes(&parent)?;
    parent.close();
    thread::sleep(SETTLE_TIME);
    Ok(Sample::new(PAUSE, FIRECRACKER, index, milliseconds(pause)))
}

fn roll_back(sandbox: &mut Sandbox, earlier: &Snapshot, index: usize) -> Result<[Sample; 2]> {
    perform(KEIKI, sandbox, &small_change())?;
    let began = now();
    sandbox.rollback(earlier)?;
    let back = ("rollback", now());
    perform(KEIKI, sandbox, &small_change_is_gone())?;
    let marks = [back, ("guest", now())];
    Ok([
        Sample::new(ROLLBACK, KEIKI, index, milliseconds(back.1 - began)),
        Sample::timed(ROLLBACK_RESULT, KEIKI, index, began, &marks),
    ])
}

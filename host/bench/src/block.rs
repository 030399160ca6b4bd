//! A drive's throughput, with direct I/O in the guest and the file in the host's page cache.

use std::fs;

use keiki_sandbox::Job;
use serde_json::json;

use crate::contenders::{Field, new_directory};
use crate::error::Context;
use crate::sample::{Measure, Sample, now};
use crate::transfer::RUNS_PER_TRANSFER;
use crate::{Result, Workload, api};

const DISK_BYTES: usize = 32 << 20;
/// Each measure, its arguments for `dd`, and the size and the number of its requests.
const JOBS: [(&str, &str, usize, usize); 4] = [
    ("block writes of 1 MiB", WRITE, 1 << 20, 32),
    ("block reads of 1 MiB", READ, 1 << 20, 32),
    ("block writes of 4 KiB", WRITE, 4 << 10, 512),
    ("block reads of 4 KiB", READ, 4 << 10, 512),
];
const WRITE: &str = "if=/dev/zero of=/dev/vda oflag=direct";
const READ: &str = "if=/dev/vda of=/dev/null iflag=direct";

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let directory = new_directory()?;
    let booters = api::booters(field, &field.settings.boot_machine, |index| {
        let path = directory.path().join(index.to_string());
        fs::write(&path, vec![1; DISK_BYTES]).cannot("create a disk")?;
        Ok(json!({"drives": [{"drive_id": "disk", "path_on_host": path, "is_root_device": false}]}))
    })?;
    let mut guests = booters
        .iter()
        .map(|it| Ok((it.name(), it.start()?)))
        .collect::<Result<Vec<_>>>()?;
    let mut samples = Vec::new();
    for (name, direction, size, count) in JOBS {
        let measure = Measure {
            name,
            unit: "MiB/s",
        };
        let mut job = Job::command(
            format!("dd {direction} bs={size} count={count} status=noxfer").split(' '),
        );
        job.user = Some("root".into());
        let right = Workload::code("", &format!("{count}+0 records in\n{count}+0 records out"));
        let runs = field.settings.runs.div_ceil(RUNS_PER_TRANSFER);
        samples.extend(field.rounds(measure, runs, |index| {
            let mut round = Vec::new();
            for (monitor, guest) in &mut guests {
                let (began, output) = (now(), guest.run(&job)?);
                let mibs = (size * count) as f64 / f64::from(1 << 20);
                round.push(Sample::new(
                    measure,
                    monitor,
                    index,
                    mibs / (now() - began).as_secs_f64(),
                ));
                right.check_text(
                    monitor,
                    output.outcome.status.into(),
                    &output.stderr.text(),
                    &output.stderr.bytes,
                )?;
            }
            Ok(round)
        })?);
    }
    Ok(samples)
}

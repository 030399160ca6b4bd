//! A run's results: as a table, as raw JSON and CSV, and as a page with plots.

mod page;
mod plots;
mod table;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};

use crate::Result;
use crate::contenders::{DIRECT, FIRECRACKER, VIRTIOFSD, VSOCK};
use crate::density::GROWTH;
use crate::error::Context;
use crate::sample::{Counts, Measure, Sample};
use crate::statistics::{Estimate, Sorted};

/// The version of `samples.json` and `samples.csv`.
const FORMAT_VERSION: u32 = 1;

/// The peers that the others are compared with. No measure has two.
const BASES: [&str; 4] = [FIRECRACKER, VIRTIOFSD, VSOCK, DIRECT];

/// The results of a run.
pub struct Report {
    /// The clock, the host, the hashes and the settings.
    context: Value,
    samples: Vec<Sample>,
    series: Vec<Series>,
}

/// One measure of one monitor.
#[derive(Serialize)]
struct Series {
    #[serde(flatten)]
    measure: Measure,
    monitor: &'static str,
    samples: usize,
    p50: Estimate,
    p90: Estimate,
    p99: Estimate,
    /// Its median over the peer's.
    ratio: Option<f64>,
    /// The medians of each.
    phases: Vec<(&'static str, f64)>,
    counts: Vec<(&'static str, f64)>,
    #[serde(skip)]
    values: Sorted,
}

impl Series {
    fn new(samples: &[&Sample], first: &Sample) -> Self {
        let values = Sorted::new(samples.iter().map(|sample| sample.value));
        let median = |of: &dyn Fn(&Sample) -> Option<f64>| {
            let sorted = Sorted::new(samples.iter().filter_map(|sample| of(sample)));
            (!sorted.0.is_empty()).then(|| sorted.median())
        };
        let phase = |(index, (name, _)): (usize, &(&'static str, f64))| {
            Some((*name, median(&|sample| Some(sample.phases.get(index)?.1))?))
        };
        let count = |(index, name): (usize, &'static str)| {
            Some((
                name,
                median(&|sample| sample.counts.values().get(index)?.map(|n| n as f64))?,
            ))
        };
        Self {
            measure: first.measure,
            monitor: first.monitor,
            samples: samples.len(),
            p50: values.percentile(0.5),
            p90: values.percentile(0.9),
            p99: values.percentile(0.99),
            ratio: None,
            phases: first.phases.iter().enumerate().filter_map(phase).collect(),
            counts: Counts::NAMES
                .into_iter()
                .enumerate()
                .filter_map(count)
                .collect(),
            values,
        }
    }
}

impl Report {
    pub(crate) fn new(context: Value, samples: Vec<Sample>) -> Self {
        let mut series: Vec<Series> = Vec::new();
        for sample in samples.iter().filter(|sample| sample.measure != GROWTH) {
            let key = (sample.measure, sample.monitor);
            if !series
                .iter()
                .any(|known| (known.measure, known.monitor) == key)
            {
                let own: Vec<_> = samples
                    .iter()
                    .filter(|it| (it.measure, it.monitor) == key)
                    .collect();
                let after = series
                    .iter()
                    .rposition(|known| known.measure == sample.measure);
                series.insert(
                    after.map_or(series.len(), |place| place + 1),
                    Series::new(&own, sample),
                );
            }
        }
        for group in series.chunk_by_mut(|a, b| a.measure == b.measure) {
            let base = group
                .iter()
                .find(|it| BASES.contains(&it.monitor))
                .map(|it| it.p50.value);
            for other in group.iter_mut().filter(|it| !BASES.contains(&it.monitor)) {
                other.ratio = base
                    .filter(|base| *base > 0.0)
                    .map(|base| other.p50.value / base);
            }
        }
        Self {
            context,
            samples,
            series,
        }
    }

    /// Marks it as lacking suites that were asked for.
    pub(crate) fn unfinished(mut self) -> Self {
        if let Some(context) = self.context.as_object_mut() {
            context.insert("unfinished".into(), true.into());
        }
        self
    }

    /// Writes `samples.json`, `samples.csv` and `report.html` in `directory`, which exists.
    pub fn write(&self, directory: &Path) -> Result<()> {
        let files = [
            ("samples.json", self.json()),
            ("samples.csv", self.csv()),
            ("report.html", self.page()?),
        ];
        for (name, text) in files {
            let partial = directory.join(format!(".{name}"));
            (fs::write(&partial, text).and_then(|()| fs::rename(&partial, directory.join(name))))
                .inspect_err(|_| drop(fs::remove_file(&partial)))
                .cannot("write the report")?;
        }
        Ok(())
    }

    fn clock(&self) -> &str {
        self.context
            .get("clock")
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    fn json(&self) -> String {
        let all = json!({"version": FORMAT_VERSION, "run": self.context, "summary": self.series, "samples": self.samples});
        format!("{all}\n")
    }

    /// One row for each sample. The run's description is on the first line, as a comment.
    fn csv(&self) -> String {
        let mut phases: Vec<&str> = Vec::new();
        for (name, _) in self.series.iter().flat_map(|series| &series.phases) {
            if !phases.contains(name) {
                phases.push(name);
            }
        }
        let mut text = format!(
            "# {}\n",
            json!({"version": FORMAT_VERSION, "run": self.context})
        );
        text += &format!(
            "measure,unit,monitor,index,value,{}",
            Counts::NAMES.join(",")
        );
        text.extend(phases.iter().map(|phase| format!(",{phase}_ms")));
        for sample in &self.samples {
            let Sample {
                measure,
                monitor,
                index,
                value,
                ..
            } = sample;
            let _ = write!(
                text,
                "\n\"{}\",{},{monitor},{index},{value}",
                measure.name, measure.unit
            );
            let counts = sample.counts.values().map(|count| count.map(|n| n as f64));
            let time = |name: &&str| {
                sample
                    .phases
                    .iter()
                    .find(|(it, _)| it == name)
                    .map(|(_, time)| *time)
            };
            for cell in counts.into_iter().chain(phases.iter().map(time)) {
                text += &cell.map_or(",".into(), |number| format!(",{number}"));
            }
        }
        text + "\n"
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn report() -> Report {
        let measure = Measure::time("cold clone, twice");
        let at = Duration::from_millis;
        let round = |index| {
            let keiki = Sample::timed(
                measure,
                "keiki",
                index,
                at(10),
                &[("start", at(11)), ("guest", at(15))],
            );
            let peer = Sample::new(measure, FIRECRACKER, index, 20.0);
            [
                keiki,
                peer,
                Sample::new(GROWTH, "keiki", index + 1, 2.0 * index as f64),
            ]
        };
        let context =
            json!({"clock": "hardware", "settings": {"workload": "<script>alert(1)</script>"}});
        Report::new(context, (0..20).flat_map(round).collect())
    }

    #[test]
    fn the_table_has_medians_ratios_and_phases() {
        let table = report().to_string();
        let row = table.lines().find(|line| line.contains("keiki")).unwrap();
        assert!(row.contains("5.00") && row.ends_with("0.25x"), "{table}");
        assert!(
            table.contains("start 1.00, guest 4.00") && table.contains("hardware"),
            "{table}"
        );
    }

    #[test]
    fn the_files_hold_every_sample_and_a_users_text_stays_text() {
        let directory = tempfile::tempdir().unwrap();
        report().write(directory.path()).unwrap();
        let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
        let json: Value = serde_json::from_str(&read("samples.json")).unwrap();
        assert_eq!(
            (
                json["version"].as_u64(),
                json["samples"].as_array().unwrap().len()
            ),
            (Some(1), 60)
        );
        assert_eq!(
            read("samples.csv").lines().nth(2),
            Some("\"cold clone, twice\",ms,keiki,0,5,,,,,1,4")
        );
        let page = read("report.html");
        assert!(page.matches("<svg").count() == 3 && !page.contains("<script"));
    }
}

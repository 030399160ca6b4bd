//! The summary as rows of text.

use std::fmt;

use super::{BASES, Report, Series};
use crate::statistics::Estimate;

/// Three significant digits, or a whole number.
pub(super) fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .take_while(|bound| value.abs() < **bound)
        .count();
    format!("{value:.decimals$}")
}

fn with_interval(estimate: Estimate) -> String {
    let end = |end: Option<f64>| end.map_or("?".into(), figure);
    match (estimate.low, estimate.high) {
        (None, None) => figure(estimate.value),
        (low, high) => format!("{} [{}, {}]", figure(estimate.value), end(low), end(high)),
    }
}

impl Series {
    pub(super) fn row(&self) -> [String; 8] {
        [
            self.measure.name.into(),
            self.measure.unit.into(),
            self.monitor.into(),
            self.samples.to_string(),
            with_interval(self.p50),
            with_interval(self.p90),
            with_interval(self.p99),
            self.ratio
                .map(|ratio| format!("{ratio:.2}x"))
                .unwrap_or_default(),
        ]
    }

    /// The medians of its phases and counts, if it has any.
    pub(super) fn details(&self) -> Option<String> {
        let phases = self
            .phases
            .iter()
            .map(|(name, time)| format!("{name} {}", figure(*time)));
        let counts = self
            .counts
            .iter()
            .map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
        let parts = [
            Vec::from_iter(phases).join(", "),
            Vec::from_iter(counts).join(", "),
        ];
        let text = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("; ");
        (!text.is_empty()).then(|| format!("{}, {}: {text}", self.measure.name, self.monitor))
    }
}

impl Report {
    pub(super) fn headings(&self) -> [String; 8] {
        let took_part = |base: &&str| self.series.iter().any(|it| it.monitor == *base);
        let ratio = match Vec::from_iter(BASES.into_iter().filter(took_part)).join(" or ") {
            peers if peers.is_empty() => "no peer".into(),
            peers => format!("ratio to {peers}"),
        };
        [
            "measure", "unit", "monitor", "n", "p50", "p90", "p99", &ratio,
        ]
        .map(String::from)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Clock: {}. In brackets: 95% confidence intervals.\n",
            self.clock()
        )?;
        let rows = self.series.iter().map(Series::row);
        let rows: Vec<_> = [self.headings()].into_iter().chain(rows).collect();
        let width = |column: usize| {
            rows.iter()
                .filter_map(|row| row.get(column))
                .map(String::len)
                .max()
        };
        for row in &rows {
            let cells = row
                .iter()
                .enumerate()
                .map(|(at, cell)| format!("{cell:0$}  ", width(at).unwrap_or(0)));
            writeln!(f, "{}", String::from_iter(cells).trim_end())?;
        }
        let details = Vec::from_iter(self.series.iter().filter_map(Series::details));
        if !details.is_empty() {
            writeln!(
                f,
                "\nMedian phases in ms, and counts for each guest:\n{}",
                details.join("\n")
            )?;
        }
        Ok(())
    }
}

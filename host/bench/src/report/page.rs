//! The report as one HTML file that needs nothing else.

use super::{Report, Series, plots};
use crate::Result;
use crate::density::GROWTH;
use crate::error::Context;

const HEAD: &str = r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>keiki bench</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem; color: #222; background: #fff }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .7rem .2rem 0; border-bottom: 1px solid #ddd }
svg { max-width: 100%; height: auto }
pre { overflow-x: auto }
</style>
<h1>keiki bench</h1>
"#;
/// Fewer samples than this make no distribution worth drawing.
const MIN_PLOTTED_SAMPLES: usize = 5;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

fn row(tag: &str, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let cells = cells
        .into_iter()
        .map(|cell| format!("<{tag}>{}</{tag}>", escape(cell.as_ref())));
    format!("<tr>{}</tr>\n", String::from_iter(cells))
}

impl Report {
    pub(super) fn page(&self) -> Result<String> {
        let mut page = format!(
            "{HEAD}<p>Clock: <b>{}</b>. In brackets: 95% confidence intervals.</p>\n<table>{}",
            escape(self.clock()),
            row("th", self.headings())
        );
        page.extend(self.series.iter().map(|series| row("td", series.row())));
        page += "</table>\n";
        for (heading, plots) in self
            .plots()
            .map_err(std::io::Error::other)
            .cannot("draw a plot")?
        {
            if !plots.is_empty() {
                page += &format!("<h2>{heading}</h2>\n{}\n", plots.join("\n"));
            }
        }
        page += "<h2>Medians for each guest</h2>\n<ul>";
        page.extend(
            self.series
                .iter()
                .filter_map(Series::details)
                .map(|line| format!("<li>{}</li>\n", escape(&line))),
        );
        Ok(page
            + &format!(
                "</ul>\n<h2>The run</h2>\n<pre>{}</pre>\n",
                escape(&format!("{:#}", self.context))
            ))
    }

    fn plots(&self) -> plots::Drawn<[(&'static str, Vec<String>); 3]> {
        let groups = || self.series.chunk_by(|a, b| a.measure == b.measure);
        let spread =
            groups().filter(|group| group.iter().all(|it| it.samples >= MIN_PLOTTED_SAMPLES));
        let phased = groups().filter(|group| group.iter().any(|it| it.phases.len() > 1));
        let growth: Vec<_> = self
            .samples
            .iter()
            .filter(|it| it.measure == GROWTH)
            .collect();
        let memory = (!growth.is_empty()).then(|| plots::memory(&growth));
        Ok([
            (
                "Distributions",
                spread
                    .map(plots::distribution)
                    .collect::<plots::Drawn<_>>()?,
            ),
            (
                "Phases",
                phased.map(plots::phases).collect::<plots::Drawn<_>>()?,
            ),
            ("Memory", memory.into_iter().collect::<plots::Drawn<_>>()?),
        ])
    }
}

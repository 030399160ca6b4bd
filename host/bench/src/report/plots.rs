//! The plots, as SVG.

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use super::Series;
use crate::sample::Sample;

pub(super) type Drawn<T> = Result<T, DrawingAreaErrorKind<std::io::Error>>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

const SIZE: (u32, u32) = (570, 300);
const FONT: (&str, u32) = ("sans-serif", 15);
/// Okabe and Ito's, which people with any kind of colour vision can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
    RGBColor(150, 150, 150),
];
const PHASES: [&str; 7] = [
    "start", "jail", "create", "load", "prefetch", "confine", "guest",
];
/// Leaves room on the right for the legend.
const HEADROOM: f64 = 1.35;

fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::MIN_POSITIVE.sqrt(), f64::max)
}

fn svg(draw: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Drawn<()>) -> Drawn<String> {
    let mut text = String::new();
    draw(&SVGBackend::with_string(&mut text, SIZE).into_drawing_area())?;
    Ok(text)
}

fn chart<'a, 'b>(
    area: &'a DrawingArea<SVGBackend<'b>, Shift>,
    title: &str,
    right: f64,
    top: f64,
) -> Drawn<Chart<'a, 'b>> {
    (ChartBuilder::on(area)
        .caption(title, (FONT.0, 19))
        .margin(10))
    .x_label_area_size(42)
    .y_label_area_size(76)
    .build_cartesian_2d(0.0..right.max(0.01) * HEADROOM, 0.0..top)
}

fn swatch(colour: RGBColor) -> impl Fn((i32, i32)) -> Rectangle<(i32, i32)> {
    move |(x, y)| Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled())
}

fn legend<'a, 'b: 'a>(chart: &mut Chart<'a, 'b>) -> Drawn<()> {
    (chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight))
    .background_style(WHITE)
    .label_font(FONT)
    .draw()
}

fn lines(title: &str, axes: [&str; 2], lines: &[(&str, Vec<(f64, f64)>)]) -> Drawn<String> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let (right, top) = (
        largest(points().map(|it| it.0)),
        largest(points().map(|it| it.1)),
    );
    svg(|area| {
        let mut chart = chart(area, title, right, top * 1.03)?;
        let [x, y] = axes;
        (chart.configure_mesh().x_desc(x).y_desc(y).label_style(FONT))
            .x_labels(7)
            .y_labels(6)
            .max_light_lines(0)
            .draw()?;
        for ((name, points), colour) in lines.iter().zip(COLOURS) {
            let line = LineSeries::new(points.iter().copied(), colour.stroke_width(2));
            chart.draw_series(line)?.label(*name).legend(swatch(colour));
        }
        legend(&mut chart)
    })
}

/// For each monitor, the share of the samples that are at most a given value.
pub(super) fn distribution(group: &[Series]) -> Drawn<String> {
    let steps = |series: &Series| {
        let share = |count: usize| 100.0 * count as f64 / series.samples as f64;
        let values = series.values.0.iter().enumerate();
        (
            series.monitor,
            values
                .flat_map(|(n, value)| [(*value, share(n)), (*value, share(n + 1))])
                .collect(),
        )
    };
    let (name, unit) = group
        .first()
        .map_or(("", ""), |it| (it.measure.name, it.measure.unit));
    lines(
        name,
        [unit, "% of samples at or below"],
        &Vec::from_iter(group.iter().map(steps)),
    )
}

pub(super) fn memory(samples: &[&Sample]) -> Drawn<String> {
    let line = |own: &[&Sample]| {
        let points = own
            .iter()
            .map(|sample| (sample.index as f64, sample.value.max(0.0)));
        Some((own.first()?.monitor, points.collect()))
    };
    let each = Vec::from_iter(
        samples
            .chunk_by(|a, b| a.monitor == b.monitor)
            .filter_map(line),
    );
    lines(
        "host memory",
        ["live clones", "drop in MemAvailable, MiB"],
        &each,
    )
}

/// A bar for each monitor, made of its phases' medians.
pub(super) fn phases(group: &[Series]) -> Drawn<String> {
    let right = largest(
        group
            .iter()
            .map(|series| series.phases.iter().map(|(_, time)| time).sum()),
    );
    let title = group.first().map_or("", |it| it.measure.name);
    svg(|area| {
        let mut chart = chart(area, title, right, group.len() as f64)?;
        let centres = || {
            (0..group.len())
                .rev()
                .map(|row| row as f64 + 0.5)
                .zip(group)
        };
        let name = |y: &f64| {
            centres()
                .find(|(centre, _)| (centre - y).abs() < 0.01)
                .map_or("", |(_, it)| it.monitor)
                .to_owned()
        };
        (chart
            .configure_mesh()
            .x_desc("median ms")
            .label_style(FONT)
            .disable_y_mesh())
        .x_labels(7)
        .y_labels(2 * group.len() + 1)
        .y_label_formatter(&name)
        .max_light_lines(0)
        .draw()?;
        for (phase, colour) in PHASES.into_iter().zip(COLOURS) {
            let block = |(centre, series): (f64, &Series)| {
                let left: f64 = series
                    .phases
                    .iter()
                    .take_while(|it| it.0 != phase)
                    .map(|it| it.1)
                    .sum();
                let (_, time) = series.phases.iter().find(|it| it.0 == phase)?;
                Some(Rectangle::new(
                    [(left, centre - 0.3), (left + time, centre + 0.3)],
                    colour.filled(),
                ))
            };
            let blocks = Vec::from_iter(centres().filter_map(block));
            if !blocks.is_empty() {
                chart
                    .draw_series(blocks)?
                    .label(phase)
                    .legend(swatch(colour));
            }
        }
        legend(&mut chart)
    })
}

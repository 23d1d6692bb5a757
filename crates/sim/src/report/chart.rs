//! A row of charts over time, one for each policy, on the same scales. The drawing stretches to its
//! box and the labels are HTML, so they keep their size on any screen.

use std::fmt::Write;

use maud::{Markup, html};
use weir_core::Time;
use weir_protocol::units::{MEM, scale, seconds, show_amount};

use super::recorder::{Level, Run};
use super::words;

/// The drawing's size in its own units, which are fine enough for points to be whole numbers.
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 200.0;
/// The time axis has at most this many steps, so that its labels do not run together.
const MAX_TICKS: f64 = 5.0;
/// Each unit in seconds, its symbol, and the round numbers of it that a step may be.
const TIME_UNITS: [(f64, &str, &[f64]); 5] = [
    (1.0, "s", &[1.0, 2.0, 5.0, 10.0, 15.0, 30.0]),
    (60.0, "m", &[1.0, 2.0, 5.0, 10.0, 15.0, 30.0]),
    (3600.0, "h", &[1.0, 2.0, 3.0, 6.0, 12.0]),
    (
        86_400.0,
        "d",
        &[1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 50.0, 100.0, 200.0],
    ),
    (
        365.0 * 86_400.0,
        "y",
        &[1.0, 2.0, 5.0, 10.0, 50.0, 100.0, 1e3, 1e4, 1e5],
    ),
];

pub struct Charts<'a> {
    runs: &'a [Run],
    pub column_width: Time,
    /// The duration of the longest run, in seconds.
    duration: f64,
}

impl<'a> Charts<'a> {
    pub fn new(runs: &'a [Run]) -> Self {
        let column_width = runs.iter().map(|run| run.column_width).max().unwrap_or(1);
        let duration = runs
            .iter()
            .map(|run| run.summary.duration)
            .fold(seconds(column_width), f64::max);
        Self {
            runs,
            column_width,
            duration,
        }
    }

    pub fn allocated_against_quota(&self, subject: usize, group: &str, resource: &str) -> Markup {
        let series = self.series(subject);
        let highest = series
            .iter()
            .flatten()
            .map(|level| level.allocated.max(level.bound))
            .fold(0.0, f64::max);
        let top = round_up(highest, resource);
        let what = format!(
            "{} held by {group}, against its quota",
            words::resource(resource)
        );
        self.row(&series, top, &show_amount(resource, top as u64), &what)
    }

    pub fn utilisation(&self, subject: usize, resource: &str, capacity: u64) -> Markup {
        let what = format!(
            "{} in use, against what the nodes offer",
            words::resource(resource)
        );
        self.row(&self.series(subject), capacity as f64, "100%", &what)
    }

    fn series(&self, subject: usize) -> Vec<Vec<Level>> {
        self.runs
            .iter()
            .map(|run| run.series(subject, self.column_width))
            .collect()
    }

    fn row(&self, series: &[Vec<Level>], top: f64, top_label: &str, what: &str) -> Markup {
        let ticks = self.ticks();
        html! {
            .charts {
                @for (run, levels) in self.runs.iter().zip(series) {
                    @let allocated = self.steps(levels.iter().map(|level| level.allocated / top), run);
                    @let bound = self.steps(levels.iter().map(|level| level.bound / top), run);
                    figure class=(run.policy) {
                        figcaption { (words::policy(run.policy)) }
                        .y aria-hidden="true" { span { (top_label) } span { "0" } }
                        svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                            aria-label={ (words::policy(run.policy)) ": " (what) } {
                            path.grid d={
                                "M0 0H" (WIDTH) "M0 " (HEIGHT / 2.0) "H" (WIDTH)
                                @for (at, _) in &ticks { "M" ((at * WIDTH).round()) " 0V" (HEIGHT) }
                            } {}
                            path.held d={ "M0 " (HEIGHT) "L" (allocated) "V" (HEIGHT) "z" } {}
                            path.bound d={ "M" (bound) } {}
                        }
                        .x aria-hidden="true" {
                            @for (at, label) in &ticks {
                                span style=(format!("left:{:.1}%", at * 100.0)) { (label) }
                            }
                        }
                    }
                }
            }
        }
    }

    /// Path data for heights from 0 to 1, from its first point on. A level stretch is one segment.
    fn steps(&self, heights: impl Iterator<Item = f64>, run: &Run) -> String {
        let x = |time: f64| (time / self.duration * WIDTH).round();
        let mut ys = heights.map(|height| ((1.0 - height.clamp(0.0, 1.0)) * HEIGHT).round());
        let mut last = ys.next().unwrap_or(HEIGHT);
        let mut path = format!("0 {last}");
        for (column, y) in (1..).zip(ys) {
            if y != last {
                last = y;
                let _ = write!(path, "H{}V{y}", x(seconds(column * self.column_width)));
            }
        }
        format!("{path}H{}", x(run.summary.duration))
    }

    /// Round times, each with how far along the axis it is.
    fn ticks(&self) -> Vec<(f64, String)> {
        let mut steps = TIME_UNITS
            .iter()
            .flat_map(|&(unit, name, counts)| counts.iter().map(move |&count| (unit, name, count)));
        let Some((unit, name, count)) =
            steps.find(|(unit, _, count)| unit * count * MAX_TICKS >= self.duration)
        else {
            return Vec::new();
        };
        let tick = |n: f64| {
            let label = if n == 0.0 {
                "0".into()
            } else {
                format!("{}{name}", n * count)
            };
            (n * count * unit / self.duration, label)
        };
        // A label at the very end would stick out.
        (0..)
            .map(f64::from)
            .map(tick)
            .take_while(|&(at, _)| at < 0.96)
            .collect()
    }
}

/// A round amount for the top of an axis.
fn round_up(amount: f64, resource: &str) -> f64 {
    let unit = scale(resource) as f64;
    let amount = amount.max(unit);
    let grain = match resource {
        MEM => 2_f64.powf(amount.log2().floor() - 1.0),
        _ => 10_f64.powf((amount / 5.0).log10().floor()) * 2.0,
    };
    (amount / grain.max(unit)).ceil() * grain.max(unit)
}

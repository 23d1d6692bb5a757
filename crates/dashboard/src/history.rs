//! Demand, quota and held over time, in a small chart for each group. The charts are the lower part
//! of the [sharing](crate::sharing) page.

use std::collections::BTreeMap;

use maud::{Markup, html};
use weir_core::{SECOND, parent_name};
use weir_protocol::Error;
use weir_protocol::units::{Micros, scale, seconds, show_amount};
use weir_records::Totals;

/// Each column costs one read of the store, and every period divides into this many.
const COLUMNS: u64 = 60;
/// Only the largest groups get a chart, so that the page stays short.
pub(crate) const MAX_CHARTS: usize = 12;
/// A chart is this many times as high as the highest quota or holding, to leave a margin.
const MARGIN: f64 = 1.2;

#[derive(Clone, Copy)]
pub(crate) struct Period {
    /// How the query string names it.
    pub name: &'static str,
    pub label: &'static str,
    seconds: u64,
}

/// The first is the default.
pub(crate) const PERIODS: [Period; 5] = [
    Period::new("", "5 min", 300),
    Period::new("1h", "1 hour", 3600),
    Period::new("1d", "1 day", 86_400),
    Period::new("7d", "7 days", 604_800),
    Period::new("30d", "30 days", 2_592_000),
];

impl Period {
    const fn new(name: &'static str, label: &'static str, seconds: u64) -> Self {
        Self {
            name,
            label,
            seconds,
        }
    }
}

/// What to chart: one resource of the groups just below `parent`.
pub struct Query {
    pub(crate) parent: Option<String>,
    pub(crate) resource: String,
    pub(crate) period: Period,
}

/// A group's means over one column.
#[derive(Clone, Copy, Default)]
struct Column {
    demand: f64,
    quota: f64,
    held: f64,
}

impl Column {
    /// A chart's scale leaves demand out, as that has no bound.
    fn height(&self) -> f64 {
        self.quota.max(self.held)
    }
}

pub struct History {
    pub(crate) query: Query,
    /// How many groups had any demand in the period.
    pub(crate) group_count: usize,
    /// The largest of those groups, in the order of their names.
    charts: Vec<(String, Vec<Column>)>,
}

impl History {
    /// `totals_at` gives each group's demand, quota and held, added up until an instant.
    pub fn new(
        query: Query,
        now: Micros,
        totals_at: impl Fn(Micros) -> Result<Totals<String, 3>, Error>,
    ) -> Result<Self, Error> {
        let mut charts = Vec::from_iter(columns_by_group(&query, now, totals_at)?);
        let group_count = charts.len();
        charts.sort_by_cached_key(|(_, columns)| {
            let area: f64 = columns.iter().map(Column::height).sum();
            -area as i128
        });
        charts.truncate(MAX_CHARTS);
        charts.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(Self {
            query,
            group_count,
            charts,
        })
    }

    pub(crate) fn draw(&self) -> Markup {
        let top = self.top();
        let period = self.query.period.label.trim_start_matches("1 ");
        html! {
            @if self.charts.is_empty() {
                p.lead { "Nobody asked for any in the last " (period) "." }
            } @else {
                p.legend {
                    span { i.held {} "Held" }
                    span.dashed { "Quota" }
                    span { i.demand {} "Demand" }
                }
            }
            .charts { @for (group, columns) in &self.charts { (self.chart(group, columns, top)) } }
        }
    }

    /// The amount at the top of every chart, which is a whole number of the resource's units.
    fn top(&self) -> f64 {
        let columns = self.charts.iter().flat_map(|(_, columns)| columns);
        let highest = columns.map(Column::height).fold(0.0, f64::max);
        let unit = scale(&self.query.resource) as f64;
        // A hundredth is taken off, so that an error of rounding does not add a whole unit.
        let units = (highest * MARGIN / unit - 0.01).ceil();
        (units * unit).max(unit)
    }

    fn chart(&self, group: &str, columns: &[Column], top: f64) -> Markup {
        let line = |amount: fn(&Column) -> f64| {
            step_path(columns.iter().map(|column| amount(column) / top))
        };
        html! {
            figure.card {
                figcaption {
                    (group) small { "0 to " (show_amount(&self.query.resource, top as u64)) }
                }
                svg viewBox={ "0 0 " (COLUMNS) " 100" } preserveAspectRatio="none" role="img"
                    aria-label={ "Demand, quota and held of " (group) }
                {
                    path.demand d={ (line(|column| column.demand)) "V100z" } {}
                    path.held d={ (line(|column| column.held)) "V100z" } {}
                    path.quota d=(line(|column| column.quota)) {}
                }
                .axis aria-hidden="true" {
                    span { (self.query.period.label) " ago" }
                    span { "now" }
                }
            }
        }
    }
}

/// Leaves out the groups that had no demand in the period.
fn columns_by_group(
    query: &Query,
    now: Micros,
    totals_at: impl Fn(Micros) -> Result<Totals<String, 3>, Error>,
) -> Result<BTreeMap<String, Vec<Column>>, Error> {
    // Columns keep their edges from one refresh to the next, so the last is still filling.
    let width = query.period.seconds * SECOND / COLUMNS;
    let start_of =
        |column: u64| (now.next_multiple_of(width) - (COLUMNS - column) * width).min(now);
    let totals_of = |totals: &Totals<String, 3>, group: &str| {
        let found = totals.get(group).and_then(|all| all.get(&query.resource));
        found.copied().unwrap_or_default()
    };

    let mut by_group = BTreeMap::new();
    let mut before = totals_at(start_of(0))?;
    for column in 0..COLUMNS {
        let after = totals_at(start_of(column + 1))?;
        let length = seconds(start_of(column + 1) - start_of(column));
        for group in after.keys() {
            if parent_name(group) != query.parent.as_deref() {
                continue;
            }
            let first = totals_of(&before, group);
            let last = totals_of(&after, group);
            let [demand, quota, held] = std::array::from_fn(|index| last[index] - first[index]);
            // The totals are floats, so a group with no demand may not come to exactly 0.
            if demand > 0.5 {
                let columns = by_group
                    .entry(group.clone())
                    .or_insert_with(|| vec![Column::default(); COLUMNS as usize]);
                columns[column as usize] = Column {
                    demand: demand / length,
                    quota: quota / length,
                    held: held / length,
                };
            }
        }
        before = after;
    }
    Ok(by_group)
}

/// An SVG path with one step for each height, which is from 0 to 1.
fn step_path(heights: impl Iterator<Item = f64>) -> String {
    let mut path = String::from("M0 100");
    for height in heights {
        let y = (1.0 - height.clamp(0.0, 1.0)) * 100.0;
        path += &format!("V{y:.1}h1");
    }
    path
}

//! Demand, quota and held over time, in a small chart for each group.

use std::collections::BTreeMap;

use maud::{Markup, html};
use weir_core::{SECOND, parent_name};
use weir_protocol::units::{self, CPU, Micros, scale, seconds, show_amount};
use weir_protocol::{Error, Resources};
use weir_store::Books;

use super::layout::{self, given, href, tabs};
use super::sharing::View;
use crate::Manager;

const COLUMNS: u64 = 60;
const MOST_CHARTS: usize = 12;
/// A name in the query, a label, and seconds.
const PERIODS: [(&str, &str, u64); 5] = [
    ("", "5 min", 300),
    ("1h", "1 hour", 3600),
    ("1d", "1 day", 86_400),
    ("7d", "7 days", 604_800),
    ("30d", "30 days", 2_592_000),
];

/// The mean demand, quota and held in each column.
type Series = Vec<[f64; 3]>;

fn read(
    books: &Books,
    parent: Option<String>,
    resource: &str,
    width: Micros,
) -> Result<Vec<(String, Series)>, Error> {
    // Columns keep their edges from one look to the next, so the last is still filling.
    let now = books.latest_reading_at().unwrap_or_else(units::now);
    let edge = |column: u64| (now.next_multiple_of(width) - (COLUMNS - column) * width).min(now);
    let (mut all, mut before) = (
        BTreeMap::<String, Series>::new(),
        books.group_totals(edge(0))?,
    );
    for column in 0..COLUMNS {
        let (after, length) = (
            books.group_totals(edge(column + 1))?,
            seconds(edge(column + 1) - edge(column)),
        );
        for (group, totals) in after
            .iter()
            .filter(|(group, _)| parent_name(group) == parent.as_deref())
        {
            let [from, to] = [before.get(group), Some(totals)].map(|totals| {
                totals
                    .and_then(|totals| totals.get(resource))
                    .unwrap_or(&[0.0; 3])
            });
            if to[0] - from[0] > 0.5 {
                let series = all
                    .entry(group.clone())
                    .or_insert_with(|| vec![[0.0; 3]; COLUMNS as usize]);
                series[column as usize] = [0, 1, 2].map(|at| (to[at] - from[at]) / length);
            }
        }
        before = after;
    }
    Ok(all.into_iter().collect())
}

pub async fn section(
    manager: &Manager,
    view: &View,
    capacity: &Resources,
) -> Result<Markup, Error> {
    let (_, label, length) = PERIODS
        .into_iter()
        .find(|(name, ..)| *name == view.over)
        .unwrap_or(PERIODS[0]);
    let (resource, parent) = (
        given(&view.resource).unwrap_or(CPU.into()),
        given(&view.group),
    );
    let name = resource.clone();
    let mut groups = manager
        .readers
        .books(&manager.engine, false, move |books| {
            read(books, parent, &name, length * SECOND / COLUMNS)
        })
        .await?;
    let count = groups.len();
    groups.sort_by_cached_key(|(_, series)| {
        -series
            .iter()
            .map(|[_, quota, held]| quota.max(*held))
            .sum::<f64>() as i128
    });
    groups.truncate(MOST_CHARTS);
    groups.sort_by(|a, b| a.0.cmp(&b.0));
    let highest = groups
        .iter()
        .flat_map(|(_, series)| series)
        .map(|[_, quota, held]| quota.max(*held))
        .fold(0.0, f64::max);
    let unit = scale(&resource) as f64;
    let top = ((highest * 1.2 / unit - 0.01).ceil() * unit).max(unit);
    Ok(html! {
        .heading {
            h2 { "Over time" @if count > MOST_CHARTS { small { "the " (MOST_CHARTS) " largest of " (count) " groups" } } }
            .choices {
                (tabs("Resource", capacity.in_order().into_iter().map(|(name, _)| {
                    (href(".", View { resource: name.into(), ..view.clone() }), layout::resource(name), name == resource)
                })))
                (tabs("Period", PERIODS.map(|(name, text, _)| (href(".", View { over: name.into(), ..view.clone() }), text, text == label))))
            }
        }
        @if groups.is_empty() { p.lead { "Nobody asked for any in the last " (label.trim_start_matches("1 ")) "." } }
        @else { p.legend { span { i.held {} "Held" } span.dashed { "Quota" } span { i.demand {} "Demand" } } }
        .charts { @for (group, series) in &groups {
            @let line = |at: usize| steps(series.iter().map(|levels| levels[at] / top));
            figure.card {
                figcaption { (group) small { "0 to " (show_amount(&resource, top as u64)) } }
                svg viewBox={ "0 0 " (COLUMNS) " 100" } preserveAspectRatio="none" role="img" aria-label={ "Demand, quota and held of " (group) } {
                    path.demand d={ (line(0)) "V100z" } {}
                    path.held d={ (line(2)) "V100z" } {}
                    path.quota d=(line(1)) {}
                }
                .axis aria-hidden="true" { span { (label) " ago" } span { "now" } }
            }
        } }
    })
}

/// Path data for heights from 0 to 1.
fn steps(heights: impl Iterator<Item = f64>) -> String {
    heights.fold("M0 100".into(), |path, height| {
        format!("{path}V{:.1}h1", (1.0 - height.clamp(0.0, 1.0)) * 100.0)
    })
}

//! The figures that sum up each run.

use maud::{Markup, html};

use super::recorder::Run;
use super::words::{self, number, span};
use crate::Policy;
use crate::summary::percentile;

pub fn table(runs: &[Run], resources: &[String]) -> Markup {
    let waits: Vec<_> = runs.iter().map(sorted_waits).collect();
    let percentile = |rank| {
        waits
            .iter()
            .map(|waits| percentile(waits, rank))
            .collect::<Vec<_>>()
    };
    let each = |of: &dyn Fn(&Run) -> f64| runs.iter().map(of).collect::<Vec<_>>();
    let count = |count: f64| number(count as u64);
    let evictions = each(&|run| run.summary.evictions as f64);
    let unfinished = each(&|run| run.summary.unfinished as f64);
    html! {
        table.figures {
            thead { tr {
                td {}
                @for run in runs {
                    th scope="col" class=(run.policy) { (words::policy(run.policy)) small { (description(run.policy)) } }
                }
            } }
            tbody {
                (ranked("Mean wait", &each(&|run| run.summary.mean_wait), span))
                (ranked("Median wait", &percentile(50), span))
                (ranked("95% start within", &percentile(95), span))
                (ranked("95% of in-share jobs start within", &each(&|run| run.summary.in_share_wait_p95), span))
                (ranked("Longest wait", &each(&|run| run.summary.max_wait), span))
                (ranked("Mean slowdown", &each(&|run| run.summary.mean_slowdown), slowdown))
                @for resource in resources {
                    @let used = each(&|run| *run.summary.utilisation_by_resource.get(resource).unwrap_or(&0.0));
                    @let name = format!("Use of {}", words::resource(resource));
                    (row(&name, &used, percent, None))
                }
                (ranked("Idle while work fits", &each(&|run| run.summary.idle_while_work_fits), percent))
                (row("Duration", &each(&|run| run.summary.duration), span, None))
                (row("Evictions", &evictions, count, None))
                @if unfinished.iter().any(|&jobs| jobs > 0.0) { (row("Jobs not ended", &unfinished, count, None)) }
            }
        }
    }
}

fn description(policy: Policy) -> &'static str {
    match policy {
        Policy::Weir => "fair shares",
        Policy::Easy => "queue with backfill",
        Policy::Fifo => "plain queue",
    }
}

fn percent(part: f64) -> String {
    format!("{:.1}%", part * 100.0)
}

fn slowdown(factor: f64) -> String {
    if factor < 1000.0 {
        format!("{factor:.1}×")
    } else {
        format!("{}×", number(factor.round() as u64))
    }
}

fn sorted_waits(run: &Run) -> Vec<f64> {
    let mut waits: Vec<_> = run.results.iter().map(|result| result.mean_wait).collect();
    waits.sort_unstable_by(f64::total_cmp);
    waits
}

/// A row in which the lowest value is marked, unless all read the same.
fn ranked(name: &str, values: &[f64], show: fn(f64) -> String) -> Markup {
    let lowest = show(values.iter().copied().fold(f64::MAX, f64::min));
    let differ = values.iter().any(|&value| show(value) != lowest);
    row(name, values, show, differ.then_some(&lowest))
}

fn row(name: &str, values: &[f64], show: fn(f64) -> String, best: Option<&String>) -> Markup {
    html! {
        tr {
            th scope="row" { (name) }
            @for text in values.iter().map(|&value| show(value)) {
                td { @if best == Some(&text) { mark { (text) } } @else { (text) } }
            }
        }
    }
}

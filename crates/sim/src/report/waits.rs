//! Tables of waits, by group and by the size of the job.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use rustc_hash::FxHashMap;
use weir_protocol::units::{scale, show_amount};

use super::recorder::Run;
use super::subjects::Subjects;
use super::words::{self, counted, span};
use crate::{Job, Workload};

/// These keep each table short enough to read. The groups that are not listed share a row.
const GROUPS_LISTED: usize = 12;
const MAX_SIZE_CLASSES: usize = 9;

#[derive(Clone, Copy, Default)]
struct Waits {
    jobs: u64,
    sum: f64,
    longest: f64,
}

pub fn by_group(workload: &Workload, subjects: &Subjects, runs: &[Run]) -> Markup {
    let listed = &subjects.groups[..subjects.groups.len().min(GROUPS_LISTED)];
    let places: FxHashMap<_, _> = listed
        .iter()
        .enumerate()
        .map(|(place, group)| (&group.name, place))
        .collect();
    let place = |job: &Job| {
        places
            .get(&job.profile.ask.group)
            .copied()
            .unwrap_or(listed.len())
    };
    let others = counted((subjects.groups.len() - listed.len()) as u64, "other");
    let label = |place: usize| {
        listed
            .get(place)
            .map_or(others.clone(), |group| words::group(&group.name))
    };
    table("Group", workload, runs, place, label)
}

/// A job's size is what it needs at once, in classes that end at powers of two, or of four and so
/// on if those would be too many.
pub fn by_size(workload: &Workload, resource: &str, runs: &[Run]) -> Markup {
    let size = |job: &Job| {
        let ask = &job.profile.ask;
        ask.resources
            .get(resource)
            .map_or(0, |each| each.saturating_mul(ask.gang.unwrap_or(1).into()))
    };
    let doublings = |size: u64| {
        size.div_ceil(scale(resource))
            .saturating_sub(1)
            .checked_ilog2()
            .map_or(0, |log| log + 1)
    };
    let present: BTreeSet<_> = workload
        .jobs
        .iter()
        .map(|job| doublings(size(job)))
        .collect();
    let classes = |stride: u32| {
        present
            .iter()
            .map(|n| n.div_ceil(stride))
            .collect::<BTreeSet<_>>()
            .len()
    };
    let stride = (1..)
        .find(|&stride| classes(stride) <= MAX_SIZE_CLASSES)
        .unwrap_or(1);
    let class = |job: &Job| (size(job) > 0).then(|| doublings(size(job)).div_ceil(stride));

    let mut ranges = BTreeMap::new();
    for job in runs
        .iter()
        .flat_map(|run| &run.results)
        .map(|result| &workload.jobs[result.job])
    {
        let (least, most) = ranges.entry(class(job)).or_insert((u64::MAX, 0));
        *least = size(job).min(*least);
        *most = size(job).max(*most);
    }
    let label = |class| match ranges[&class] {
        (0, _) => "none".into(),
        (least, most) if least == most => show_amount(resource, most),
        (least, most) => format!(
            "{}–{}",
            show_amount(resource, least),
            show_amount(resource, most)
        ),
    };
    table(words::resource(resource), workload, runs, class, label)
}

fn table<Key: Ord + Copy>(
    heading: &str,
    workload: &Workload,
    runs: &[Run],
    key: impl Fn(&Job) -> Key,
    label: impl Fn(Key) -> String,
) -> Markup {
    let mut rows = BTreeMap::new();
    for (column, run) in runs.iter().enumerate() {
        for result in &run.results {
            let row = rows
                .entry(key(&workload.jobs[result.job]))
                .or_insert_with(|| vec![Waits::default(); runs.len()]);
            let waits = &mut row[column];
            waits.jobs += 1;
            waits.sum += result.mean_wait;
            waits.longest = waits.longest.max(result.max_wait);
        }
    }
    let mean = |waits: &Waits| waits.sum / waits.jobs.max(1) as f64;
    // The square root keeps short waits in sight beside a policy that waits a hundred times as
    // long.
    let highest = rows
        .values()
        .flatten()
        .map(mean)
        .fold(f64::MIN_POSITIVE, f64::max);
    let length = |waits: &Waits| (mean(waits) / highest).sqrt() * 100.0;
    html! {
        table.waits {
            thead { tr {
                th scope="col" { (heading) }
                @for run in runs { th scope="col" class=(run.policy) { (words::policy(run.policy)) } }
            } }
            tbody {
                @for (&key, row) in &rows {
                    tr {
                        th scope="row" { bdi { (label(key)) } small { (counted(row[0].jobs, "job")) } }
                        @for (run, waits) in runs.iter().zip(row) {
                            td class=(run.policy) {
                                b { (span(mean(waits))) }
                                small { span { "max" } " " (span(waits.longest)) }
                                .bar { i style=(format!("width:{:.1}%", length(waits))) {} }
                            }
                        }
                    }
                }
            }
        }
    }
}

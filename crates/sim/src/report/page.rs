//! The page's sections and their words.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use weir_protocol::text::printable;
use weir_protocol::units::seconds;

use super::chart::Charts;
use super::recorder::Run;
use super::subjects::Subjects;
use super::words::{self, counted, number, span};
use super::{headline, waits};
use crate::Workload;

/// The whole page. There must be at least one run, and all must have been recorded on this
/// workload. `notes` say what was assumed in reading it.
pub fn page(title: &str, workload: &Workload, notes: &[String], runs: &[Run]) -> String {
    let subjects = Subjects::of(workload);
    let summary = &runs[0].summary;
    let title = printable(title);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Weir simulation" }
                link rel="icon" href="data:,";
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { main {
                header {
                    p.kicker { "Weir simulation" }
                    h1 { (title) }
                    p.lead {
                        (counted(summary.jobs, "job")) " from " (counted(subjects.groups.len() as u64, "group"))
                        ", replayed on " (words::machine(workload)) "."
                    }
                }
                section {
                    (headline::table(runs, subjects.charted_resources()))
                    p.aside {
                        "The lowest of each row of waits, slowdown and idle room is marked. Slowdown is a job’s wait "
                        "plus its run time, over its run time or 10 seconds, whichever is longer. A job is in share "
                        "if its group’s unfinished work fitted an equal split of the cluster when it came. Idle "
                        "room is the part of the GPUs, or else of the CPUs, that was free while waiting tasks "
                        "would have fitted it."
                    }
                }
                @if summary.jobs > 0 && !subjects.resources.is_empty() {
                    (details(workload, &subjects, runs))
                }
                footer {
                    h2 { "About this replay" }
                    ul {
                        @for (cause, &count) in &summary.skipped_by_cause {
                            li { (number(count)) " skipped: " (cause) "." }
                        }
                        @for note in notes { li { "Assumed: " (note) "." } }
                        li { "Jobs arrive at the same times under every policy. Real users would adapt." }
                        li { "No policy knows how long a job will run, only its time limit." }
                        li { "Made by weir " (env!("CARGO_PKG_VERSION")) "." }
                    }
                }
            } }
        }
    };
    page.into_string()
}

fn details(workload: &Workload, subjects: &Subjects, runs: &[Run]) -> Markup {
    let charts = Charts::new(runs);
    let groups = subjects.charted_groups();
    let capacity = workload.capacity();
    let column = span(seconds(charts.column_width));
    html! {
        section {
            h2 { "Held against quota" }
            p {
                "A group’s quota is its fair share of what is wanted at that moment, and never more than it asks "
                "for. Where the colour stays under the line, the group waits for room that is its due. The "
                "two queues ignore quotas and limits, so their lines show what would have been fair."
                @if groups.len() < subjects.groups.len() { " These " (groups.len()) " groups ask for the most." }
            }
            (legend("held", "quota", &column))
            @for (subject, group) in groups.iter().enumerate() {
                @let name = words::group(&group.name);
                h3 {
                    bdi { (name) } " "
                    small {
                        (words::resource(&group.resource))
                        (format!(" · {:.0}% of the work asked for", group.share_of_work * 100.0))
                    }
                }
                (charts.allocated_against_quota(subject, &name, &group.resource))
            }
        }
        section {
            h2 { "Waits by group" }
            p {
                "The mean wait in bold, then the longest. The heaviest groups come first. Bars grow with the "
                "square root of the mean."
            }
            (waits::by_group(workload, subjects, runs))
        }
        section {
            h2 { "Waits by job size" }
            p { "By what a job needs at once. A policy that starves large jobs shows it in the last rows." }
            (waits::by_size(workload, &subjects.resources[0], runs))
        }
        section {
            h2 { "Utilisation" }
            (legend("in use", "offered by the nodes", &column))
            @for (subject, resource) in (groups.len()..).zip(subjects.charted_resources()) {
                h3 { (words::resource(resource)) }
                (charts.utilisation(subject, resource, capacity[resource]))
            }
        }
    }
}

fn legend(area: &str, line: &str, column: &str) -> Markup {
    html! {
        p.legend {
            span { i.area {} (area) }
            span { i.line {} (line) }
            span { "means over " (column) ", from the first arrival" }
        }
    }
}

//! The list of jobs.

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use weir_protocol::describe::{elapsed, progress};
use weir_protocol::text::{printable, shorten};
use weir_protocol::{Brief, JobFilter, JobId};

use crate::layout::Viewer;
use crate::widgets::{
    empty, field, filled_in, href, menu, meter, pager, sentence, state_badge, table,
};

/// Bounds what each refresh of the page reads from the store.
const JOBS_IN_A_PAGE: usize = 50;

/// The choices of the menu, each as its value in the query and its label.
const STATES: [(&str, &str); 7] = [
    ("", "Any"),
    ("unfinished", "Not ended"),
    ("waiting", "Waiting"),
    ("running", "Running"),
    ("succeeded", "Succeeded"),
    ("failed", "Failed"),
    ("cancelled", "Cancelled"),
];

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct View {
    search: String,
    state: String,
    group: String,
    user: String,
    before: Option<JobId>,
}

impl View {
    /// A search such as `#17` leads straight to that job's page.
    pub fn job_sought(&self) -> Option<JobId> {
        self.search.trim().strip_prefix('#')?.parse().ok()
    }

    pub fn filter(&self) -> JobFilter {
        JobFilter {
            state: serde_json::from_value(self.state.as_str().into()).ok(),
            ended: (self.state == "unfinished").then_some(false),
            search: filled_in(&self.search),
            group: filled_in(&self.group),
            user: filled_in(&self.user),
            before: self.before,
            limit: Some(JOBS_IN_A_PAGE),
            ..JobFilter::default()
        }
    }

    fn href_of_page(&self, before: Option<JobId>) -> String {
        let mut view = self.clone();
        view.before = before;
        href("jobs", view)
    }
}

/// If there are more jobs, they are below the id `next`.
pub fn page(viewer: &Viewer, view: &View, jobs: &[Brief], next: Option<JobId>) -> String {
    let has_no_filter = view.href_of_page(None) == "jobs";
    let first_page = view.before.map(|_| view.href_of_page(None));
    let next_page = next.map(|next| view.href_of_page(Some(next)));
    let main = html! {
        h1 { "Jobs" }
        form.filters action="jobs" role="search" {
            (field("Name or id", "search", &view.search, "train, or #17"))
            (menu("State", "state", &view.state, STATES))
            (field("Group", "group", &view.group, "any"))
            (field("User", "user", &view.user, "anyone"))
            button { "Search" }
        }
        #jobs data-live {
            @if let Ok(id) = view.search.trim().parse::<JobId>() {
                p { a href={ "jobs/" (id) } { "Go to job " (id) } }
            }
            @if !jobs.is_empty() {
                (job_table(jobs))
            } @else if has_no_filter {
                (empty(
                    "No jobs yet",
                    "run one with `weir run -- echo hello`, or queue it with `weir submit`.",
                ))
            } @else {
                (empty("No job matches", "a group or a user must be named in full."))
            }
            (pager(first_page, next_page))
        }
    };
    viewer.page("Jobs", "Jobs", main)
}

fn job_table(jobs: &[Brief]) -> Markup {
    let headings = ["Job", "State", "User", "Group", "Tasks", "Time"];
    let rows = html! { @for job in jobs { (row(job)) } };
    table("Jobs", "jobs stacked", &headings, rows)
}

fn row(job: &Brief) -> Markup {
    html! {
        tr {
            th scope="row" {
                a href={ "jobs/" (job.id) } {
                    span.id { (job.id) } " " (printable(&shorten(&job.name, 60)))
                }
                @if let Some(reason) = &job.reason {
                    small { (sentence(&shorten(&reason.message, 100))) }
                }
            }
            td { (state_badge(job.state.name())) }
            td { (printable(&job.user)) }
            td { (job.group) }
            td {
                (progress(job))
                @if job.tasks > 1 && !job.state.has_ended() { (meter(job.done, job.tasks)) }
            }
            td { (elapsed(job.since, job.ended_at)) }
        }
    }
}

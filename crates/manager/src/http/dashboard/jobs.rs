//! The list of jobs.

use axum::Extension;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use weir_protocol::describe::{elapsed, progress};
use weir_protocol::text::{printable, shorten};
use weir_protocol::{Brief, JobFilter, JobId};

use super::layout::{self, Frame, empty, field, given, href, menu, pager, percent, sentence};
use crate::http::access::Who;
use crate::http::extract::Checked;
use crate::http::jobs::{briefs_with_reasons, stored_briefs};
use crate::http::{App, Failure};

const PAGE: usize = 50;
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

pub async fn page(
    State(manager): App,
    Extension(caller): Who,
    Extension(frame): Extension<Frame>,
    Checked(Query(view)): Checked<Query<View>>,
) -> Result<Response, Failure> {
    if let Some(id) = view
        .search
        .trim()
        .strip_prefix('#')
        .and_then(|id| id.parse::<JobId>().ok())
    {
        return Ok(Redirect::to(&format!("{}jobs/{id}", frame.scope)).into_response());
    }
    let filter = JobFilter {
        state: serde_json::from_value(view.state.as_str().into()).ok(),
        ended: (view.state == "unfinished").then_some(false),
        search: given(&view.search),
        group: given(&view.group),
        user: given(&view.user),
        before: view.before,
        limit: Some(PAGE),
        ..JobFilter::default()
    };
    let page = stored_briefs(&manager, caller, filter).await?;
    let jobs = briefs_with_reasons(&manager, page.jobs, false).await?;
    let numbered = view.search.trim().parse::<JobId>().ok();
    let from = |before| {
        href(
            "jobs",
            View {
                before,
                ..view.clone()
            },
        )
    };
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
            @if let Some(id) = numbered { p { a href={ "jobs/" (id) } { "Go to job " (id) } } }
            @if !jobs.is_empty() {
                (layout::table("Jobs", "jobs stacked", &["Job", "State", "User", "Group", "Tasks", "Time"], html! { @for job in &jobs { (row(job)) } }))
            } @else if from(None) == "jobs" {
                (empty("No jobs yet", "run one with `weir run -- echo hello`, or queue it with `weir submit`."))
            } @else {
                (empty("No job matches", "a group or a user must be named in full."))
            }
            (pager(view.before.map(|_| from(None)), page.next.map(|next| from(Some(next)))))
        }
    };
    Ok(frame.page("Jobs", "Jobs", main).into_response())
}

fn row(job: &Brief) -> Markup {
    html! {
        tr {
            th scope="row" {
                a href={ "jobs/" (job.id) } { span.id { (job.id) } " " (printable(&shorten(&job.name, 60))) }
                @if let Some(reason) = &job.reason { small { (sentence(&shorten(&reason.message, 100))) } }
            }
            td { (layout::state(job.state.name())) }
            td { (printable(&job.user)) }
            td { (job.group) }
            td { (progress(job)) @if job.tasks > 1 && !job.state.has_ended() { .meter { i style={ "width:" (percent(job.done as f64, job.tasks as f64)) } {} } } }
            td { (elapsed(job.since, job.ended_at)) }
        }
    }
}

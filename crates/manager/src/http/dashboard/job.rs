//! One job: why it waits, its output, its facts and its tasks.

use axum::Extension;
use axum::extract::{Path, Query, State};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::json;
use weir_protocol::describe::{elapsed, facts};
use weir_protocol::text::{count, printable, shorten};
use weir_protocol::units::{show_instant, show_seconds, show_size};
use weir_protocol::{Cursor, Job, JobId, Output, Task, Why};

use super::layout::{self, Frame, Page, pager, sentence};
use crate::http::access::Who;
use crate::http::extract::Checked;
use crate::http::{App, attempts, jobs, why};

const PAGE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct View {
    /// Whose output is shown.
    task: Option<u32>,
    position: u32,
    attempt: u32,
}

pub async fn page(
    app: App,
    who: Who,
    Extension(frame): Extension<Frame>,
    Checked(Path(id)): Checked<Path<JobId>>,
    Checked(Query(view)): Checked<Query<View>>,
) -> Page {
    let from = Cursor {
        position: view.position,
        attempt: view.attempt,
        offset: 0,
    };
    let (job, why, mut tasks) = tokio::try_join!(
        jobs::show(State(app.0.clone()), who.clone(), Checked(Path(id))),
        why::explain(State(app.0.clone()), who.clone(), Checked(Path(id))),
        attempts::list(app, who, Checked(Path(id)), Checked(Query(from))),
    )?;
    let (job, rest) = (job.0, tasks.0.tasks.get(PAGE).cloned());
    tasks.0.tasks.truncate(PAGE);
    let next = rest.map(|Task { task, attempt, .. }| {
        let position = job
            .array
            .as_ref()
            .and_then(|array| array.position_of(task))
            .unwrap_or(task);
        format!("jobs/{id}?position={position}&attempt={attempt}")
    });
    let is_own = frame.is_admin || job.user == frame.user;
    let has_output = is_own && job.output == Output::Kept && !job.folder.0.is_empty();
    let listed = facts(job.clone()).filter(|(name, _)| !["job", "state", "reason"].contains(name));
    frame.page("Jobs", &format!("Job {id}"), html! {
        #summary data-live {
            .heading {
                h1 { span.id { (id) } " " (printable(&job.name)) " " (layout::state(job.state.name())) }
                @if is_own && !frame.has_pods && !job.state.has_ended() { (actions(&job)) }
            }
            (reason(&job, &why))
        }
        .split {
            section.card {
                h2 { "Output" @if let Some(task) = view.task { small { "task " (task) " · " a href={ "jobs/" (id) } { "all tasks" } } } }
                @if has_output {
                    pre #output tabindex="0" role="region" aria-label="Output" data-empty="Nothing yet."
                        data-source={ "jobs/" (id) "/output?follow=true" @if let Some(task) = view.task { "&task=" (task) } } {}
                    button #more hidden { "Show more" }
                    @if view.task.is_none() && job.tasks.total > 1 { p.caption { "Tasks come one after another. Choose one below to follow it." } }
                } @else if is_own {
                    p.lead { "Weir does not keep this job's output." }
                } @else {
                    p.lead { "Only " (printable(&job.user)) " and administrators can see this job's command and output." }
                }
            }
            section.card #facts data-live {
                h2 { "Details" }
                dl { @for (name, value) in listed { dt { (name) } dd { (printable(&shorten(&value, 2000))) } } }
            }
        }
        #tasks data-live {
            @if !tasks.tasks.is_empty() {
                h2 { "Tasks" }
                (layout::table("Tasks", "stacked", &["Task", "State", "Node", "Time", "CPU time", "Peak memory"], html! {
                    @for task in &tasks.tasks { (row(id, task, has_output)) }
                }))
            }
            (pager((from != Cursor::default()).then(|| format!("jobs/{id}")), next))
        }
    })
}

fn actions(job: &Job) -> Markup {
    let body = |action: &str| json!({ "jobs": { "ids": [job.id] }, "action": action }).to_string();
    html! {
        .choices {
            button data-post="jobs/change" data-body=(body(if job.held { "release" } else { "hold" })) { @if job.held { "Release" } @else { "Hold" } }
            button.danger data-post="jobs/change" data-body=(body("cancel")) data-confirm={ "Cancel job " (job.id) "?" } { "Cancel job" }
        }
    }
}

fn reason(job: &Job, why: &Why) -> Markup {
    let Some(reason) = &why.reason else {
        return html! {};
    };
    let list = |items: &[String]| html! { ul { @for item in items { li { (sentence(item)) } } } };
    html! {
        section.card.reason {
            h2 { (sentence(&reason.message)) @if job.tasks.running > 0 && job.tasks.waiting > 0 { small { "for " (count(job.tasks.waiting, "more task")) } } }
            @if let Some(at) = why.starts_by { p { "It starts by " (show_instant(at)) "." } }
            @else if let Some(at) = why.room_by { p { "Time limits free enough room by " (show_instant(at)) ", though others may be first." } }
            @if !why.details.is_empty() || !why.advice.is_empty() {
                details open[job.tasks.running == 0] {
                    summary { "Why it waits" }
                    @if !why.details.is_empty() { h3 { "Its share" } (list(&why.details)) }
                    @if !why.holders.is_empty() {
                        h3 { "Who has what it needs" }
                        ul { @for holder in &why.holders { li {
                            a href={ "jobs/" (holder.job) } { "Job " (holder.job) } " of " (printable(&holder.user)) " in " (holder.group) " holds " (holder.holds)
                            @if let Some(at) = holder.ends_by { ", until " (show_instant(at)) " at the latest" }
                        } } }
                    }
                    @if !why.advice.is_empty() { h3 { "What you can do" } (list(&why.advice)) }
                }
            }
        }
    }
}

fn row(job: JobId, task: &Task, has_output: bool) -> Markup {
    html! {
        tr {
            th scope="row" {
                @if has_output { a href={ "jobs/" (job) "?task=" (task.task) } { "Task " (task.task) } } @else { "Task " (task.task) }
                @if task.attempt > 1 { ", attempt " (task.attempt) }
                @if let Some(reason) = &task.reason { small { (sentence(&reason.message)) } }
            }
            td { (layout::state(task.state.name())) }
            td { (printable(&task.node)) }
            td { (elapsed(task.started_at, task.ended_at)) }
            td.minor { @if let Some(usage) = task.usage { (show_seconds(usage.cpu_seconds)) } }
            td.minor { @if let Some(usage) = task.usage { (show_size(usage.peak_memory)) } }
        }
    }
}

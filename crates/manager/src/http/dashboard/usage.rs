//! Usage over a period, against what each was due.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use weir_protocol::text::{printable, shorten};
use weir_protocol::units::show_instant;
use weir_protocol::usage::{By, UsageQuery, UsageReport, UsageRow, csv, parse_edge, show_hours};
use weir_protocol::{Code, Error, JobId};

use super::layout::{self, Frame, Page, empty, field, given, href, menu, pager, percent, problem};
use crate::Manager;
use crate::http::access::Who;
use crate::http::extract::Checked;
use crate::http::{App, Failure, usage};

const JOBS_IN_A_PAGE: usize = 100;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct View {
    by: By,
    since: String,
    until: String,
    group: String,
    user: String,
    before: Option<JobId>,
}

async fn report(
    manager: Arc<Manager>,
    caller: Who,
    view: &View,
    limit: Option<usize>,
) -> Result<UsageReport, Error> {
    let edge = |text: &str, is_end| {
        given(text)
            .map(|text| parse_edge(&text, is_end))
            .transpose()
    };
    let (since, until) = (edge(&view.since, false)?, edge(&view.until, true)?);
    let wanted = UsageQuery {
        by: view.by,
        since,
        until,
        group: given(&view.group),
        user: given(&view.user),
        before: view.before,
        limit,
    };
    Ok(
        usage::report(State(manager), caller, Checked(Query(wanted)))
            .await
            .map_err(|failure| failure.0)?
            .0,
    )
}

pub async fn download(
    State(manager): App,
    caller: Who,
    Checked(Query(view)): Checked<Query<View>>,
) -> Result<impl IntoResponse, Failure> {
    let report = report(manager, caller, &view, None).await?;
    if report.next.is_some() {
        let message = format!("more than {} jobs ran in this period", report.rows.len());
        return Err(Error::new(
            Code::TooLarge,
            message,
            "choose a shorter one, or use `weir usage --by job --csv`",
        )
        .into());
    }
    let headers = [
        (CONTENT_TYPE, "text/csv; charset=utf-8"),
        (CONTENT_DISPOSITION, "attachment; filename=usage.csv"),
    ];
    Ok((headers, csv(view.by, &report.rows)))
}

pub async fn page(
    State(manager): App,
    caller: Who,
    Extension(frame): Extension<Frame>,
    Checked(Query(view)): Checked<Query<View>>,
) -> Page {
    let report = report(manager, caller, &view, Some(JOBS_IN_A_PAGE)).await;
    frame.page("Usage", "Usage", html! {
        h1 { "Usage" }
        form.filters action="usage" {
            (menu("By", "by", view.by.name(), [("group", "Group"), ("user", "User"), ("job", "Job")]))
            (field("Since", "since", &view.since, "30d, or 2027-03"))
            (field("Until", "until", &view.until, "now"))
            (field("Group", "group", &view.group, "any"))
            (field("User", "user", &view.user, "anyone"))
            button { "Show" }
        }
        @match &report {
            Err(error) => (problem(error)),
            Ok(report) if report.rows.is_empty() => (empty("Nothing ran in this period", "begin it earlier, as with `90d`, or clear the group and the user.")),
            Ok(report) => (show(report, &view)),
        }
    })
}

fn show(report: &UsageReport, view: &View) -> Markup {
    let from = |path, before| {
        href(
            path,
            View {
                before,
                ..view.clone()
            },
        )
    };
    let cpu_due = |row: &UsageRow| row.due.map_or(0.0, |due| due.cpu);
    let most = report
        .rows
        .iter()
        .map(|row| row.seconds.cpu.max(cpu_due(row)))
        .fold(0.0, f64::max);
    let cells = |row: &UsageRow| html! { @for cell in row.cells() { td { (cell) } } };
    let first = match view.by {
        By::Group => "Group",
        By::User => "User",
        By::Job => "Job",
    };
    let headings: Vec<_> = [first].into_iter().chain(UsageRow::HEADINGS).collect();
    html! {
        .tiles { @for (hours, name) in report.total.seconds.hours().into_iter().zip(["CPU hours", "GPU hours", "GiB hours"]) {
            p.card { b { (show_hours(hours)) } (name) }
        } p.card { b { (report.total.tasks) } "tasks" } }
        .heading {
            p.lead { (show_instant(report.since as f64)) " to " (show_instant(report.until as f64)) ", by the manager's clock" }
            a.button href=(from("usage.csv", None)) { "Download CSV" }
        }
        (layout::table("Usage", "figures usage", &headings, html! {
            @for row in &report.rows {
                tr {
                    th scope="row" {
                        @match (&row.job, view.by) {
                            (Some(job), _) => a href={ "jobs/" (job.id) } { span.id { (job.id) } " " (printable(&shorten(&row.name, 40))) },
                            (_, By::User) => a href=(href("usage", View { by: By::Job, user: row.name.clone(), ..view.clone() })) { (printable(&row.name)) },
                            _ => a href=(href("usage", View { by: By::User, group: row.name.clone(), ..view.clone() })) { (row.name) },
                        }
                        .meter {
                            i style={ "width:" (percent(row.seconds.cpu, most)) } {}
                            @if row.due.is_some() { b style={ "left:" (percent(cpu_due(row), most)) } {} }
                        }
                    }
                    (cells(row))
                }
            }
            tr.total { th scope="row" { "Total" } (cells(&report.total)) }
        }))
        (pager(view.before.map(|_| from("usage", None)), report.next.map(|next| from("usage", Some(next)))))
        p.lead { "Hours are what tasks asked for while they ran, and Due is the quota over the same time. The bar is CPU hours, with a mark at what was due. Used is how much of what they asked for ended tasks took." }
    }
}

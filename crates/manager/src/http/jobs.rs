//! Submitting, listing and changing jobs.

use std::sync::Arc;
use weir_engine::commands::{AbandonLines, CheckSubmission, StoreLines, Submit};
use weir_engine::queries::{LastRefusal, StatusOfJobs};
use weir_engine::{IdempotencyKey, NewJob, Once};
use weir_protocol::Run;
use weir_records::{Hold, ListId};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{AppendHeaders, IntoResponse};
use axum::{Extension, Json};
use futures_util::{TryFutureExt, stream};
use serde::Serialize;
use weir_protocol::limits::MAX_BODY_BYTES;
use weir_protocol::output::NEXT_HEADER;
use weir_protocol::units::seconds;
use weir_protocol::{
    Brief, Error, Job, JobFilter, JobId, Reason, ReasonCode, Submission, Submitted, TaskCounts,
    Whereabouts,
};

use super::access::{Caller, Who};
use super::extract::{Checked, Input, write_once};
use super::{Answer, App, Failure};
use crate::panics::{blocking, to_completion};
use crate::{Manager, intake};
use weir_store::{Detail, JobRow, Page};

/// Of a list of lines. A long one is stored over several turns, so that scheduling goes on.
const PARTS_IN_A_TURN: usize = 32;

/// Submit a job
///
/// It is on disk when the answer comes.
#[utoipa::path(
    post, path = "/v1/jobs", operation_id = "submit", tag = "jobs",
    request_body = Submission,
    responses((status = OK, description = "Done", body = Submitted)),
)]
pub async fn submit(
    State(manager): App,
    Extension(caller): Who,
    Input(job, key): Input<Submission, MAX_BODY_BYTES>,
) -> Answer<Submitted> {
    let config = manager.config();
    // Handing a small one to another thread would take longer than checking it.
    let is_quick = job.lines.is_none() && job.environment.len() + job.run.command.len() < 1000;
    let host_group = match job.within {
        Some(within) => Some(manager.readers.job(within.job).await?.1.group),
        None => None,
    };
    let check = move || intake::check(job, host_group, &caller.account, &config);
    let job = if is_quick {
        check()
    } else {
        blocking(check).await
    }?;
    let Some(list) = job.payload.lines else {
        return write_once(&manager, key, Submit(job)).await;
    };
    let submitting = async move {
        let submitted = submit_with_lines(&manager, job, list, key).await;
        // This does nothing to a list that a job now has.
        let _ = manager.engine.execute(AbandonLines(list)).await;
        if submitted.is_err() {
            manager.has_more_to_prune.notify_one();
        }
        submitted
    };
    Ok(Json(to_completion(submitting).await?))
}

async fn submit_with_lines(
    manager: &Manager,
    mut job: NewJob,
    list: ListId,
    key: Option<IdempotencyKey>,
) -> Result<Submitted, Error> {
    let check = CheckSubmission {
        spec: job.spec.clone(),
        bytes: job.bytes(),
        key: key.clone(),
    };
    if let Some(first_reply) = manager.engine.execute(check).await? {
        return Ok(first_reply);
    }
    while !job.lines.is_empty() {
        let lines = job
            .lines
            .drain(..job.lines.len().min(PARTS_IN_A_TURN))
            .collect();
        manager.engine.execute(StoreLines { list, lines }).await?;
    }
    manager
        .engine
        .execute(Once {
            key,
            command: Submit(job),
        })
        .await
}

/// List jobs, newest first
///
/// A page may be short. While there are more, `weir-next` says where they begin.
#[utoipa::path(
    get, path = "/v1/jobs", operation_id = "jobs", tag = "jobs",
    params(JobFilter),
    responses((status = OK, description = "Done", body = Vec<Job>,
        headers(("weir-next" = String, description = "The next page's `before`, as a query. The last has none.")))),
)]
pub async fn list(
    State(manager): App,
    Extension(caller): Who,
    Checked(Query(filter)): Checked<Query<JobFilter>>,
) -> Result<impl IntoResponse, Failure> {
    let locate = filter.whereabouts == Some(true);
    let _turn = manager.readers.turn_of(&caller.account.name).await;
    let Page { jobs, next, .. } = manager
        .readers
        .jobs(filter, Detail::Full, move |row| view(row, &caller))
        .await?;
    Ok(page(next, async move {
        with_reasons(&manager, jobs, locate).await
    }))
}

/// List jobs with less of each, which is quicker
#[utoipa::path(
    get, path = "/v1/jobs/brief", operation_id = "briefs", tag = "jobs",
    params(JobFilter),
    responses((status = OK, description = "Done", body = Vec<Brief>,
        headers(("weir-next" = String, description = "The next page's `before`, as a query. The last has none.")))),
)]
pub async fn list_briefly(
    State(manager): App,
    Extension(caller): Who,
    Checked(Query(filter)): Checked<Query<JobFilter>>,
) -> Result<impl IntoResponse, Failure> {
    let locate = filter.whereabouts == Some(true);
    let Page { jobs, next, .. } = stored_briefs(&manager, caller, filter).await?;
    Ok(page(next, async move {
        briefs_with_reasons(&manager, jobs, locate).await
    }))
}

pub async fn stored_briefs(
    manager: &Manager,
    caller: Arc<Caller>,
    filter: JobFilter,
) -> Result<Page<Brief>, Error> {
    let _turn = manager.readers.turn_of(&caller.account.name).await;
    manager
        .readers
        .jobs(filter, Detail::Brief, move |row| {
            Brief::from(view(row, &caller))
        })
        .await
}

pub async fn briefs_with_reasons(
    manager: &Manager,
    mut jobs: Vec<Brief>,
    locate: bool,
) -> Result<Vec<Brief>, Error> {
    let blanks = jobs
        .iter_mut()
        .map(|job| (job.id, job.state, &mut job.reason, &mut job.whereabouts));
    explain(manager, blanks.collect(), locate)
        .await
        .map(|()| jobs)
}

/// The head goes first, so that a client can ask for the next page while this one is completed.
fn page<T: Serialize>(
    next: Option<JobId>,
    jobs: impl Future<Output = Result<Vec<T>, Error>> + Send + 'static,
) -> impl IntoResponse {
    let body = jobs.map_ok(|jobs| serde_json::to_vec(&jobs).expect("its keys are text"));
    let next = AppendHeaders(next.map(|id| (NEXT_HEADER, format!("before={id}"))));
    (
        next,
        [(CONTENT_TYPE, "application/json")],
        Body::from_stream(stream::once(body)),
    )
}

/// Show a job
#[utoipa::path(
    get, path = "/v1/jobs/{id}", operation_id = "job", tag = "jobs",
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Job)),
)]
pub async fn show(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<JobId>>,
) -> Answer<Job> {
    let row = manager.readers.job(id).await?;
    let may_read = caller.may_read(&row.1);
    let mut job = with_reasons(&manager, vec![view(row, &caller)], false)
        .await?
        .remove(0);
    if may_read {
        add_last_refusal(&manager, id, &mut job.reason).await?;
    }
    Ok(Json(job))
}

/// Tells the owner of a job that waits for another node what was wrong on the last.
pub async fn add_last_refusal(
    manager: &Manager,
    id: JobId,
    reason: &mut Option<Reason>,
) -> Result<(), Error> {
    let Some(reason) = reason
        .as_mut()
        .filter(|reason| reason.code == ReasonCode::OtherNode)
    else {
        return Ok(());
    };
    let refusal = manager.engine.execute(LastRefusal(id)).await?;
    reason
        .message
        .extend(refusal.map(|refusal| format!(" ({refusal})")));
    Ok(())
}

async fn with_reasons(
    manager: &Manager,
    mut jobs: Vec<Job>,
    locate: bool,
) -> Result<Vec<Job>, Error> {
    explain(
        manager,
        jobs.iter_mut()
            .map(|job| (job.id, job.state, &mut job.reason, &mut job.whereabouts))
            .collect(),
        locate,
    )
    .await?;
    Ok(jobs)
}

type Blanks<'a> = (
    JobId,
    weir_protocol::State,
    &'a mut Option<Reason>,
    &'a mut Option<Box<Whereabouts>>,
);

/// Adds to stored jobs why they wait, and with `locate` where their tasks are, which only the engine knows.
async fn explain(manager: &Manager, mut jobs: Vec<Blanks<'_>>, locate: bool) -> Result<(), Error> {
    jobs.retain(|(_, state, ..)| !state.has_ended());
    if jobs.is_empty() {
        return Ok(());
    }
    let ids: Vec<_> = jobs.iter().map(|&(id, ..)| id).collect();
    let statuses = manager
        .engine
        .execute(StatusOfJobs {
            ids,
            with_whereabouts: locate,
        })
        .await?;
    for ((.., reason, whereabouts), status) in jobs.into_iter().zip(statuses) {
        *reason = status.reason.or(reason.take());
        *whereabouts = status.whereabouts;
    }
    Ok(())
}

/// A command line may have secrets in it, so others see only the job's name.
pub fn view((id, mut spec, progress): JobRow, caller: &Caller) -> Job {
    if let Some(wrapped) = spec.wraps.take() {
        spec.run.command = wrapped.command;
        spec.run.folder = wrapped.folder;
        spec.run.output = wrapped.output;
    }
    if !caller.may_read(&spec) {
        spec.run = Run {
            time_limit: spec.run.time_limit,
            ..Run::default()
        };
        spec.memo.clear();
    }
    let (opened, reason) = (spec.kind.is_opened(), caller.censor(&spec, progress.reason));
    let total = if opened {
        progress.next
    } else {
        spec.task_count()
    };
    let [total, running, succeeded, failed, cancelled] = [
        total,
        progress.running,
        progress.succeeded,
        progress.failed,
        progress.cancelled,
    ]
    .map(u64::from);
    let waiting = total.saturating_sub(running + succeeded + failed + cancelled);
    Job {
        id,
        name: spec.name,
        group: spec.group,
        user: spec.user,
        state: progress.state,
        exit_code: progress.exit_code.filter(|_| progress.state.has_ended()),
        reason,
        tasks: TaskCounts {
            total,
            waiting,
            running,
            succeeded,
            failed,
            cancelled,
        },
        command: spec.run.command,
        folder: spec.run.folder,
        resources: spec.resources,
        labels: spec.labels,
        time_limit: spec.run.time_limit,
        array: spec.array.filter(|_| !spec.kind.is_gang()),
        gang: spec.kind.is_gang().then_some(total as u32),
        preemptible: spec.preemptible,
        after: spec.after,
        priority: spec.priority,
        retries: spec.retries,
        output: spec.run.output,
        held: progress.hold.is_some(),
        held_by_admin: progress.hold == Some(Hold::ByAdmin),
        job_manager: spec.job_manager,
        opened,
        parent: spec.kind.parent(),
        usage: progress.usage,
        submitted_at: seconds(spec.submitted_at),
        started_at: progress.started_at.map(seconds),
        ended_at: progress.ended_at.map(seconds),
        gate: spec.gate.map(|gate| *gate),
        within: spec.kind.within(),
        numbered: spec.numbered,
        tags: spec.tags,
        memo: spec.memo,
        whereabouts: None,
    }
}

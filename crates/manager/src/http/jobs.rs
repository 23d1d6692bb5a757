//! Submitting, listing and changing jobs.

use std::sync::Arc;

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
use crate::cluster::Cluster;
use crate::intake::NewJob;
use crate::replies::Key;
use crate::store::{BriefFacts, Facts, JobRow, ListId, Page, Record, Store};
use crate::{Manager, blocking, intake, stopping};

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
    let Some(list) = job.work.lines else {
        return write_once(&manager, key, |cluster, store| cluster.submit(job, store)).await;
    };
    // A task of its own, so that a client that gives up leaves no lines behind.
    let submitting = tokio::spawn(async move {
        let answer = submit_with_lines(&manager, job, list, key).await;
        // This does nothing to a list that a job now has.
        manager
            .engine
            .tell(move |cluster| cluster.record(Record::LinesAbandoned(list)))
            .await;
        if answer.is_err() {
            let _ = manager.engine.after_commit(|_| ()).await;
            manager.has_more_to_prune.notify_one();
        }
        answer
    });
    submitting.await.map_err(|_| stopping())?
}

async fn submit_with_lines(
    manager: &Manager,
    job: NewJob,
    list: ListId,
    key: Option<Key>,
) -> Answer<Submitted> {
    let admit = move |cluster: &mut Cluster, store: &Store| {
        let first_answer = cluster.first_answer(key.as_ref(), store)?;
        if first_answer.is_none() {
            cluster.check_limits(&job, store)?;
        }
        Ok((first_answer, job, key))
    };
    let (first_answer, mut job, key) = manager.engine.call(admit).await?;
    if let Some(submitted) = first_answer {
        return Ok(Json(submitted));
    }
    while !job.lines.is_empty() {
        let parts: Vec<_> = job
            .lines
            .drain(..job.lines.len().min(PARTS_IN_A_TURN))
            .collect();
        let record_parts = move |cluster: &mut Cluster, _: &Store| {
            parts
                .into_iter()
                .for_each(|part| cluster.record(Record::Lines(list, part)));
            Ok(())
        };
        manager.engine.call(record_parts).await?;
    }
    write_once(manager, key, |cluster, store| cluster.submit(job, store)).await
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
        .jobs::<Facts, _>(filter, move |row| view(row, &caller))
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
        .jobs::<BriefFacts, _>(filter, move |row| Brief::from(view(row, &caller)))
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
    let refusal = manager
        .engine
        .call(move |cluster, _| Ok(cluster.batch.last_refusal(id)))
        .await?;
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
    let reasons = manager.engine.call(move |cluster, _| {
        let mut absences = cluster.broker.absences();
        let look_up = |id| {
            let whereabouts = locate
                .then(|| cluster.batch.whereabouts(id, &cluster.broker))
                .flatten();
            (
                cluster.why(id).or_else(|| absences.remove(&id)),
                whereabouts.map(Box::new),
            )
        };
        Ok(ids.into_iter().map(look_up).collect::<Vec<_>>())
    });
    for ((.., stored, place), (reason, whereabouts)) in jobs.into_iter().zip(reasons.await?) {
        (*stored, *place) = (reason.or(stored.take()), whereabouts);
    }
    Ok(())
}

/// A command line may have secrets in it, so others see only the job's name.
pub fn view((id, mut facts, progress): JobRow, caller: &Caller) -> Job {
    if let Some(wrapped) = facts.wraps.take() {
        facts.command = wrapped.command;
        facts.folder = wrapped.folder;
        facts.output = wrapped.output;
    }
    if !caller.may_read(&facts) {
        (facts.command, facts.folder, facts.output, facts.memo) = Default::default();
    }
    let (opened, reason) = (facts.is_opened(), caller.censor(&facts, progress.reason));
    let total = if opened {
        progress.next
    } else {
        facts.task_count()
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
        name: facts.name,
        group: facts.group,
        user: facts.user,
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
        command: facts.command,
        folder: facts.folder,
        resources: facts.resources,
        labels: facts.labels,
        time_limit: facts.time_limit.map(seconds),
        array: facts.array.filter(|_| !facts.gang),
        gang: facts.gang.then_some(total as u32),
        preemptible: facts.preemptible,
        after: facts.after,
        priority: facts.priority,
        retries: facts.retries,
        output: facts.output,
        held: progress.held,
        held_by_admin: progress.held_by_admin,
        job_manager: facts.job_manager,
        opened,
        parent: facts.parent,
        usage: progress.usage,
        submitted_at: seconds(facts.submitted_at),
        started_at: progress.started_at.map(seconds),
        ended_at: progress.ended_at.map(seconds),
        gate: facts.gate.map(|gate| *gate),
        within: facts.within,
        numbered: facts.numbered,
        tags: facts.tags,
        memo: facts.memo,
        whereabouts: None,
    }
}

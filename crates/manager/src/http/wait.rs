//! Requests that stay open until jobs end.

mod reported;

use std::sync::Arc;
use std::time::Duration;
use weir_engine::commands::{Attach, Detach};
use weir_engine::queries::{Survey, SurveyJobs};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{TryFutureExt, stream};
use tokio::time::Instant;
use weir_client::{AttachQuery, WaitQuery};
use weir_protocol::units::{self, duration_from_seconds};
use weir_protocol::{Error, Job, JobId, Selection, WaitFor, Waited};

use super::access::Who;
use super::extract::{Checked, Input};
use super::jobs::view;
use super::{Answer, App, Failure};
use crate::Manager;
use weir_records::TaskId;

/// How long a request waits for news of its job before it looks again. The news is reliable, so this can be long.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// Wait for jobs to end
#[utoipa::path(
    post, path = "/v1/jobs/wait", operation_id = "wait", tag = "jobs",
    params(WaitQuery),
    request_body = WaitFor,
    responses((status = OK, description = "Done", body = Waited)),
)]
pub async fn wait(
    State(manager): App,
    Extension(caller): Who,
    Checked(Query(WaitQuery { began_ago })): Checked<Query<WaitQuery>>,
    Input(
        WaitFor {
            jobs,
            timeout,
            show,
        },
        _,
    ): Input<WaitFor>,
) -> Answer<Waited> {
    let began = began_ago
        .map(duration_from_seconds)
        .transpose()?
        .map(|ago| units::now().saturating_sub(ago));
    caller.check_selection(&manager, &jobs).await?;
    let timeout = timeout
        .map(duration_from_seconds)
        .transpose()?
        .map(Duration::from_micros);
    let mut waited = until_ended(
        &manager,
        jobs.clone(),
        &caller.account.name,
        timeout.map(|timeout| Instant::now() + timeout),
    )
    .await?;
    if waited.unfinished_jobs == 0 {
        let user = &caller.account.name;
        let unreported = match began {
            Some(began) if jobs.all => Some(reported::unreported(&manager, user, began).await?),
            _ => None,
        };
        let judged = match &unreported {
            Some(failures) => Selection::of(failures.iter().map(|failure| failure.job).collect()),
            None => jobs.clone(),
        };
        let verdict = manager
            .readers
            .verdict(judged, user.clone(), show && !jobs.all)
            .await?;
        if let Some(id) = verdict.gone.filter(|_| !jobs.all) {
            return Err(weir_records::unknown_job(id).into());
        }
        if began.is_some() {
            let shown = || verdict.examples.iter().map(reported::Failure::of).collect();
            reported::note(&manager, user, unreported.unwrap_or_else(shown), jobs.all).await;
        }
        waited.unsuccessful = verdict.unsuccessful;
        [waited.examples, waited.jobs] = [verdict.examples, verdict.jobs]
            .map(|rows| rows.into_iter().map(|row| view(row, &caller)).collect());
    }
    Ok(Json(waited))
}

/// Returns what is left to do when the jobs have ended or the deadline has passed.
pub async fn until_ended(
    manager: &Manager,
    jobs: Selection,
    user: &str,
    deadline: Option<Instant>,
) -> Result<Waited, Error> {
    loop {
        let query = SurveyJobs {
            jobs: jobs.clone(),
            user: user.into(),
        };
        // The newest tends to end last, so watching it takes the fewest surveys.
        let newest_in = |survey: &Survey| survey.newest_unfinished;
        let (Survey { left, .. }, newest) =
            manager.engine.execute_and_watch(query, newest_in).await?;
        // A user's jobs may be joined by others meanwhile.
        let is_last = jobs.owner(user).is_none() && left.unfinished_jobs == 1;
        let Some(mut newest) = newest.filter(|_| deadline.is_none_or(|at| Instant::now() < at))
        else {
            return Ok(left);
        };
        let ended = async { newest.wait_for(|&ended| ended).await.is_ok() };
        let ended = match deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, ended)
                .await
                .unwrap_or(false),
            None => ended.await,
        };
        if ended && is_last {
            return Ok(Waited::default());
        }
    }
}

/// Keep an attached job alive, and get it when it has ended
#[utoipa::path(
    post, path = "/v1/jobs/{id}/attach", operation_id = "attach", tag = "jobs",
    params(("id" = u64, Path, minimum = 1), AttachQuery),
    responses((status = OK, description = "Done", body = Job)),
)]
pub async fn attach(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<JobId>>,
    Checked(Query(wanted)): Checked<Query<AttachQuery>>,
) -> Result<Response, Failure> {
    let client = Attached::new(manager.clone(), id).await;
    let is_running = wanted.announce_start && until_started(&manager, id).await?;
    let job = async move {
        let _client = client;
        until_ended(&manager, Selection::of(vec![id]), "", None).await?;
        Ok::<_, Error>(view(manager.readers.job(id).await?, &caller))
    };
    if !is_running {
        return Ok(Json(job.await?).into_response());
    }
    let body = job.map_ok(|job| serde_json::to_vec(&job).expect("its keys are text"));
    Ok((
        [(CONTENT_TYPE, "application/json")],
        Body::from_stream(stream::once(body)),
    )
        .into_response())
}

/// Returns when the job's first task has started, or with false when the job has ended.
async fn until_started(manager: &Manager, id: JobId) -> Result<bool, Error> {
    let first_attempt = TaskId {
        position: 0,
        attempt: 1,
    };
    while let Some((live, mut watch)) = manager.engine.live_tasks(id, 0..=0).await? {
        if !live.running.is_empty() || live.frontier != Some(first_attempt) {
            return Ok(true);
        }
        let _ = tokio::time::timeout(LOOK_AGAIN, watch.changed()).await;
    }
    Ok(false)
}

/// Counts as a client of the job until it is dropped, as it is when the connection closes.
struct Attached(Arc<Manager>, JobId);

impl Attached {
    async fn new(manager: Arc<Manager>, id: JobId) -> Self {
        manager.engine.tell(Attach(id)).await;
        Self(manager, id)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let (manager, id) = (self.0.clone(), self.1);
        tokio::spawn(async move { manager.engine.tell(Detach(id)).await });
    }
}

//! Requests that stay open until jobs end.

mod reported;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{TryFutureExt, stream};
use tokio::time::Instant;
use weir_client::{AttachQuery, WaitQuery};
use weir_engine::commands::{Attach, Detach};
use weir_engine::queries::{Survey, SurveyJobs};
use weir_protocol::units::{self, Micros, duration_from_seconds};
use weir_protocol::{Error, Job, JobId, Selection, WaitFor, Waited};
use weir_records::TaskId;

use super::App;
use super::caller::{Authenticated, Caller};
use super::error::{ApiError, JsonResult};
use super::extract::{Checked, JsonBody};
use super::job_views::view;
use crate::Manager;

/// How long a request waits for a change to its job before it looks again. The engine tells of
/// every change, so this can be long.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Wait for jobs to end
#[utoipa::path(
    post, path = "/v1/jobs/wait", operation_id = "wait", tag = "jobs",
    params(WaitQuery),
    request_body = WaitFor,
    responses((status = OK, description = "Done", body = Waited)),
)]
pub async fn wait(
    State(manager): App,
    Extension(caller): Authenticated,
    Checked(Query(query)): Checked<Query<WaitQuery>>,
    JsonBody(wanted, _): JsonBody<WaitFor>,
) -> JsonResult<Waited> {
    let began_ago = query.began_ago.map(duration_from_seconds).transpose()?;
    let began = began_ago.map(|ago| units::now().saturating_sub(ago));
    caller.check_selection(&manager, &wanted.jobs).await?;
    let timeout = wanted.timeout.map(duration_from_seconds).transpose()?;
    let deadline = timeout.map(|timeout| Instant::now() + Duration::from_micros(timeout));
    let user = &caller.account.name;
    let mut waited = until_ended(&manager, wanted.jobs.clone(), user, deadline).await?;
    if waited.unfinished_jobs == 0 {
        add_verdict(&manager, &caller, &wanted, began, &mut waited).await?;
    }
    Ok(Json(waited))
}

/// Adds how the jobs ended. A client that says when its wait `began` has the failures noted as
/// [`reported`].
async fn add_verdict(
    manager: &Manager,
    caller: &Caller,
    wanted: &WaitFor,
    began: Option<Micros>,
    waited: &mut Waited,
) -> Result<(), Error> {
    let user = &caller.account.name;
    let is_for_all = wanted.jobs.all;
    let unreported = match began {
        Some(began) if is_for_all => Some(reported::unreported(manager, user, began).await?),
        _ => None,
    };
    let judged = match &unreported {
        Some(failures) => Selection::of(failures.iter().map(|failure| failure.job).collect()),
        None => wanted.jobs.clone(),
    };
    let show = wanted.show && !is_for_all;
    let verdict = manager.readers.verdict(judged, user.clone(), show).await?;
    if !is_for_all && let Some(id) = verdict.gone {
        return Err(weir_records::unknown_job(id));
    }
    if began.is_some() {
        let shown = || verdict.examples.iter().map(reported::Failure::of).collect();
        reported::note(manager, user, unreported.unwrap_or_else(shown), is_for_all).await;
    }
    let views = |rows: Vec<_>| rows.into_iter().map(|row| view(row, caller)).collect();
    waited.unsuccessful = verdict.unsuccessful;
    waited.examples = views(verdict.examples);
    waited.jobs = views(verdict.jobs);
    Ok(())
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
    Extension(caller): Authenticated,
    Checked(Path(id)): Checked<Path<JobId>>,
    Checked(Query(wanted)): Checked<Query<AttachQuery>>,
) -> Result<Response, ApiError> {
    let client = Attached::new(manager.clone(), id).await;
    let mut is_running = false;
    if wanted.announce_start {
        is_running = until_started(&manager, id).await?;
    }
    let job = async move {
        let _client = client;
        until_ended(&manager, Selection::of(vec![id]), "", None).await?;
        Ok::<_, Error>(view(manager.readers.job(id).await?, &caller))
    };
    if !is_running {
        return Ok(Json(job.await?).into_response());
    }
    // The head of the response announces the start, and its body follows when the job ends.
    let json = job.map_ok(|job| serde_json::to_vec(&job).expect("its keys are text"));
    let body = Body::from_stream(stream::once(json));
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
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
        let _ = tokio::time::timeout(POLL_INTERVAL, watch.changed()).await;
    }
    Ok(false)
}

/// Counts as a client of the job until it is dropped, as it is when the connection closes.
struct Attached {
    manager: Arc<Manager>,
    id: JobId,
}

impl Attached {
    async fn new(manager: Arc<Manager>, id: JobId) -> Self {
        manager.engine.tell(Attach(id)).await;
        Self { manager, id }
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let manager = self.manager.clone();
        let id = self.id;
        tokio::spawn(async move { manager.engine.tell(Detach(id)).await });
    }
}

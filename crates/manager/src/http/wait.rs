//! Requests that stay open until jobs end.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use tokio::time::Instant;
use weir_api::units::duration_from_seconds;
use weir_api::{Error, Job, JobId, Selection, WaitFor, Waited};

use super::access::Who;
use super::extract::{Checked, Input, Stream};
use super::jobs::view;
use super::{Answer, App};
use crate::Manager;

/// Wait for jobs to end
#[utoipa::path(
    post, path = "/v1/jobs/wait", operation_id = "wait", tag = "jobs",
    request_body = WaitFor,
    responses((status = OK, description = "Done", body = Waited)),
)]
pub async fn wait(
    State(manager): App,
    _stream: Stream,
    Extension(caller): Who,
    Input(WaitFor { jobs, timeout, show }, _): Input<WaitFor>,
) -> Answer<Waited> {
    caller.check_selection(&manager, &jobs).await?;
    let timeout = timeout.map(duration_from_seconds).transpose()?.map(Duration::from_micros);
    let mut waited = until_ended(
        &manager,
        jobs.clone(),
        &caller.account.name,
        timeout.map(|timeout| Instant::now() + timeout),
    )
    .await?;
    if waited.unfinished_jobs == 0 {
        let verdict = manager.readers.verdict(jobs, caller.account.name.clone(), show).await?;
        if let Some(id) = verdict.gone {
            return Err(crate::unknown_job(id).into());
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
    let jobs = Arc::new(jobs);
    loop {
        let (jobs, user) = (jobs.clone(), user.to_owned());
        let survey = manager.engine.call(move |cluster, _| {
            jobs.ids.iter().try_for_each(|&id| cluster.check_job(id))?;
            let unfinished = cluster.unfinished(&jobs, &user);
            // The newest tends to end last, so watching it takes the fewest surveys.
            let newest = unfinished.last().and_then(|&id| cluster.watch(id));
            Ok((cluster.work_left(&unfinished), newest, !jobs.all && unfinished.len() == 1))
        });
        let (left, newest, is_last) = survey.await?;
        let Some(mut newest) = newest.filter(|_| deadline.is_none_or(|at| Instant::now() < at)) else {
            return Ok(left);
        };
        let ended = async { newest.wait_for(|&ended| ended).await.is_ok() };
        let ended = match deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, ended).await.unwrap_or(false),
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
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Job)),
)]
pub async fn attach(
    State(manager): App,
    _stream: Stream,
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<JobId>>,
) -> Answer<Job> {
    let _client = Attached::new(manager.clone(), id).await;
    until_ended(&manager, Selection::of(vec![id]), "", None).await?;
    Ok(Json(view(manager.readers.job(id).await?, &caller)))
}

/// Counts as a client of the job until it is dropped, as it is when the connection closes.
struct Attached(Arc<Manager>, JobId);

impl Attached {
    async fn new(manager: Arc<Manager>, id: JobId) -> Self {
        shift(&manager, id, 1).await;
        Self(manager, id)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let (manager, id) = (self.0.clone(), self.1);
        tokio::spawn(async move { shift(&manager, id, -1).await });
    }
}

async fn shift(manager: &Manager, id: JobId, change: i32) {
    manager.engine.tell(move |cluster| cluster.batch.attachments.shift(id, change, cluster.broker.now)).await;
}

//! The calls of an outside job manager.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_protocol::grants::*;
use weir_protocol::limits::MAX_BATCH;
use weir_protocol::text::shorten;
use weir_protocol::{Action, Code, Error, JobId, Reason, ReasonCode};

use super::access::{Who, beyond};
use super::extract::{Checked, Input, write_once};
use super::{Answer, App};
use crate::cluster::Cluster;
use crate::intake::{check_count, check_launches, check_opening, check_request};
use crate::outside::has_ended;
use crate::replies::Key;
use crate::store::{Progress, Store};
use crate::{Manager, blocking};

type Id = Checked<Path<JobId>>;
const MAX_FAILURE_CHARS: usize = 2000;

/// The progress of a job that the engine does not have as an open one, if it once was.
pub fn ended_job(cluster: &Cluster, store: &Store, id: JobId) -> Result<Progress, Error> {
    cluster.check_job(id)?;
    let progress = cluster
        .outline(id)
        .is_none()
        .then(|| store.progress(id))
        .transpose()?;
    progress
        .filter(|progress| progress.dialogue.ending.is_some())
        .ok_or_else(|| {
            let message = format!("job {id} was submitted with a command, so Weir manages it");
            Error::new(
                Code::Conflict,
                message,
                "open a job of your own with POST /v1/jobs/open",
            )
        })
}

/// Acts on an open job. `if_ended` is the answer if the job has ended or is stopping.
async fn manage<T: Serialize + DeserializeOwned + Send + 'static>(
    manager: &Manager,
    (id, key): (JobId, Option<Key>),
    if_ended: Result<T, Error>,
    write: impl FnOnce(&mut Cluster, &Store) -> Result<T, Error> + Send + 'static,
) -> Answer<T> {
    let write = move |cluster: &mut Cluster, store: &Store| match cluster
        .outside
        .hear_from_manager(id, cluster.broker.now)
    {
        Some(true) => write(cluster, store),
        Some(false) => if_ended,
        None => ended_job(cluster, store, id).and(if_ended),
    };
    write_once(manager, key, write).await
}

/// Open a job, or adopt one
#[utoipa::path(
    post, path = "/v1/jobs/open", operation_id = "open_job", tag = "job managers",
    request_body = Opening,
    responses((status = OK, description = "Done", body = Opened)),
)]
pub async fn open(
    State(manager): App,
    Extension(caller): Who,
    Input(mut opening, key): Input<Opening>,
) -> Answer<Opened> {
    let task = match (caller.task, opening.task_token.take()) {
        // One from another cluster says only that the caller is no task of this one.
        (None, Some(token)) => {
            manager
                .engine
                .call(move |cluster, _| Ok(cluster.broker.task_with(&token)))
                .await?
        }
        (task, _) => task,
    };
    let parent = match task {
        Some((job, _)) => Some(manager.readers.job(job).await?)
            .filter(|(_, facts, _)| facts.user == caller.account.name),
        None => None,
    };
    if let (Some((own, _)), Some((_, facts, _)), Some(group)) =
        (caller.task, &parent, &opening.group)
        && *group != facts.group
    {
        return Err(beyond(own).into());
    }
    let (task, config, adopt) = (
        task.filter(|_| parent.is_some()),
        manager.config(),
        opening.adopt,
    );
    let job = blocking(move || check_opening(opening, parent, &caller.account, &config)).await?;
    write_once(&manager, key, move |cluster, store| {
        cluster.open(job, adopt, task.map(|(_, grant)| grant), store)
    })
    .await
}

/// Make, raise or lower a request
///
/// Its grants come as events. Its shape cannot change while it holds any.
#[utoipa::path(
    put, path = "/v1/jobs/{id}/requests/{name}", operation_id = "request", tag = "job managers",
    params(("id" = u64, Path, minimum = 1), ("name" = String, Path)),
    request_body = Request,
    responses((status = OK, description = "Done", body = Requested)),
)]
pub async fn request(
    State(manager): App,
    Checked(Path((id, name))): Checked<Path<(JobId, String)>>,
    Input(request, key): Input<Request>,
) -> Answer<Requested> {
    let row = check_request(name, request, &manager.config())?;
    manage(
        &manager,
        (id, key),
        Err(has_ended(id)),
        move |cluster, _| cluster.outside.request(id, row, &mut cluster.broker),
    )
    .await
}

/// List a job's requests, grants and tasks
#[utoipa::path(
    get, path = "/v1/jobs/{id}/grants", operation_id = "holdings", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Holdings)),
)]
pub async fn holdings(State(manager): App, Checked(Path(id)): Id) -> Answer<Holdings> {
    let holdings = manager.engine.call(move |cluster, store| {
        match cluster.outside.holdings(id, &cluster.broker) {
            Some(holdings) => Ok(holdings),
            None => Ok(Holdings {
                cursor: ended_job(cluster, store, id)?.dialogue.events,
                ..Holdings::default()
            }),
        }
    });
    Ok(Json(holdings.await?))
}

/// Launch tasks into the job's grants
///
/// A grant runs its tasks one after another.
#[utoipa::path(
    post, path = "/v1/jobs/{id}/launch", operation_id = "launch", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    request_body = Launches,
    responses((status = OK, description = "Done", body = Launched)),
)]
pub async fn launch(
    State(manager): App,
    Checked(Path(id)): Id,
    Input(Launches { tasks }, key): Input<Launches>,
) -> Answer<Launched> {
    let tasks = check_launches(tasks)?;
    manage(
        &manager,
        (id, key),
        Err(has_ended(id)),
        move |cluster, store| {
            cluster
                .outline(id)
                .iter()
                .try_for_each(|job| cluster.storage.check(job.user, 0))?;
            cluster
                .outside
                .launch(id, tasks, &mut cluster.broker, store)
                .map(|tasks| Launched { tasks })
        },
    )
    .await
}

/// Stop tasks, and keep their grants
#[utoipa::path(
    post, path = "/v1/jobs/{id}/stop", operation_id = "stop_tasks", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    request_body = StopTasks,
    responses((status = OK, description = "Done", body = Done)),
)]
pub async fn stop(
    State(manager): App,
    Checked(Path(id)): Id,
    Input(stop, key): Input<StopTasks>,
) -> Answer<Done> {
    check_count(stop.tasks.len(), "tasks in one call", MAX_BATCH)?;
    manage(&manager, (id, key), Ok(Done {}), move |cluster, _| {
        cluster
            .outside
            .stop(id, &stop, &mut cluster.broker)
            .map(|()| Done {})
    })
    .await
}

/// Return grants
///
/// Each lowers its request's count by one, unless it was recalled or the count is already lower.
#[utoipa::path(
    post, path = "/v1/jobs/{id}/return", operation_id = "return_grants", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    request_body = Return,
    responses((status = OK, description = "Done", body = Done)),
)]
pub async fn give_back(
    State(manager): App,
    Checked(Path(id)): Id,
    Input(returned, key): Input<Return>,
) -> Answer<Done> {
    check_count(returned.grants.len(), "grants in one call", MAX_BATCH)?;
    manage(&manager, (id, key), Ok(Done {}), move |cluster, _| {
        cluster
            .outside
            .give_back(id, &returned, &mut cluster.broker)
            .map(|()| Done {})
    })
    .await
}

/// Answer a recall with the grants that the job would rather give up
#[utoipa::path(
    post, path = "/v1/jobs/{id}/recall", operation_id = "answer_recall", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    request_body = RecallAnswer,
    responses((status = OK, description = "Done", body = Done)),
)]
pub async fn answer_recall(
    State(manager): App,
    Checked(Path(id)): Id,
    Input(answer, key): Input<RecallAnswer>,
) -> Answer<Done> {
    check_count(
        answer.keep.len().max(answer.give_up.len()),
        "grants in one call",
        MAX_BATCH,
    )?;
    manage(
        &manager,
        (id, key),
        Err(has_ended(id)),
        move |cluster, _| {
            cluster
                .outside
                .answer_recall(id, &answer, &mut cluster.broker)
                .map(|()| Done {})
        },
    )
    .await
}

/// Renew the job's lease
///
/// Every other write of a job manager, and reading its events, does so too.
#[utoipa::path(
    post, path = "/v1/jobs/{id}/renew", operation_id = "renew", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Done)),
)]
pub async fn renew(State(manager): App, Checked(Path(id)): Id) -> Answer<Done> {
    manage(&manager, (id, None), Err(has_ended(id)), |_, _| Ok(Done {})).await
}

/// End the job
///
/// Its tasks are stopped and its grants returned. It ends when they have gone.
#[utoipa::path(
    post, path = "/v1/jobs/{id}/close", operation_id = "close_job", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    request_body = Closing,
    responses((status = OK, description = "Done", body = Done)),
)]
pub async fn close(
    State(manager): App,
    Checked(Path(id)): Id,
    Input(Closing { failure }, key): Input<Closing>,
) -> Answer<Done> {
    let reason = failure
        .map(|failure| Reason::new(ReasonCode::JobManager, shorten(&failure, MAX_FAILURE_CHARS)));
    let state = if reason.is_some() {
        weir_protocol::State::Failed
    } else {
        weir_protocol::State::Succeeded
    };
    manage(&manager, (id, key), Ok(Done {}), move |cluster, _| {
        cluster
            .outside
            .close(id, state, reason, Action::Cancel, &mut cluster.broker);
        Ok(Done {})
    })
    .await
}

/// Make a certificate by which the job's own processes know each other
#[utoipa::path(
    post, path = "/v1/jobs/{id}/identity", operation_id = "identity", tag = "job managers",
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Identity)),
)]
pub async fn identity(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(id)): Id,
) -> Answer<Identity> {
    let pem =
        blocking(move || crate::network::new_identity(vec![format!("job-{id}.invalid")])).await?;
    Ok(Json(Identity {
        pem,
        hosts: manager.hosts_of(caller.address),
    }))
}

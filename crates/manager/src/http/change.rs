//! Holding, releasing and stopping jobs, or some of their tasks.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use weir_engine::commands::{ChangeJobs, ChangeProgress, ChangeTasks};
use weir_protocol::limits::MAX_NAMED_TASKS;
use weir_protocol::{Array, Change, Changed, JobId, TaskChange, TasksChanged};

use super::App;
use super::caller::Authenticated;
use super::error::JsonResult;
use super::extract::{Checked, JsonBody, write_once};
use crate::intake::check_count;
use crate::panics::to_completion;

/// Hold, release or cancel jobs
#[utoipa::path(
    post, path = "/v1/jobs/change", operation_id = "change", tag = "jobs",
    request_body = Change,
    responses((status = OK, description = "Done", body = Changed)),
)]
pub async fn change(
    State(manager): App,
    Extension(caller): Authenticated,
    JsonBody(change, key): JsonBody<Change>,
) -> JsonResult<Changed> {
    caller.check_selection(&manager, &change.jobs).await?;
    let command = ChangeJobs {
        actor: caller.actor(),
        change,
        key,
    };
    let changing = async move {
        let mut progress = manager.engine.execute(command).await?;
        loop {
            match progress {
                ChangeProgress::Done(changed) => return Ok(changed),
                ChangeProgress::More(rest) => progress = manager.engine.execute(rest).await?,
            }
        }
    };
    Ok(Json(to_completion(changing).await?))
}

/// Cancel, requeue or signal some of a job's tasks
#[utoipa::path(
    post, path = "/v1/jobs/{id}/tasks/change", operation_id = "change_tasks", tag = "jobs",
    params(("id" = u64, Path, minimum = 1)),
    request_body = TaskChange,
    responses((status = OK, description = "Done", body = TasksChanged)),
)]
pub async fn change_tasks(
    State(manager): App,
    Extension(caller): Authenticated,
    Checked(Path(id)): Checked<Path<JobId>>,
    JsonBody(change, key): JsonBody<TaskChange>,
) -> JsonResult<TasksChanged> {
    let named = change.tasks.as_ref().map_or(0, Array::count);
    check_count(named as usize, "tasks in one change", MAX_NAMED_TASKS)?;
    let command = ChangeTasks {
        actor: caller.actor(),
        job: id,
        change,
    };
    write_once(&manager, key, command).await
}

//! Why a job waits (R7).

mod explainer;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use weir_engine::queries::Diagnose;
use weir_protocol::{Error, JobId, ReasonCode, Why};

use super::App;
use super::caller::{Authenticated, Caller};
use super::error::JsonResult;
use super::extract::Checked;
use super::job_views::add_last_refusal;
use crate::Manager;

/// Explain why a job waits
#[utoipa::path(
    get, path = "/v1/jobs/{id}/why", operation_id = "why", tag = "jobs",
    params(("id" = u64, Path, minimum = 1)),
    responses((status = OK, description = "Done", body = Why)),
)]
pub async fn explain(
    State(manager): App,
    Extension(caller): Authenticated,
    Checked(Path(id)): Checked<Path<JobId>>,
) -> JsonResult<Why> {
    Ok(Json(explain_wait(&manager, &caller, id).await?))
}

pub async fn explain_wait(manager: &Manager, caller: &Caller, id: JobId) -> Result<Why, Error> {
    let (_, spec, progress) = manager.readers.job(id).await?;
    let diagnosis = manager.engine.execute(Diagnose(id)).await?;
    let mut why = Why {
        id,
        state: progress.state,
        reason: diagnosis.reason.or(caller.redact(&spec, progress.reason)),
        ..Why::default()
    };
    if caller.may_read(&spec) {
        add_last_refusal(manager, id, &mut why.reason).await?;
    }
    let code = why.reason.as_ref().map(|reason| reason.code);
    // The quotas are beside the point for a job that keeps off the nodes which have room.
    let avoids_nodes = code == Some(ReasonCode::OtherNode);
    match diagnosis.room_sought {
        Some(room) if !avoids_nodes => explainer::fill_in(&mut why, &room, &spec),
        _ => why.advice.extend(code.and_then(|code| remedy(code, id))),
    }
    // The advice names options of `weir submit`, which pods do not have.
    if manager.has_pods {
        why.advice.clear();
    }
    Ok(why)
}

/// What to do about a wait that is not for room.
fn remedy(code: ReasonCode, id: JobId) -> Option<String> {
    match code {
        ReasonCode::Held => Some(format!("let it go on with `weir release {id}`")),
        ReasonCode::HeldByAdmin => Some("ask an administrator to release it".into()),
        ReasonCode::StorageLimit => {
            Some("`weir purge` jobs that have ended, or ask an administrator for more room".into())
        }
        ReasonCode::OtherNode => Some(format!(
            "if the fault is the job's own, `weir cancel {id}`; \
             otherwise see `weir nodes`, and tell an administrator"
        )),
        ReasonCode::DependencyNever => Some(format!("cancel it with `weir cancel {id}`")),
        ReasonCode::Dependency => Some("ask `weir why` about the job that it runs after".into()),
        ReasonCode::AtOnce => Some("submit it with a higher --at-once".into()),
        _ => None,
    }
}

//! Deleting what is kept of jobs that have ended, ahead of its time (R10).

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use rustc_hash::FxHashSet;
use weir_engine::commands::{Audit, PurgeJobs, not_yours};
use weir_engine::queries::{JobsNamedByDependencies, SurveyJobs};
use weir_protocol::agent::ToAgent;
use weir_protocol::text::count;
use weir_protocol::{Error, JobId, Purge, Purged, Selection};
use weir_store::Purgeable;

use super::App;
use super::caller::{Authenticated, Caller};
use super::error::JsonResult;
use super::extract::JsonBody;
use crate::Manager;
use crate::panics::to_completion;

/// Delete the output and the records of jobs that have ended
#[utoipa::path(
    post, path = "/v1/jobs/purge", operation_id = "purge", tag = "jobs",
    description = "Their steps go with them. One that a waiting job depends on loses only its \
        output. What they used still counts for their users and groups. It is safe to repeat.",
    request_body = Purge,
    responses((status = OK, description = "Done", body = Purged)),
)]
pub async fn purge(
    State(manager): App,
    Extension(caller): Authenticated,
    JsonBody(Purge { jobs, output_only }, _): JsonBody<Purge>,
) -> JsonResult<Purged> {
    caller.check_selection(&manager, &jobs).await?;
    caller.actor().check_may_select(&jobs)?;
    let awaited = manager.engine.execute(JobsNamedByDependencies).await?;
    let purging = Purging {
        manager,
        caller,
        output_only,
        awaited,
    };
    Ok(Json(to_completion(purging.run(jobs)).await?))
}

struct Purging {
    manager: Arc<Manager>,
    caller: Arc<Caller>,
    output_only: bool,
    /// The jobs whose results others still wait on. They keep their records.
    awaited: FxHashSet<JobId>,
}

impl Purging {
    async fn run(self, jobs: Selection) -> Result<Purged, Error> {
        let purged = match jobs.owner(&self.caller.account.name) {
            Some(owner) => self.purge_all_of(owner).await?,
            None => self.purge_named(&jobs.ids).await?,
        };
        let engine = &self.manager.engine;
        engine.measure_storage().await?;
        let user = self.caller.account.name.clone();
        let survey = engine.execute(SurveyJobs { jobs, user }).await?;
        Ok(Purged {
            jobs: purged,
            unfinished: survey.left.unfinished_jobs,
        })
    }

    async fn purge_all_of(&self, owner: &str) -> Result<u64, Error> {
        let mut purged = 0;
        let mut after = 0;
        loop {
            let found = self
                .manager
                .readers
                .purgeable_of_user(owner.into(), after, self.output_only)
                .await?;
            let Some(&last) = found.jobs.last() else {
                break;
            };
            after = last;
            purged += found.jobs.len() as u64;
            self.delete(found).await?;
        }
        if purged > 0 && owner != self.caller.account.name {
            self.audit(vec![format!("{} of {owner}", count(purged, "job"))])
                .await?;
        }
        Ok(purged)
    }

    /// Refuses the whole if any job is not the caller's to purge.
    async fn purge_named(&self, ids: &[JobId]) -> Result<u64, Error> {
        let account = &self.caller.account;
        let mut of_others = Vec::new();
        for &id in ids {
            let (_, spec, progress) = self.manager.readers.job(id).await?;
            if spec.user == account.name {
                continue;
            }
            if !account.is_admin {
                return Err(not_yours(id, &spec.user));
            }
            if progress.state.has_ended() {
                of_others.push(format!("job {id} of {}", spec.user));
            }
        }
        let found = self.manager.readers.purgeable_among(ids.into()).await?;
        let purged = found.jobs.len() as u64;
        self.delete(found).await?;
        self.audit(of_others).await?;
        Ok(purged)
    }

    async fn delete(&self, found: Purgeable) -> Result<(), Error> {
        let (whole, output_only): (Vec<_>, Vec<_>) = found
            .jobs
            .into_iter()
            .partition(|job| !self.output_only && !self.awaited.contains(job));
        let engine = &self.manager.engine;
        engine.execute(PurgeJobs { whole, output_only }).await?;
        for (node, jobs) in found.by_node {
            self.manager.links.send(node, vec![ToAgent::Forget(jobs)]);
        }
        loop {
            engine.prune().await?;
            if !engine.is_purging().await? {
                return Ok(());
            }
        }
    }

    async fn audit(&self, subjects: Vec<String>) -> Result<(), Error> {
        let user = self.caller.account.name.clone();
        let verb = if self.output_only {
            "purged the output of"
        } else {
            "purged"
        };
        let actions = subjects
            .iter()
            .map(|subject| format!("{verb} {subject}"))
            .collect();
        self.manager
            .engine
            .execute(Audit { by: user, actions })
            .await
    }
}

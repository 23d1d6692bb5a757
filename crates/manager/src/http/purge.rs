//! Deleting what is kept of jobs that have ended, ahead of its time (R10).

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use rustc_hash::FxHashSet;
use weir_protocol::agent::ToAgent;
use weir_protocol::text::count;
use weir_protocol::{Error, JobId, Purge, Purged, Selection};

use super::access::{Caller, Who, not_yours};
use super::change::caller_may_select;
use super::extract::Input;
use super::{Answer, App};
use crate::store::{Purgeable, Record};
use crate::{Manager, stopping};

/// Delete the output and the records of jobs that have ended
///
/// Their steps go with them. One that a waiting job depends on loses only its output. What they used still counts for their users and groups. It is safe to repeat.
#[utoipa::path(
    post, path = "/v1/jobs/purge", operation_id = "purge", tag = "jobs",
    request_body = Purge,
    responses((status = OK, description = "Done", body = Purged)),
)]
pub async fn purge(
    State(manager): App,
    Extension(caller): Who,
    Input(Purge { jobs, output_only }, _): Input<Purge>,
) -> Answer<Purged> {
    caller.check_selection(&manager, &jobs).await?;
    caller_may_select(&caller, &jobs)?;
    let awaited = manager
        .engine
        .call(|cluster, _| Ok(cluster.batch.jobs_named_by_gates()))
        .await?;
    // A task of its own, so that a client that gives up does not leave it half done.
    let purging = tokio::spawn(
        Purging {
            manager,
            caller,
            output_only,
            awaited,
        }
        .run(jobs),
    );
    Ok(Json(purging.await.map_err(|_| stopping())??))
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
        let caller = self.caller.clone();
        let unfinished = self.manager.engine.call(move |cluster, store| {
            // What has been freed counts from the next request on.
            cluster.measure_storage(store)?;
            Ok(cluster.unfinished(&jobs, &caller.account.name).len() as u64)
        });
        Ok(Purged {
            jobs: purged,
            unfinished: unfinished.await?,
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
            let (_, facts, progress) = self.manager.readers.job(id).await?;
            if facts.user != account.name && !account.is_admin {
                return Err(not_yours(id, &facts.user));
            } else if facts.user != account.name && progress.state.has_ended() {
                of_others.push(format!("job {id} of {}", facts.user));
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
        engine
            .call(|cluster, _| {
                cluster.record(Record::Purge {
                    jobs: whole,
                    whole: true,
                });
                cluster.record(Record::Purge {
                    jobs: output_only,
                    whole: false,
                });
                Ok(())
            })
            .await?;
        for (node, jobs) in found.by_node {
            self.manager.links.send(node, vec![ToAgent::Forget(jobs)]);
        }
        while engine
            .call(|cluster, store| crate::prune(store, cluster.config()).and(store.is_purging()))
            .await?
        {}
        Ok(())
    }

    async fn audit(&self, subjects: Vec<String>) -> Result<(), Error> {
        let user = self.caller.account.name.clone();
        let verb = if self.output_only {
            "purged the output of"
        } else {
            "purged"
        };
        let record_all = move |cluster: &mut crate::cluster::Cluster, _: &_| {
            subjects
                .iter()
                .for_each(|subject| cluster.audit(&user, format!("{verb} {subject}")));
            Ok(())
        };
        self.manager.engine.call(record_all).await
    }
}

//! Holding, releasing and cancelling. Many jobs are changed over several turns, so that scheduling goes on.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use rangemap::RangeInclusiveSet;
use weir_protocol::limits::MAX_NAMED_TASKS;
use weir_protocol::text::shorten;
use weir_protocol::{
    Action, Array, Change, Changed, Code, Error, JobId, Reason, Selection, TaskChange, TasksChanged,
};

use super::access::{Caller, Who, not_yours};
use super::extract::{Checked, Input, write_once};
use super::{Answer, App};
use crate::cluster::Cluster;
use crate::intake::check_count;
use crate::replies::Key;
use crate::stopping;
use crate::store::Store;

const JOBS_IN_A_TURN: usize = 4_000;

/// Hold, release or cancel jobs
#[utoipa::path(
    post, path = "/v1/jobs/change", operation_id = "change", tag = "jobs",
    request_body = Change,
    responses((status = OK, description = "Done", body = Changed)),
)]
pub async fn change(
    State(manager): App,
    Extension(caller): Who,
    Input(Change { jobs, action }, key): Input<Change>,
) -> Answer<Changed> {
    caller.check_selection(&manager, &jobs).await?;
    // A task of its own, so that a client that gives up does not leave it half done.
    let changing = tokio::spawn(async move {
        let begin = move |cluster: &mut Cluster, store: &Store| match cluster
            .first_answer(key.as_ref(), store)?
        {
            Some(answer) => Ok(Step::Done(answer)),
            None => Errand::new(cluster, caller, jobs, action, key)?.go_on(cluster),
        };
        let mut step = manager.engine.call(begin).await?;
        loop {
            match step {
                Step::Done(answer) => return Ok::<_, Error>(answer),
                Step::More(errand) => {
                    step = manager
                        .engine
                        .call(|cluster, _| errand.go_on(cluster))
                        .await?
                }
            }
        }
    });
    Ok(Json(changing.await.map_err(|_| stopping())??))
}

/// Only an administrator may act on all the jobs of another user.
pub fn caller_may_select(caller: &Caller, jobs: &Selection) -> Result<(), Error> {
    match &jobs.user {
        Some(user) if *user != caller.account.name && !caller.account.is_admin => Err(Error::new(
            Code::Forbidden,
            format!(
                "only an administrator may change the jobs of user {}",
                shorten(user, 60)
            ),
            "leave out --user to change your own",
        )),
        _ => Ok(()),
    }
}

enum Step {
    More(Errand),
    Done(Changed),
}

struct Errand {
    caller: Arc<Caller>,
    action: Action,
    left: VecDeque<JobId>,
    answer: Changed,
    key: Option<Key>,
}

impl Errand {
    /// Refuses the whole if any job is not the caller's to change.
    fn new(
        cluster: &Cluster,
        caller: Arc<Caller>,
        jobs: Selection,
        action: Action,
        key: Option<Key>,
    ) -> Result<Self, Error> {
        jobs.ids.iter().try_for_each(|&id| cluster.check_job(id))?;
        let mut owners = jobs
            .ids
            .iter()
            .filter_map(|&id| Some((id, cluster.outline(id)?.user)));
        if let Some((id, owner)) =
            owners.find(|&(_, owner)| !caller.account.is_admin && owner != caller.account.name)
        {
            return Err(not_yours(id, owner));
        }
        caller_may_select(&caller, &jobs)?;
        let mut left = cluster.unfinished(&jobs, &caller.account.name);
        let is_named = !jobs.ids.is_empty();
        let already_ended = jobs
            .ids
            .into_iter()
            .filter(|id| left.binary_search(id).is_err())
            .collect();
        if action == Action::Release && !caller.account.is_admin {
            // Releasing all one's jobs passes over these, and naming one is refused.
            match left.iter().find(|&&id| cluster.is_held_by_admin(id)) {
                Some(&id) if is_named => return Err(held_by_admin(id)),
                _ => left.retain(|&id| !cluster.is_held_by_admin(id)),
            }
        }
        // Those that run go last, or the room that they left would start the others.
        if action != Action::Release {
            left.reverse();
            left.sort_by_cached_key(|&id| {
                cluster.outline(id).is_some_and(|job| job.running_tasks > 0)
            });
        }
        let answer = Changed {
            changed: left.len() as u64,
            already_ended,
        };
        Ok(Self {
            caller,
            action,
            left: left.into(),
            answer,
            key,
        })
    }

    fn go_on(mut self, cluster: &mut Cluster) -> Result<Step, Error> {
        let user = &self.caller.account.name;
        let cause = Reason::cancelled_by(user);
        let mut of_others = BTreeMap::<String, Vec<JobId>>::new();
        for id in self.left.drain(..self.left.len().min(JOBS_IN_A_TURN)) {
            let Some(job) = cluster.outline(id) else {
                continue;
            };
            let is_own = job.user == user;
            if !is_own {
                of_others.entry(job.user.into()).or_default().push(id);
            }
            // An administrator may have held it since this began.
            if self.action == Action::Release
                && !self.caller.account.is_admin
                && cluster.is_held_by_admin(id)
            {
                continue;
            }
            cluster.change(id, self.action, &cause);
            if self.action == Action::Hold && !is_own {
                cluster.mark_held_by_admin(id);
            }
        }
        for (owner, ids) in of_others {
            cluster.audit(
                user,
                format!("{} {} of {owner}", self.action.past_tense(), name_jobs(ids)),
            );
        }
        if !self.left.is_empty() {
            return Ok(Step::More(self));
        }
        cluster.keep_answer(self.key, &self.answer);
        Ok(Step::Done(self.answer))
    }
}

fn held_by_admin(id: JobId) -> Error {
    Error::new(
        Code::Forbidden,
        format!("an administrator has held job {id}"),
        "ask an administrator to release it",
    )
}

/// "job 7", or "jobs 2-5,9". An entry for each job would make clearing a flood need as much disk as the flood.
fn name_jobs(ids: Vec<JobId>) -> String {
    let noun = if ids.len() == 1 { "job" } else { "jobs" };
    let ranges: RangeInclusiveSet<JobId> = ids.into_iter().map(|id| id..=id).collect();
    let show = |range: &RangeInclusive<JobId>| match range.start() == range.end() {
        true => range.start().to_string(),
        false => format!("{}-{}", range.start(), range.end()),
    };
    format!(
        "{noun} {}",
        ranges.iter().map(show).collect::<Vec<_>>().join(",")
    )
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
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<JobId>>,
    Input(TaskChange { tasks, action }, key): Input<TaskChange>,
) -> Answer<TasksChanged> {
    check_count(
        tasks.as_ref().map_or(0, Array::count) as usize,
        "tasks in one change",
        MAX_NAMED_TASKS,
    )?;
    write_once(&manager, key, move |cluster, _| {
        cluster.check_job(id)?;
        let changed =
            cluster
                .batch
                .change_tasks(id, tasks.as_ref(), action, &mut cluster.broker)?;
        if let Some(owner) = cluster
            .outline(id)
            .map(|job| job.user)
            .filter(|&owner| owner != caller.account.name)
        {
            cluster.audit(
                &caller.account.name,
                format!("changed {changed} tasks of job {id} of {owner}: {action:?}"),
            );
        }
        Ok(TasksChanged { changed })
    })
    .await
}

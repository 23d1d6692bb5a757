//! Submitting, listing and changing jobs.

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use weir_api::limits::{MAX_BODY_BYTES, MAX_IDS};
use weir_api::units::seconds;
use weir_api::{
    Change, Changed, Code, Error, Job, JobFilter, JobId, Selection, Submission, Submitted, TaskCounts,
};

use super::access::{Caller, Who, not_yours};
use super::extract::{Checked, Input, write_once};
use super::{Answer, App};
use crate::store::JobRow;
use crate::{Manager, blocking, intake};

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
    let job = blocking(move || intake::check(job, &caller.account, &config)).await?;
    write_once(&manager, key, |cluster, store| cluster.submit(job, store)).await
}

/// List jobs, newest first
///
/// A page may be short. For the next, give its last id as `before`, until one is empty.
#[utoipa::path(
    get, path = "/v1/jobs", operation_id = "jobs", tag = "jobs",
    params(JobFilter),
    responses((status = OK, description = "Done", body = Vec<Job>)),
)]
pub async fn list(
    State(manager): App,
    Extension(caller): Who,
    Checked(Query(filter)): Checked<Query<JobFilter>>,
) -> Answer<Vec<Job>> {
    Ok(Json(describe(&manager, &caller, manager.readers.jobs(filter).await?).await?))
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
    Ok(Json(describe(&manager, &caller, vec![manager.readers.job(id).await?]).await?.remove(0)))
}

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
    check_selection(&jobs)?;
    caller.check_selection(&manager, &jobs).await?;
    let cause = format!("cancelled by {}", caller.account.name);
    write_once(&manager, key, move |cluster, _| {
        jobs.ids.iter().try_for_each(|&id| cluster.check_job(id))?;
        let user = caller.account.name.as_str();
        let unfinished = cluster.unfinished(&jobs, user);
        let owners = unfinished.iter().filter_map(|&id| Some((id, cluster.outline(id)?.user)));
        let of_others: Vec<_> =
            owners.filter(|&(_, owner)| owner != user).map(|(id, owner)| (id, owner.to_owned())).collect();
        for (id, owner) in of_others {
            if !caller.account.is_admin {
                return Err(not_yours(id, &owner));
            }
            cluster.audit(user, format!("{} job {id} of {owner}", action.past_tense()));
        }
        for &id in &unfinished {
            cluster.change(id, action, &cause);
        }
        let already_ended = jobs.ids.into_iter().filter(|id| unfinished.binary_search(id).is_err()).collect();
        Ok(Changed { changed: unfinished.len() as u64, already_ended })
    })
    .await
}

pub fn check_selection(jobs: &Selection) -> Result<(), Error> {
    if jobs.ids.len() > MAX_IDS {
        let message = format!("{} job ids are too many for one request", jobs.ids.len());
        return Err(Error::new(Code::TooLarge, message, format!("name at most {MAX_IDS}, or use --all")));
    } else if jobs.all && !jobs.ids.is_empty() {
        return Err(Error::invalid("the request names both ids and all jobs", "choose one"));
    }
    Ok(())
}

/// Adds to the stored jobs why they wait, which only the engine knows.
async fn describe(manager: &Manager, caller: &Caller, rows: Vec<JobRow>) -> Result<Vec<Job>, Error> {
    let mut jobs: Vec<Job> = rows.into_iter().map(|row| view(row, caller)).collect();
    let unfinished = |job: &&mut Job| !job.state.has_ended();
    let asked: Vec<_> =
        jobs.iter_mut().filter(unfinished).map(|job| (job.id, job.tasks.waiting > 0 || job.opened)).collect();
    if !asked.is_empty() {
        let reasons = manager.engine.call(move |cluster, _| {
            let mut absences = cluster.broker.absences();
            let reason = |(id, may_wait): (JobId, bool)| {
                may_wait.then(|| cluster.why(id)).flatten().or_else(|| absences.remove(&id))
            };
            Ok(asked.into_iter().map(reason).collect::<Vec<_>>())
        });
        for (job, reason) in jobs.iter_mut().filter(unfinished).zip(reasons.await?) {
            job.reason = reason.or(job.reason.take());
        }
    }
    Ok(jobs)
}

/// A command line may have secrets in it, so others see only the job's name.
pub fn view((id, mut facts, progress): JobRow, caller: &Caller) -> Job {
    if !caller.may_read(&facts) {
        (facts.command, facts.folder, facts.output) = Default::default();
    }
    let (opened, reason) = (facts.is_opened(), caller.censor(&facts, progress.reason));
    let total = if opened { progress.next } else { facts.task_count() };
    let [total, running, succeeded, failed, cancelled] =
        [total, progress.running, progress.succeeded, progress.failed, progress.cancelled].map(u64::from);
    let waiting = total.saturating_sub(running + succeeded + failed + cancelled);
    Job {
        id,
        name: facts.name,
        group: facts.group,
        user: facts.user,
        state: progress.state,
        exit_code: progress.exit_code.filter(|_| progress.state.has_ended()),
        reason,
        tasks: TaskCounts { total, waiting, running, succeeded, failed, cancelled },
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
        job_manager: facts.job_manager,
        opened,
        parent: facts.parent,
        usage: progress.usage,
        submitted_at: seconds(facts.submitted_at),
        started_at: progress.started_at.map(seconds),
        ended_at: progress.ended_at.map(seconds),
    }
}

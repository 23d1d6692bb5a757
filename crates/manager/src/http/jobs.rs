//! Submitting, listing and changing jobs.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use weir_api::limits::{MAX_BODY_BYTES, MAX_IDS};
use weir_api::units::seconds;
use weir_api::{Change, Changed, Code, Error, Job, JobFilter, JobId, Selection, Submitted, TaskCounts};

use super::{Answer, App, Checked, Input, malformed, read_body};
use crate::store::JobRow;
use crate::{Manager, blocking, intake};

pub async fn submit(State(manager): App, body: Body) -> Answer<Submitted> {
    let body = read_body(body, MAX_BODY_BYTES).await?;
    let (account, config) = (manager.owner.clone(), manager.config());
    let job =
        blocking(move || intake::check(serde_json::from_slice(&body).map_err(malformed)?, &account, &config))
            .await?;
    Ok(Json(manager.engine.call(|cluster, store| cluster.submit(job, store)).await?))
}

pub async fn list(
    State(manager): App,
    Checked(Query(filter)): Checked<Query<JobFilter>>,
) -> Answer<Vec<Job>> {
    Ok(Json(describe(&manager, manager.readers.jobs(filter).await?).await?))
}

pub async fn show(State(manager): App, Checked(Path(id)): Checked<Path<JobId>>) -> Answer<Job> {
    Ok(Json(describe(&manager, vec![manager.readers.job(id).await?]).await?.remove(0)))
}

pub async fn change(State(manager): App, Input(Change { jobs, action }): Input<Change>) -> Answer<Changed> {
    check_selection(&jobs)?;
    let (uid, cause) = (manager.owner.uid.as_raw(), format!("cancelled by {}", manager.owner.name));
    let changed = manager.engine.call(move |cluster, _| {
        jobs.ids.iter().try_for_each(|&id| cluster.check_job(id))?;
        let unfinished = cluster.batch.unfinished(&jobs, uid);
        for &id in &unfinished {
            cluster.batch.change(id, action, &cause, &mut cluster.broker);
        }
        let already_ended = jobs.ids.into_iter().filter(|id| unfinished.binary_search(id).is_err()).collect();
        Ok(Changed { changed: unfinished.len() as u64, already_ended })
    });
    Ok(Json(changed.await?))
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
async fn describe(manager: &Manager, rows: Vec<JobRow>) -> Result<Vec<Job>, Error> {
    let mut jobs: Vec<Job> = rows.into_iter().map(view).collect();
    let waiting: Vec<_> = jobs.iter().filter(|job| job.tasks.waiting > 0).map(|job| job.id).collect();
    if !waiting.is_empty() {
        let reasons = manager.engine.call(move |cluster, _| {
            Ok(waiting.into_iter().map(|id| cluster.batch.why(id, &mut cluster.broker)).collect::<Vec<_>>())
        });
        for (job, reason) in jobs.iter_mut().filter(|job| job.tasks.waiting > 0).zip(reasons.await?) {
            job.reason = reason.or(job.reason.take());
        }
    }
    Ok(jobs)
}

pub fn view((id, facts, progress): JobRow) -> Job {
    let [total, running, succeeded, failed, cancelled] =
        [facts.task_count(), progress.running, progress.succeeded, progress.failed, progress.cancelled]
            .map(u64::from);
    let waiting = total.saturating_sub(running + succeeded + failed + cancelled);
    Job {
        id,
        name: facts.name,
        group: facts.group,
        user: facts.user,
        state: progress.state,
        exit_code: progress.exit_code.filter(|_| progress.state.has_ended()),
        reason: progress.reason,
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
        submitted_at: seconds(facts.submitted_at),
        started_at: progress.started_at.map(seconds),
        ended_at: progress.ended_at.map(seconds),
    }
}

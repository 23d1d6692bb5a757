//! The calls that cancel, hold and signal jobs and steps, which commands and wrappers share.

use nix::sys::signal::Signal;
use weir_client::Client;
use weir_protocol::{
    Action, Array, Change, Error, JobFilter, JobId, Selection, TaskAction, TaskChange, Within,
};

pub async fn change_jobs(client: &mut Client, ids: &[JobId], action: Action) -> Result<(), Error> {
    let jobs = Selection::of(ids.into());
    client.change(&Change { jobs, action }).await?;
    Ok(())
}

/// Acts on some of a job's tasks, or with `None` on all. Returns how many were changed.
pub async fn change_tasks(
    client: &mut Client,
    job: JobId,
    tasks: Option<Array>,
    action: TaskAction,
) -> Result<u64, Error> {
    let change = TaskChange { tasks, action };
    Ok(client.change_tasks(job, &change).await?.changed)
}

/// The jobs that stand for the chosen steps on each of their nodes.
pub async fn unended_steps(
    client: &mut Client,
    job: JobId,
    is_chosen: impl Fn(Within) -> bool,
) -> Result<Vec<JobId>, Error> {
    let filter = JobFilter {
        within: Some(job),
        ended: Some(false),
        ..JobFilter::default()
    };
    let steps = client.jobs(&filter).await?;
    let chosen = steps
        .into_iter()
        .filter(|step| step.within.is_some_and(&is_chosen));
    Ok(chosen.map(|step| step.id).collect())
}

pub async fn signal_steps(
    client: &mut Client,
    job: JobId,
    is_chosen: impl Fn(Within) -> bool,
    signal: u8,
) -> Result<(), Error> {
    for id in unended_steps(client, job, is_chosen).await? {
        if signal == Signal::SIGKILL as u8 {
            // Unlike a signal, a kill also reaches a step that waits for room.
            change_jobs(client, &[id], Action::Kill).await?;
        } else {
            change_tasks(client, id, None, TaskAction::Signal(signal)).await?;
        }
    }
    Ok(())
}

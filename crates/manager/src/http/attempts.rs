//! A job's attempts in order: the finished ones from the store, and the running ones from the engine.

use std::collections::BTreeMap;
use weir_engine::queries::{LiveTasks, Running};

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use weir_protocol::units::seconds;
use weir_protocol::{Cursor, Error, JobId, Task, TaskPage};

use super::access::Who;
use super::extract::Checked;
use super::{Answer, App};
use crate::Manager;
use crate::engine_thread::JobWatch;
use weir_engine::outcome::{exit_code, reason};
use weir_records::{Attempt, TaskId};

const PAGE: usize = 2000;

pub enum Entry {
    Ended(Attempt, String),
    Running(Running),
}

pub struct Listing {
    pub entries: BTreeMap<TaskId, Entry>,
    /// Where the next page starts, if there is one.
    pub next: Option<TaskId>,
    /// These two are set unless the job has ended.
    pub live: Option<LiveTasks>,
    pub watch: Option<JobWatch>,
}

pub fn cursor_at(task: TaskId) -> Cursor {
    Cursor {
        position: task.position,
        attempt: task.attempt,
        offset: 0,
    }
}

/// A follower is given nothing past the first task that has not ended.
pub async fn listing(
    manager: &Manager,
    job: JobId,
    from: Cursor,
    last: u32,
    follow: bool,
) -> Result<Listing, Error> {
    let from = TaskId {
        position: from.position,
        attempt: from.attempt,
    };
    // The engine first: an attempt that ends in between is then seen twice, which is harmless, and not never.
    let (live, watch) = manager
        .engine
        .live_tasks(job, from.position..=last)
        .await?
        .unzip();
    let last = live
        .as_ref()
        .and_then(|live| live.frontier)
        .filter(|_| follow)
        .map_or(last, |frontier| frontier.position);
    let mut ended = manager.readers.attempts(job, from, last, PAGE + 1).await?;
    let next = ended
        .drain(PAGE.min(ended.len())..)
        .next()
        .map(|(attempt, _)| attempt.task);
    let running = live
        .iter()
        .flat_map(|live| &live.running)
        .filter(|r| r.task >= from && next.is_none_or(|next| r.task < next));
    let mut entries: BTreeMap<_, _> = running
        .map(|running| (running.task, Entry::Running(running.clone())))
        .collect();
    entries.extend(
        ended
            .into_iter()
            .map(|(attempt, node)| (attempt.task, Entry::Ended(attempt, node))),
    );
    Ok(Listing {
        entries,
        next,
        live,
        watch,
    })
}

/// List the attempts at a job's tasks
#[utoipa::path(
    get, path = "/v1/jobs/{id}/tasks", operation_id = "tasks", tag = "jobs",
    params(("id" = u64, Path, minimum = 1), Cursor),
    responses((status = OK, description = "Done", body = TaskPage)),
)]
pub async fn list(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<JobId>>,
    Checked(Query(from)): Checked<Query<Cursor>>,
) -> Answer<TaskPage> {
    let (_, spec, _) = manager.readers.job(id).await?;
    let listing = listing(&manager, id, from, u32::MAX, false).await?;
    let view = |(id, entry): (TaskId, Entry)| {
        let (task, attempt) = (spec.index_at(id.position), id.attempt);
        match entry {
            Entry::Running(Running {
                node_name: node,
                since,
                ..
            }) => {
                let state = weir_protocol::State::Running;
                Task {
                    task,
                    attempt,
                    node,
                    state,
                    exit_code: None,
                    reason: None,
                    started_at: seconds(since),
                    ended_at: None,
                    usage: None,
                }
            }
            Entry::Ended(
                Attempt {
                    state,
                    outcome,
                    started,
                    ended,
                    usage,
                    ..
                },
                node,
            ) => {
                let (exit_code, reason) =
                    (exit_code(&outcome), caller.censor(&spec, reason(&outcome)));
                Task {
                    task,
                    attempt,
                    node,
                    state,
                    exit_code,
                    reason,
                    started_at: seconds(started),
                    ended_at: Some(seconds(ended)),
                    usage: Some(usage),
                }
            }
        }
    };
    Ok(Json(TaskPage {
        tasks: listing.entries.into_iter().map(view).collect(),
        next: listing.next.map(cursor_at),
    }))
}

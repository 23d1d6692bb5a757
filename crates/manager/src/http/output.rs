//! Relays tasks' output and input between clients and nodes. The client pulls page after page by a cursor,
//! so it sets the pace, and can go on after a restart.

use std::sync::OnceLock;
use std::time::Duration;
use weir_engine::commands::{Audit, TakeInput};
use weir_engine::queries::{IsNodeRemoved, Running};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{AppendHeaders, IntoResponse};
use axum::{Extension, Json};
use bytes::Bytes;
use weir_core::NodeId;
use weir_protocol::agent::{KeptOutput, LogId, Order, Outcome, ToAgent};
use weir_protocol::grants::Done;
use weir_protocol::limits::MAX_INPUT_CHUNK_BYTES;
use weir_protocol::output::{CUT_NOTICE, Kind, NEXT_HEADER, push_frame};
use weir_protocol::text::printable;
use weir_protocol::{
    Code, Cursor, Error, InputQuery, JobId, Output, OutputQuery, Reason, TerminalSize,
};

use super::access::Who;
use super::attempts::{Entry, cursor_at, listing};
use super::extract::{Checked, Input, read_body};
use super::{Answer, App, Failure};
use crate::Manager;
use weir_engine::outcome::reason;
use weir_records::{Attempt, JobSpec, TaskId};

/// A page is closed once it has this much. A node answers with at least as much if it has it.
const PAGE_BYTES: usize = 512 << 10;
/// How long a follower waits before it looks again, in case a node dropped its question.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

/// Reads the frames at an offset in one file of a node's output.
type ReadLog = Box<dyn Fn(LogId, u64) -> std::io::Result<Bytes> + Send + Sync>;

/// The name of a node whose files this process reads itself, and how.
static NODE_WITHOUT_AGENT: OnceLock<(String, ReadLog)> = OnceLock::new();

impl Manager {
    /// For a process that only shows a stopped cluster, and so has no agent to ask for output.
    pub fn read_output_without_agent(node: String, read: ReadLog) {
        NODE_WITHOUT_AGENT.get_or_init(|| (node, read));
    }
}

fn reader_without_agent(node: &str) -> Option<&'static ReadLog> {
    NODE_WITHOUT_AGENT
        .get()
        .filter(|(name, _)| name == node)
        .map(|(_, read)| read)
}

/// Read a page of a job's output
///
/// The page is a run of frames: a kind byte (1 standard output, 2 standard error, 3 a task's heading), a
/// big-endian length of four bytes, and that many bytes.
#[utoipa::path(
    get, path = "/v1/jobs/{id}/output", operation_id = "output", tag = "jobs",
    params(("id" = u64, Path, minimum = 1), OutputQuery, Cursor),
    responses((
        status = OK, description = "Frames", content_type = "application/octet-stream",
        headers(("weir-next" = String, description = "The next page's cursor, as a query. The last has none.")),
    )),
)]
pub async fn read(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(job)): Checked<Path<JobId>>,
    Checked(Query(wanted)): Checked<Query<OutputQuery>>,
    Checked(Query(cursor)): Checked<Query<Cursor>>,
) -> Result<impl IntoResponse, Failure> {
    let (_, spec, progress) = manager.readers.job(job).await?;
    check_kept(job, &spec)?;
    if progress.ended_at.is_some() && !manager.readers.has_output(job).await? {
        let hint = "it is kept for the policy's `keep_output`; use --output to keep it longer";
        return Err(Error::new(
            Code::NotFound,
            format!("the output of job {job} has expired, or was purged"),
            hint,
        )
        .into());
    } else if spec.user != caller.account.name {
        let action = format!("read output of job {job} of {}", spec.user);
        let by = caller.account.name.clone();
        manager
            .engine
            .execute(Audit {
                by,
                actions: vec![action],
            })
            .await?;
    }
    let (first, last) = match wanted.task {
        Some(index) if spec.kind.is_opened() && index < progress.next => (index, index),
        Some(index) => position_of(job, &spec, index).map(|position| (position, position))?,
        None => (0, u32::MAX),
    };
    let cursor = cursor.max(Cursor {
        position: first,
        ..Cursor::default()
    });
    let mut reader = Reader {
        manager: &manager,
        job,
        spec,
        cursor,
        frames: Vec::new(),
    };
    // A stopped cluster has no more output to wait for.
    let follow = wanted.follow && NODE_WITHOUT_AGENT.get().is_none();
    let more = reader.fill(last, follow).await?;
    let next = more.then(|| {
        (
            NEXT_HEADER,
            serde_urlencoded::to_string(reader.cursor).expect("a cursor is flat"),
        )
    });
    Ok((AppendHeaders(next), reader.frames))
}

fn check_kept(job: JobId, spec: &JobSpec) -> Result<(), Error> {
    let (fate, hint) = match &spec.run.output {
        Output::Kept => return Ok(()),
        Output::None => (
            "is thrown away".into(),
            "submit it without `--output none` to keep it",
        ),
        Output::File(pattern) => (format!("goes to {}", pattern.lossy()), "read it there"),
    };
    Err(Error::new(
        Code::Conflict,
        format!("the output of job {job} {fate}"),
        hint,
    ))
}

fn position_of(job: JobId, spec: &JobSpec, index: u32) -> Result<u32, Error> {
    spec.position_of(index).ok_or_else(|| {
        Error::new(
            Code::NotFound,
            format!("job {job} has no task {index}"),
            format!("see `weir job {job}` for its tasks"),
        )
    })
}

struct Reader<'a> {
    manager: &'a Manager,
    job: JobId,
    spec: JobSpec,
    cursor: Cursor,
    frames: Vec<u8>,
}

impl Reader<'_> {
    /// Fills the page, and says whether another follows. A follower's page is not empty, unless it is the last.
    async fn fill(&mut self, last: u32, follow: bool) -> Result<bool, Error> {
        loop {
            let listing = listing(self.manager, self.job, self.cursor, last, follow).await?;
            // A follower stops at the first attempt that has not ended, so that it misses nothing.
            let frontier = listing
                .live
                .as_ref()
                .and_then(|live| live.frontier)
                .filter(|_| follow);
            let mut awaited = None;
            for (task, entry) in listing.entries {
                if frontier.is_some_and(|frontier| task > frontier) {
                    break;
                }
                self.cursor = self.cursor.max(cursor_at(task));
                let is_done = match entry {
                    Entry::Ended(attempt, node) => self.add_ended(&attempt, &node).await?,
                    Entry::Running(running) if follow => {
                        awaited = Some(running);
                        break;
                    }
                    Entry::Running(running) => {
                        self.add_running(&running, false).await? < PAGE_BYTES
                    }
                };
                if is_done {
                    self.cursor = cursor_at(TaskId {
                        attempt: task.attempt + 1,
                        ..task
                    });
                }
                if !is_done || self.frames.len() >= PAGE_BYTES {
                    return Ok(true);
                }
            }
            let has_next_page = listing
                .next
                .is_some_and(|next| frontier.is_none_or(|frontier| next <= frontier));
            if has_next_page || (frontier.is_some() && !self.frames.is_empty()) {
                return Ok(true);
            }
            let Some(mut watch) = frontier.and(listing.watch) else {
                return Ok(false);
            };
            let output = async {
                match awaited {
                    // A node that is away may come back, and a follower is in no hurry.
                    Some(running) if self.add_running(&running, true).await.unwrap_or(0) > 0 => {}
                    _ => tokio::time::sleep(LOOK_AGAIN).await,
                }
                Ok::<_, Error>(())
            };
            tokio::select! {
                biased;
                added = output => added?,
                _ = watch.changed() => {}
            }
            if !self.frames.is_empty() {
                return Ok(true);
            }
        }
    }

    /// Says whether the attempt's output is complete.
    async fn add_ended(&mut self, attempt: &Attempt, node: &str) -> Result<bool, Error> {
        match &attempt.output {
            Some(KeptOutput::Inline(frames)) => self.add(frames),
            Some(KeptOutput::File(length)) if self.cursor.offset < *length => {
                if self.add_from_file(attempt.node, node).await? == 0 {
                    let missing = format!("the rest of this output is no longer on {node}");
                    self.add_notice(if attempt.usage.output_cut {
                        CUT_NOTICE
                    } else {
                        &missing
                    });
                } else if self.cursor.offset < *length {
                    return Ok(false);
                }
            }
            // Nobody was there to say how much a lost task had written.
            None if matches!(attempt.outcome, Outcome::Lost | Outcome::CutOff)
                && self.add_from_file(attempt.node, node).await.unwrap_or(0) > 0 =>
            {
                return Ok(false);
            }
            _ => {}
        }
        let reason = reason(&attempt.outcome).filter(|reason| !reason.is_the_commands_own());
        reason
            .iter()
            .for_each(|Reason { message, .. }| self.add_notice(message));
        Ok(true)
    }

    async fn add_running(&mut self, running: &Running, wait: bool) -> Result<usize, Error> {
        let (
            &Running {
                grant,
                launch,
                node,
                ..
            },
            offset,
        ) = (running, self.cursor.offset);
        let flush = |call| ToAgent::Order {
            grant,
            order: Order::Flush {
                call,
                launch,
                offset,
                wait,
            },
        };
        if reader_without_agent(&running.node_name).is_none() {
            let flushed = self.manager.links.call(node, flush).await;
            flushed.map_err(|cause| unreachable_node(&running.node_name, &cause))?;
        }
        self.add_from_file(node, &running.node_name).await
    }

    async fn add_from_file(&mut self, node: NodeId, name: &str) -> Result<usize, Error> {
        let Cursor {
            position,
            attempt,
            offset,
        } = self.cursor;
        let log = LogId {
            job: self.job,
            index: self.spec.index_at(position),
            attempt,
        };
        let read = match reader_without_agent(name) {
            Some(read) => read(log, offset).map_err(|cause| cause.to_string()),
            None => {
                self.manager
                    .links
                    .call(node, |call| ToAgent::Read { call, log, offset })
                    .await
            }
        };
        // What was on a node that has been removed has gone with it.
        if read.is_err() && self.manager.engine.execute(IsNodeRemoved(node)).await? {
            return Ok(0);
        }
        let frames = read.map_err(|cause| unreachable_node(name, &cause))?;
        self.add(&frames);
        Ok(frames.len())
    }

    fn add_notice(&mut self, notice: &str) {
        let mut frame = Vec::new();
        push_frame(
            &mut frame,
            Kind::Stderr,
            format!("weir: {}\n", printable(notice)).as_bytes(),
        );
        self.add(&frame);
    }

    fn add(&mut self, frames: &[u8]) {
        let Cursor {
            position,
            attempt,
            offset,
        } = self.cursor;
        if offset == 0 && !frames.is_empty() {
            let has_many = self.spec.array.is_some() || self.spec.kind.is_opened();
            let task = has_many.then(|| format!("task {}", self.spec.index_at(position)));
            let heading: Vec<_> = task
                .into_iter()
                .chain((attempt > 1).then(|| format!("attempt {attempt}")))
                .collect();
            push_frame(
                &mut self.frames,
                Kind::Heading,
                heading.join(", ").as_bytes(),
            );
        }
        self.frames.extend_from_slice(frames);
        self.cursor.offset += frames.len() as u64;
    }
}

fn unreachable_node(name: &str, cause: &str) -> Error {
    Error::new(
        Code::Unavailable,
        format!("node {name} cannot give the output: {cause}"),
        "see `weir nodes`, and try again",
    )
}

/// Feed an attached job's task its input
///
/// The answer comes when the task has taken the bytes. The offset makes it safe to repeat.
#[utoipa::path(
    post, path = "/v1/jobs/{id}/input", operation_id = "input", tag = "jobs",
    params(("id" = u64, Path, minimum = 1), InputQuery),
    request_body(content_type = "application/octet-stream"),
    responses((status = OK, description = "Taken")),
)]
pub async fn write(
    State(manager): App,
    Extension(caller): Who,
    Checked(Path(job)): Checked<Path<JobId>>,
    Checked(Query(InputQuery { offset, end })): Checked<Query<InputQuery>>,
    body: Body,
) -> Result<(), Failure> {
    let bytes: Bytes = read_body(body, MAX_INPUT_CHUNK_BYTES, &manager, Some(&caller)).await?;
    if !manager.readers.job(job).await?.1.attached {
        return Err(Error::new(
            Code::Conflict,
            format!("job {job} takes no input"),
            "submit it as attached",
        )
        .into());
    }
    if !bytes.is_empty() {
        manager.engine.execute(TakeInput(job)).await?;
    }
    loop {
        let live = manager.engine.live_tasks(job, 0..=0).await?;
        let Some((live, mut watch)) =
            live.filter(|(live, _)| live.frontier.is_some_and(|task| task.attempt == 1))
        else {
            let message = format!("job {job} takes no more input");
            return Err(Error::new(Code::Conflict, message, "only its first attempt does").into());
        };
        if let Some(&Running { node, grant, .. }) = live.running.first() {
            let input = |call| ToAgent::Order {
                grant,
                order: Order::Input {
                    call,
                    offset,
                    bytes: bytes.clone(),
                    end,
                },
            };
            if manager.links.call(node, input).await.is_ok() {
                return Ok(());
            }
        }
        let _ = tokio::time::timeout(LOOK_AGAIN, watch.changed()).await;
    }
}

/// Tell an attached job's terminal its new size
#[utoipa::path(
    post, path = "/v1/jobs/{id}/resize", operation_id = "resize", tag = "jobs",
    params(("id" = u64, Path, minimum = 1)),
    request_body = TerminalSize,
    responses((status = OK, description = "Done", body = Done)),
)]
pub async fn resize(
    State(manager): App,
    Checked(Path(job)): Checked<Path<JobId>>,
    Input(size, _): Input<TerminalSize>,
) -> Answer<Done> {
    let live = manager.engine.live_tasks(job, 0..=0).await?;
    for Running { node, grant, .. } in live.into_iter().flat_map(|(live, _)| live.running) {
        manager.links.send(
            node,
            vec![ToAgent::Order {
                grant,
                order: Order::Resize(size),
            }],
        );
    }
    Ok(Json(Done {}))
}

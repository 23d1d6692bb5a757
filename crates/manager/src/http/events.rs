//! A job manager's events, read by a cursor that survives reconnects and restarts.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use tokio::time::{Instant, timeout_at};
use weir_engine::commands::{EventLog, ReadEventLog};
use weir_protocol::grants::{EventQuery, Events};
use weir_protocol::limits::{MAX_EVENT_STREAMS, MAX_EVENT_WAIT_SECONDS};
use weir_protocol::{Code, Error, JobId};

use super::App;
use super::error::JsonResult;
use super::extract::Checked;

/// Read a job's events
///
/// They are kept with the job, so they can be read again from any cursor.
#[utoipa::path(
    get, path = "/v1/jobs/{id}/events", operation_id = "events", tag = "job managers",
    params(("id" = u64, Path, minimum = 1), EventQuery),
    responses((status = OK, description = "Done", body = Events)),
)]
pub async fn read(
    State(manager): App,
    Checked(Path(id)): Checked<Path<JobId>>,
    Checked(Query(wanted)): Checked<Query<EventQuery>>,
) -> JsonResult<Events> {
    let cursor = wanted.cursor.unwrap_or(0);
    let wait = wanted.wait.unwrap_or(0.0);
    if wait.is_nan() || wait < 0.0 {
        let message = format!("{wait} is not a time to wait");
        return Err(Error::invalid(message, "use a number of seconds").into());
    }
    let wait = Duration::from_secs_f64(wait.min(MAX_EVENT_WAIT_SECONDS));
    let began = Instant::now();
    // A request that waits counts against its job's allowance until it returns.
    let mut share = None;
    loop {
        let if_open = move |log: &EventLog| log.lease.map(|_| id);
        let (EventLog { length, lease }, watch) = manager
            .engine
            .execute_and_watch(ReadEventLog(id), if_open)
            .await?;
        if cursor > length {
            let message =
                format!("the cursor is {cursor}, but job {id} has had only {length} events");
            let hint = "use the cursor from the last answer, or 0";
            return Err(Error::new(Code::Conflict, message, hint).into());
        }
        let has_ended = lease.is_none();
        let Some((lease, mut watch)) = lease.zip(watch).filter(|_| cursor == length) else {
            let events = manager.readers.events(id, cursor).await?;
            let cursor = cursor + events.len() as u64;
            return Ok(Json(Events {
                events,
                cursor,
                ended: has_ended && cursor == length,
            }));
        };
        if share.is_none() && !wait.is_zero() {
            let taken = manager.allowances.event_streams.take(id, 1);
            share = Some(taken.ok_or_else(|| too_many_streams(id))?);
        }
        // Only calls renew the lease, so the next must come in time.
        let deadline = began + wait.min(Duration::from_micros(lease / 2));
        if timeout_at(deadline, watch.changed()).await.is_err() {
            return Ok(Json(Events {
                events: Vec::new(),
                cursor,
                ended: false,
            }));
        }
    }
}

fn too_many_streams(id: JobId) -> Error {
    let message =
        format!("{MAX_EVENT_STREAMS} requests are already waiting for the events of job {id}");
    Error::new(Code::Busy, message, "read them in one place")
}

//! The manager's requests about the output that this node keeps. Files are read and deleted off the
//! agent's thread.

use std::time::Duration;

use tokio::task::spawn_blocking;
use weir_protocol::JobId;
use weir_protocol::agent::{CallId, FromAgent, LogId};

use super::Grants;
use crate::folder::{jobs_older_than, log_path, read_log, usage};
use crate::slot::Event;

/// The manager looks this many jobs up with one query.
const JOBS_IN_AN_OFFER: usize = 10_000;

impl Grants<'_> {
    /// Asks the manager which output can go. The node never decides that, so a wrong clock here
    /// deletes nothing.
    pub fn offer_old_output(&mut self, age: Duration) {
        let logs = self.agent.folder.logs();
        let events = self.events.clone();
        self.tasks.spawn_blocking(move || {
            for jobs in jobs_older_than(&logs, age).chunks(JOBS_IN_AN_OFFER) {
                // If the connection has ended, the next one offers them again.
                let _ = events.blocking_send(Event::Reports(vec![FromAgent::Stored(jobs.into())]));
            }
            usage::recount(&logs);
        });
    }

    pub(super) fn forget(&mut self, jobs: Vec<JobId>) {
        if jobs.is_empty() {
            return;
        }
        let logs = self.agent.folder.logs();
        self.tasks.spawn_blocking(move || {
            for job in jobs {
                // What cannot be removed now is offered again.
                let _ = std::fs::remove_dir_all(logs.join(job.to_string()));
            }
            usage::recount(&logs);
        });
    }

    pub(super) fn read(&mut self, call: CallId, log: LogId, offset: u64) {
        if let Some(frames) = self.agent.folder.unkept.read(log, offset) {
            return self.report_later(async move {
                FromAgent::Answer {
                    call,
                    result: Ok(frames),
                }
            });
        }
        let path = log_path(&self.agent.folder.logs(), log);
        self.report_later(async move {
            let read = spawn_blocking(move || read_log(&path, offset))
                .await
                .unwrap_or_else(|cause| Err(cause.into()));
            FromAgent::Answer {
                call,
                result: read.map_err(|cause| cause.to_string()),
            }
        });
    }
}

//! Whether the node can start tasks. One that cannot must say so, or it would swallow the queue.

use std::time::{Duration, Instant};

use crate::folder::Folder;

/// A check writes to the disk, and the node's condition is asked for after every message.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The first back-off is short, as the failure may have passed already.
const FIRST_BACKOFF: Duration = Duration::from_secs(2);
/// A node that has been mended comes back by itself within this time.
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Health {
    last_check: Option<Check>,
    last_failure: Option<Failure>,
}

/// A check of the node's folder.
struct Check {
    at: Instant,
    fault: Option<String>,
}

/// A failure that no check foresaw. The node is set aside for `backoff` after it.
struct Failure {
    cause: String,
    at: Instant,
    backoff: Duration,
}

impl Failure {
    fn is_backing_off(&self) -> bool {
        self.at.elapsed() < self.backoff
    }
}

impl Health {
    /// Sets the node aside. Each failure that follows soon after a back-off doubles the next.
    pub fn note_failure(&mut self, cause: String) {
        let backoff = match &self.last_failure {
            Some(last) if last.is_backing_off() => return,
            Some(last) if last.at.elapsed() < last.backoff + LONGEST_BACKOFF => {
                (2 * last.backoff).min(LONGEST_BACKOFF)
            }
            _ => FIRST_BACKOFF,
        };
        tracing::error!(error = %cause, "the node is set aside");
        self.last_failure = Some(Failure {
            cause,
            at: Instant::now(),
            backoff,
        });
        self.last_check = None;
    }

    /// Why the node cannot start tasks, if it cannot.
    pub fn fault(&mut self, folder: &Folder) -> Option<String> {
        if self
            .last_check
            .as_ref()
            .is_some_and(|check| check.at.elapsed() >= CHECK_EVERY)
        {
            self.last_check = None;
            folder.trim_supervisor_log();
        }
        let check = self.last_check.get_or_insert_with(|| Check {
            at: Instant::now(),
            fault: folder.check().err(),
        });
        if check.fault.is_some() {
            return check.fault.clone();
        }
        let failure = self.last_failure.as_ref()?;
        failure.is_backing_off().then(|| failure.cause.clone())
    }
}

//! Whether the node can start tasks. One that cannot must say so, or it would swallow the queue.

use std::time::{Duration, Instant};

use crate::folder::Folder;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const FIRST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Health {
    checked: Option<(Instant, Result<(), String>)>,
    /// The last failure that no check foresaw, when it came, and how long the node then rests.
    failure: Option<(String, Instant, Duration)>,
}

impl Health {
    /// Each failure that follows soon after a rest doubles it.
    pub fn note_failure(&mut self, cause: String) {
        let rest = match self.failure {
            Some((_, at, rest)) if at.elapsed() < rest => return,
            Some((_, at, rest)) if at.elapsed() < rest + LONGEST_REST => {
                (2 * rest).min(LONGEST_REST)
            }
            _ => FIRST_REST,
        };
        tracing::error!(error = %cause, "the node is set aside");
        (self.failure, self.checked) = (Some((cause, Instant::now(), rest)), None);
    }

    pub fn fault(&mut self, folder: &Folder) -> Option<String> {
        if self
            .checked
            .take_if(|(at, _)| at.elapsed() >= CHECK_EVERY)
            .is_some()
        {
            folder.trim_supervisor_log();
        }
        let (_, checked) = self
            .checked
            .get_or_insert_with(|| (Instant::now(), folder.check()));
        let failure = self
            .failure
            .as_ref()
            .filter(|(_, at, rest)| at.elapsed() < *rest);
        checked
            .clone()
            .err()
            .or(failure.map(|(cause, ..)| cause.clone()))
    }
}

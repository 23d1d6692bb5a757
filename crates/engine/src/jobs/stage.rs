//! How far a job or one of its tasks has got, for the jobs that depend on it.

use weir_protocol::{Code, Error, JobId, Milestone, State};
use weir_records::{Progress, Storage};

use super::job::{Driver, Job};
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Waiting,
    Running,
    Ended(State),
    /// Only the store can tell how a task ended, and it does not have this turn's changes yet.
    Uncommitted,
}

impl Stage {
    /// `None` if it is too soon to say.
    pub fn meets(self, milestone: Milestone) -> Option<bool> {
        match (self, milestone) {
            (Self::Running, Milestone::Started) => Some(true),
            (Self::Waiting | Self::Running | Self::Uncommitted, _) => None,
            (Self::Ended(_), Milestone::Started | Milestone::Ended) => Some(true),
            (Self::Ended(state), Milestone::NotSucceeded) => Some(state != State::Succeeded),
            (Self::Ended(state), Milestone::Succeeded | Milestone::SucceededTaskForTask) => {
                Some(state == State::Succeeded)
            }
        }
    }

    fn of_job(progress: &Progress) -> Self {
        if progress.state.has_ended() {
            Self::Ended(progress.state)
        } else if progress.started_at.is_some() {
            Self::Running
        } else {
            Self::Waiting
        }
    }
}

impl Engine {
    /// A task that the job does not have stands for the whole job. A job that has left the history
    /// counts as having succeeded, as its dependents would have noted anything else.
    pub(super) fn stage(
        &self,
        id: JobId,
        task: Option<u32>,
        storage: &dyn Storage,
    ) -> Result<Stage, Error> {
        if let Some(job) = self.jobs.get(id) {
            // Only these kinds have tasks that start and end on their own, and were there from the
            // start.
            let has_own_tasks = matches!(job.driver, Driver::Batch | Driver::Step(_));
            return match task.and_then(|index| job.position_of(index)) {
                Some(position) if has_own_tasks => self.stage_of_task(id, job, position, storage),
                _ => Ok(Stage::of_job(&job.progress)),
            };
        }
        if let Some(progress) = self.jobs.ended_in_this_turn(id) {
            return Ok(if task.is_some() {
                Stage::Uncommitted
            } else {
                Stage::of_job(progress)
            });
        }
        match storage.job(id) {
            Ok((spec, progress)) => match task.and_then(|index| spec.position_of(index)) {
                Some(position) => stored_stage(id, position, storage),
                None => Ok(Stage::of_job(&progress)),
            },
            Err(error) if error.code == Code::NotFound => Ok(Stage::Ended(State::Succeeded)),
            Err(error) => Err(error),
        }
    }

    fn stage_of_task(
        &self,
        id: JobId,
        job: &Job,
        position: u32,
        storage: &dyn Storage,
    ) -> Result<Stage, Error> {
        let mut launched = job
            .grants
            .iter()
            .flat_map(|&grant| self.broker.grant(grant).tasks());
        if job.is_unlaunched(position) {
            Ok(Stage::Waiting)
        } else if launched.any(|task| task.position == position) {
            Ok(Stage::Running)
        } else if self.jobs.has_changed(id) {
            Ok(Stage::Uncommitted)
        } else {
            stored_stage(id, position, storage)
        }
    }
}

/// For a task that will not run again.
fn stored_stage(id: JobId, position: u32, storage: &dyn Storage) -> Result<Stage, Error> {
    Ok(match storage.has_succeeded(id, position)? {
        true => Stage::Ended(State::Succeeded),
        false => Stage::Ended(State::Failed),
    })
}

//! The calls of an outside job manager. Each renews its job's lease. One that only lets go of
//! something succeeds for a job that has ended, and any other is refused.

use weir_protocol::agent::GrantId;
use weir_protocol::grants::{Done, Launched, Opened, RecallAnswer, Requested, Return, StopTasks};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Code, Error, JobId, Reason, ReasonCode, State};
use weir_records::{Progress, RequestRecord, Storage};

use crate::admission::NewJob;
use crate::drivers::opened::{NewTask, has_ended};
use crate::engine::{Command, Engine};
use crate::jobs::{Driver, Job};

impl Engine {
    pub(crate) fn is_open_job(&self, id: JobId) -> bool {
        self.jobs
            .get(id)
            .is_some_and(|job| matches!(job.driver, Driver::Opened(_)))
    }

    /// For an id that is not an open job's. Returns the progress of the opened job that once had
    /// it.
    pub(crate) fn ended_opened_job(
        &self,
        id: JobId,
        storage: &dyn Storage,
    ) -> Result<Progress, Error> {
        self.check_job_id(id)?;
        if !self.jobs.contains(id) {
            let (spec, progress) = storage.job(id)?;
            if spec.kind.is_opened() {
                return Ok(progress);
            }
        }
        let message = format!("job {id} was submitted with a command, so Weir manages it");
        Err(Error::new(
            Code::Conflict,
            message,
            "open a job of your own with POST /v1/jobs/open",
        ))
    }

    /// Notes a job manager's call, and says whether its job is open and not on its way to its end.
    fn take_call(&mut self, id: JobId, storage: &dyn Storage) -> Result<bool, Error> {
        if !self.is_open_job(id) {
            self.ended_opened_job(id, storage)?;
            return Ok(false);
        }
        self.hear_from_manager(id);
        Ok(self.jobs[id].progress.opened.ending.is_none())
    }

    fn take_call_on_open_job(&mut self, id: JobId, storage: &dyn Storage) -> Result<(), Error> {
        match self.take_call(id, storage)? {
            true => Ok(()),
            false => Err(has_ended(id)),
        }
    }
}

pub struct Open {
    pub job: NewJob,
    /// If the caller has an open job like this one, it takes that over and opens no other.
    pub adopt: bool,
    /// The grant in which the job manager runs, if it is a task.
    pub manager: Option<GrantId>,
}

impl Command for Open {
    type Reply = Opened;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Opened, Error> {
        let bytes = self.job.bytes();
        let NewJob {
            spec,
            payload,
            may_make_group,
            ..
        } = self.job;
        if self.adopt
            && let Some(id) = engine.find_job_to_adopt(&spec)
        {
            engine.hear_from_manager(id);
            engine.set_manager(id, self.manager);
            return Ok(engine.describe_opened(id, true));
        }
        if let Some(parent) = spec
            .kind
            .parent()
            .filter(|&parent| !engine.jobs.contains(parent))
        {
            return Err(has_ended(parent));
        }
        engine.check_limits(&spec, bytes, storage)?;
        let new_groups = engine.check_group(&spec.group, may_make_group)?;

        engine.make_groups(&spec, new_groups);
        engine.storage_limits.charge(&spec.user, bytes);
        let id = engine.create_job(Job::new(&spec, Progress::default()), spec, payload);
        engine.set_manager(id, self.manager);
        Ok(engine.describe_opened(id, false))
    }
}

/// Makes a request, or changes the one of the same name.
pub struct SetRequest {
    pub job: JobId,
    pub request: RequestRecord,
}

impl Command for SetRequest {
    type Reply = Requested;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Requested, Error> {
        engine.take_call_on_open_job(self.job, storage)?;
        engine.set_request(self.job, self.request)
    }
}

pub struct LaunchTasks {
    pub job: JobId,
    pub tasks: Vec<NewTask>,
}

impl Command for LaunchTasks {
    type Reply = Launched;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Launched, Error> {
        engine.take_call_on_open_job(self.job, storage)?;
        let tasks = engine.launch_opened_tasks(self.job, self.tasks, storage)?;
        Ok(Launched { tasks })
    }
}

pub struct StopOpenedTasks {
    pub job: JobId,
    pub stop: StopTasks,
}

impl Command for StopOpenedTasks {
    type Reply = Done;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Done, Error> {
        let is_open = engine.take_call(self.job, storage)?;
        if is_open {
            engine.stop_opened_tasks(self.job, &self.stop)?;
        }
        Ok(Done {})
    }
}

pub struct ReturnGrants {
    pub job: JobId,
    pub returned: Return,
}

impl Command for ReturnGrants {
    type Reply = Done;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Done, Error> {
        let is_open = engine.take_call(self.job, storage)?;
        if is_open {
            engine.return_opened_grants(self.job, self.returned)?;
        }
        Ok(Done {})
    }
}

pub struct AnswerRecall {
    pub job: JobId,
    pub answer: RecallAnswer,
}

impl Command for AnswerRecall {
    type Reply = Done;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Done, Error> {
        engine.take_call_on_open_job(self.job, storage)?;
        engine.answer_recall(self.job, &self.answer)?;
        Ok(Done {})
    }
}

pub struct RenewLease(pub JobId);

impl Command for RenewLease {
    type Reply = Done;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Done, Error> {
        engine.take_call_on_open_job(self.0, storage)?;
        Ok(Done {})
    }
}

pub struct CloseJob {
    pub job: JobId,
    /// Why the job failed. With none, it succeeded.
    pub failure: Option<String>,
}

impl Command for CloseJob {
    type Reply = Done;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<Done, Error> {
        let is_open = engine.take_call(self.job, storage)?;
        if is_open {
            let reason = self
                .failure
                .map(|failure| Reason::new(ReasonCode::JobManager, failure));
            let state = if reason.is_some() {
                State::Failed
            } else {
                State::Succeeded
            };
            engine.close_opened_job(self.job, state, reason, Action::Cancel);
        }
        Ok(Done {})
    }
}

/// Says how long a job's log of events is. The events themselves are read from the store.
pub struct ReadEventLog(pub JobId);

pub struct EventLog {
    pub length: u64,
    /// The job's lease, unless the job has ended.
    pub lease: Option<Micros>,
}

impl Command for ReadEventLog {
    type Reply = EventLog;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<EventLog, Error> {
        let id = self.0;
        if !engine.is_open_job(id) {
            let length = engine.ended_opened_job(id, storage)?.opened.events;
            return Ok(EventLog {
                length,
                lease: None,
            });
        }
        engine.renew_lease(id);
        let job = &engine.jobs[id];
        Ok(EventLog {
            length: job.progress.opened.events,
            lease: Some(job.opened().lease),
        })
    }
}

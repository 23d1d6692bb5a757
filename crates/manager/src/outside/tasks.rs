//! The tasks that outside job managers launch.

use std::collections::BTreeMap;
use std::sync::Arc;

use weir_core::NodeId;
use weir_protocol::agent::{Exit, GrantId, Outcome, OwnCommand, TaskSpec};
use weir_protocol::grants::{Event, Exited, StopTasks, TaskInGrant};
use weir_protocol::limits::{MAX_TASKS, MAX_TASKS_IN_A_GRANT};
use weir_protocol::units::seconds;
use weir_protocol::{Action, Code, Error, JobId, Reason, ReasonCode, State};

use super::Outside;
use super::grants::{notes, own_grant};
use crate::broker::{Broker, stop_order};
use crate::intake::NewTask;
use crate::outcome;
use crate::store::{Attempt, Record, Store, TaskId};

impl Outside {
    /// Launches all of the tasks or none, and returns their numbers.
    pub fn launch(
        &mut self,
        id: JobId,
        tasks: Vec<NewTask>,
        broker: &mut Broker,
        store: &Store,
    ) -> Result<Vec<u32>, Error> {
        self.check_room(id, &tasks, broker)?;
        let (grace, job) = (self.config.grace, self.job(id));
        let program = match job.program.clone() {
            Some(program) => program,
            None => job
                .program
                .insert(Arc::new(job.facts.program(id, &store.work(id)?.1, grace)))
                .clone(),
        };
        let numbers = job.progress.next..job.progress.next + tasks.len() as u32;
        job.progress.next = numbers.end;
        let mut by_grant = BTreeMap::<_, Vec<_>>::new();
        for (task, NewTask { grant, name, own }) in numbers.clone().zip(tasks) {
            // The node then keeps to the grant's end even if the manager is away.
            let left = notes(&broker.grant(grant).row)
                .ends_at
                .map(|at| at.saturating_sub(broker.now));
            let own = OwnCommand {
                time_limit: own.time_limit.into_iter().chain(left).min(),
                ..own
            };
            let spec = TaskSpec {
                launch: 0,
                index: task,
                attempt: 1,
                fenced: false,
                line: None,
                own: Some(own.into()),
            };
            by_grant.entry(grant).or_default().push((
                TaskId {
                    position: task,
                    attempt: 1,
                },
                spec,
            ));
            broker
                .notes_mut(grant)
                .names
                .extend(name.clone().map(|name| (task, name)));
            self.job(id).tasks.insert(task, grant);
            self.tell(id, Event::Launched(TaskInGrant { task, name, grant }));
        }
        for (grant, tasks) in by_grant {
            broker.launch(grant, &program, tasks);
            self.grants_to_review.insert(grant);
        }
        Ok(numbers.collect())
    }

    fn check_room(&self, id: JobId, tasks: &[NewTask], broker: &Broker) -> Result<(), Error> {
        if u64::from(self.jobs[&id].progress.next) + tasks.len() as u64 > MAX_TASKS {
            let message = format!("job {id} would have more than {MAX_TASKS} tasks");
            return Err(Error::new(Code::TooLarge, message, "open another job"));
        }
        let mut queued = BTreeMap::new();
        for &NewTask { grant: number, .. } in tasks {
            let grant = own_grant(id, number, broker)?;
            let queued = queued.entry(number).or_insert(grant.row.tasks.len());
            *queued += 1;
            if grant.recalled {
                let message = format!("grant {number} is on its way back, and takes no new task");
                return Err(Error::new(
                    Code::Recalled,
                    message,
                    "return it, and launch into another",
                ));
            } else if *queued > MAX_TASKS_IN_A_GRANT {
                let message = format!(
                    "grant {number} would have more than {MAX_TASKS_IN_A_GRANT} tasks in it"
                );
                return Err(Error::new(
                    Code::TooLarge,
                    message,
                    "launch more as they exit",
                ));
            }
        }
        Ok(())
    }

    /// A task that has ended is passed over.
    pub fn stop(&mut self, id: JobId, stop: &StopTasks, broker: &mut Broker) -> Result<(), Error> {
        let job = &self.jobs[&id];
        if let Some(task) = stop.tasks.iter().find(|&&task| task >= job.progress.next) {
            return Err(Error::new(
                Code::NotFound,
                format!("job {id} has no task {task}"),
                "use the numbers that launching gave",
            ));
        }
        let action = if stop.kill {
            Action::Kill
        } else {
            Action::Cancel
        };
        for (&task, &grant) in stop
            .tasks
            .iter()
            .filter_map(|task| job.tasks.get_key_value(task))
        {
            let launched = broker
                .grant(grant)
                .row
                .tasks
                .iter()
                .find(|(_, own)| own.position == task);
            if let Some(&(launch, _)) = launched {
                note_stop(grant, task, action, broker);
                broker.order(grant, stop_order(action, self.config.grace, Some(launch)));
            }
        }
        Ok(())
    }

    pub(super) fn stop_all_in(&self, grant: GrantId, action: Action, broker: &mut Broker) {
        let tasks = broker.grant(grant).row.tasks.clone();
        tasks
            .iter()
            .for_each(|(_, task)| note_stop(grant, task.position, action, broker));
        if !tasks.is_empty() {
            broker.order(grant, stop_order(action, self.config.grace, None));
        }
    }

    /// The node may have missed them. Only a running task is left in a grant after a reconnection.
    pub(super) fn repeat_stops(&self, grant: GrantId, broker: &mut Broker) {
        let row = &broker.grant(grant).row;
        let told = row
            .tasks
            .front()
            .and_then(|(launch, task)| Some((*launch, *notes(row).stopping.get(&task.position)?)));
        if let Some((launch, action)) = told {
            broker.order(grant, stop_order(action, self.config.grace, Some(launch)));
        }
    }

    fn forget(&mut self, id: JobId, grant: GrantId, task: u32, broker: &mut Broker) -> TaskInGrant {
        self.job(id).tasks.remove(&task);
        let notes = broker.notes_mut(grant);
        notes.stopping.remove(&task);
        TaskInGrant {
            task,
            name: notes.names.remove(&task),
            grant,
        }
    }

    pub(super) fn unstarted(
        &mut self,
        id: JobId,
        grant: GrantId,
        task: TaskId,
        broker: &mut Broker,
    ) {
        let task = self.forget(id, grant, task.position, broker);
        self.job(id).progress.cancelled += 1;
        self.tell(id, Event::Unstarted(task));
    }

    pub(super) fn exited(
        &mut self,
        id: JobId,
        grant: GrantId,
        task: TaskId,
        node: NodeId,
        exit: Exit,
        broker: &mut Broker,
    ) {
        let Exit {
            started,
            ended,
            outcome,
            stopped,
            output,
            usage,
            ..
        } = exit;
        let row = &broker.grant(grant).row;
        let is_late = notes(row).ends_at.is_some_and(|at| at <= broker.now);
        // A task that exits 0 on SIGTERM has saved its work, and not finished it.
        let (state, outcome) = match outcome {
            Outcome::OutOfMemory | Outcome::TimedOut | Outcome::Fault { .. } => {
                (State::Failed, outcome)
            }
            _ if stopped && row.evicted => (State::Cancelled, Outcome::Evicted),
            _ if stopped && is_late => (State::Failed, Outcome::TimedOut),
            _ if stopped => (State::Cancelled, outcome),
            Outcome::Exited(0) => (State::Succeeded, outcome),
            _ => (State::Failed, outcome),
        };
        let progress = &mut self.job(id).progress;
        progress.usage.add(usage);
        *match state {
            State::Succeeded => &mut progress.succeeded,
            State::Failed => &mut progress.failed,
            _ => &mut progress.cancelled,
        } += 1;
        let reason = match outcome {
            Outcome::Lost => Some(Reason::new(
                ReasonCode::Lost,
                "its node or its supervisor died under it",
            )),
            _ => outcome::reason(&outcome),
        };
        let (name, exit_code) = (
            self.forget(id, grant, task.position, broker).name,
            outcome::exit_code(&outcome),
        );
        let (started_at, ended_at) = (seconds(started), seconds(ended));
        self.tell(
            id,
            Event::Exited(Exited {
                task: task.position,
                name,
                grant,
                state,
                exit_code,
                reason,
                started_at,
                ended_at,
            }),
        );
        self.records.push(Record::Attempt(
            id,
            Attempt {
                task,
                node,
                started,
                ended,
                state,
                outcome,
                output,
                usage,
            },
            broker.grant(grant).size,
        ));
    }
}

/// A kill is not undone by a later, milder stop.
fn note_stop(grant: GrantId, task: u32, action: Action, broker: &mut Broker) {
    let told = broker
        .notes_mut(grant)
        .stopping
        .entry(task)
        .or_insert(action);
    *told = if action == Action::Kill {
        action
    } else {
        *told
    };
}

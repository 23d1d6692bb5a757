//! Cancelling, requeueing and signalling some of a job's tasks.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use weir_protocol::agent::{GrantId, Launch, Order};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Array, Code, Error, JobId, TaskAction};
use weir_records::TaskId;

use super::job::{Driver, Job};
use crate::broker::stop_order;
use crate::engine::Engine;

fn order_for(action: TaskAction, launch: Launch, grace: Micros) -> Order {
    match action {
        TaskAction::Cancel | TaskAction::Requeue => stop_order(Action::Cancel, grace, Some(launch)),
        TaskAction::Kill => stop_order(Action::Kill, grace, Some(launch)),
        TaskAction::Signal(signal) => Order::Signal {
            launch,
            signal: signal.into(),
            first_only: false,
        },
        TaskAction::SignalFirst(signal) => Order::Signal {
            launch,
            signal: signal.into(),
            first_only: true,
        },
    }
}

fn is_cancel(action: TaskAction) -> bool {
    matches!(action, TaskAction::Cancel | TaskAction::Kill)
}

fn check_action(id: JobId, job: &Job, names_tasks: bool, action: TaskAction) -> Result<(), Error> {
    match (action, &job.driver) {
        (_, Driver::Pods(_)) => Err(Error::new(
            Code::Conflict,
            format!("the tasks of job {id} are pods"),
            "use kubectl",
        )),
        (TaskAction::Signal(number) | TaskAction::SignalFirst(number), _)
            if Signal::try_from(i32::from(number)).is_err() =>
        {
            Err(Error::invalid(
                format!("{number} is not a signal"),
                "use one from 1 to 31",
            ))
        }
        (TaskAction::Requeue, Driver::Opened(_)) => Err(Error::new(
            Code::Conflict,
            format!("a job manager launches the tasks of job {id}, so Weir cannot run them again"),
            "cancel them, and let the job manager launch others",
        )),
        _ if is_cancel(action) && (!names_tasks || job.is_gang()) => Err(Error::invalid(
            "only chosen tasks of an array can be cancelled so",
            "name some, or cancel the job",
        )),
        _ => Ok(()),
    }
}

impl Engine {
    /// With no `indices`, every running task is meant. Says how many tasks were there to be
    /// changed.
    pub(crate) fn change_tasks(
        &mut self,
        id: JobId,
        indices: Option<&Array>,
        action: TaskAction,
    ) -> Result<u64, Error> {
        let job = &mut self.jobs[id];
        check_action(id, job, indices.is_some(), action)?;
        let chosen: Option<BTreeSet<u32>> = indices.map(|indices| {
            indices
                .indices()
                .filter_map(|index| job.position_of(index))
                .collect()
        });
        // A task that was sent ahead may have started by now. One that a job manager queued has not.
        let is_for_running_only = matches!(job.driver, Driver::Opened(_)) && !is_cancel(action);
        let mut changed = 0;
        if is_cancel(action) {
            for &position in chosen.iter().flatten() {
                changed += u64::from(job.cancel_unlaunched(position));
            }
        }
        for grant in job.grants.clone() {
            let mut launched = self.broker.grant(grant).record.tasks.clone();
            if is_for_running_only || chosen.is_none() {
                launched.truncate(1);
            }
            if let Some(chosen) = &chosen {
                launched.retain(|(_, task)| chosen.contains(&task.position));
            }
            for (launch, task) in launched {
                self.note_task_action(grant, task, action);
                self.broker
                    .order(grant, order_for(action, launch, self.config().grace));
                changed += 1;
            }
        }
        self.jobs.mark_changed(id);
        Ok(changed)
    }

    /// Stores that a task is to stop, as the order may have to be repeated, and decides its fate.
    fn note_task_action(&mut self, grant: GrantId, task: TaskId, action: TaskAction) {
        let job = &mut self.jobs[self.broker.grant(grant).job()];
        let stopping = &mut job.progress.stopping;
        match (action, &job.driver) {
            (TaskAction::Signal(_) | TaskAction::SignalFirst(_), _) => {}
            (TaskAction::Kill, Driver::Opened(_)) => {
                self.note_opened_stop(grant, task, Action::Kill)
            }
            (_, Driver::Opened(_)) => self.note_opened_stop(grant, task, Action::Cancel),
            // A requeue does not undo a cancel.
            (TaskAction::Requeue, _) => {
                stopping.entry(task.position).or_insert(action);
            }
            (TaskAction::Cancel | TaskAction::Kill, _) => {
                stopping.insert(task.position, action);
            }
        }
    }

    /// Tells a node again to stop the task that runs in a grant, if its owner had it stopped.
    pub(crate) fn repeat_task_stop(&mut self, grant: GrantId) {
        let granted = self.broker.grant(grant);
        if let Some((launch, task)) = granted.running_task()
            && let Some(&action) = self.jobs[granted.job()]
                .progress
                .stopping
                .get(&task.position)
        {
            self.broker
                .order(grant, order_for(action, launch, self.config().grace));
        }
    }
}

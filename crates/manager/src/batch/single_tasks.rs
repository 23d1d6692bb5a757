//! Cancelling, requeueing and signalling some of a job's tasks.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use weir_protocol::agent::{GrantId, Order};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Array, Error, JobId, TaskAction};

use super::Batch;
use super::job::Job;
use crate::broker::{Broker, stop_order};

fn order(action: TaskAction, launch: u32, grace: Micros) -> Order {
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

impl Batch {
    /// Says how many tasks were there to be changed.
    pub fn change_tasks(
        &mut self,
        id: JobId,
        tasks: Option<&Array>,
        action: TaskAction,
        broker: &mut Broker,
    ) -> Result<u64, Error> {
        let Some(job) = self.jobs.get_mut(&id) else {
            return Ok(0);
        };
        let is_cancel = matches!(action, TaskAction::Cancel | TaskAction::Kill);
        if let TaskAction::Signal(number) | TaskAction::SignalFirst(number) = action {
            Signal::try_from(i32::from(number)).map_err(|_| {
                Error::invalid(format!("{number} is not a signal"), "use one from 1 to 31")
            })?;
        } else if is_cancel && (tasks.is_none() || job.is_gang) {
            return Err(Error::invalid(
                "only chosen tasks of an array can be cancelled so",
                "name some, or cancel the job",
            ));
        }
        let chosen: Option<BTreeSet<_>> = tasks.map(|tasks| {
            tasks
                .indices()
                .filter_map(|index| job.position_of(index))
                .collect()
        });
        let mut changed = chosen
            .iter()
            .flatten()
            .filter(|&&position| is_cancel && job.skip(position))
            .count() as u64;
        // One that has just left its grant may be about to be queued again.
        for task in broker.unheard_tasks(id).filter(|_| is_cancel) {
            if chosen
                .as_ref()
                .is_some_and(|chosen| chosen.contains(&task.position))
            {
                job.progress.stopping.insert(task.position, action);
                changed += 1;
            }
        }
        for &grant in &job.grants {
            let launched = broker.grant(grant).row.tasks.clone();
            // Those that were sent ahead may have started by now, but only a cancel is meant for them if not.
            for (launch, task) in launched.into_iter().take(if is_cancel || tasks.is_some() {
                usize::MAX
            } else {
                1
            }) {
                if chosen
                    .as_ref()
                    .is_none_or(|chosen| chosen.contains(&task.position))
                {
                    if is_cancel
                        || (action == TaskAction::Requeue
                            && !job.progress.stopping.contains_key(&task.position))
                    {
                        job.progress.stopping.insert(task.position, action);
                    }
                    broker.order(grant, order(action, launch, self.grace));
                    changed += 1;
                }
            }
        }
        self.touch(id);
        Ok(changed)
    }
}

impl Job {
    /// The node may have missed them.
    pub fn repeat_stops(&self, grant: GrantId, grace: Micros, broker: &mut Broker) {
        if let Some(&(launch, task)) = broker.grant(grant).row.tasks.front()
            && let Some(&action) = self.progress.stopping.get(&task.position)
        {
            broker.order(grant, order(action, launch, grace));
        }
    }
}

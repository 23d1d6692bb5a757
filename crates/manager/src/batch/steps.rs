//! Steps: jobs of one task that run beside a task of another job, inside its grant.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use weir_core::NodeId;
use weir_protocol::agent::GrantId;
use weir_protocol::{Action, Code, Error, JobId, Reason, ReasonCode, Resources, Within};

use super::{Batch, part};
use crate::broker::Broker;
use crate::store::{Facts, Guest, TaskId};

#[derive(Debug)]
pub struct Step {
    pub within: Within,
    resources: Resources,
    /// Its host stops when the node's lease ends, so it must too.
    pub is_fenced: bool,
}

impl Step {
    pub fn new(within: Within, facts: &Facts) -> Self {
        Self {
            within,
            resources: facts.resources.clone(),
            is_fenced: false,
        }
    }
}

/// The steps that each user runs on each node. Steps that ask for nothing fit in any grant, and yet each has a
/// supervisor, so they have a limit of their own (R10).
#[derive(Default)]
pub struct StepSlots(FxHashMap<(NodeId, Box<str>), Slots>);

#[derive(Default)]
struct Slots {
    taken: u64,
    /// The steps that have found them all taken.
    waiting: BTreeSet<JobId>,
}

impl StepSlots {
    pub fn take(&mut self, node: NodeId, user: &str) {
        self.0.entry((node, user.into())).or_default().taken += 1;
    }

    /// Returns the steps that may now be able to start.
    pub fn give_back(&mut self, node: NodeId, user: &str) -> BTreeSet<JobId> {
        let key = (node, user.into());
        let slots = self.0.get_mut(&key).expect("the step took a slot");
        slots.taken -= 1;
        let waiting = std::mem::take(&mut slots.waiting);
        if slots.taken == 0 {
            self.0.remove(&key);
        }
        waiting
    }

    /// Says whether a slot is free. If none is, the step will be woken when one is.
    fn is_free_for(&mut self, step: JobId, node: NodeId, user: &str, limit: u64) -> bool {
        let Some(slots) = self
            .0
            .get_mut(&(node, user.into()))
            .filter(|slots| slots.taken >= limit)
        else {
            return true;
        };
        slots.waiting.insert(step);
        false
    }
}

fn fits(need: &Resources, room: &Resources) -> bool {
    need.0
        .iter()
        .all(|(name, &amount)| amount <= room.get(name))
}

impl Batch {
    /// The launched tasks that a step may run beside, with their grants.
    fn hosts(&self, within: Within, broker: &Broker) -> Vec<(GrantId, TaskId)> {
        let Some(job) = self.jobs.get(&within.job).filter(|job| job.step.is_none()) else {
            return Vec::new();
        };
        let position = within.task.map(|index| job.position_of(index));
        let is_meant = |task: &TaskId| {
            position.map_or(job.is_gang || job.total == 1, |position| {
                position == Some(task.position)
            })
        };
        let launched = job.grants.iter().flat_map(|&id| {
            broker
                .grant(id)
                .row
                .tasks
                .iter()
                .map(move |&(_, task)| (id, task))
        });
        launched.filter(|(_, task)| is_meant(task)).collect()
    }

    /// Refuses a step that could never run, and numbers one that has no number.
    pub fn admit_step(&self, facts: &mut Facts, broker: &mut Broker) -> Result<(), Error> {
        let Some(within) = &mut facts.within else {
            return Ok(());
        };
        let (id, hosts) = (within.job, self.hosts(*within, broker));
        let Some(&(first, _)) = hosts.first() else {
            let message = format!("job {id} has no such running task for a step to run beside");
            return Err(Error::new(
                Code::JobEnded,
                message,
                format!("see `weir job {id} --tasks`"),
            ));
        };
        let (job, (_, whole)) = (&self.jobs[&id], broker.room_in(first));
        if *job.user != facts.user {
            return Err(Error::new(
                Code::Forbidden,
                format!("job {id} belongs to user {}", job.user),
                "use one of your own",
            ));
        } else if !fits(&facts.resources, &whole) {
            let message = format!(
                "the step needs {}, but each task of job {id} has {whole}",
                facts.resources
            );
            return Err(Error::new(Code::CannotFit, message, "ask for less"));
        }
        let counter = job
            .grants
            .first()
            .filter(|_| job.is_gang)
            .map_or(first, |&grant| grant);
        within
            .step
            .get_or_insert_with(|| broker.number_step(counter));
        Ok(())
    }

    /// Those that name the task, and those that would go beside any.
    pub(super) fn review_steps_beside(&mut self, id: JobId, task: TaskId) {
        if self.steps.is_empty() {
            return;
        }
        for named in [None, Some(self.jobs[&id].index_at(task.position))] {
            self.to_review.extend(
                self.steps
                    .range((id, named, 0)..=(id, named, JobId::MAX))
                    .map(|&(.., step)| step),
            );
        }
    }

    /// Starts a step that has room, and stops one whose host has gone.
    pub(super) fn review_step(&mut self, id: JobId, broker: &mut Broker) {
        let job = &self.jobs[&id];
        let step = job.step.as_ref().expect("it is a step");
        let is_stranded = match job
            .grants
            .first()
            .and_then(|&grant| broker.grant(grant).row.guest.as_ref())
        {
            Some(guest) => broker
                .grant(guest.host)
                .row
                .tasks
                .iter()
                .all(|&(_, task)| task != guest.beside),
            None if job.wanted > 0 => false,
            None => {
                let hosts = self.hosts(step.within, broker);
                let has_room = |&&(host, _): &&(GrantId, TaskId)| {
                    let node = broker.grant(host).row.node;
                    job.ready() > 0
                        && self.step_slots.is_free_for(
                            id,
                            node,
                            &job.user,
                            broker.task_limit_on(node),
                        )
                        && fits(&step.resources, &broker.room_in(host).0)
                };
                if let Some(&(host, beside)) = hosts.iter().find(has_room) {
                    self.step_slots.take(broker.grant(host).row.node, &job.user);
                    let is_fenced = self.jobs[&step.within.job].is_fenced(beside);
                    broker.grant_inside(
                        part(id),
                        Guest {
                            host,
                            beside,
                            resources: step.resources.clone(),
                        },
                    );
                    let job = self.jobs.get_mut(&id).expect("it has not ended");
                    job.wanted = 1;
                    return job
                        .step
                        .iter_mut()
                        .for_each(|step| step.is_fenced = is_fenced);
                }
                hosts.is_empty()
            }
        };
        if is_stranded && job.progress.stop.is_none() {
            self.change(
                id,
                Action::Cancel,
                &Reason::new(
                    ReasonCode::Cancelled,
                    "the task that it ran beside has ended",
                ),
                broker,
            );
        }
    }
}

pub fn why(step: &Step) -> Reason {
    Reason::new(
        ReasonCode::Step,
        format!(
            "other steps have the room that it needs in job {}, or its user's `max_tasks_on_a_node`",
            step.within.job
        ),
    )
}

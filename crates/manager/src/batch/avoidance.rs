//! Keeping a job off the nodes that fail it. A broken node is always the one with room, so without this it would take
//! and fail a whole queue.
//!
//! A node is given only the tasks that do not shun it. When the job has none for it, the job *avoids* the node for a
//! while, which means that the scheduler grants it nothing there.

use weir_core::{NodeId, SECOND};
use weir_protocol::units::Micros;
use weir_protocol::{JobId, Reason, ReasonCode};

use super::job::Job;
use super::setbacks::{Avoided, Cause, FIRST_AVOIDANCE, Setbacks, avoidance_period};
use super::{Batch, part};
use crate::broker::Broker;
use crate::store::TaskId;

/// An attempt that ran for this long shows that its node works. Its retry goes elsewhere only if it need not wait.
const LONG_RUN: Micros = 600 * SECOND;
/// How many waiting retries are looked at for one that a node may take. If there are this many and it may take none, it
/// gets no fresh tasks either, or it would fail them faster than other nodes could make them good.
const RETRIES_SEARCHED: usize = 64;

impl Job {
    pub(super) fn setback_key(&self, task: TaskId) -> u32 {
        if self.is_gang { 0 } else { task.position }
    }

    fn first_retry_for(&self, node: NodeId, setbacks: &Setbacks) -> Option<TaskId> {
        let mut waiting = self.progress.again.iter().take(RETRIES_SEARCHED);
        waiting
            .find(|task| !setbacks.shuns(task.position, node))
            .copied()
    }

    fn may_launch_a_fresh_task(&self) -> bool {
        let retries = self.progress.again.len();
        self.is_gang || (retries < RETRIES_SEARCHED && self.ready() as usize > retries)
    }

    /// The next task that does not shun this node.
    pub fn next_task_for(&mut self, node: NodeId) -> Option<TaskId> {
        let Some(setbacks) = &self.setbacks else {
            return self.next_task();
        };
        let task = match self.first_retry_for(node, setbacks) {
            Some(retry) => self.progress.again.take(&retry)?,
            None if self.may_launch_a_fresh_task() => self.next_fresh_task()?,
            None => return None,
        };
        let avoided = self
            .setbacks
            .iter_mut()
            .flat_map(|setbacks| setbacks.avoided.values_mut());
        avoided.for_each(|avoided| avoided.has_launched_elsewhere = true);
        Some(task)
    }
}

impl Batch {
    fn setbacks_mut(&mut self, id: JobId) -> &mut Setbacks {
        self.job_mut(id).setbacks.get_or_insert_default()
    }

    /// Notes where a task failed that is to run again. `ran` is how long it ran, if its end is known.
    pub(super) fn note_failure(
        &mut self,
        id: JobId,
        task: TaskId,
        node: NodeId,
        ran: Option<Micros>,
        broker: &mut Broker,
    ) {
        let key = self.jobs[&id].setback_key(task);
        let setbacks = self.setbacks_mut(id);
        let is_worth_waiting = ran.is_some_and(|ran| ran < LONG_RUN);
        if !is_worth_waiting
            && !broker.has_room_without(part(id), &setbacks.avoided_nodes_and(node))
        {
            return;
        }
        let own = setbacks.tasks.entry(key).or_default();
        own.failures += 1;
        own.shun(node);
        let shunned = own.shuns.clone();
        // A gang's tasks do not choose among its grants, so the scheduler must keep it off those nodes, the latest first.
        if self.jobs[&id].is_gang {
            for node in shunned.into_iter().rev() {
                self.avoid_after_failure(id, node, key, broker);
            }
        }
    }

    pub(super) fn forget_setbacks(&mut self, id: JobId, task: TaskId) {
        let job = self.job_mut(id);
        if let Some(setbacks) = job.setbacks.as_mut().filter(|_| !job.is_gang) {
            setbacks.tasks.remove(&task.position);
        }
    }

    /// Deals with a node that every waiting task shuns. The job avoids it, unless the tasks have failed on all the
    /// others too. It is then forgiven, and this says so, as it may now be given a task.
    pub(super) fn avoid_or_forgive(&mut self, id: JobId, node: NodeId, broker: &Broker) -> bool {
        let job = &self.jobs[&id];
        let (Some(setbacks), Some(first)) = (&job.setbacks, job.progress.again.first()) else {
            return false;
        };
        let key = first.position;
        if job.ready() == 0 || !setbacks.shuns(key, node) {
            return false;
        }
        if setbacks.tasks[&key].refused_by.contains(&node) {
            self.avoid_refuser(id, node, key, broker);
            return false;
        }
        self.avoid_after_failure(id, node, key, broker);
        let setbacks = self.setbacks_mut(id);
        let is_forgiven = !setbacks.avoided.contains_key(&node);
        if is_forgiven {
            setbacks.forgive(node);
        }
        is_forgiven
    }

    /// Does nothing if the job would be left with no node.
    fn avoid_after_failure(&mut self, id: JobId, node: NodeId, key: u32, broker: &Broker) {
        let setbacks = self.setbacks_mut(id);
        if setbacks.avoided.contains_key(&node)
            || !broker.could_run_without(part(id), &setbacks.avoided_nodes_and(node))
        {
            return;
        }
        let until = broker.now + avoidance_period(setbacks.tasks[&key].failures);
        self.avoid(id, node, Cause::Failure, until);
    }

    /// Avoids a node that has refused the task at `key`. If no other is left, those that have not refused it get their try.
    pub(super) fn avoid_refuser(&mut self, id: JobId, node: NodeId, key: u32, broker: &Broker) {
        let setbacks = self.setbacks_mut(id);
        if !broker.could_run_without(part(id), &setbacks.avoided_nodes_and(node)) {
            let refused_by = setbacks.tasks[&key].refused_by.clone();
            self.stop_avoiding(id, |other, _| !refused_by.contains(&other));
        }
        self.back_off_from(id, node, broker.now);
    }

    /// Avoids a node for a refusal, and for longer each time.
    pub(super) fn back_off_from(&mut self, id: JobId, node: NodeId, now: Micros) {
        let setbacks = self.setbacks_mut(id);
        if setbacks
            .avoided
            .get(&node)
            .is_some_and(|avoided| avoided.cause == Cause::Refusal)
        {
            return;
        }
        let refuser = setbacks.refusers.entry(node).or_default();
        refuser.times_avoided += 1;
        let until = now + avoidance_period(refuser.times_avoided);
        self.avoid(id, node, Cause::Refusal, until);
    }

    fn avoid(&mut self, id: JobId, node: NodeId, cause: Cause, until: Micros) {
        self.setbacks_mut(id).avoided.insert(
            node,
            Avoided {
                cause,
                until,
                has_launched_elsewhere: false,
            },
        );
        self.avoidance_alarms.insert((until, id, node));
        self.changed_avoidance.insert(id);
    }

    pub(super) fn stop_avoiding(&mut self, id: JobId, is_over: impl Fn(NodeId, &Avoided) -> bool) {
        let avoided = &mut self.setbacks_mut(id).avoided;
        let before = avoided.len();
        avoided.retain(|&node, avoided| !is_over(node, avoided));
        if avoided.len() < before {
            self.changed_avoidance.insert(id);
        }
    }

    /// This waits for the end of a turn. Most jobs have by then returned their grant, and are then cheap to move.
    pub(super) fn tell_scheduler_of_avoidance(&mut self, broker: &mut Broker) {
        while let Some(id) = self.changed_avoidance.pop_first() {
            if let Some(setbacks) = self.jobs.get(&id).and_then(|job| job.setbacks.as_ref()) {
                broker.avoid(part(id), setbacks.avoided_nodes());
            }
        }
    }

    /// Stops avoiding the nodes on which tasks have failed, once the retries that shun them are out of the way.
    pub(super) fn review_avoidance(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else {
            return;
        };
        let Some(setbacks) = &job.setbacks else {
            return;
        };
        let is_over = |node, avoided: &Avoided| match job.is_gang {
            true => avoided.has_launched_elsewhere,
            false => job.progress.again.is_empty() || job.first_retry_for(node, setbacks).is_some(),
        };
        let after_failure = setbacks
            .avoided
            .iter()
            .filter(|(_, avoided)| avoided.cause == Cause::Failure);
        let over: Vec<_> = after_failure
            .filter(|&(&node, avoided)| is_over(node, avoided))
            .map(|(&node, _)| node)
            .collect();
        self.stop_avoiding(id, |node, _| over.contains(&node));
    }

    /// Gives nodes another chance once they have been avoided for their time.
    pub(super) fn end_due_avoidances(&mut self, now: Micros) {
        while let Some(&(at, id, node)) =
            self.avoidance_alarms.first().filter(|&&(at, ..)| at <= now)
        {
            self.avoidance_alarms.pop_first();
            let Some(job) = self.jobs.get(&id) else {
                continue;
            };
            let Some(setbacks) = &job.setbacks else {
                continue;
            };
            let Some(avoided) = setbacks
                .avoided
                .get(&node)
                .filter(|avoided| avoided.until == at)
            else {
                continue;
            };
            if avoided.cause == Cause::Failure && avoided.has_launched_elsewhere {
                // Other nodes are working through the retries, so these need not go back to this one.
                self.avoid(id, node, Cause::Failure, now + FIRST_AVOIDANCE);
                continue;
            }
            // Tasks that have not been there make the better test, as the fault may be that of the ones that have.
            let has_other_tasks =
                job.first_retry_for(node, setbacks).is_some() || job.may_launch_a_fresh_task();
            if job.is_gang || !has_other_tasks {
                self.setbacks_mut(id).forgive(node);
            }
            self.stop_avoiding(id, |other, _| other == node);
        }
    }
}

/// Why a job that runs nowhere waits, if it is for avoiding a node.
pub fn why(job: &Job, broker: &Broker) -> Option<Reason> {
    let nodes = &job
        .setbacks
        .as_ref()
        .filter(|_| job.grants.is_empty())?
        .avoided;
    let (&first, avoided) = nodes.first_key_value()?;
    let more = if nodes.len() > 1 {
        format!(" and {} more", nodes.len() - 1)
    } else {
        String::new()
    };
    let what = if avoided.cause == Cause::Refusal {
        "could not start"
    } else {
        "has just failed"
    };
    let message = format!(
        "it {what} on {}{more}, and waits for another node",
        broker.node(first).name
    );
    Some(Reason::new(ReasonCode::OtherNode, message))
}

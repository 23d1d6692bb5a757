//! Keeping a job away from nodes that fail it. A broken node is always the one with room, so without this it would
//! take and fail a whole queue.
//!
//! A task that a node cannot start is handed back as if it had never been launched, and the job avoids that node for a
//! while. A retry is not given to a node on which the task has failed, and the job avoids that node once it has nothing
//! else for it. None of this is stored: after a restart the job finds out again.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weir_api::agent::{Exit, GrantId, Outcome};
use weir_api::units::Micros;
use weir_api::{JobId, Reason};
use weir_core::{NodeId, SECOND};

use super::job::Job;
use super::{Batch, part};
use crate::broker::Broker;
use crate::store::TaskId;

/// Refusals by this many nodes that start other jobs show that the fault is the task's own.
const TRUSTED_REFUSALS: u32 = 3;
/// Nodes that start nothing prove nothing, as a whole rack may have lost a mount. Yet a mistyped command must end.
const MOST_REFUSALS: usize = 32;
/// For this long after a task has been given up on, others that are refused for the same cause fail at once.
const CAUSE_REMEMBERED: Micros = 60 * SECOND;
/// A node is avoided for this long at first, and four times as long after each further setback, up to the longest.
const FIRST_AVOIDANCE: Micros = 30 * SECOND;
const LONGEST_AVOIDANCE: Micros = 3600 * SECOND;
/// An attempt that ran for this long shows that its node works. Its retry goes elsewhere only if it need not wait.
const LONG_RUN: Micros = 600 * SECOND;
/// How many waiting retries are looked at for one that a node may take. If there are this many and it may take none, it
/// gets no fresh tasks either, or it would fail them faster than other nodes could make them good.
const RETRIES_SEARCHED: usize = 64;

#[derive(Debug, Default)]
pub struct Avoidance {
    /// By the task's position. A gang counts at 0.
    tasks: FxHashMap<u32, Setbacks>,
    /// The nodes on which the scheduler grants the job nothing.
    nodes: BTreeMap<NodeId, Avoided>,
    /// How often each node has been avoided for a refusal.
    refusals_by_node: FxHashMap<NodeId, u32>,
    /// The gist of the cause for which a task was last given up on, and until when that holds.
    own_fault: Option<(String, Micros)>,
    /// What the last node that could not start a task said.
    last_refusal: Option<String>,
}

#[derive(Debug, Default)]
struct Setbacks {
    failures: u32,
    failed_on: Vec<NodeId>,
    refused_by: Vec<NodeId>,
    trusted_refusals: u32,
}

#[derive(Clone, Copy, Debug)]
struct Avoided {
    cause: Cause,
    until: Micros,
    /// The job has launched a task since this began.
    has_launched: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Refusal,
    Failure,
}

fn period(setbacks: u32) -> Micros {
    FIRST_AVOIDANCE.saturating_mul(4u64.saturating_pow(setbacks.saturating_sub(1))).min(LONGEST_AVOIDANCE)
}

/// A cause without its node's name, and without digits, because a path may have a task's index in it.
fn gist(cause: &str, node: &str) -> String {
    cause.replace(&format!(" on {node}"), "").replace(|c: char| c.is_ascii_digit(), "")
}

impl Avoidance {
    fn avoided_and(&self, node: NodeId) -> Vec<NodeId> {
        self.nodes.keys().copied().chain([node]).collect()
    }

    fn has_failed_on(&self, position: u32, node: NodeId) -> bool {
        self.tasks.get(&position).is_some_and(|task| task.failed_on.contains(&node))
    }

    fn forget_failures_on(&mut self, node: NodeId) {
        self.tasks.values_mut().for_each(|task| task.failed_on.retain(|&other| other != node));
    }

    /// Notes a refusal, and says whether the task is worth trying on another node.
    fn note_refusal(&mut self, id: JobId, key: u32, node: NodeId, cause: &str, broker: &Broker) -> bool {
        let gist = gist(cause, &broker.node(node).name);
        let is_known = |(known, until): &(String, Micros)| broker.now < *until && *known == gist;
        if self.own_fault.as_ref().is_some_and(is_known) {
            return false;
        }
        let task = self.tasks.entry(key).or_default();
        if !task.refused_by.contains(&node) {
            task.refused_by.push(node);
            task.trusted_refusals += u32::from(broker.trusts_refusal(node, id));
        }
        let has_tried_enough =
            task.trusted_refusals >= TRUSTED_REFUSALS || task.refused_by.len() >= MOST_REFUSALS;
        let mut refusers = task.refused_by.clone();
        let avoided = self.nodes.iter().filter(|(_, avoided)| avoided.cause == Cause::Refusal);
        refusers.extend(avoided.map(|(&node, _)| node));
        let has_other_nodes = broker.could_run_without(part(id), &refusers) || broker.expects_nodes();
        if has_tried_enough || !has_other_nodes {
            self.own_fault = Some((gist, broker.now + CAUSE_REMEMBERED));
            return false;
        }
        true
    }
}

impl Job {
    fn setback_key(&self, task: TaskId) -> u32 {
        if self.is_gang { 0 } else { task.position }
    }

    fn first_retry_for(&self, node: NodeId, avoidance: &Avoidance) -> Option<TaskId> {
        let mut waiting = self.progress.again.iter().take(RETRIES_SEARCHED);
        waiting.find(|task| !avoidance.has_failed_on(task.position, node)).copied()
    }

    /// The next task that has not failed on this node.
    pub fn next_task_for(&mut self, node: NodeId) -> Option<TaskId> {
        let Some(avoidance) = &self.avoidance else { return self.next_task() };
        let retries = self.progress.again.len();
        let task = match self.first_retry_for(node, avoidance) {
            Some(retry) => self.progress.again.take(&retry),
            None if self.is_gang || (retries < RETRIES_SEARCHED && self.ready() as usize > retries) => {
                self.next_fresh_task()
            }
            None => None,
        };
        if let (Some(_), Some(avoidance)) = (task, &mut self.avoidance) {
            avoidance.nodes.values_mut().for_each(|avoided| avoided.has_launched = true);
        }
        task
    }
}

impl Batch {
    /// Hands a task back if its node could not start it and another might. Otherwise the exit stands.
    pub(super) fn try_elsewhere(
        &mut self,
        grant: GrantId,
        task: TaskId,
        exit: &mut Exit,
        broker: &mut Broker,
    ) -> bool {
        let row = &broker.grant(grant).row;
        let (id, node) = (row.part.job, row.node);
        let job = self.jobs.get_mut(&id).expect("a job with a grant has not ended");
        let (Outcome::Fault { cause, .. }, true) = (&mut exit.outcome, exit.unfit_node) else {
            // The task began, so an earlier cause for giving up may have gone.
            job.avoidance.iter_mut().for_each(|avoidance| avoidance.own_fault = None);
            return false;
        };
        let progress = &job.progress;
        let is_ending = progress.stop.is_some()
            || progress.stopping.contains_key(&task.position)
            || progress.round.leader.is_some()
            || (job.is_gang && progress.failed > 0);
        if is_ending || job.step.is_some() {
            return false;
        }
        let key = job.setback_key(task);
        let avoidance = job.avoidance.get_or_insert_default();
        if !avoidance.note_refusal(id, key, node, cause, broker) {
            let tried = avoidance.tasks.remove(&key).map_or(0, |task| task.refused_by.len());
            if tried > 1 {
                *cause += &format!(" (tried on {tried} nodes)");
            }
            // The gang may have been on its way to another try, for the refusal of another of its tasks.
            job.progress.round.is_evicted = false;
            self.stop_avoiding(id, broker, |_, avoided| avoided.cause == Cause::Refusal);
            return false;
        }

        avoidance.last_refusal = Some(cause.clone());
        let is_news = avoidance.nodes.get(&node).is_none_or(|avoided| avoided.cause != Cause::Refusal);
        let refusals = avoidance.refusals_by_node.entry(node).or_default();
        *refusals += u32::from(is_news);
        let until = broker.now + period(*refusals);
        job.hand_back(task);
        broker.recall(grant);
        if is_news {
            let name = &broker.node(node).name;
            tracing::warn!(job = id, node = name, cause, "a node cannot start a job, which will try others");
            // A node that has only failed a task is better than none.
            self.stop_avoiding(id, broker, |_, avoided| avoided.cause == Cause::Failure);
            self.avoid(id, node, Cause::Refusal, until, broker);
        }
        true
    }

    /// Notes where a task failed that is to run again.
    pub(super) fn note_failure(
        &mut self,
        id: JobId,
        task: TaskId,
        node: NodeId,
        ran: Option<Micros>,
        broker: &mut Broker,
    ) {
        let job = self.jobs.get_mut(&id).expect("a job with a grant has not ended");
        let key = job.setback_key(task);
        let avoidance = job.avoidance.get_or_insert_default();
        let is_worth_waiting = ran.is_some_and(|ran| ran < LONG_RUN);
        if !is_worth_waiting && !broker.has_room_without(part(id), &avoidance.avoided_and(node)) {
            return;
        }
        let setbacks = avoidance.tasks.entry(key).or_default();
        setbacks.failures += 1;
        setbacks.failed_on.retain(|&other| other != node);
        setbacks.failed_on.push(node);
        // A gang's tasks do not choose among grants, so the scheduler must keep it off those nodes, the latest first.
        if job.is_gang {
            for node in setbacks.failed_on.clone().into_iter().rev() {
                self.avoid_after_failure(id, node, broker);
            }
        }
    }

    /// Avoids a node for which the job has no task, and says whether it could. If no other node could run the job,
    /// this one may have its retries after all.
    pub(super) fn avoid_after_failure(&mut self, id: JobId, node: NodeId, broker: &mut Broker) -> bool {
        let job = self.jobs.get_mut(&id).expect("the job has not ended");
        let key = job.progress.again.first().map_or(0, |&task| job.setback_key(task));
        let Some(avoidance) = job.avoidance.as_mut().filter(|avoidance| avoidance.has_failed_on(key, node))
        else {
            return false;
        };
        if !broker.could_run_without(part(id), &avoidance.avoided_and(node)) {
            avoidance.forget_failures_on(node);
            return false;
        }
        if !avoidance.nodes.contains_key(&node) {
            let until = broker.now + period(avoidance.tasks[&key].failures);
            self.avoid(id, node, Cause::Failure, until, broker);
        }
        true
    }

    fn avoid(&mut self, id: JobId, node: NodeId, cause: Cause, until: Micros, broker: &mut Broker) {
        let avoidance =
            self.jobs.get_mut(&id).expect("the job has not ended").avoidance.get_or_insert_default();
        avoidance.nodes.insert(node, Avoided { cause, until, has_launched: false });
        broker.avoid(part(id), avoidance.nodes.keys().copied().collect());
        self.avoidance_alarms.insert((until, id, node));
    }

    fn stop_avoiding(&mut self, id: JobId, broker: &mut Broker, is_over: impl Fn(NodeId, &Avoided) -> bool) {
        let Some(avoidance) = self.jobs.get_mut(&id).and_then(|job| job.avoidance.as_mut()) else { return };
        let before = avoidance.nodes.len();
        avoidance.nodes.retain(|&node, avoided| !is_over(node, avoided));
        if avoidance.nodes.len() < before {
            broker.avoid(part(id), avoidance.nodes.keys().copied().collect());
        }
    }

    /// Lets a job use again the nodes for which it now has tasks.
    pub(super) fn review_avoidance(&mut self, id: JobId, broker: &mut Broker) {
        let job = &self.jobs[&id];
        let Some(avoidance) = &job.avoidance else { return };
        let has_task_for = |node, avoided: &Avoided| match job.is_gang {
            true => avoided.has_launched,
            false => job.progress.again.is_empty() || job.first_retry_for(node, avoidance).is_some(),
        };
        let failed = avoidance.nodes.iter().filter(|(_, avoided)| avoided.cause == Cause::Failure);
        let usable: Vec<_> =
            failed.filter(|&(&node, avoided)| has_task_for(node, avoided)).map(|(&node, _)| node).collect();
        self.stop_avoiding(id, broker, |node, _| usable.contains(&node));
    }

    /// Gives nodes another chance once they have been avoided for their time.
    pub(super) fn end_due_avoidances(&mut self, broker: &mut Broker) {
        while let Some(&(at, id, node)) = self.avoidance_alarms.first().filter(|alarm| alarm.0 <= broker.now)
        {
            self.avoidance_alarms.pop_first();
            let Some(avoidance) = self.jobs.get_mut(&id).and_then(|job| job.avoidance.as_mut()) else {
                continue;
            };
            let Some(avoided) = avoidance.nodes.get(&node).filter(|avoided| avoided.until == at) else {
                continue;
            };
            if avoided.cause == Cause::Failure && avoided.has_launched {
                // Other nodes are working through the retries, so they need not go back to this one.
                self.avoid(id, node, Cause::Failure, broker.now + FIRST_AVOIDANCE, broker);
            } else {
                avoidance.forget_failures_on(node);
                self.stop_avoiding(id, broker, |other, _| other == node);
            }
        }
    }

    pub(super) fn forget_setbacks(&mut self, id: JobId, task: TaskId) {
        let job = self.jobs.get_mut(&id).expect("a job with a grant has not ended");
        if let Some(avoidance) = job.avoidance.as_mut().filter(|_| !job.is_gang) {
            avoidance.tasks.remove(&task.position);
        }
    }

    /// What a node last said when it could not start the job. It may quote the command, so only the owner sees it.
    pub fn last_refusal(&self, id: JobId) -> Option<String> {
        self.jobs.get(&id)?.avoidance.as_ref()?.last_refusal.clone()
    }
}

/// Why a job that runs nowhere waits, if it is for avoiding a node.
pub fn why(job: &Job, broker: &Broker) -> Option<Reason> {
    let nodes = &job.avoidance.as_ref().filter(|_| job.grants.is_empty())?.nodes;
    let (&first, avoided) = nodes.first_key_value()?;
    let more = if nodes.len() > 1 { format!(" and {} more", nodes.len() - 1) } else { String::new() };
    let what = if avoided.cause == Cause::Refusal { "could not start" } else { "has just failed" };
    let message = format!("it {what} on {}{more}, and waits for another node", broker.node(first).name);
    Some(Reason::new(Reason::OTHER_NODE, message))
}

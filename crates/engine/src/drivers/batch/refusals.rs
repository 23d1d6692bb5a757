//! A task that a node cannot start is handed back as if it had never been launched, to try other
//! nodes. It fails only once the fault is most likely its own.

use weir_core::{NodeId, SECOND};
use weir_protocol::JobId;
use weir_protocol::agent::GrantId;
use weir_protocol::units::Micros;
use weir_records::{RecallCause, TaskId};

use super::setbacks::{Cause, Refusal};
use crate::broker::Broker;
use crate::engine::Engine;
use crate::jobs::Job;

/// Refusals by this many nodes that start other jobs show that the fault is the job's own.
const TRUSTED_REFUSALS: u32 = 3;
/// Nodes that start nothing prove nothing, as a whole rack may have lost a mount. Yet a mistyped
/// command must end.
const MOST_REFUSALS: usize = 32;
/// Once a job is taken to be at fault, its tasks that are refused for the same cause fail at once
/// for this long.
const OWN_FAULT_LASTS: Micros = 60 * SECOND;
/// A task that has been on a node for this long has most likely begun, though no report says so.
const TIME_TO_BEGIN: Micros = 5 * SECOND;
/// A directory or file server that fails does so on every node at once. A queue waits this long for
/// it to come back.
const LONGEST_OUTAGE: Micros = 3600 * SECOND;

pub enum Verdict {
    TryElsewhere,
    /// The task fails, with this as its cause.
    GiveUp(Refusal),
}

impl Job {
    fn may_try_elsewhere(&self, task: TaskId) -> bool {
        let progress = &self.progress;
        let is_stopping = progress.stop.is_some() || progress.stopping.contains_key(&task.position);
        if is_stopping || self.is_step() {
            return false;
        }
        if !self.is_gang() {
            return true;
        }
        // A gang starts over as a whole, which runs again whatever had begun. In a gang with a
        // leader, only that does the work.
        let would_repeat_work = !self.is_leader(task);
        progress.failed == 0
            && progress.gang.leader.is_none()
            && !(self.no_requeue && would_repeat_work)
    }

    /// Somebody who is waiting at a terminal would rather be told.
    fn may_wait_out_an_outage(&self, now: Micros) -> bool {
        let since = self
            .setbacks
            .as_ref()
            .and_then(|setbacks| setbacks.outage_since);
        !self.attached && now < since.unwrap_or(now) + LONGEST_OUTAGE
    }

    /// Queues a task again as if it had never been launched. A gang starts over.
    fn take_back(&mut self, task: TaskId) {
        self.requeue(task);
        self.progress.gang.restarts_freely = self.is_gang();
        if self.total == 1 && task.attempt == 1 {
            self.progress.started_at = None;
        }
    }

    /// Whether other tasks of an array have shown that it can start somewhere.
    fn is_known_to_start(&self, refused: GrantId, broker: &Broker) -> bool {
        let has_begun = |&grant: &GrantId| {
            let record = &broker.grant(grant).record;
            grant != refused
                && !record.tasks.is_empty()
                && record.since + TIME_TO_BEGIN < broker.now.steady
        };
        !self.is_gang() && (self.progress.succeeded > 0 || self.grants.iter().any(has_begun))
    }

    /// What a node last said when it could not start the job.
    pub fn last_refusal(&self) -> Option<String> {
        self.setbacks.as_ref()?.last_refusal.clone()
    }
}

impl Engine {
    /// Acts on a node's refusal of a task. If the verdict is to give up, the caller records the
    /// failure.
    pub(super) fn hear_of_refusal(
        &mut self,
        grant: GrantId,
        task: TaskId,
        refusal: Refusal,
    ) -> Verdict {
        let id = self.broker.grant(grant).job();
        let node = self.broker.grant(grant).record.node;
        let now = self.now();
        let job = &mut self.jobs[id];
        if !job.may_try_elsewhere(task) {
            return Verdict::GiveUp(refusal);
        }
        let cause = refusal.cause.clone();
        job.setbacks_mut().last_refusal = Some(cause.clone());
        if refusal.is_outage && job.may_wait_out_an_outage(now) {
            job.setbacks_mut().outage_since.get_or_insert(now);
            job.take_back(task);
            self.broker.report_refusal(node, id, &cause);
            self.broker.recall(grant, RecallCause::Node);
            self.back_off_from(id, node);
            return Verdict::TryElsewhere;
        }
        let verdict = self.judge_refusal(grant, task, refusal);
        match verdict {
            Verdict::TryElsewhere => {
                self.broker.report_refusal(node, id, &cause);
                self.hand_back(grant, task);
            }
            Verdict::GiveUp(_) => {
                // A gang may have been about to start over, for the refusal of another of its
                // tasks.
                self.jobs[id].progress.gang.restarts_freely = false;
                self.stop_avoiding(id, |_, avoided| avoided.cause == Cause::Refusal);
            }
        }
        verdict
    }

    fn judge_refusal(&mut self, grant: GrantId, task: TaskId, refusal: Refusal) -> Verdict {
        let broker = &self.broker;
        let id = broker.grant(grant).job();
        let node = broker.grant(grant).record.node;
        let now = broker.now.steady;
        let job = &mut self.jobs[id];
        let is_known_to_start = job.is_known_to_start(grant, broker);
        // Whoever asks for retries would rather wait for every node than lose the job.
        let is_patient = is_known_to_start || job.retries > 0;
        let is_attached = job.attached;
        let key = job.key_of(task);
        let setbacks = job.setbacks_mut();
        let is_known = |(gist, until): &(String, Micros)| now < *until && *gist == refusal.gist;
        if setbacks.own_fault.as_ref().is_some_and(is_known) {
            return Verdict::GiveUp(refusal);
        }

        let of_task = setbacks.tasks.entry(key).or_default();
        of_task.note_refusal(node, &refusal, broker.trusts_refusal(node, id));
        let refused_by = &of_task.refused_by;
        let has_tried_enough = refused_by.len() >= MOST_REFUSALS
            || (of_task.trusted_refusals >= TRUSTED_REFUSALS && !is_patient);
        let has_other_nodes = broker.could_run_without(id, refused_by)
            || (!is_attached && broker.could_run_later_without(id, refused_by));
        if has_other_nodes && !has_tried_enough {
            return Verdict::TryElsewhere;
        }
        let summary = setbacks
            .tasks
            .remove(&key)
            .expect("it has just been entered")
            .summary();
        if !is_known_to_start {
            setbacks.own_fault = Some((summary.gist.clone(), now + OWN_FAULT_LASTS));
        }
        Verdict::GiveUp(summary)
    }

    /// Queues the task again at no cost in retries. One refusal may be for that task's own output
    /// file or program, so an array keeps off the node only after it has refused two tasks in a
    /// row.
    fn hand_back(&mut self, grant: GrantId, task: TaskId) {
        let id = self.broker.grant(grant).job();
        let node = self.broker.grant(grant).record.node;
        let job = &mut self.jobs[id];
        job.take_back(task);
        let key = job.key_of(task);
        let is_one_task = job.is_gang() || job.total == 1;
        let setbacks = job.setbacks_mut();
        setbacks.tasks.entry(key).or_default().shun(node);
        let refused_before = setbacks
            .refusers
            .entry(node)
            .or_default()
            .last_task
            .replace(key);
        if is_one_task || refused_before.is_some_and(|other| other != key) {
            self.broker.recall(grant, RecallCause::Node);
            self.avoid_refuser(id, node, key);
        }
    }

    pub(super) fn note_start_on(&mut self, id: JobId, node: NodeId) {
        if let Some(setbacks) = &mut self.jobs[id].setbacks {
            setbacks.note_start(node);
        }
    }
}

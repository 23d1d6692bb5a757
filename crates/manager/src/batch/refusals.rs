//! A task that a node cannot start is handed back as if it had never been launched, to try other nodes. It fails only
//! once the fault is most likely its own.

use weir_api::JobId;
use weir_api::agent::GrantId;
use weir_api::units::Micros;
use weir_core::{NodeId, SECOND};

use super::job::Job;
use super::setbacks::Cause;
use super::{Batch, part};
use crate::broker::Broker;
use crate::store::TaskId;

/// Refusals by this many nodes that start other jobs show that the fault is the job's own.
const TRUSTED_REFUSALS: u32 = 3;
/// Nodes that start nothing prove nothing, as a whole rack may have lost a mount. Yet a mistyped command must end.
const MOST_REFUSALS: usize = 32;
/// Once a job is taken to be at fault, its tasks that are refused for the same cause fail at once for this long.
const OWN_FAULT_LASTS: Micros = 60 * SECOND;
/// A task that has been on a node for this long has most likely begun, though no report says so.
const TIME_TO_BEGIN: Micros = 5 * SECOND;

pub enum Verdict {
    TryElsewhere,
    /// The task fails, after this many nodes have refused it.
    GiveUp {
        nodes: usize,
    },
}

/// A cause without its node's name, and without digits, because a path may have a task's index in it.
fn gist(cause: &str, node: &str) -> String {
    cause.replace(&format!(" on {node}"), "").replace(|c: char| c.is_ascii_digit(), "")
}

impl Job {
    fn may_try_elsewhere(&self, task: TaskId) -> bool {
        let progress = &self.progress;
        let is_stopping = progress.stop.is_some() || progress.stopping.contains_key(&task.position);
        if is_stopping || self.step.is_some() {
            return false;
        }
        if !self.is_gang {
            return true;
        }
        // A gang starts over as a whole, which runs again whatever had begun. Only a led gang's first task does the work.
        let would_repeat_work = !(self.is_led && task.position == 0);
        progress.failed == 0 && progress.round.leader.is_none() && !(self.no_requeue && would_repeat_work)
    }

    /// Whether other tasks of an array have shown that it can start somewhere.
    fn is_known_to_start(&self, refused: GrantId, broker: &Broker) -> bool {
        let has_begun = |&grant: &GrantId| {
            let row = &broker.grant(grant).row;
            grant != refused && !row.tasks.is_empty() && row.since + TIME_TO_BEGIN < broker.now
        };
        !self.is_gang && (self.progress.succeeded > 0 || self.grants.iter().any(has_begun))
    }
}

impl Batch {
    /// Acts on a node's refusal of a task. If the verdict is to give up, the caller records the failure.
    pub(super) fn hear_of_refusal(
        &mut self,
        grant: GrantId,
        task: TaskId,
        cause: &str,
        broker: &mut Broker,
    ) -> Verdict {
        let row = &broker.grant(grant).row;
        let (id, node) = (row.part.job, row.node);
        if !self.jobs[&id].may_try_elsewhere(task) {
            return Verdict::GiveUp { nodes: 1 };
        }
        let verdict = self.judge_refusal(grant, task, cause, broker);
        match verdict {
            Verdict::TryElsewhere => {
                broker.report_refusal(node, id, cause);
                self.hand_back(grant, task, broker);
            }
            Verdict::GiveUp { .. } => {
                // A gang may have been about to start over, for the refusal of another of its tasks.
                self.job_mut(id).progress.round.restarts_freely = false;
                self.stop_avoiding(id, |_, avoided| avoided.cause == Cause::Refusal);
            }
        }
        verdict
    }

    fn judge_refusal(&mut self, grant: GrantId, task: TaskId, cause: &str, broker: &Broker) -> Verdict {
        let row = &broker.grant(grant).row;
        let (id, node) = (row.part.job, row.node);
        let job = self.job_mut(id);
        let is_known_to_start = job.is_known_to_start(grant, broker);
        // Whoever asks for retries would rather wait for every node than lose the job.
        let is_patient = is_known_to_start || job.retries > 0;
        let key = job.setback_key(task);
        let setbacks = job.setbacks.get_or_insert_default();
        setbacks.last_refusal = Some(cause.into());
        let gist = gist(cause, &broker.node(node).name);
        if setbacks.own_fault.as_ref().is_some_and(|(known, until)| broker.now < *until && *known == gist) {
            return Verdict::GiveUp { nodes: 1 };
        }

        let own = setbacks.tasks.entry(key).or_default();
        if !own.refused_by.contains(&node) {
            own.refused_by.push(node);
            own.trusted_refusals += u32::from(broker.trusts_refusal(node, id));
        }
        let nodes = own.refused_by.len();
        let has_tried_enough =
            nodes >= MOST_REFUSALS || (own.trusted_refusals >= TRUSTED_REFUSALS && !is_patient);
        let has_other_nodes = broker.could_run_without(part(id), &own.refused_by) || broker.expects_nodes();
        if has_other_nodes && !has_tried_enough {
            return Verdict::TryElsewhere;
        }
        setbacks.tasks.remove(&key);
        if !is_known_to_start {
            setbacks.own_fault = Some((gist, broker.now + OWN_FAULT_LASTS));
        }
        Verdict::GiveUp { nodes }
    }

    /// Queues the task again at no cost in retries. One refusal may be for that task's own output file or program, so an
    /// array keeps off the node only after it has refused two tasks in a row.
    fn hand_back(&mut self, grant: GrantId, task: TaskId, broker: &mut Broker) {
        let row = &broker.grant(grant).row;
        let (id, node) = (row.part.job, row.node);
        let job = self.job_mut(id);
        job.requeue(task);
        job.progress.round.restarts_freely = job.is_gang;
        if job.total == 1 && task.attempt == 1 {
            job.progress.started_at = None;
        }
        let key = job.setback_key(task);
        let is_one_task = job.is_gang || job.total == 1;
        let setbacks = job.setbacks.get_or_insert_default();
        setbacks.tasks.entry(key).or_default().shun(node);
        let refused_before = setbacks.refusers.entry(node).or_default().last_task.replace(key);
        if is_one_task || refused_before.is_some_and(|other| other != key) {
            broker.recall(grant);
            self.avoid_refuser(id, node, key, broker);
        }
    }

    /// What a node last said when it could not start the job. It may quote the command, so only the owner sees it.
    pub fn last_refusal(&self, id: JobId) -> Option<String> {
        self.jobs.get(&id)?.setbacks.as_ref()?.last_refusal.clone()
    }

    pub(super) fn note_start(&mut self, id: JobId, node: NodeId) {
        if let Some(setbacks) = &mut self.job_mut(id).setbacks {
            setbacks.note_start(node);
        }
    }
}

//! The books of one job that has not ended.

use std::collections::BTreeSet;
use std::sync::Arc;

use weir_core::{Ask, NodeId, Role};
use weir_protocol::agent::{Exit, Gang, GrantId, Outcome, Program};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Array, JobId, Reason, ReasonCode, State, TaskAction};

use super::feed::Pace;
use super::gates::ClosedGate;
use super::setbacks::Setbacks;
use super::steps::Step;
use crate::backlog::Weight;
use crate::broker::Broker;
use crate::outcome;
use crate::storage_limits::Limit;
use crate::store::{Attempt, Bookmark, Facts, Progress, TaskId, Work};

#[derive(Debug)]
pub struct Job {
    pub progress: Progress,
    pub user: Box<str>,
    pub name: Box<str>,
    /// For a job that has one.
    pub array: Option<Box<Array>>,
    pub total: u32,
    pub at_once: u32,
    pub attached: bool,
    pub is_gang: bool,
    pub is_led: bool,
    /// It is preemptible, and is queued again when it is evicted.
    pub runs_again_freely: bool,
    /// An eviction cancels it.
    pub no_requeue: bool,
    pub retries: u32,
    pub weight: Weight,
    /// None of its tasks start while its user is past this.
    pub storage_limit: Option<Limit>,
    /// Only once a node has failed it.
    pub setbacks: Option<Box<Setbacks>>,
    /// The jobs that it still waits for.
    pub after: Vec<JobId>,
    /// Until it has been passed.
    pub gate: Option<Box<ClosedGate>>,
    pub step: Option<Box<Step>>,
    pub grants: BTreeSet<GrantId>,
    /// How many more grants the broker believes that it wants.
    pub wanted: u32,
    pub pace: Pace,
    /// In memory only once the job has started.
    pub source: Option<(Arc<Facts>, Arc<Work>)>,
    pub program: Option<Arc<Program>>,
    pub bookmark: Bookmark,
    pub rendezvous: Option<Box<Gang>>,
}

pub fn ask(facts: &Facts, broker: &Broker) -> Ask {
    Ask {
        group: facts.group.clone(),
        user: facts.user.clone(),
        resources: facts.resources.0.clone(),
        labels: facts.labels.clone(),
        priority: facts.priority,
        nodes: facts
            .nodes
            .iter()
            .filter_map(|name| broker.node_ever_named(name))
            .collect(),
        apart: facts.led,
        gang: facts.gang.then(|| facts.task_count()),
        time_limit: facts.time_limit,
        preemptible: facts.preemptible,
        submitted_at: facts.submitted_at,
        role: if facts.job_manager {
            Role::Manager
        } else {
            Role::Task
        },
        ..Ask::default()
    }
}

impl Job {
    pub fn new(facts: &Facts, progress: Progress) -> Self {
        let gate = facts.gate.as_deref().filter(|_| !progress.is_past_gate);
        let gate = gate.map(|gate| ClosedGate::new(gate.clone(), progress.is_gate_hopeless).into());
        Self {
            progress,
            user: facts.user.as_str().into(),
            name: facts.name.as_str().into(),
            array: facts.array.clone().map(Box::new),
            total: facts.task_count(),
            at_once: facts
                .array
                .as_ref()
                .and_then(|array| array.limit)
                .unwrap_or(u32::MAX),
            attached: facts.attached,
            is_gang: facts.gang,
            is_led: facts.led,
            runs_again_freely: facts.preemptible && !facts.no_requeue,
            no_requeue: facts.no_requeue,
            retries: facts.retries,
            weight: Weight::of(facts),
            storage_limit: None,
            setbacks: None,
            after: Vec::new(),
            gate,
            step: facts.within.map(|within| Step::new(within, facts).into()),
            grants: BTreeSet::new(),
            wanted: 0,
            pace: Pace::default(),
            source: None,
            program: None,
            bookmark: Bookmark::default(),
            rendezvous: None,
        }
    }

    pub fn unlaunched(&self) -> u32 {
        self.unlaunched_below(self.total)
    }

    fn unlaunched_below(&self, end: u32) -> u32 {
        let fresh = self.progress.next..end.max(self.progress.next);
        self.progress
            .skipped
            .gaps(&fresh)
            .map(|gap| gap.end - gap.start)
            .sum::<u32>()
            + self.progress.again.len() as u32
    }

    pub fn unfinished(&self) -> u32 {
        self.total - self.progress.succeeded - self.progress.failed - self.progress.cancelled
    }

    /// How many tasks could be launched now.
    pub fn ready(&self) -> u32 {
        let open_below = self
            .gate
            .as_ref()
            .map_or(self.total, |gate| gate.open_below);
        let must_wait =
            self.progress.held || !self.after.is_empty() || self.storage_limit.is_some();
        if must_wait {
            0
        } else {
            self.unlaunched_below(open_below)
        }
    }

    pub fn wants(&self) -> u32 {
        self.ready()
            .min(self.at_once.saturating_sub(self.grants.len() as u32))
    }

    pub fn next_task(&mut self) -> Option<TaskId> {
        self.progress
            .again
            .pop_first()
            .or_else(|| self.next_fresh_task())
    }

    /// The next that has never been launched.
    pub fn next_fresh_task(&mut self) -> Option<TaskId> {
        if let Some(skipped) = self.progress.skipped.get(&self.progress.next).cloned() {
            self.progress.next = skipped.end;
            self.progress.skipped.remove(skipped);
        }
        let position = self.progress.next;
        self.progress.next += u32::from(position < self.total);
        (position < self.total).then_some(TaskId {
            position,
            attempt: self.progress.round.earlier_attempts + 1,
        })
    }

    /// Cancels a task that has not been launched, and says whether there was one.
    pub fn skip(&mut self, position: u32) -> bool {
        let progress = &mut self.progress;
        let again = progress
            .again
            .range(
                TaskId {
                    position,
                    attempt: 0,
                }..,
            )
            .next()
            .filter(|task| task.position == position)
            .copied();
        let is_fresh = position >= progress.next && !progress.skipped.contains(&position);
        if is_fresh {
            progress.skipped.insert(position..position + 1);
        }
        let was_there = is_fresh || again.is_some_and(|task| progress.again.remove(&task));
        progress.cancelled += u32::from(was_there);
        was_there
    }

    pub fn index_at(&self, position: u32) -> u32 {
        self.array
            .as_ref()
            .map_or(position, |array| array.index_at(position))
    }

    pub fn position_of(&self, index: u32) -> Option<u32> {
        self.array
            .as_ref()
            .map_or((index == 0).then_some(0), |array| array.position_of(index))
    }

    pub fn requeue(&mut self, task: TaskId) {
        let is_cancelled = self
            .progress
            .stopping
            .remove(&task.position)
            .is_some_and(|action| action != TaskAction::Requeue);
        if self.progress.stop.is_some() || self.is_gang || is_cancelled {
            self.progress.cancelled += 1;
            self.progress.round.is_broken = self.is_gang;
        } else {
            self.progress.again.insert(task);
        }
    }

    /// Drops the tasks that have not been launched. A stronger way of stopping replaces a weaker.
    pub fn stop(&mut self, action: Action, reason: Reason) {
        self.progress.cancelled += self.unlaunched();
        self.progress.next = self.total;
        self.progress.again.clear();
        self.progress.skipped.clear();
        if self.progress.stop.is_none() {
            self.progress.reason = Some(reason);
        }
        if self
            .progress
            .stop
            .is_none_or(|earlier| earlier == Action::Interrupt || action == Action::Kill)
        {
            self.progress.stop = Some(action);
        }
    }

    pub fn finish(&mut self, task: TaskId, node: NodeId, exit: Exit, evicted: bool) -> Attempt {
        let Exit {
            started,
            ended,
            outcome,
            stopped,
            output,
            usage,
            ..
        } = exit;
        self.progress.usage.add(usage);
        self.pace.observe(ended.saturating_sub(started));
        // A task that exits 0 on SIGTERM has saved its work, and not finished it.
        let is_cut_short = stopped && self.progress.stop.is_none() && outcome != Outcome::TimedOut;
        let told = self.progress.stopping.remove(&task.position);
        // A task with no lease may still be running on a node that was given up for lost (R8).
        let may_still_run = outcome == Outcome::Lost && !self.is_fenced(task);
        let outcome = match told {
            Some(TaskAction::Requeue) if self.progress.stop.is_none() && !may_still_run => {
                Outcome::Requeued
            }
            None if is_cut_short && evicted => Outcome::Evicted,
            _ => outcome,
        };
        let is_preempted_for_good = outcome == Outcome::Evicted && self.no_requeue;
        if is_preempted_for_good {
            self.progress.reason.get_or_insert_with(outcome::preempted);
        }
        let is_cancelled =
            is_preempted_for_good || told.is_some_and(|action| action != TaskAction::Requeue);
        // A preemptible job has agreed to run again, so being cut off costs it no retry.
        let is_free = matches!(outcome, Outcome::Evicted | Outcome::Requeued)
            || (outcome == Outcome::CutOff && self.runs_again_freely);
        if may_still_run {
            self.progress.round.is_broken = self.is_gang;
            self.progress.round.has_lost_a_task = self.is_gang;
        } else if is_free {
            self.evict_gang();
        }
        let state = match outcome {
            _ if let Some(leader) = self.progress.round.leader => leader,
            _ if is_cut_short || outcome == Outcome::Requeued => State::Cancelled,
            Outcome::Exited(0) => State::Succeeded,
            _ if self.progress.stop.is_some() || is_cancelled => State::Cancelled,
            _ => State::Failed,
        };
        if self.is_gang {
            self.progress.round.has_run = true;
            self.progress.round.is_broken |= state != State::Succeeded || self.is_led;
            if self.is_led && task.position == 0 {
                self.progress.round.leader = Some(state);
            }
            self.count(state, &outcome);
        } else if state != State::Succeeded && !is_cancelled && self.may_run_again(task, is_free) {
            self.requeue(TaskId {
                attempt: task.attempt + 1,
                ..task
            });
        } else {
            self.progress.evictions.remove(&task.position);
            self.count(state, &outcome);
        }
        Attempt {
            task,
            node,
            started,
            ended,
            state,
            outcome,
            output,
            usage,
        }
    }

    /// Whether another attempt would follow if this one's node fell silent.
    pub fn is_fenced(&self, task: TaskId) -> bool {
        let evictions = self
            .progress
            .evictions
            .get(if self.is_gang { &0 } else { &task.position });
        self.step.as_ref().is_some_and(|step| step.is_fenced)
            || self.runs_again_freely
            || task.attempt - evictions.copied().unwrap_or(0) <= self.retries
    }

    /// Whether an attempt that did not succeed is followed by another. An eviction uses up no retry.
    pub fn may_run_again(&mut self, task: TaskId, evicted: bool) -> bool {
        let evictions = self
            .progress
            .evictions
            .get(&task.position)
            .copied()
            .unwrap_or(0);
        if self.progress.stop.is_some() || !(evicted || task.attempt - evictions <= self.retries) {
            return false;
        } else if self.progress.took_input {
            let message =
                "it was not run again, as it had been given input; read that from a file instead";
            self.progress.reason = Some(Reason::new(ReasonCode::InputGone, message));
            return false;
        } else if evicted {
            self.progress.evictions.insert(task.position, evictions + 1);
        }
        true
    }

    fn count(&mut self, state: State, outcome: &Outcome) {
        let progress = &mut self.progress;
        match state {
            State::Succeeded => return progress.succeeded += 1,
            State::Failed => progress.failed += 1,
            _ => progress.cancelled += 1,
        }
        progress.exit_code = progress.exit_code.or(outcome::exit_code(outcome));
        progress.reason = progress.reason.take().or_else(|| outcome::reason(outcome));
    }

    /// What to store. A job with no launch to come soon also lets go of its bulk, which the store has.
    pub fn checkpoint(&mut self) -> Progress {
        self.progress.running = self.grants.len() as u32;
        self.progress.state = if self.grants.is_empty() {
            State::Waiting
        } else {
            State::Running
        };
        let is_yet_to_start = self.grants.is_empty() && self.progress.started_at.is_none();
        if is_yet_to_start || self.unlaunched() == 0 {
            (self.source, self.program) = (None, None);
        }
        self.progress.clone()
    }

    pub fn end(self, now: Micros) -> Progress {
        let mut progress = Progress {
            running: 0,
            held: false,
            held_by_admin: false,
            ended_at: Some(crate::clock::on_the_wall(now)),
            ..self.progress
        };
        let all_succeeded = progress.succeeded == self.total;
        progress.state = match progress.stop {
            // A command may catch Ctrl-C and still finish its work.
            None | Some(Action::Interrupt) if all_succeeded => State::Succeeded,
            None if progress.failed == 0 && progress.cancelled > 0 && !self.is_gang => {
                State::Cancelled
            }
            None => State::Failed,
            Some(_) => State::Cancelled,
        };
        match progress.state {
            State::Succeeded => (progress.exit_code, progress.reason) = (Some(0), None),
            _ => progress.exit_code = progress.exit_code.filter(|&code| code != 0),
        }
        let was_preempted = progress
            .reason
            .as_ref()
            .is_some_and(|reason| reason.code == ReasonCode::Preempted);
        if progress.state == State::Cancelled && progress.stop.is_none() && !was_preempted {
            progress.reason = Some(Reason::new(
                ReasonCode::Cancelled,
                "some of its tasks were cancelled",
            ));
        } else if progress.state == State::Failed && progress.failed + progress.cancelled == 0 {
            let message = "the record of a task that ran could not be restored; see `weir audit`";
            progress.reason = Some(Reason::new(ReasonCode::Store, message));
        } else if progress.state == State::Failed {
            progress.reason.get_or_insert_with(|| {
                Reason::new(
                    ReasonCode::Lost,
                    "a node could not start its part of the gang",
                )
            });
        }
        progress
    }
}

//! The books of one job that has not ended.

use std::collections::BTreeSet;
use std::sync::Arc;

use weir_api::agent::{Exit, Gang, GrantId, Outcome, Program};
use weir_api::units::Micros;
use weir_api::{Action, JobId, Reason, State};
use weir_core::{Ask, NodeId, Role};

use super::feed::Pace;
use crate::outcome;
use crate::store::{Attempt, Bookmark, Facts, Progress, TaskId, Work};

#[derive(Debug)]
pub struct Job {
    pub progress: Progress,
    pub user: Box<str>,
    pub total: u32,
    pub at_once: u32,
    pub attached: bool,
    pub is_gang: bool,
    pub preemptible: bool,
    pub retries: u32,
    /// The jobs that it still waits for.
    pub after: Vec<JobId>,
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

pub fn ask(facts: &Facts) -> Ask {
    Ask {
        group: facts.group.clone(),
        user: facts.user.clone(),
        resources: facts.resources.0.clone(),
        labels: facts.labels.clone(),
        priority: facts.priority,
        gang: facts.gang.then(|| facts.task_count()),
        time_limit: facts.time_limit,
        preemptible: facts.preemptible,
        submitted_at: facts.submitted_at,
        role: if facts.job_manager { Role::Manager } else { Role::Task },
        ..Ask::default()
    }
}

impl Job {
    pub fn new(facts: &Facts, progress: Progress) -> Self {
        Self {
            progress,
            user: facts.user.as_str().into(),
            total: facts.task_count(),
            at_once: facts.array.as_ref().and_then(|array| array.limit).unwrap_or(u32::MAX),
            attached: facts.attached,
            is_gang: facts.gang,
            preemptible: facts.preemptible,
            retries: facts.retries,
            after: Vec::new(),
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
        self.total - self.progress.next + self.progress.again.len() as u32
    }

    pub fn unfinished(&self) -> u32 {
        self.total - self.progress.succeeded - self.progress.failed - self.progress.cancelled
    }

    /// How many tasks could be launched now.
    pub fn ready(&self) -> u32 {
        if self.progress.held || !self.after.is_empty() { 0 } else { self.unlaunched() }
    }

    pub fn wants(&self) -> u32 {
        self.ready().min(self.at_once.saturating_sub(self.grants.len() as u32))
    }

    pub fn next_task(&mut self) -> Option<TaskId> {
        self.progress.again.pop_first().or_else(|| {
            let position = self.progress.next;
            self.progress.next += u32::from(position < self.total);
            (position < self.total)
                .then_some(TaskId { position, attempt: self.progress.round.earlier_attempts + 1 })
        })
    }

    pub fn requeue(&mut self, task: TaskId) {
        if self.progress.stop.is_some() || self.is_gang {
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
        if self.progress.stop.is_none() {
            self.progress.reason = Some(reason);
        }
        if self.progress.stop.is_none_or(|earlier| earlier == Action::Interrupt || action == Action::Kill) {
            self.progress.stop = Some(action);
        }
    }

    pub fn finish(&mut self, task: TaskId, node: NodeId, exit: Exit, evicted: bool) -> Attempt {
        let Exit { started, ended, outcome, stopped, output, usage, .. } = exit;
        self.progress.usage.add(usage);
        self.pace.observe(ended.saturating_sub(started));
        // A task that exits 0 on SIGTERM has saved its work, and not finished it.
        let is_cut_short = stopped && self.progress.stop.is_none() && outcome != Outcome::TimedOut;
        let outcome = if is_cut_short && evicted { Outcome::Evicted } else { outcome };
        // A preemptible job has agreed to run again, so being cut off costs it no retry.
        let is_free = outcome == Outcome::Evicted || (outcome == Outcome::CutOff && self.preemptible);
        if is_free {
            self.evict_gang();
        }
        let state = match outcome {
            _ if is_cut_short => State::Cancelled,
            Outcome::Exited(0) => State::Succeeded,
            _ if self.progress.stop.is_some() => State::Cancelled,
            _ => State::Failed,
        };
        if self.is_gang {
            self.progress.round.has_run = true;
            self.progress.round.is_broken |= state != State::Succeeded;
            self.count(state, &outcome);
        } else if state != State::Succeeded && self.may_run_again(task, is_free) {
            self.requeue(TaskId { attempt: task.attempt + 1, ..task });
        } else {
            self.progress.evictions.remove(&task.position);
            self.count(state, &outcome);
        }
        Attempt { task, node, started, ended, state, outcome, output, usage }
    }

    /// Whether another attempt would follow if this one's node fell silent.
    pub fn is_fenced(&self, task: TaskId) -> bool {
        let evictions = self.progress.evictions.get(if self.is_gang { &0 } else { &task.position });
        self.preemptible || task.attempt - evictions.copied().unwrap_or(0) <= self.retries
    }

    /// Whether an attempt that did not succeed is followed by another. An eviction uses up no retry.
    pub fn may_run_again(&mut self, task: TaskId, evicted: bool) -> bool {
        let evictions = self.progress.evictions.get(&task.position).copied().unwrap_or(0);
        if self.progress.stop.is_some() || !(evicted || task.attempt - evictions <= self.retries) {
            return false;
        } else if self.progress.took_input {
            let message = "it was not run again, as it had been given input; read that from a file instead";
            self.progress.reason = Some(Reason::new(Reason::INPUT_GONE, message));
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

    /// What to store. A job that has yet to start also lets go of its bulk, which the store has.
    pub fn checkpoint(&mut self) -> Progress {
        self.progress.running = self.grants.len() as u32;
        self.progress.state = if self.grants.is_empty() { State::Waiting } else { State::Running };
        if self.grants.is_empty() && self.progress.started_at.is_none() {
            (self.source, self.program) = (None, None);
        }
        self.progress.clone()
    }

    pub fn end(self, now: Micros) -> Progress {
        let mut progress = Progress {
            running: 0,
            held: false,
            ended_at: Some(crate::clock::on_the_wall(now)),
            ..self.progress
        };
        let all_succeeded = progress.succeeded == self.total;
        progress.state = match progress.stop {
            // A command may catch Ctrl-C and still finish its work.
            None | Some(Action::Interrupt) if all_succeeded => State::Succeeded,
            None => State::Failed,
            Some(_) => State::Cancelled,
        };
        match progress.state {
            State::Succeeded => (progress.exit_code, progress.reason) = (Some(0), None),
            _ => progress.exit_code = progress.exit_code.filter(|&code| code != 0),
        }
        if progress.state == State::Failed {
            progress
                .reason
                .get_or_insert_with(|| Reason::new("lost", "a node could not start its part of the gang"));
        }
        progress
    }
}

//! The built-in job manager, for commands, arrays and gangs. It has only the broker's verbs, like any other.

mod attachments;
mod avoidance;
mod feed;
mod gang;
mod gates;
mod job;
mod refusals;
mod setbacks;
mod single_tasks;
mod steps;
mod view;

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use weir_core::NodeId;
use weir_protocol::agent::{Exit, GrantId, Outcome};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Error, JobId, Reason, ReasonCode, State};

pub use self::attachments::Attachments;
use self::feed::Appetite;
use self::gates::Gates;
use self::job::Job;
pub use self::job::ask;
use self::refusals::Verdict;
use self::setbacks::Refusal;
use self::steps::StepSlots;
use crate::backlog::Backlog;
use crate::broker::{Audience, Broker, Event, stop_order};
use crate::intake::NewJob;
use crate::live::Watches;
use crate::outcome;
use crate::storage_limits::StorageLimits;
use crate::store::{Facts, GrantRow, Part, Progress, Record, Store, TaskId};

pub struct Batch {
    pub grace: Micros,
    pub attachments: Attachments,
    pub backlog: Backlog,
    /// The jobs that have not ended.
    jobs: FxHashMap<JobId, Job>,
    dependents: FxHashMap<JobId, Vec<JobId>>,
    gates: Gates,
    /// The unfinished steps, after the job that each is within and the task that it names.
    steps: BTreeSet<(JobId, Option<u32>, JobId)>,
    step_slots: StepSlots,
    /// When a job may try again a node that it avoids.
    avoidance_alarms: BTreeSet<(Micros, JobId, NodeId)>,
    /// The jobs whose avoided nodes the scheduler has yet to hear of.
    changed_avoidance: BTreeSet<JobId>,
    to_feed: FxHashMap<GrantId, Appetite>,
    /// Jobs whose request or state may be out of date.
    to_review: BTreeSet<JobId>,
    /// Jobs that have changed since the last commit, and how those that ended did.
    changed: FxHashSet<JobId>,
    ended: FxHashMap<JobId, Progress>,
    records: Vec<Record>,
    watches: Watches,
    /// The jobs whose end others have yet to hear of.
    pub just_ended: Vec<(JobId, State)>,
}

fn part(job: JobId) -> Part {
    Part { job, number: 0 }
}

impl Batch {
    pub fn new(grace: Micros, lease: Micros) -> Self {
        let attachments = Attachments::new(lease);
        let (jobs, dependents, to_feed, to_review, changed, ended, records, watches) =
            Default::default();
        Self {
            grace,
            attachments,
            jobs,
            dependents,
            to_feed,
            to_review,
            changed,
            ended,
            records,
            watches,
            just_ended: Vec::new(),
            gates: Gates::default(),
            steps: BTreeSet::new(),
            backlog: Backlog::default(),
            step_slots: StepSlots::default(),
            avoidance_alarms: BTreeSet::new(),
            changed_avoidance: BTreeSet::new(),
        }
    }

    pub fn submit(&mut self, id: JobId, new: NewJob, broker: &mut Broker) -> Result<(), Error> {
        let progress = Progress {
            held: new.hold,
            ..Progress::default()
        };
        self.enter(id, &new.facts, progress, new.park, broker)?
            .source = Some((new.facts.clone(), new.work.clone()));
        self.records
            .push(Record::Submitted(id, new.facts, new.work));
        self.touch(id);
        Ok(())
    }

    pub fn restore(
        &mut self,
        id: JobId,
        facts: &Facts,
        progress: Progress,
        broker: &mut Broker,
    ) -> Result<(), Error> {
        self.enter(id, facts, progress, true, broker)?;
        self.to_review.insert(id);
        Ok(())
    }

    /// Whether a stored grant is for a job that is here, and for tasks that the job has.
    pub fn could_hold(&self, grant: &GrantRow) -> bool {
        self.jobs.get(&grant.part.job).is_some_and(|job| {
            job.step.is_some() == grant.guest.is_some()
                && grant
                    .tasks
                    .iter()
                    .all(|(_, task)| task.position < job.total)
        })
    }

    /// Takes up a grant from before a restart.
    pub fn adopt(&mut self, grant: GrantId, broker: &Broker) {
        let row = &broker.grant(grant).row;
        let job = self
            .jobs
            .get_mut(&row.part.job)
            .expect("a job with a grant has not ended");
        job.grants.insert(grant);
        if job.step.is_some() {
            self.step_slots.take(row.node, &job.user);
        }
    }

    /// Stops the queues of users who have stored too much, and lets go on those of users who no longer have.
    pub fn obey_storage_limits(&mut self, limits: &StorageLimits) {
        // A step that has been accepted is part of a task that runs.
        for (&id, job) in self.jobs.iter_mut().filter(|(_, job)| job.step.is_none()) {
            let limit = limits.stopped_by(&job.user);
            if job.storage_limit != limit {
                job.storage_limit = limit;
                self.to_review.insert(id);
            }
        }
    }

    fn enter(
        &mut self,
        id: JobId,
        facts: &Facts,
        progress: Progress,
        park: bool,
        broker: &mut Broker,
    ) -> Result<&mut Job, Error> {
        match facts.within {
            Some(within) => _ = self.steps.insert((within.job, within.task, id)),
            None => broker.open(part(id), job::ask(facts, broker), park)?,
        }
        let job = Job::new(facts, progress);
        self.backlog.add(&job.user, job.weight);
        self.gates.to_try.extend(job.gate.is_some().then_some(id));
        if facts.attached {
            self.attachments.expect(id, broker.now);
        }
        Ok(self.jobs.entry(id).or_insert(job))
    }

    /// A node has come that is reserved for the user, which the requests that they already had do not allow for.
    pub fn ask_again(&mut self, user: &str, broker: &mut Broker, store: &Store) {
        for (&id, job) in self
            .jobs
            .iter_mut()
            .filter(|(_, job)| &*job.user == user && job.grants.is_empty() && job.step.is_none())
        {
            let Ok((facts, _)) = store.work(id) else {
                continue;
            };
            broker.close(part(id));
            broker
                .open(part(id), job::ask(&facts, broker), true)
                .expect("it was taken before");
            job.wanted = 0;
            job.setbacks = None;
            self.to_review.insert(id);
        }
    }

    /// Makes a job wait for others, none of which has ended.
    pub fn run_after(&mut self, id: JobId, earlier: Vec<JobId>) {
        earlier
            .iter()
            .for_each(|&earlier| self.dependents.entry(earlier).or_default().push(id));
        self.jobs
            .get_mut(&id)
            .expect("the job has just been entered")
            .after = earlier;
    }

    /// Does as a user asks, and says whether the job was there to do it to. `cause` explains a stop.
    pub fn change(
        &mut self,
        id: JobId,
        action: Action,
        cause: &Reason,
        broker: &mut Broker,
    ) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else {
            return false;
        };
        match action {
            Action::Hold => {
                job.progress.held = true;
                job.grants.iter().for_each(|&grant| broker.recall(grant));
            }
            Action::Release => {
                job.progress.held = false;
                job.progress.held_by_admin = false;
            }
            Action::Cancel | Action::Kill | Action::Interrupt => {
                job.stop(action, cause.clone());
                job.grants
                    .iter()
                    .for_each(|&grant| broker.order(grant, stop_order(action, self.grace, None)));
            }
        }
        self.touch(id);
        true
    }

    /// Notes that a job's task is being given input.
    pub fn take_input(&mut self, id: JobId) {
        if self
            .jobs
            .get_mut(&id)
            .is_some_and(|job| !std::mem::replace(&mut job.progress.took_input, true))
        {
            self.touch(id);
        }
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("the job has not ended")
    }

    fn touch(&mut self, id: JobId) {
        self.to_review.insert(id);
        self.changed.insert(id);
    }

    /// Answers the broker's events: records exits, feeds or returns grants, and brings requests up to date.
    pub fn act(&mut self, broker: &mut Broker, store: &Store) {
        while let Some(id) = self.attachments.pop_abandoned(broker.now) {
            self.change(
                id,
                Action::Cancel,
                &Reason::new(
                    ReasonCode::Cancelled,
                    "the `weir run` that started it went away",
                ),
                broker,
            );
        }
        self.end_due_avoidances(broker.now);
        // A step is granted with no tick, and so makes further events.
        loop {
            while let Some((part, grant, event)) = broker.next_event(Audience::BuiltIn) {
                self.hear(part.job, grant, event, broker, store);
            }
            // Whether a grant is renewed depends on what everyone else now wants.
            self.review(broker);
            self.feed(broker, store);
            self.review(broker);
            if !broker.has_events(Audience::BuiltIn) {
                return self.tell_scheduler_of_avoidance(broker);
            }
        }
    }

    fn hear(
        &mut self,
        id: JobId,
        grant: GrantId,
        event: Event,
        broker: &mut Broker,
        store: &Store,
    ) {
        self.touch(id);
        event
            .tasks()
            .iter()
            .for_each(|&task| self.review_steps_beside(id, task));
        let job = self
            .jobs
            .get_mut(&id)
            .expect("a job with a grant has not ended");
        let appetite = self.to_feed.entry(grant).or_default();
        let was_broken = job.progress.round.is_broken;
        let stop = stop_order(Action::Cancel, self.grace, None);
        match event {
            Event::Granted => {
                job.grants.insert(grant);
                job.wanted -= 1;
                *appetite = if job.is_gang {
                    Appetite::None
                } else {
                    Appetite::Fresh
                };
                return self.launch_first(id, grant, broker, store);
            }
            Event::Recalled => {}
            Event::Evicted(_) => {
                if job.is_gang && job.no_requeue {
                    job.stop(Action::Cancel, outcome::preempted());
                }
                job.evict_gang();
                broker.order(grant, stop.clone());
            }
            Event::Exited { task, node, exit } => {
                *appetite = Appetite::IfRenewed;
                self.hear_of_exit(grant, task, node, exit, broker);
            }
            Event::Unstarted(tasks) => tasks.into_iter().for_each(|task| job.requeue(task)),
            Event::Reconnected => match job.progress.stop {
                Some(Action::Kill) => broker.order(grant, stop_order(Action::Kill, 0, None)),
                // An interrupt is not repeated: to many programs a second one means "abort".
                action
                    if action == Some(Action::Cancel)
                        || was_broken
                        || broker.grant(grant).row.evicted =>
                {
                    broker.order(grant, stop.clone());
                }
                _ => job.repeat_stops(grant, self.grace, broker),
            },
        }
        let job = &self.jobs[&id];
        if job.progress.round.is_broken && !was_broken {
            job.grants
                .iter()
                .for_each(|&grant| broker.order(grant, stop.clone()));
        }
    }

    fn hear_of_exit(
        &mut self,
        grant: GrantId,
        task: TaskId,
        node: NodeId,
        mut exit: Exit,
        broker: &mut Broker,
    ) {
        let id = broker.grant(grant).row.part.job;
        match &exit.outcome {
            Outcome::Fault { code, cause } if exit.unfit_node => {
                let refusal = Refusal::new(*code, cause, exit.is_outage, &broker.node(node).name);
                let Verdict::GiveUp(Refusal { code, cause, .. }) =
                    self.hear_of_refusal(grant, task, refusal, broker)
                else {
                    return;
                };
                exit.outcome = Outcome::Fault { code, cause };
            }
            _ => self.note_start(id, node),
        }
        let held = broker.grant(grant);
        let job = self
            .jobs
            .get_mut(&id)
            .expect("a job with a grant has not ended");
        // When a gang breaks, only the first task to fail says anything about its node.
        let may_blame_node = !job.progress.round.is_broken && !exit.unfit_node;
        let attempt = job.finish(task, node, exit, held.row.evicted);
        let will_run_again = match job.is_gang {
            true => job.retries > 0,
            false => job.progress.again.contains(&TaskId {
                attempt: task.attempt + 1,
                ..task
            }),
        };
        let has_failed = attempt.state == State::Failed;
        let is_end_known = !matches!(attempt.outcome, Outcome::Lost | Outcome::CutOff);
        let ran = is_end_known.then(|| attempt.ended.saturating_sub(attempt.started));
        self.records.push(Record::Attempt(id, attempt, held.size));
        if !will_run_again {
            self.forget_setbacks(id, task);
        } else if has_failed && may_blame_node {
            self.note_failure(id, task, node, ran, broker);
        }
    }

    fn review(&mut self, broker: &mut Broker) {
        while let Some(id) = self.to_review.pop_first() {
            self.review_avoidance(id);
            let Some(job) = self.jobs.get_mut(&id) else {
                continue;
            };
            job.restart_gang_if_due();
            let has_grant_coming = job.step.is_some() && job.wanted > 0;
            if job.grants.is_empty() && job.unlaunched() == 0 && !has_grant_coming {
                self.end(id, broker);
            } else if job.step.is_some() {
                self.review_step(id, broker);
            } else if job.wanted != job.wants() {
                job.wanted = job.wants();
                broker.request(part(id), job.wanted.into());
            }
        }
    }

    fn end(&mut self, id: JobId, broker: &mut Broker) {
        let job = self.jobs.remove(&id).expect("the job has not ended");
        self.backlog.remove(&job.user, job.weight);
        match &job.step {
            Some(step) => _ = self.steps.remove(&(step.within.job, step.within.task, id)),
            None => broker.close(part(id)),
        }
        self.to_review.extend(
            self.steps
                .range((id, None, 0)..(id + 1, None, 0))
                .map(|&(.., step)| step),
        );
        let progress = job.end(broker.now);
        self.attachments.forget(id);
        self.just_ended.push((id, progress.state));
        self.changed.insert(id);
        self.ended.insert(id, progress);
    }

    /// Lets the jobs that waited for one go on, or cancels them.
    pub fn hear_of_end(&mut self, id: JobId, state: State) {
        self.gates.hear_of(id, true);
        for later in self.dependents.remove(&id).unwrap_or_default() {
            let Some(job) = self.jobs.get_mut(&later) else {
                continue;
            };
            job.after.retain(|&earlier| earlier != id);
            if state != State::Succeeded {
                let cause = format!(
                    "it was to run after job {id}, which {}",
                    outcome::past_tense(state)
                );
                job.stop(
                    Action::Cancel,
                    Reason::new(ReasonCode::DependencyFailed, cause),
                );
            }
            self.touch(later);
        }
    }

    pub fn wake_at(&self) -> Option<Micros> {
        let next_avoidance = self.avoidance_alarms.first().map(|&(at, ..)| at);
        self.attachments
            .next_deadline()
            .into_iter()
            .chain(self.gates.wake_at())
            .chain(next_avoidance)
            .min()
    }

    pub fn take_records(&mut self, records: &mut Vec<Record>) {
        records.append(&mut self.records);
        for &id in &self.changed {
            let progress = self
                .jobs
                .get_mut(&id)
                .map(Job::checkpoint)
                .or_else(|| self.ended.remove(&id));
            records.extend(progress.map(|progress| Record::Progress(id, progress)));
        }
    }

    /// Only after the records are on disk.
    pub fn notify(&mut self) {
        for id in self.changed.drain() {
            self.watches.notify(id, !self.jobs.contains_key(&id));
            self.gates.hear_of(id, false);
        }
    }
}

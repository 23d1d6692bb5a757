//! Stands in for the job managers outside this process. It turns their calls into the broker's verbs and the
//! broker's events into a log that they read by cursor, and acts for one that is slow or has vanished.

mod grants;
mod requests;
mod tasks;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Semaphore;
use weir_config::Config;
use weir_protocol::agent::{GrantId, Program};
use weir_protocol::grants::{Ended, Event, Opened, ReleaseCause};
use weir_protocol::limits::MAX_EVENT_STREAMS;
use weir_protocol::units::{Micros, seconds, show_micros};
use weir_protocol::{Action, Code, Error, JobId, Reason, ReasonCode, State};

use self::requests::Request;
use crate::backlog::{Backlog, Weight};
use crate::broker::{Audience, Broker};
use crate::intake::NewJob;
use crate::live::Watches;
use crate::store::{Facts, Progress, Record};

struct Job {
    facts: Arc<Facts>,
    progress: Progress,
    requests: BTreeMap<u16, Request>,
    grants: BTreeSet<GrantId>,
    /// The grants that have tasks, and the grant of each task.
    busy: FxHashSet<GrantId>,
    tasks: FxHashMap<u32, GrantId>,
    lease_ends: Micros,
    program: Option<Arc<Program>>,
    streams: Arc<Semaphore>,
}

impl Job {
    fn lease(&self) -> Micros {
        self.facts.lease.expect("an opened job has a lease")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Timer {
    Lease(JobId),
    Grant(GrantId),
}

/// At most one alarm for each timer.
#[derive(Default)]
struct Alarms {
    by_time: BTreeSet<(Micros, Timer)>,
    by_timer: FxHashMap<Timer, Micros>,
}

impl Alarms {
    fn set(&mut self, timer: Timer, at: Option<Micros>) {
        if let Some(old) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(old, timer));
        }
        self.by_timer.extend(at.map(|at| (timer, at)));
        self.by_time.extend(at.map(|at| (at, timer)));
    }

    fn pop_due(&mut self, now: Micros) -> Option<Timer> {
        let &(_, timer) = self.by_time.first().filter(|&&(at, _)| at <= now)?;
        self.set(timer, None);
        Some(timer)
    }
}

#[derive(Default)]
pub struct Outside {
    pub config: Arc<Config>,
    pub backlog: Backlog,
    /// The jobs whose end others have yet to hear of.
    pub just_ended: Vec<(JobId, State)>,
    /// The jobs that have not ended, and those of them that each job's tasks opened.
    jobs: FxHashMap<JobId, Job>,
    children: BTreeSet<(JobId, JobId)>,
    alarms: Alarms,
    /// An outage does not count as idle time.
    restored_at: Micros,
    grants_to_review: BTreeSet<GrantId>,
    /// Recalls that are yet to be told, by request and whether they are forced.
    recalls: BTreeMap<(JobId, u16, bool), Vec<GrantId>>,
    to_review: BTreeSet<JobId>,
    changed: FxHashSet<JobId>,
    records: Vec<Record>,
    watches: Watches,
}

impl Outside {
    pub fn new(config: Arc<Config>, now: Micros) -> Self {
        Self {
            config,
            restored_at: now,
            ..Self::default()
        }
    }

    /// `manager` is the grant in which the job manager runs, if it does.
    pub fn open(
        &mut self,
        id: JobId,
        new: NewJob,
        manager: Option<GrantId>,
        now: Micros,
    ) -> Opened {
        let mut progress = Progress::default();
        progress.dialogue.manager = manager;
        self.enter(id, new.facts.clone(), progress, now);
        self.records
            .push(Record::Submitted(id, new.facts, new.work));
        self.touch(id);
        self.opened(id, false)
    }

    /// Hands the open job that is like `wanted`, if there is one, to a job manager that has restarted.
    pub fn adopt(
        &mut self,
        wanted: &Facts,
        manager: Option<GrantId>,
        broker: &mut Broker,
    ) -> Option<Opened> {
        let is_it = |job: &Job| {
            (&job.facts.user, job.facts.parent) == (&wanted.user, wanted.parent)
                && (&job.facts.name, &job.facts.group) == (&wanted.name, &wanted.group)
                && job.progress.dialogue.ending.is_none()
        };
        let id = self
            .jobs
            .iter()
            .filter(|(_, job)| is_it(job))
            .map(|(&id, _)| id)
            .max()?;
        self.hear_from_manager(id, broker.now);
        self.job(id).progress.dialogue.manager = manager;
        self.bind_to_manager(id, broker);
        self.touch(id);
        Some(self.opened(id, true))
    }

    fn opened(&self, id: JobId, adopted: bool) -> Opened {
        let job = &self.jobs[&id];
        Opened {
            id,
            group: job.facts.group.clone(),
            adopted,
            lease: seconds(job.lease()),
        }
    }

    /// Its requests follow.
    pub fn restore(&mut self, id: JobId, facts: Facts, progress: Progress, now: Micros) {
        self.enter(id, facts.into(), progress, now);
        self.to_review.insert(id);
    }

    /// Once every grant is back in the books.
    pub fn finish_restoring(&mut self, broker: &mut Broker) {
        self.jobs
            .keys()
            .for_each(|&id| self.bind_to_manager(id, broker));
    }

    fn enter(&mut self, id: JobId, facts: Arc<Facts>, progress: Progress, now: Micros) {
        self.backlog.add(&facts.user, Weight::of(&facts));
        self.children
            .extend(facts.parent.map(|parent| (parent, id)));
        let (requests, grants, busy, tasks, program) = Default::default();
        let streams = Arc::new(Semaphore::new(MAX_EVENT_STREAMS));
        let job = Job {
            facts,
            progress,
            requests,
            grants,
            busy,
            tasks,
            lease_ends: 0,
            program,
            streams,
        };
        self.jobs.insert(id, job);
        self.alarms.set(Timer::Lease(id), Some(now));
        self.renew(id, now);
    }

    /// The alarm stays where it is, and is moved when it rings.
    fn renew(&mut self, id: JobId, now: Micros) -> Option<&mut Job> {
        let job = self.jobs.get_mut(&id)?;
        job.lease_ends = now + job.lease();
        Some(job)
    }

    /// Every call renews the lease. Says whether the job is open, and not on its way to its end.
    pub fn hear_from_manager(&mut self, id: JobId, now: Micros) -> Option<bool> {
        let dialogue = &mut self.renew(id, now)?.progress.dialogue;
        let is_open = dialogue.ending.is_none();
        if take(&mut dialogue.is_orphaned) {
            self.touch(id);
        }
        Some(is_open)
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("the job has not ended")
    }

    fn touch(&mut self, id: JobId) {
        self.to_review.insert(id);
        self.changed.insert(id);
    }

    fn tell(&mut self, id: JobId, event: Event) {
        let dialogue = &mut self.job(id).progress.dialogue;
        dialogue.events += 1;
        let number = dialogue.events;
        self.records.push(Record::Event(id, number, event));
        self.touch(id);
    }

    /// Stops the job's tasks and takes back its grants. It then ends in `state`, unless it was ending already.
    pub fn close(
        &mut self,
        id: JobId,
        state: State,
        reason: Option<Reason>,
        action: Action,
        broker: &mut Broker,
    ) {
        let progress = &mut self.job(id).progress;
        if progress.dialogue.ending.is_none() {
            (progress.dialogue.ending, progress.reason) = (Some(state), reason);
        }
        for grant in self.jobs[&id].grants.clone() {
            self.doom(grant, ReleaseCause::JobEnded, broker);
            self.stop_all_in(grant, action, broker);
        }
        self.touch(id);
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
                let action = if action == Action::Kill {
                    action
                } else {
                    Action::Cancel
                };
                self.close(id, State::Cancelled, Some(cause.clone()), action, broker);
            }
        }
        self.touch(id);
        true
    }

    /// The jobs that a job's tasks opened end with it.
    pub fn hear_of_end(&mut self, parent: JobId, broker: &mut Broker) {
        let children: Vec<_> = self
            .children
            .range((parent, 0)..(parent + 1, 0))
            .map(|&(_, id)| id)
            .collect();
        for id in children {
            self.change(
                id,
                Action::Cancel,
                &Reason::new(
                    ReasonCode::Cancelled,
                    format!("job {parent}, which managed it, has ended"),
                ),
                broker,
            );
        }
    }

    pub fn wake_at(&self) -> Option<Micros> {
        self.alarms.by_time.first().map(|&(at, _)| at)
    }

    /// Answers the broker's events and the alarms, and brings requests up to date.
    pub fn act(&mut self, broker: &mut Broker) {
        while let Some(timer) = self.alarms.pop_due(broker.now) {
            match timer {
                Timer::Lease(id) => self.check_lease(id, broker),
                Timer::Grant(grant) => _ = self.grants_to_review.insert(grant),
            }
        }
        take(&mut broker.ended_managers)
            .into_iter()
            .for_each(|grant| self.orphan(grant));
        // A grant is released only when nothing about it is left to hear.
        loop {
            while let Some((part, grant, event)) = broker.next_event(Audience::Outside) {
                self.hear(part, grant, event, broker);
            }
            self.tell_recalls(broker);
            let Some(grant) = self.grants_to_review.pop_first() else {
                break;
            };
            self.review_grant(grant, broker);
        }
        while let Some(id) = self.to_review.pop_first() {
            self.review_requests(id, broker);
            let job = &self.jobs[&id];
            if let Some(state) = job
                .progress
                .dialogue
                .ending
                .filter(|_| job.grants.is_empty())
            {
                self.end(id, state, broker.now);
            }
        }
    }

    /// Until another attempt adopts them, the jobs of a task that has ended keep only the grants that have tasks.
    fn orphan(&mut self, manager: GrantId) {
        let orphans = self
            .jobs
            .iter()
            .filter(|(_, job)| job.progress.dialogue.manager == Some(manager));
        for id in orphans.map(|(&id, _)| id).collect::<Vec<_>>() {
            let dialogue = &mut self.job(id).progress.dialogue;
            (dialogue.manager, dialogue.is_orphaned) = (None, true);
            self.grants_to_review.extend(&self.jobs[&id].grants);
            self.touch(id);
        }
    }

    fn check_lease(&mut self, id: JobId, broker: &mut Broker) {
        let job = &self.jobs[&id];
        if job.lease_ends > broker.now {
            return self.alarms.set(Timer::Lease(id), Some(job.lease_ends));
        }
        let message = format!(
            "its job manager made no call for its lease of {}",
            show_micros(job.lease())
        );
        self.close(
            id,
            State::Failed,
            Some(Reason::new(ReasonCode::LeaseExpired, message)),
            Action::Cancel,
            broker,
        );
    }

    fn end(&mut self, id: JobId, state: State, now: Micros) {
        self.tell(
            id,
            Event::Ended(Ended {
                state,
                reason: self.jobs[&id].progress.reason.clone(),
            }),
        );
        let job = self.jobs.remove(&id).expect("the job has not ended");
        self.backlog.remove(&job.facts.user, Weight::of(&job.facts));
        let exit_code = (state == State::Succeeded).then_some(0);
        let progress = Progress {
            state,
            exit_code,
            running: 0,
            held: false,
            held_by_admin: false,
            ended_at: Some(crate::clock::on_the_wall(now)),
            ..job.progress
        };
        self.records.push(Record::Progress(id, progress));
        self.to_review.remove(&id);
        self.alarms.set(Timer::Lease(id), None);
        job.facts
            .parent
            .map(|parent| self.children.remove(&(parent, id)));
        self.just_ended.push((id, state));
    }

    pub fn take_records(&mut self, records: &mut Vec<Record>) {
        records.extend(take(&mut self.records));
        for (&id, job) in self
            .changed
            .iter()
            .filter_map(|id| Some((id, self.jobs.get(id)?)))
        {
            let state = if job.grants.is_empty() {
                State::Waiting
            } else {
                State::Running
            };
            records.push(Record::Progress(
                id,
                Progress {
                    state,
                    running: job.busy.len() as u32,
                    ..job.progress.clone()
                },
            ));
        }
    }

    /// Only after the records are on disk.
    pub fn notify(&mut self) {
        self.changed
            .drain()
            .for_each(|id| self.watches.notify(id, !self.jobs.contains_key(&id)));
    }
}

pub fn has_ended(id: JobId) -> Error {
    Error::new(
        Code::JobEnded,
        format!("job {id} has ended, or is stopping"),
        format!("see `weir job {id}` for why, and open another"),
    )
}

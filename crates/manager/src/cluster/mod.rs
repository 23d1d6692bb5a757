//! All that the engine owns: the broker of grants, the job managers, and the groups.

mod restore;

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use weir_config::{Config, words};
use weir_core::parent_name;
use weir_protocol::agent::{GrantId, Terms};
use weir_protocol::grants::Opened;
use weir_protocol::limits::MAX_GROUPS;
use weir_protocol::text::count;
use weir_protocol::units::Micros;
use weir_protocol::{
    Action, Code, Condition, Error, Group, JobId, Milestone, Reason, ReasonCode, State, Submitted,
};

use crate::batch::Batch;
use crate::broker::Broker;
use crate::intake::NewJob;
use crate::meter::Meter;
use crate::outside::Outside;
use crate::pods::Pods;
use crate::replies::Replies;
use crate::storage_limits::StorageLimits;
use crate::store::{Counters, Facts, Record, Store};
use crate::tokens::Tokens;
use crate::{outcome, stopping};

/// A job's id has 48 bits. An array with numbered tasks can take ten million at once, so those get only half.
const LAST_ID_FOR_NUMBERED_TASKS: JobId = 1 << 47;

pub struct Cluster {
    pub broker: Broker,
    pub batch: Batch,
    pub outside: Outside,
    pub replies: Replies,
    pub tokens: Tokens,
    pub meter: Meter,
    pub storage: StorageLimits,
    /// In Kubernetes mode, it takes the place of the other job managers.
    pub pods: Option<Pods>,
    config: Arc<Config>,
    /// The groups that were made by submitting to them, and not by the configuration.
    made_groups: BTreeSet<String>,
    counters: Counters,
    stored_counters: Counters,
    records: Vec<Record>,
}

impl Cluster {
    pub fn configure(&mut self, config: Arc<Config>) {
        self.broker.configure(config.rules.clone());
        // One of these may also have been in the old rules, and the scheduler forgets a group that leaves them.
        self.made_groups
            .iter()
            .for_each(|group| self.broker.add_group(group));
        self.broker.set_terms(terms(&config, self.broker.terms()));
        self.broker
            .set_max_tasks_on_a_node(config.max_tasks_on_a_node);
        (self.batch.grace, self.batch.attachments.lease) = (config.grace, config.lease);
        self.outside.config = config.clone();
        self.config = config;
        self.with_pods(Pods::reconfigure);
    }

    /// Finds out who has stored too much, and keeps their waiting tasks from starting.
    pub fn measure_storage(&mut self, store: &Store) -> Result<(), Error> {
        let unfinished = self.batch.backlog.job_count() + self.outside.backlog.job_count();
        if self
            .storage
            .measure(store, &self.config, unfinished, self.broker.now)?
        {
            self.batch.obey_storage_limits(&self.storage);
        }
        Ok(())
    }

    /// Refuses a job that would take its user past a bound of R10.
    pub fn check_limits(&self, job: &NewJob, store: &Store) -> Result<(), Error> {
        let backlog = if job.facts.is_opened() {
            &self.outside.backlog
        } else {
            &self.batch.backlog
        };
        backlog.check(&job.facts, self.config.max_jobs_per_user)?;
        self.storage.check(&job.facts.user, job.bytes())?;
        if job.facts.numbered && self.counters.next_job > LAST_ID_FOR_NUMBERED_TASKS {
            let message =
                "so many ids have gone to the tasks of arrays that the rest are kept for jobs";
            return Err(Error::new(
                Code::OverLimit,
                message,
                "submit the array with `weir submit`",
            ));
        }
        // Each commit that fails makes the engine read the whole queue again, so none is tried that is sure to fail.
        if store.is_failing() {
            let hint =
                "ask an administrator to check the free space there, and see the manager's log";
            return Err(Error::new(
                Code::System,
                "the manager cannot write its store",
                hint,
            ));
        }
        store.check_journal_room()
    }

    pub fn wake_at(&self) -> Option<Micros> {
        self.broker
            .wake_at()
            .into_iter()
            .chain(self.batch.wake_at())
            .chain(self.outside.wake_at())
            .chain(self.meter.wake_at())
            .chain(self.pods.as_ref().and_then(Pods::wake_at))
            .min()
    }

    /// Acts on everything that has come in, and returns what must be on disk before anyone hears of it.
    pub fn decide(&mut self, store: &Store) -> Vec<Record> {
        self.broker.pass_fences();
        for user in take(&mut self.broker.new_owners) {
            self.batch.ask_again(&user, &mut self.broker, store);
        }
        self.act(store);
        let has_ticked = self.broker.tick();
        self.act(store);

        let mut records = take(&mut self.records);
        self.batch.take_records(&mut records);
        self.outside.take_records(&mut records);
        self.pods
            .iter()
            .for_each(|pods| pods.take_records(&mut records));
        self.replies.take_records(&mut records);
        records.append(&mut self.tokens.records);
        // Use is stored when a job ends, and otherwise now and then: it changes with every grant.
        let job_ended = records.iter().any(
            |record| matches!(record, Record::Progress(_, progress) if progress.state.has_ended()),
        );
        self.counters.next_grant = self.broker.take_records(&mut records, job_ended);
        if std::mem::replace(&mut self.stored_counters, self.counters) != self.counters {
            records.push(Record::Counters(self.counters));
        }
        if has_ticked || !records.is_empty() {
            self.meter.note_change();
        }
        records
    }

    /// One job's end may start, cancel or end others.
    fn act(&mut self, store: &Store) {
        if self.pods.is_some() {
            return self.with_pods(Pods::act);
        }
        loop {
            self.outside.act(&mut self.broker);
            self.batch.act(&mut self.broker, store);
            let ended = [
                take(&mut self.outside.just_ended),
                take(&mut self.batch.just_ended),
            ]
            .concat();
            if ended.is_empty() {
                return;
            }
            for (id, state) in ended {
                self.batch.hear_of_end(id, state);
                self.outside.hear_of_end(id, &mut self.broker);
            }
        }
    }

    pub fn announce(&mut self) {
        self.broker.send();
        self.batch.notify();
        self.outside.notify();
        self.pods.iter_mut().for_each(Pods::announce);
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn check_job(&self, id: JobId) -> Result<(), Error> {
        (1..self.counters.next_job)
            .contains(&id)
            .then_some(())
            .ok_or_else(|| crate::unknown_job(id))
    }

    /// Whether a job succeeded is not known once it has left the history.
    fn check_condition(&self, condition: &Condition, store: &Store) -> Result<(), Error> {
        self.check_job(condition.job)?;
        let needs_result = !matches!(condition.has, Milestone::Started | Milestone::Ended);
        if needs_result && self.outline(condition.job).is_none() {
            store.progress(condition.job)?;
        }
        Ok(())
    }

    pub fn submit(&mut self, mut job: NewJob, store: &Store) -> Result<Submitted, Error> {
        self.check_limits(&job, store)?;
        let bytes = job.bytes();
        job.facts
            .gate
            .iter()
            .flat_map(|gate| &gate.conditions)
            .try_for_each(|condition| self.check_condition(condition, store))?;
        job.facts
            .nodes
            .iter()
            .try_for_each(|name| self.broker.node_named(name).map(drop))?;
        self.batch.admit_step(
            Arc::get_mut(&mut job.facts).expect("it is not shared yet"),
            &mut self.broker,
        )?;
        let (mut awaited, facts, may_make_group) =
            (Vec::new(), job.facts.clone(), job.may_make_group);
        for &earlier in &job.facts.after {
            self.check_job(earlier)?;
            match self.outline(earlier) {
                Some(_) => awaited.push(earlier),
                None => check_succeeded(earlier, store)?,
            }
        }
        let (id, group_is_new) = self.enter(&facts, may_make_group, |cluster, id| {
            cluster.batch.submit(id, job, &mut cluster.broker)?;
            cluster.batch.run_after(id, awaited);
            Ok(id)
        })?;
        self.storage.charge(&facts.user, bytes);
        self.counters.next_job += if facts.numbered {
            u64::from(facts.task_count()) - 1
        } else {
            0
        };
        Ok(Submitted {
            id,
            group: facts.group.clone(),
            group_is_new,
            step: facts.within.and_then(|within| within.step),
        })
    }

    /// Opens a job for an outside job manager, which runs in the grant `manager` if it is a task.
    pub fn open(
        &mut self,
        job: NewJob,
        adopt: bool,
        manager: Option<GrantId>,
        store: &Store,
    ) -> Result<Opened, Error> {
        if let Some(adopted) = adopt
            .then(|| self.outside.adopt(&job.facts, manager, &mut self.broker))
            .flatten()
        {
            return Ok(adopted);
        } else if let Some(parent) = job
            .facts
            .parent
            .filter(|&parent| self.outline(parent).is_none())
        {
            return Err(crate::outside::has_ended(parent));
        }
        self.check_limits(&job, store)?;
        self.storage.charge(&job.facts.user, job.bytes());
        let facts = job.facts.clone();
        let (opened, _) = self.enter(&facts, job.may_make_group, |cluster, id| {
            cluster.broker.add_group(&facts.group);
            Ok(cluster.outside.open(id, job, manager, cluster.broker.now))
        })?;
        Ok(opened)
    }

    /// Gives a new job its id and its group, if `take` succeeds. Also says whether the group is new.
    pub fn enter<T>(
        &mut self,
        Facts { group, user, .. }: &Facts,
        may_make_group: bool,
        take: impl FnOnce(&mut Self, JobId) -> Result<T, Error>,
    ) -> Result<(T, bool), Error> {
        if self.broker.closing {
            return Err(stopping());
        }
        let lineage = std::iter::successors(Some(group.as_str()), |name| parent_name(name));
        let new_groups: Vec<_> = lineage
            .filter(|name| !self.has_group(name))
            .map(String::from)
            .collect();
        if !new_groups.is_empty()
            && self.made_groups.len() + self.config.rules.groups().len() + new_groups.len()
                > MAX_GROUPS
        {
            let message = format!("a new group `{group}` would make more than {MAX_GROUPS}");
            return Err(Error::new(
                Code::TooLarge,
                message,
                "use one that `weir groups` shows",
            ));
        }
        if !new_groups.is_empty() && !may_make_group {
            let hint = "use one that `weir groups` shows; only an administrator creates groups";
            return Err(Error::new(
                Code::Forbidden,
                format!("there is no group `{group}`"),
                hint,
            ));
        }
        let taken = take(self, self.counters.next_job)?;
        self.counters.next_job += 1;
        self.made_groups.extend(new_groups.iter().cloned());
        let group_is_new = !new_groups.is_empty();
        if group_is_new && group != user {
            self.audit(user, format!("created group {group}"));
        }
        self.records
            .extend(new_groups.into_iter().map(Record::Group));
        Ok((taken, group_is_new))
    }

    pub fn record(&mut self, record: Record) {
        self.records.push(record);
    }

    /// Records what an administrator did, in the commit that does it.
    pub fn audit(&mut self, user: &str, action: String) {
        tracing::info!(user, action, "an administrator acted");
        self.records.push(Record::Audit {
            at: weir_protocol::units::now(),
            user: user.into(),
            action,
        });
    }

    fn has_group(&self, name: &str) -> bool {
        self.config.rules.groups().contains_key(name) || self.made_groups.contains(name)
    }

    /// A group that has left the configuration is shown until its work is done.
    pub fn groups(&mut self) -> Vec<Group> {
        let mut statuses = self.broker.groups();
        statuses.retain(|group| self.has_group(&group.name) || !group.demand.is_empty());
        words::groups(statuses, &self.config.rules, &self.broker.capacity().0)
    }

    /// Stops granting and cancels what cannot wait for the next start. Returns those jobs.
    pub fn close(&mut self, cancel: bool) -> Result<Vec<JobId>, Error> {
        let running = self.broker.grant_count();
        if running > 0 && !cancel {
            let message = format!("the cluster is running {}", count(running as u64, "task"));
            return Err(Error::new(
                Code::Conflict,
                message,
                "wait with `weir wait --all`, or use `weir down --cancel`",
            ));
        }
        self.broker.closing = true;
        let jobs: Vec<_> = self
            .unfinished_ids()
            .filter(|&id| self.outline(id).is_some_and(|job| job.is_active))
            .collect();
        for &job in &jobs {
            self.change(
                job,
                Action::Cancel,
                &Reason::new(ReasonCode::Cancelled, "the cluster was stopped"),
            );
        }
        Ok(jobs)
    }
}

/// `earlier` gives what the configuration does not.
pub fn terms(config: &Config, earlier: Terms) -> Terms {
    let &Config {
        lease,
        grace,
        keep_output,
        max_output,
        max_processes,
        ..
    } = config;
    Terms {
        lease,
        grace,
        keep_output: keep_output.min(config.keep_history),
        max_output,
        max_processes,
        max_output_per_user: config.max_output_per_user,
        min_free_disk: config.min_free_disk,
        ..earlier
    }
}

/// Refuses a dependency on a job that has ended in any other way.
fn check_succeeded(id: JobId, store: &Store) -> Result<(), Error> {
    match store.progress(id)?.state {
        State::Succeeded => Ok(()),
        state => {
            let message = format!(
                "--after {id} can never be met, as job {id} {}",
                outcome::past_tense(state)
            );
            Err(Error::new(
                Code::Conflict,
                message,
                "submit that job again, and name the new id",
            ))
        }
    }
}

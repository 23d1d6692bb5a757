//! All that the engine owns: the broker of grants, the built-in job manager, and the groups.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use weir_api::limits::MAX_GROUPS;
use weir_api::text::count;
use weir_api::units::Micros;
use weir_api::{Action, Code, Error, Group, JobId, Submitted};
use weir_config::{Config, words};
use weir_core::parent_name;

use crate::batch::Batch;
use crate::broker::Broker;
use crate::intake::NewJob;
use crate::links::Links;
use crate::stopping;
use crate::store::{Counters, Record, Store};

pub struct Cluster {
    pub broker: Broker,
    pub batch: Batch,
    config: Arc<Config>,
    /// The groups that were made by submitting to them, and not by the configuration.
    made_groups: BTreeSet<String>,
    counters: Counters,
    stored_counters: Counters,
    records: Vec<Record>,
}

impl Cluster {
    pub fn restore(store: &Store, config: Arc<Config>, links: Arc<Links>) -> Result<Self, Error> {
        let counters = store.counters()?;
        let mut broker = Broker::new(&config.rules, counters.next_grant, links);
        let mut batch = Batch::new(config.grace, config.lease);
        let made_groups = store.groups()?;
        made_groups.iter().for_each(|group| broker.add_group(group));
        for node in store.nodes()? {
            broker.restore_node(node)?;
        }
        store.each_unfinished_job(|id, facts, progress| batch.restore(id, &facts, progress, &mut broker))?;
        for (id, grant) in store.grants()? {
            batch.adopt(grant.job, id);
            broker.restore_grant(id, grant);
        }
        store.past_use()?.into_iter().for_each(|past| broker.restore_use(past));
        Ok(Self {
            broker,
            batch,
            config,
            made_groups,
            counters,
            stored_counters: counters,
            records: Vec::new(),
        })
    }

    /// Goes back to what is on disk. The agents are made to dial again, and so to repeat their reports.
    pub fn roll_back(self, store: &Store) -> Result<Self, Error> {
        self.broker.links.close_all();
        let mut cluster = Self::restore(store, self.config, self.broker.links)?;
        cluster.broker.closing = self.broker.closing;
        cluster.batch.attachments.keep_clients_of(self.batch.attachments);
        Ok(cluster)
    }

    pub fn configure(&mut self, config: Arc<Config>) {
        self.broker.configure(config.rules.clone());
        (self.batch.grace, self.batch.attachments.lease) = (config.grace, config.lease);
        self.config = config;
    }

    pub fn wake_at(&self) -> Option<Micros> {
        self.broker.wake_at().into_iter().chain(self.batch.attachments.next_deadline()).min()
    }

    /// Acts on everything that has come in, and returns what must be on disk before anyone hears of it.
    pub fn decide(&mut self, store: &Store) -> Vec<Record> {
        self.batch.act(&mut self.broker, store);
        self.broker.tick();
        self.batch.act(&mut self.broker, store);

        let mut records = take(&mut self.records);
        self.batch.take_records(&mut records);
        // Use is stored when a job ends, and otherwise now and then: it changes with every grant.
        let job_ended = records
            .iter()
            .any(|record| matches!(record, Record::Progress(_, progress) if progress.state.has_ended()));
        self.counters.next_grant = self.broker.take_records(&mut records, job_ended);
        if std::mem::replace(&mut self.stored_counters, self.counters) != self.counters {
            records.push(Record::Counters(self.counters));
        }
        records
    }

    pub fn announce(&mut self) {
        self.broker.send();
        self.batch.notify();
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn check_job(&self, id: JobId) -> Result<(), Error> {
        (1..self.counters.next_job).contains(&id).then_some(()).ok_or_else(|| crate::unknown_job(id))
    }

    pub fn submit(&mut self, job: NewJob, store: &Store) -> Result<Submitted, Error> {
        if self.broker.closing {
            return Err(stopping());
        }
        for &earlier in &job.facts.after {
            self.check_job(earlier)?;
            self.batch.check_dependency(earlier, store)?;
        }
        let (id, group) = (self.counters.next_job, job.facts.group.clone());
        let lineage = std::iter::successors(Some(group.as_str()), |name| parent_name(name));
        let new_groups: Vec<_> = lineage.filter(|name| !self.has_group(name)).map(String::from).collect();
        if !new_groups.is_empty()
            && self.made_groups.len() + self.config.rules.groups().len() + new_groups.len() > MAX_GROUPS
        {
            let message = format!("a new group `{group}` would make more than {MAX_GROUPS}");
            return Err(Error::new(Code::TooLarge, message, "use one that `weir groups` shows"));
        }
        self.batch.submit(id, job, &mut self.broker)?;
        self.counters.next_job += 1;
        self.made_groups.extend(new_groups.iter().cloned());
        let group_is_new = !new_groups.is_empty();
        self.records.extend(new_groups.into_iter().map(Record::Group));
        Ok(Submitted { id, group, group_is_new })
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
        let jobs = self.batch.running_or_attached();
        for &job in &jobs {
            self.batch.change(job, Action::Cancel, "the cluster was stopped", &mut self.broker);
        }
        Ok(jobs)
    }
}

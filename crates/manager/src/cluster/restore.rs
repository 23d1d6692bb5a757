//! Builds the engine's state from the store. A record that cannot be restored is set aside and reported, because one
//! bad record must not keep the whole cluster down (R10).

use std::sync::Arc;

use rustc_hash::FxHashSet;
use weir_config::Config;
use weir_protocol::agent::{GrantId, Terms};
use weir_protocol::{Error, JobId, Reason, ReasonCode, State, units};

use super::{Cluster, terms};
use crate::batch::Batch;
use crate::broker::Broker;
use crate::links::Links;
use crate::meter::Meter;
use crate::outside::Outside;
use crate::replies::Replies;
use crate::storage_limits::StorageLimits;
use crate::store::{Facts, GrantRow, NodeRow, Part, Progress, Record, Store, Unreadable};
use crate::tokens::{Signer, Tokens};

/// The audit log has this in place of an administrator's name.
const BY_WEIR: &str = "weir";

impl Cluster {
    pub fn restore(store: &Store, config: Arc<Config>, links: Arc<Links>) -> Result<Self, Error> {
        let counters = store.counters()?;
        let mut broker = Broker::new(
            &config.rules,
            counters.next_grant,
            Signer::new(store.signing_key()?),
            links,
        );
        let leadership = Terms {
            term: store.standing()?.term,
            failover: store.has_failover(),
            ..Terms::default()
        };
        broker.set_terms(terms(&config, leadership));
        broker.set_max_tasks_on_a_node(config.max_tasks_on_a_node);
        let made_groups = store.groups()?;
        made_groups.iter().for_each(|group| broker.add_group(group));
        let mut cluster = Self {
            batch: Batch::new(config.grace, config.lease),
            outside: Outside::new(config.clone(), broker.now),
            broker,
            replies: Replies::default(),
            tokens: Tokens::new(Default::default()),
            meter: Meter::new(store.last_reading()?),
            storage: StorageLimits::default(),
            pods: None,
            config,
            made_groups,
            counters,
            stored_counters: counters,
            records: Vec::new(),
        };
        cluster.restore_tokens(store)?;
        cluster.restore_nodes(store)?;
        cluster.restore_jobs(store)?;
        cluster.restore_grants(store)?;
        cluster.outside.finish_restoring(&mut cluster.broker);
        cluster.broker.new_owners.clear();
        store
            .past_use()?
            .into_iter()
            .for_each(|past| cluster.broker.restore_use(past));
        cluster.restore_waits(store)?;
        Ok(cluster)
    }

    /// Goes back to what is on disk. The agents are made to dial again, and so to repeat their reports.
    pub fn roll_back(self, store: &Store) -> Result<Self, Error> {
        self.broker.links.close_all();
        let mut cluster = Self::restore(store, self.config, self.broker.links)?;
        cluster.broker.closing = self.broker.closing;
        cluster
            .batch
            .attachments
            .keep_clients_of(self.batch.attachments);
        Ok(cluster)
    }

    /// The audit log keeps the text of a record that is about to be replaced.
    fn report_set_aside(&mut self, what: String, Unreadable { cause, text }: &Unreadable) {
        tracing::error!(
            what,
            cause,
            "a record cannot be restored, and has been set aside; see `weir audit`"
        );
        let action = format!("set aside {what}, which cannot be restored: {cause}; it had: {text}");
        self.records.push(Record::Audit {
            at: units::now(),
            user: BY_WEIR.into(),
            action,
        });
    }

    /// A job whose wait is set aside has waited since it was submitted, and has no reservation.
    fn restore_waits(&mut self, store: &Store) -> Result<(), Error> {
        let mut saved = Vec::new();
        for (part, stored) in store.waits()? {
            match stored {
                Ok(row) => saved.push((part.into(), row.into())),
                Err(unreadable) => {
                    self.report_set_aside(format!("the wait of job {}", part.job), &unreadable);
                    self.records.push(Record::Wait(part, None));
                }
            }
        }
        self.broker.restore_waits(saved);
        Ok(())
    }

    fn restore_tokens(&mut self, store: &Store) -> Result<(), Error> {
        let mut tokens = std::collections::HashMap::new();
        for (digest, token) in store.tokens()? {
            match token {
                Ok(token) => _ = tokens.insert(digest, token),
                Err(unreadable) => {
                    self.report_set_aside("a token".into(), &unreadable);
                    self.records.push(Record::Token(digest, None));
                }
            }
        }
        self.tokens = Tokens::new(tokens);
        Ok(())
    }

    fn restore_nodes(&mut self, store: &Store) -> Result<(), Error> {
        for (id, stored) in (0..).zip(store.nodes()?) {
            let restored = stored.and_then(|row| {
                self.broker
                    .restore_node(row.clone())
                    .map_err(|refusal| Unreadable::because(refusal.message, &row))
            });
            let Err(unreadable) = restored else { continue };
            // The history names nodes by their ids, so this one keeps its place. If it keeps its name too, its agent
            // tells the rest when it connects, and its tasks go on.
            let name = unreadable
                .field("name")
                .filter(|name| self.broker.node_ever_named(name).is_none());
            let row = NodeRow {
                removed: name.is_none(),
                name: name.unwrap_or_else(|| format!("unreadable-{id}")),
                ..NodeRow::default()
            };
            self.report_set_aside(format!("the record of node {}", row.name), &unreadable);
            self.broker.restore_node(row.clone())?;
            self.records.push(Record::Node(id, row));
        }
        Ok(())
    }

    fn restore_jobs(&mut self, store: &Store) -> Result<(), Error> {
        let mut set_aside = FxHashSet::default();
        store.each_stored_job(|id, stored| {
            let unreadable = match stored {
                Ok((facts, progress)) if facts.is_opened() => {
                    return self.restore_opened_job(id, facts, progress, store);
                }
                Ok((facts, progress)) => self
                    .restore_submitted_job(id, facts, progress, &set_aside)
                    .err(),
                Err(unreadable) => Some(unreadable),
            };
            if let Some(unreadable) = unreadable {
                self.set_job_aside(id, &unreadable);
                set_aside.insert(id);
            }
            Ok(())
        })
    }

    fn restore_submitted_job(
        &mut self,
        id: JobId,
        mut facts: Facts,
        progress: Progress,
        set_aside: &FxHashSet<JobId>,
    ) -> Result<(), Unreadable> {
        if !progress.is_possible_with(facts.task_count()) {
            return Err(Unreadable::because(
                "its progress does not agree with its tasks".into(),
                &progress,
            ));
        }
        self.batch
            .restore(id, &facts, progress.clone(), &mut self.broker)
            .map_err(|refusal| Unreadable::because(refusal.message, &progress))?;
        // It is yet to hear that a job which was set aside has failed.
        facts
            .after
            .retain(|earlier| self.outline(*earlier).is_some() || set_aside.contains(earlier));
        self.batch.run_after(id, facts.after);
        Ok(())
    }

    fn restore_opened_job(
        &mut self,
        id: JobId,
        facts: Facts,
        progress: Progress,
        store: &Store,
    ) -> Result<(), Error> {
        self.outside.restore(id, facts, progress, self.broker.now);
        for (number, stored) in store.requests(id)? {
            let restored = stored.and_then(|row| {
                self.outside
                    .restore_request(id, number, row.clone(), &mut self.broker)
                    .map_err(|refusal| Unreadable::because(refusal.message, &row))
            });
            if let Err(unreadable) = restored {
                self.report_set_aside(format!("a request of job {id}"), &unreadable);
                self.records
                    .push(Record::Request(Part { job: id, number }, None));
            }
        }
        Ok(())
    }

    /// The job fails. What was submitted stays in the store as it is.
    fn set_job_aside(&mut self, id: JobId, unreadable: &Unreadable) {
        self.report_set_aside(format!("job {id}"), unreadable);
        let message = "its record could not be restored when the manager started; submit it again";
        let progress = Progress {
            state: State::Failed,
            reason: Some(Reason::new(ReasonCode::Store, message)),
            ended_at: Some(units::now()),
            ..Progress::default()
        };
        self.records.push(Record::Progress(id, progress));
        self.batch.just_ended.push((id, State::Failed));
    }

    /// A grant that is set aside is released on its node, which stops its task.
    fn restore_grants(&mut self, store: &Store) -> Result<(), Error> {
        for (id, stored) in store.stored_grants()? {
            if let Err(unreadable) = stored.and_then(|row| self.restore_grant(id, row)) {
                self.report_set_aside(format!("grant {id}"), &unreadable);
                self.records.push(Record::GrantReturned(id));
            }
        }
        Ok(())
    }

    fn restore_grant(&mut self, id: GrantId, row: GrantRow) -> Result<(), Unreadable> {
        let has_holder = match row.part.is_outside() {
            true => self.outside.has_request(row.part) && row.notes.is_some(),
            false => self.batch.could_hold(&row),
        };
        if !has_holder || !self.broker.has_place_for(&row) {
            return Err(Unreadable::because(
                "its job, its node or the grant around it is missing".into(),
                &row,
            ));
        }
        let is_outside = row.part.is_outside();
        self.broker.restore_grant(id, row);
        match is_outside {
            true => self.outside.enter_grant(id, &self.broker.grant(id).row),
            false => self.batch.adopt(id, &self.broker),
        }
        Ok(())
    }
}

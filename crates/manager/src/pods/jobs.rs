//! The jobs that pods make up, and their records.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tokio::sync::watch;
use weir_config::Config;
use weir_core::Ask;
use weir_protocol::agent::Outcome;
use weir_protocol::text::shorten;
use weir_protocol::units::{self, Micros};
use weir_protocol::{Array, Error, JobId, Output, Reason, ReasonCode, State};

use super::gangs::Membership;
use super::{Needs, Phase, Pods, SITE_LABEL, Uid};
use crate::broker::Broker;
use crate::cluster::Cluster;
use crate::live::{Live, Outline};
use crate::store::{Attempt, Environment, Facts, GrantRow, Part, Progress, Record, Store, Work};
use crate::{clock, outcome};

/// When the gates of a job's pods are lifted.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    WhenGranted,
    /// When every part of its gang has been granted. It `completes_it` if some of the gang's pods are through already.
    WithGang {
        completes_it: bool,
    },
}

pub struct Job {
    pub facts: Arc<Facts>,
    pub needs: Needs,
    pub progress: Progress,
    /// Those that have ended stay, so that the others keep their places.
    pub members: Vec<Uid>,
    pub is_wanted: bool,
    pub release: Release,
    /// The last attempt at each place. There is a second if a node goes and comes back.
    pub attempts: BTreeMap<u32, u32>,
}

impl Job {
    pub fn agrees_with(&self, config: &Config) -> bool {
        let Facts {
            user,
            group,
            preemptible,
            ..
        } = &*self.facts;
        group_of(user, config) == *group
            && self
                .needs
                .preemptible
                .unwrap_or(config.is_preemptible(group))
                == *preemptible
    }

    fn unfinished(&self) -> u32 {
        self.members.len() as u32
            - self.progress.succeeded
            - self.progress.failed
            - self.progress.cancelled
    }
}

/// A namespace does not get into a group with members just by having its name.
pub fn group_of(namespace: &str, config: &Config) -> String {
    let group = config.group_of(namespace);
    if config.is_member(&group, namespace, |_| false) {
        group
    } else {
        format!("{namespace} (namespace)")
    }
}

pub fn part(job: JobId) -> Part {
    Part { job, number: 0 }
}

/// The attempt that runs in a grant, if one does, as cut short at a time.
fn attempt_in(row: &GrantRow, started: Micros, ended: Micros) -> Option<Attempt> {
    let (task, state, outcome) = (row.tasks.front()?.1, State::Cancelled, Outcome::Requeued);
    Some(Attempt {
        task,
        node: row.node,
        started,
        ended: ended.max(started),
        state,
        outcome,
        output: None,
        usage: Default::default(),
    })
}

/// Ends what the last controller left unfinished, as of when it stopped. The API server says what is there now.
pub fn close_books(store: &Store, stopped_at: Micros) -> Result<Vec<Record>, Error> {
    let mut records = Vec::new();
    for (id, row) in store.grants()? {
        let size = store.facts(row.part.job)?.resources.size();
        records.extend(
            attempt_in(&row, row.since, stopped_at)
                .map(|attempt| Record::Attempt(row.part.job, attempt, size)),
        );
        records.push(Record::GrantReturned(id));
    }
    store.each_unfinished_job(|id, facts, progress| {
        let reason = Some(Reason::new(
            ReasonCode::Replaced,
            "the controller restarted, and any of its pods that are left go on as a new job",
        ));
        let cancelled = facts.task_count() - progress.succeeded - progress.failed;
        records.push(Record::Progress(
            id,
            Progress {
                state: State::Cancelled,
                running: 0,
                cancelled,
                reason,
                ended_at: Some(units::now()),
                ..progress
            },
        ));
        Ok(())
    })?;
    Ok(records)
}

impl Pods {
    /// Gives a pod a job if it is ready for one. `formed` has the gangs that have just been looked at.
    pub(super) fn find_job(
        &mut self,
        uid: &Uid,
        formed: &mut FxHashSet<Uid>,
        cluster: &mut Cluster,
    ) {
        let Some(entry) = self.entries.get(uid) else {
            return;
        };
        let membership = self.membership(entry);
        if let Membership::Gang(key) = membership {
            let key = key.clone();
            if formed.insert(key.clone()) {
                self.form_gang(&key, cluster);
            }
            return;
        }
        let must_wait = entry.is_gated()
            && (membership == Membership::Unknown
                || entry.pod.phase == Phase::Gated { alone: false });
        match entry.job {
            Some((id, _)) if entry.is_gated() && self.jobs[&id].release != Release::WhenGranted => {
                self.dissolve(id, "its pods are no longer a gang", cluster);
            }
            None if !must_wait => {
                let name = entry.pod.name.clone();
                self.open(vec![uid.clone()], &name, Release::WhenGranted, cluster);
            }
            _ => {}
        }
    }

    pub(super) fn open(
        &mut self,
        members: Vec<Uid>,
        name: &str,
        release: Release,
        cluster: &mut Cluster,
    ) {
        let (first, config) = (&self.entries[&members[0]], cluster.config());
        let (pod, group, size) = (
            &first.pod,
            group_of(&first.pod.namespace, config),
            members.len() as u32,
        );
        if !pod
            .needs
            .resources
            .0
            .keys()
            .all(|name| self.offered.contains(name))
        {
            return self.await_nodes.extend(members);
        }
        let facts = Arc::new(Facts {
            user: pod.namespace.clone(),
            name: shorten(name, 250).into(),
            resources: pod.needs.resources.clone(),
            time_limit: pod.needs.time_limit,
            priority: pod.needs.priority,
            preemptible: pod
                .needs
                .preemptible
                .unwrap_or(config.is_preemptible(&group)),
            array: format!("0-{}", size - 1)
                .parse::<Array>()
                .ok()
                .filter(|_| size > 1),
            gang: size > 1,
            output: Output::None,
            submitted_at: pod.created,
            group,
            ..Facts::default()
        });
        let ask = Ask {
            labels: [(format!("{SITE_LABEL}{}", pod.needs.site), String::new())].into(),
            ..crate::batch::ask(&facts, &cluster.broker)
        };
        let id = match cluster.enter(&facts, true, |cluster, id| {
            cluster.broker.open(part(id), ask, true).map(|()| id)
        }) {
            Ok((id, _)) => id,
            Err(error) => {
                return tracing::error!(namespace = pod.namespace, pod = pod.name, %error, "a pod cannot be queued");
            }
        };
        let (needs, is_gated) = (pod.needs.clone(), first.is_gated());
        cluster.record(Record::Submitted(
            id,
            facts.clone(),
            Work {
                environment: Environment::new(Vec::new()),
                lines: None,
            }
            .into(),
        ));
        for (position, uid) in (0..).zip(&members) {
            self.entries.get_mut(uid).expect("it is a member").job = Some((id, position));
            self.review(uid);
        }
        if is_gated && needs.is_daemon {
            self.gated_daemons.insert(id);
        } else if is_gated {
            self.gated.entry(needs.likeness).or_default().insert(id);
        }
        self.jobs.insert(
            id,
            Job {
                facts,
                needs,
                progress: Progress::default(),
                members,
                is_wanted: false,
                release,
                attempts: BTreeMap::new(),
            },
        );
        self.changed.insert(id, false);
        self.ask_for(id, &mut cluster.broker);
    }

    /// A gated job is demand, unless a pod like its own is stuck. Else a flood of them would all slip past the gate.
    /// The rest of a gang is demand all the same, as its scheduler may be waiting for just those pods.
    pub(super) fn ask_for(&mut self, id: JobId, broker: &mut Broker) {
        let is_barred = self.is_barred(&self.jobs[&id].facts.user);
        let job = self.jobs.get_mut(&id).expect("the job has not ended");
        let likeness = &job.needs.likeness;
        let is_gated = self
            .gated
            .get(likeness)
            .is_some_and(|jobs| jobs.contains(&id));
        let is_held_back = self.stuck.contains_key(likeness)
            && job.release != Release::WithGang { completes_it: true };
        let is_wanted = is_gated && !is_held_back && !is_barred;
        if std::mem::replace(&mut job.is_wanted, is_wanted) != is_wanted {
            broker.request(
                part(id),
                if is_wanted {
                    job.members.len() as u64
                } else {
                    0
                },
            );
        }
    }

    /// Says whether it was gated.
    pub(super) fn ungate(&mut self, id: JobId) -> bool {
        if self.gated_daemons.remove(&id) {
            return true;
        }
        let likeness = self.jobs[&id].needs.likeness;
        let Some(jobs) = self.gated.get_mut(&likeness) else {
            return false;
        };
        let was_gated = jobs.remove(&id);
        if jobs.is_empty() {
            self.gated.remove(&likeness);
        }
        was_gated
    }

    /// Returns a pod's grant, and records the time that it ran. With no outcome, it goes on elsewhere.
    pub(super) fn release(
        &mut self,
        uid: &Uid,
        end: Option<(State, Outcome)>,
        at: Option<Micros>,
        cluster: &mut Cluster,
    ) {
        self.set_deadline(uid, None);
        let entry = self.entries.get_mut(uid).expect("the pod is known");
        let (Some(grant), Some((id, _))) = (entry.grant.take(), entry.job) else {
            return;
        };
        let (held, now) = (cluster.broker.grant(grant), units::now());
        if let Some(mut attempt) = attempt_in(
            &held.row,
            clock::on_the_wall(held.row.since),
            at.unwrap_or(now).min(now),
        ) {
            (attempt.state, attempt.outcome) = end.unwrap_or((attempt.state, attempt.outcome));
            entry.counted_until = attempt.ended;
            cluster.record(Record::Attempt(id, attempt, held.size));
            self.jobs
                .get_mut(&id)
                .expect("the job has a grant")
                .progress
                .running -= 1;
            self.changed.insert(id, false);
        }
        self.holders.remove(&grant);
        cluster.broker.set_task(grant, None);
        cluster.broker.give_back(grant);
    }

    /// A pod has ended, or with no outcome has been deleted.
    pub(super) fn finish(
        &mut self,
        uid: &Uid,
        outcome: Option<Outcome>,
        at: Option<Micros>,
        cluster: &mut Cluster,
    ) {
        self.set_stuck(uid, None, &mut cluster.broker);
        let Some((entry, (id, _))) = self
            .entries
            .get(uid)
            .and_then(|entry| Some((entry, entry.job?)))
        else {
            return;
        };
        if entry.is_gated() || self.ungate(id) {
            return self.dissolve(id, "its pod was deleted", cluster);
        }
        let entry = &self.entries[uid];
        let (state, outcome) = match outcome {
            _ if entry
                .grant
                .is_some_and(|grant| cluster.broker.grant(grant).row.evicted) =>
            {
                (State::Cancelled, Outcome::Evicted)
            }
            Some(Outcome::Exited(0)) => (State::Succeeded, Outcome::Exited(0)),
            Some(outcome) => (State::Failed, outcome),
            None => (State::Cancelled, Outcome::Deleted),
        };
        self.release(uid, Some((state, outcome.clone())), at, cluster);
        self.entries.get_mut(uid).expect("the pod is known").job = None;
        let job = self.jobs.get_mut(&id).expect("the job has a pod");
        let progress = &mut job.progress;
        *match state {
            State::Succeeded => &mut progress.succeeded,
            State::Failed => &mut progress.failed,
            _ => &mut progress.cancelled,
        } += 1;
        progress.exit_code = progress
            .exit_code
            .filter(|&code| code != 0)
            .or(outcome::exit_code(&outcome));
        progress.reason = progress.reason.take().or(outcome::reason(&outcome));
        self.changed.insert(id, false);
        if job.unfinished() == 0 {
            self.end(id, cluster);
        }
    }

    /// Ends a job whose pods may go on in another.
    pub(super) fn dissolve(&mut self, id: JobId, cause: &str, cluster: &mut Cluster) {
        for uid in self.jobs[&id].members.clone() {
            if self
                .entries
                .get(&uid)
                .is_some_and(|entry| entry.job.is_some_and(|(job, _)| job == id))
            {
                self.set_stuck(&uid, None, &mut cluster.broker);
                self.release(&uid, None, None, cluster);
                self.entries.get_mut(&uid).expect("the pod is known").job = None;
                self.review(&uid);
            }
        }
        let job = self.jobs.get_mut(&id).expect("the job has not ended");
        job.progress.cancelled += job.unfinished();
        job.progress.reason = Some(Reason::new(ReasonCode::Cancelled, cause));
        self.end(id, cluster);
    }

    fn end(&mut self, id: JobId, cluster: &mut Cluster) {
        self.ungate(id);
        let Job { mut progress, .. } = self.jobs.remove(&id).expect("the job has not ended");
        progress.state = match (progress.failed, progress.cancelled) {
            (0, 0) => State::Succeeded,
            (0, _) => State::Cancelled,
            _ => State::Failed,
        };
        progress.exit_code = progress
            .exit_code
            .filter(|&code| (code == 0) == (progress.state == State::Succeeded));
        cluster.broker.close(part(id));
        cluster.record(Record::Progress(
            id,
            Progress {
                ended_at: Some(units::now()),
                ..progress
            },
        ));
        self.changed.insert(id, true);
    }

    pub(crate) fn take_records(&self, records: &mut Vec<Record>) {
        for (&id, job) in self
            .changed
            .keys()
            .filter_map(|id| self.jobs.get_key_value(id))
        {
            let state = if job.progress.running > 0 {
                State::Running
            } else {
                State::Waiting
            };
            records.push(Record::Progress(
                id,
                Progress {
                    state,
                    ..job.progress.clone()
                },
            ));
        }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    pub(crate) fn outline(&self, id: JobId) -> Option<Outline<'_>> {
        self.jobs.get(&id).map(|job| Outline {
            user: &job.facts.user,
            unfinished_tasks: job.unfinished().into(),
            running_tasks: job.progress.running.into(),
            is_active: false,
        })
    }

    pub(crate) fn watch(&mut self, id: JobId) -> Option<watch::Receiver<bool>> {
        self.jobs
            .contains_key(&id)
            .then(|| self.watches.subscribe(id))
    }

    pub(crate) fn live(
        &mut self,
        id: JobId,
        first: u32,
        last: u32,
        broker: &Broker,
    ) -> Option<Live> {
        let changes = self.watch(id)?;
        let grants = self.jobs[&id]
            .members
            .iter()
            .filter_map(|uid| self.entries.get(uid)?.grant);
        Some(Live::new(
            grants,
            std::iter::empty(),
            first..=last,
            changes,
            broker,
        ))
    }

    pub(crate) fn waiting_request(&self, id: JobId) -> Option<Part> {
        self.jobs
            .get(&id)
            .filter(|job| job.is_wanted)
            .map(|_| part(id))
    }
}

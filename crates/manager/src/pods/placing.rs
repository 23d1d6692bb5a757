//! Letting pods through, and keeping their grants where Kubernetes puts them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use weir_core::{NodeId, SECOND};
use weir_protocol::units::{self, Micros};

use super::jobs::{Release, part};
use super::{Order, Phase, Pods, Uid};
use crate::broker::{Audience, Broker, Event};
use crate::cluster::Cluster;
use crate::store::TaskId;

/// How long a pod keeps its grant once Kubernetes has failed to place it, and if Kubernetes says nothing.
const UNPLACEABLE_FOR: Micros = 5 * SECOND;
const UNHEARD_FOR: Micros = 30 * SECOND;
/// After an eviction that a disruption budget refused.
const SPARED_FOR: Micros = 20 * SECOND;
/// A namespace with this many kinds of pod stuck gets no more through, or any number could pass the gate that way.
const MOST_KINDS_STUCK: usize = 20;
const MOST_NODES_AVOIDED: usize = 64;

/// The nodes whose room is kept for other pods.
pub fn nodes_to_avoid(broker: &Broker) -> Arc<[String]> {
    broker.reserved_nodes().take(MOST_NODES_AVOIDED).collect()
}

impl Pods {
    pub(super) fn hear_broker(&mut self, cluster: &mut Cluster) {
        let mut victims = BTreeMap::<_, Vec<Uid>>::new();
        let mut reserved = None;
        while let Some((request, grant, event)) = cluster.broker.next_event(Audience::BuiltIn) {
            match event {
                Event::Granted => {
                    self.ungate(request.job);
                    let job = self
                        .jobs
                        .get_mut(&request.job)
                        .expect("the job has a grant");
                    job.is_wanted = false;
                    let uid = job.members[job.progress.next as usize].clone();
                    job.progress.next += 1;
                    let entry = self
                        .entries
                        .get_mut(&uid)
                        .expect("a gated job has all its pods");
                    entry.grant = Some(grant);
                    self.holders.insert(grant, uid.clone());
                    if job.release == Release::WhenGranted {
                        let reserved =
                            reserved.get_or_insert_with(|| nodes_to_avoid(&cluster.broker));
                        self.lift(&uid, reserved.clone());
                    } else {
                        self.review(&uid);
                    }
                }
                Event::Evicted(claimant) => victims
                    .entry(claimant.job)
                    .or_default()
                    .extend(self.holders.get(&grant).cloned()),
                _ => {}
            }
        }
        for pods in victims.into_values() {
            // Part of a gang may have room while it is still gated. It loses only that.
            let (gated, through): (Vec<_>, Vec<_>) = pods
                .into_iter()
                .partition(|uid| self.entries[uid].is_gated());
            for uid in gated {
                if let Some((job, _)) = self.entries[&uid].job {
                    self.dissolve(
                        job,
                        "its room was reclaimed before the rest of its gang had any",
                        cluster,
                    );
                }
            }
            if !through.is_empty() {
                self.orders
                    .push(Order::Evict(through, cluster.config().grace));
            }
        }
    }

    pub(super) fn lift(&mut self, uid: &Uid, avoided_nodes: Arc<[String]>) {
        self.entries
            .get_mut(uid)
            .expect("the pod is known")
            .is_lifted = true;
        self.orders.push(Order::Lift(uid.clone(), avoided_nodes));
    }

    /// The obstacle is left alone for a while, and so is its gang, which goes only as a whole.
    pub(super) fn spare(&mut self, pods: &[Uid], obstacle: &Uid, cluster: &mut Cluster) {
        let job_of = |entry: &super::Entry| entry.job.map(|(job, _)| job);
        let protected = self.entries.get(obstacle).and_then(job_of);
        for entry in pods.iter().filter_map(|uid| self.entries.get(uid)) {
            let until = cluster.broker.now
                + if job_of(entry) == protected {
                    SPARED_FOR
                } else {
                    0
                };
            entry
                .grant
                .into_iter()
                .for_each(|grant| cluster.broker.spare(grant, until));
            self.retries.insert(until);
        }
    }

    /// Brings a pod's grant into line with the pod. Returns the node, if it has just been bound there.
    pub(super) fn place(&mut self, uid: &Uid, cluster: &mut Cluster) -> Option<NodeId> {
        let entry = self.entries.get(uid)?;
        let ((id, _), now) = (entry.job?, cluster.broker.now);
        // An administrator has lifted its gate.
        if !entry.is_gated() && self.jobs[&id].progress.next == 0 && self.ungate(id) {
            self.dissolve(
                id,
                "its gate was lifted from outside, and it goes on as a new job",
                cluster,
            );
            return None;
        }
        let entry = &self.entries[uid];
        match entry.pod.phase.clone() {
            Phase::Bound { node, since } => match cluster.broker.node_named(&node) {
                Ok(node) => return self.bind(uid, node, since, cluster),
                Err(_) => {
                    self.release(
                        uid,
                        Some((
                            weir_protocol::State::Failed,
                            weir_protocol::agent::Outcome::Lost,
                        )),
                        None,
                        cluster,
                    );
                    self.await_nodes.insert(uid.clone());
                }
            },
            // It may wait long for its node, and says nothing about the pods of other nodes.
            Phase::Through(_) if entry.pod.needs.is_daemon => {}
            Phase::Through(verdict) if entry.stuck.is_some() => {
                self.set_stuck(uid, verdict.or(entry.stuck.clone()), &mut cluster.broker)
            }
            Phase::Through(verdict) => {
                let limit = now
                    + if verdict.is_some() {
                        UNPLACEABLE_FOR
                    } else {
                        UNHEARD_FOR
                    };
                self.set_deadline(uid, Some(entry.deadline.unwrap_or(limit).min(limit)));
                self.adopt(uid, None, now, &mut cluster.broker);
            }
            Phase::Gated { .. } | Phase::Ended { .. } => {}
        }
        None
    }

    /// Gives a pod that is past the gate a grant, if it has none.
    fn adopt(&mut self, uid: &Uid, node: Option<NodeId>, since: Micros, broker: &mut Broker) {
        let entry = self.entries.get_mut(uid).expect("the pod is known");
        if let (None, Some((job, _))) = (entry.grant, entry.job) {
            entry.grant = broker.adopt(part(job), node, since);
            self.holders
                .extend(entry.grant.map(|grant| (grant, uid.clone())));
        }
    }

    fn bind(
        &mut self,
        uid: &Uid,
        node: NodeId,
        bound_at: Micros,
        cluster: &mut Cluster,
    ) -> Option<NodeId> {
        let (broker, entry) = (&mut cluster.broker, &self.entries[uid]);
        if entry
            .grant
            .is_some_and(|grant| !broker.grant(grant).row.tasks.is_empty())
        {
            return None;
        }
        // Kubernetes gives whole seconds. If we have seen it happen, we know better.
        let (wall, (id, position)) = (units::now(), entry.job?);
        let started = if entry.grant.is_some() && wall < bound_at + 2 * SECOND {
            wall
        } else {
            bound_at.max(entry.counted_until).min(wall)
        };
        // Only a first attempt counts as a wait.
        let attempt = self.jobs[&id].attempts.get(&position).map_or(
            1 + u32::from(entry.counted_until > bound_at + SECOND),
            |last| last + 1,
        );
        let since = broker.now.saturating_sub(wall - started);
        self.set_deadline(uid, None);
        self.set_stuck(uid, None, broker);
        self.adopt(uid, Some(node), since, broker);
        let grant = self.entries[uid].grant?;
        broker.move_grant(grant, Some(node));
        broker.set_task(grant, Some((TaskId { position, attempt }, since)));
        let job = self.jobs.get_mut(&id)?;
        job.attempts.insert(position, attempt);
        job.progress.running += 1;
        job.progress.started_at.get_or_insert(started);
        self.changed.insert(id, false);
        Some(node)
    }

    /// Pods that are still on their way move to the room that the bound ones left, before that is granted again.
    pub(super) fn make_way(&mut self, nodes: BTreeSet<NodeId>, cluster: &mut Cluster) {
        let broker = &mut cluster.broker;
        let grants = nodes
            .into_iter()
            .flat_map(|node| broker.grants_on(node))
            .map(|(grant, _)| grant);
        for grant in grants
            .filter(|&grant| broker.grant(grant).row.tasks.is_empty())
            .collect::<Vec<_>>()
        {
            broker.move_grant(grant, None);
        }
    }

    pub(super) fn set_deadline(&mut self, uid: &Uid, deadline: Option<Micros>) {
        let Some(entry) = self.entries.get_mut(uid) else {
            return;
        };
        std::mem::replace(&mut entry.deadline, deadline)
            .map(|old| self.deadlines.remove(&(old, uid.clone())));
        self.deadlines.extend(deadline.map(|at| (at, uid.clone())));
    }

    pub(super) fn pass_deadlines(&mut self, cluster: &mut Cluster) {
        let now = cluster.broker.now;
        while let Some((_, uid)) = self.deadlines.first().filter(|(at, _)| *at <= now).cloned() {
            let verdict = if let Phase::Through(verdict) = &self.entries[&uid].pod.phase {
                verdict.clone()
            } else {
                None
            };
            self.set_deadline(&uid, None);
            self.give_up(
                &uid,
                verdict.unwrap_or("no scheduler has taken it".into()),
                cluster,
            );
        }
        while self.retries.first().is_some_and(|&at| at <= now) {
            self.retries.pop_first();
            cluster.broker.tick_again();
        }
    }

    /// A gate cannot be put back, so the pod stays with Kubernetes, and is charged again if that places it.
    pub(super) fn give_up(&mut self, uid: &Uid, cause: String, cluster: &mut Cluster) {
        if self
            .entries
            .get(uid)
            .is_some_and(|entry| !matches!(entry.pod.phase, Phase::Bound { .. }))
        {
            self.release(uid, None, None, cluster);
            self.set_stuck(uid, Some(cause), &mut cluster.broker);
            self.note_if_unplaced(uid);
            self.telling
                .schedule(uid, &self.entries[uid].pod, cluster.broker.now);
        }
    }

    pub(super) fn set_stuck(&mut self, uid: &Uid, cause: Option<String>, broker: &mut Broker) {
        let Some(entry) = self
            .entries
            .get_mut(uid)
            .filter(|entry| entry.stuck.is_some() || cause.is_some())
        else {
            return;
        };
        let (likeness, is_stuck) = (entry.pod.needs.likeness, cause.is_some());
        entry.stuck = cause;
        let alike = self.stuck.entry(likeness).or_default();
        let had_any = !alike.is_empty();
        if is_stuck {
            alike.insert(uid.clone())
        } else {
            alike.remove(uid)
        };
        if alike.is_empty() {
            self.stuck.remove(&likeness);
        }
        if had_any != self.stuck.contains_key(&likeness) {
            let namespace = self.entries[uid].pod.namespace.clone();
            let was_barred = self.is_barred(&namespace);
            let kinds = self.stuck_kinds.entry(namespace.clone()).or_default();
            *kinds = if had_any { *kinds - 1 } else { *kinds + 1 };
            let is_everyone = was_barred != self.is_barred(&namespace);
            let affected = self
                .gated
                .iter()
                .filter(|&(&other, _)| is_everyone || other == likeness)
                .flat_map(|(_, jobs)| jobs);
            affected
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|job| self.ask_for(job, broker));
        }
    }

    pub(super) fn is_barred(&self, namespace: &str) -> bool {
        self.stuck_kinds
            .get(namespace)
            .is_some_and(|&kinds| kinds >= MOST_KINDS_STUCK)
    }
}

//! Letting pods through, evicting them, and keeping their grants where Kubernetes puts them.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use weir_core::{NodeId, SECOND};
use weir_protocol::State;
use weir_protocol::agent::{GrantId, Outcome};
use weir_protocol::units::Micros;
use weir_records::{RequestKey, TaskId};

use super::jobs::Lift;
use super::{Order, Phase, PodDriver, Uid};
use crate::broker::GrantEvent;
use crate::engine::Engine;

/// How long a pod keeps its grant once Kubernetes has failed to place it. Kubernetes tries again as
/// soon as the pods that are leaving have gone.
const UNPLACEABLE_FOR: Micros = 5 * SECOND;
/// How long a pod keeps its grant if Kubernetes says nothing, as when its scheduler is busy.
const UNHEARD_FOR: Micros = 30 * SECOND;
/// After an eviction that a disruption budget refused, other victims are looked for for this long.
const SPARED_FOR: Micros = 20 * SECOND;
/// The nodes to avoid are written into each pod that is let through, so the list is kept short.
const MOST_NODES_AVOIDED: usize = 64;

impl PodDriver {
    pub fn hear(&mut self, grant: GrantId, event: GrantEvent, engine: &mut Engine) {
        match event {
            GrantEvent::Granted => self.take_new_grant(grant, engine),
            GrantEvent::Evicted(claimant) => {
                let victim = self.pods_of_grants.get(&grant).cloned();
                self.victims.entry(claimant.job).or_default().extend(victim);
            }
            // The rest come from agents, which these nodes do not have.
            _ => {}
        }
    }

    fn take_new_grant(&mut self, grant: GrantId, engine: &mut Engine) {
        let id = engine.broker.grant(grant).job();
        self.ungate(id, engine);
        let job = &mut engine.jobs[id];
        job.wanted = 0;
        let uid = job.pods().members[job.progress.next as usize].clone();
        job.progress.next += 1;
        self.tracked_mut(&uid).grant = Some(grant);
        self.pods_of_grants.insert(grant, uid.clone());
        match job.pods().lift {
            Lift::WhenGranted => self.lift(&uid, engine),
            Lift::WithGang { .. } => self.review_later(&uid),
        }
        engine.jobs.mark_changed(id);
    }

    /// Lets a pod through, to any node but those whose room is reserved for other pods.
    pub(super) fn lift(&mut self, uid: &Uid, engine: &Engine) {
        let reserved = || {
            engine
                .broker
                .reserved_nodes()
                .take(MOST_NODES_AVOIDED)
                .collect()
        };
        let avoided = self.reserved_nodes.get_or_insert_with(reserved).clone();
        self.lift_avoiding(uid, avoided);
    }

    pub(super) fn lift_avoiding(&mut self, uid: &Uid, nodes: Arc<[String]>) {
        self.tracked_mut(uid).is_lifted = true;
        self.orders.push(Order::Lift(uid.clone(), nodes));
    }

    /// The victims for one job are evicted in one order, as only all of them together are of use.
    pub(super) fn evict_victims(&mut self, engine: &mut Engine) {
        for pods in take(&mut self.victims).into_values() {
            // Part of a gang may have room while it is still gated. It loses only that.
            let (gated, through): (Vec<_>, Vec<_>) =
                pods.into_iter().partition(|uid| self.pods[uid].is_gated());
            for uid in gated {
                if let Some(job) = self.pods[&uid].job {
                    self.dissolve(
                        job,
                        "its room was reclaimed before the rest of its gang had any",
                        engine,
                    );
                }
            }
            if !through.is_empty() {
                self.orders
                    .push(Order::Evict(through, engine.config().grace));
            }
        }
    }

    /// The obstacle is left alone for a while, and so is its gang, which goes only as a whole.
    pub(super) fn spare(&mut self, pods: &[Uid], obstacle: &Uid, engine: &mut Engine) {
        let protected = self.pods.get(obstacle).and_then(|tracked| tracked.job);
        for tracked in pods.iter().filter_map(|uid| self.pods.get(uid)) {
            let until = engine.now()
                + if tracked.job == protected {
                    SPARED_FOR
                } else {
                    0
                };
            if let Some(grant) = tracked.grant {
                engine.broker.spare(grant, until);
            }
            self.retries.insert(until);
        }
    }

    /// Brings a pod's grant into line with the pod. Returns the node, if it has just been bound
    /// there.
    pub(super) fn place(&mut self, uid: &Uid, engine: &mut Engine) -> Option<NodeId> {
        let tracked = self.pods.get(uid)?;
        let id = tracked.job?;
        if !tracked.is_gated() && engine.jobs[id].progress.next == 0 {
            let was_job_gated = self.ungate(id, engine);
            if was_job_gated {
                self.dissolve(
                    id,
                    "its gate was lifted from outside, and it goes on as a new job",
                    engine,
                );
                return None;
            }
        }
        let tracked = self.tracked_mut(uid);
        match tracked.pod.phase.clone() {
            Phase::Bound { node, since } => match engine.broker.node_named(&node) {
                Ok(node) => return self.bind(uid, node, since, engine),
                Err(_) => {
                    self.release(uid, (State::Failed, Outcome::Lost), None, engine);
                    self.await_nodes.insert(uid.clone());
                }
            },
            // A DaemonSet's pod may wait long for its node, and says nothing of other nodes' pods.
            Phase::Through(_) if tracked.pod.needs.is_daemon => {}
            Phase::Through(verdict) if tracked.stuck.is_some() => {
                tracked.stuck = verdict.or(tracked.stuck.take())
            }
            Phase::Through(verdict) => {
                let latest = engine.now()
                    + if verdict.is_some() {
                        UNPLACEABLE_FOR
                    } else {
                        UNHEARD_FOR
                    };
                let deadline = self
                    .deadlines
                    .get(uid)
                    .map_or(latest, |earlier| earlier.min(latest));
                self.deadlines.set(uid.clone(), deadline);
                self.adopt(uid, None, engine.now(), engine);
            }
            Phase::Gated { .. } | Phase::Ended { .. } => {}
        }
        None
    }

    /// Gives a pod that is past the gate a grant, if it has none.
    fn adopt(&mut self, uid: &Uid, node: Option<NodeId>, since: Micros, engine: &mut Engine) {
        let tracked = self.tracked_mut(uid);
        let (None, Some(job)) = (tracked.grant, tracked.job) else {
            return;
        };
        if let Some(grant) = engine.broker.adopt(RequestKey::sole(job), node, since) {
            tracked.grant = Some(grant);
            engine.jobs[job].grants.insert(grant);
            self.pods_of_grants.insert(grant, uid.clone());
        }
    }

    fn bind(
        &mut self,
        uid: &Uid,
        node: NodeId,
        bound_at: Micros,
        engine: &mut Engine,
    ) -> Option<NodeId> {
        let tracked = &self.pods[uid];
        if tracked
            .grant
            .is_some_and(|grant| engine.broker.grant(grant).running_task().is_some())
        {
            return None;
        }
        let id = tracked.job?;
        let position = tracked.position;
        let now = engine.broker.now;
        // Kubernetes gives whole seconds. If we have seen the binding happen, we know better.
        let has_just_happened = tracked.grant.is_some() && now.wall < bound_at + 2 * SECOND;
        let started = match has_just_happened {
            true => now.wall,
            false => bound_at.max(tracked.counted_until).min(now.wall),
        };
        // Only a first attempt counts as a wait, so a pod that has run before begins with a second.
        let has_run_before = tracked.counted_until > bound_at + SECOND;
        let attempt = match engine.jobs[id].pods().attempts.get(&position) {
            Some(last) => last + 1,
            None => 1 + u32::from(has_run_before),
        };
        let since = now.steady.saturating_sub(now.wall - started);
        self.deadlines.cancel(uid);
        self.clear_stuck(uid, engine);
        self.adopt(uid, Some(node), since, engine);
        let grant = self.pods[uid].grant?;
        engine.broker.move_grant(grant, Some(node));
        engine
            .broker
            .start_foreign_task(grant, TaskId { position, attempt }, since);
        let job = &mut engine.jobs[id];
        job.pods_mut().attempts.insert(position, attempt);
        job.pods_mut().bound += 1;
        job.progress.started_at.get_or_insert(started);
        engine.jobs.mark_changed(id);
        Some(node)
    }

    pub(super) fn pass_deadlines(&mut self, engine: &mut Engine) {
        while let Some(uid) = self.deadlines.pop_due(engine.now()) {
            let cause = match &self.pods[&uid].pod.phase {
                Phase::Through(Some(verdict)) => verdict.clone(),
                _ => "no scheduler has taken it".into(),
            };
            self.give_up(&uid, cause, engine);
        }
        while self.retries.first().is_some_and(|&at| at <= engine.now()) {
            self.retries.pop_first();
            engine.broker.tick_again();
        }
    }
}

/// Pods that are still on their way move to the room that the bound ones left, before that room is
/// granted again.
pub fn make_way(nodes: BTreeSet<NodeId>, engine: &mut Engine) {
    let broker = &mut engine.broker;
    let grants = nodes
        .into_iter()
        .flat_map(|node| broker.grants_on(node))
        .copied();
    let unbound: Vec<_> = grants
        .filter(|&grant| broker.grant(grant).running_task().is_none())
        .collect();
    for grant in unbound {
        broker.move_grant(grant, None);
    }
}

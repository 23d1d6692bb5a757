//! Why pods wait (R7), and when each is told so.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use weir_core::SECOND;
use weir_protocol::units::Micros;
use weir_protocol::{JobId, Reason, ReasonCode};

use super::gangs::Membership;
use super::jobs::part;
use super::{Entry, Order, Phase, Pod, Pods, SITE_LABEL, Uid};
use crate::broker::Broker;
use crate::cluster::Cluster;

/// Most pods start sooner, and need no event.
const FIRST_AFTER: Micros = 2 * SECOND;
const LOOK_AGAIN_AFTER: Micros = 30 * SECOND;
/// Kubernetes keeps an event for an hour.
const REPEAT_AFTER: Micros = 1800 * SECOND;
/// Between two pods of a namespace, so that a flood neither loads the API server nor delays others' events.
const SPACING: Micros = SECOND / 20;

#[derive(Default)]
pub struct Telling {
    due: BTreeSet<(Micros, Uid)>,
    /// Pods that are due, by namespace, with when it is next its turn.
    lines: FxHashMap<String, (Micros, BTreeSet<Uid>)>,
    told: FxHashMap<Uid, (ReasonCode, Micros)>,
}

impl Telling {
    pub fn schedule(&mut self, uid: &Uid, pod: &Pod, now: Micros) {
        if !matches!(pod.phase, Phase::Bound { .. }) {
            self.due.insert((now + FIRST_AFTER, uid.clone()));
        }
    }

    pub fn wake_at(&self) -> Option<Micros> {
        let next = self
            .due
            .first()
            .map(|&(at, _)| at.next_multiple_of(SPACING));
        self.lines.values().map(|&(at, _)| at).chain(next).min()
    }
}

impl Pods {
    pub(crate) fn why(&self, id: JobId, broker: &mut Broker) -> Option<Reason> {
        let mut members = self
            .jobs
            .get(&id)?
            .members
            .iter()
            .filter_map(|uid| self.entries.get(uid));
        members.find_map(|entry| self.why_pod(entry, broker))
    }

    fn why_pod(&self, entry: &Entry, broker: &mut Broker) -> Option<Reason> {
        let needs = &entry.pod.needs;
        let alike = self
            .stuck
            .get(&needs.likeness)
            .and_then(|pods| self.entries.get(pods.first()?));
        Some(match (entry.job, &entry.pod.phase) {
            (_, Phase::Bound { node, .. }) if entry.grant.is_none() => {
                Reason::new(ReasonCode::NodeAway, format!("its node {node} has gone"))
            }
            (_, Phase::Bound { .. }) => return None,
            _ if let Some(cause) = &entry.stuck => Reason::new(
                ReasonCode::Unplaced,
                format!(
                    "it was let through, but cannot start, and holds no quota until it does: {cause}"
                ),
            ),
            _ if !entry.is_gated() => Reason::new(
                ReasonCode::Next,
                "it has been let through, and Kubernetes is placing it",
            ),
            (_, Phase::Gated { alone: false }) => {
                Reason::new(ReasonCode::Held, "another scheduling gate holds it")
            }
            _ if entry.grant.is_some() => self.why_without_request(entry),
            (Some((job, _)), _) if let Some(reason) = self.why_at_lowered_max(job, broker) => {
                reason
            }
            (Some(_), _) if needs.is_daemon => {
                Reason::new(ReasonCode::GroupMax, "its group is at its max")
            }
            (Some(_), _) if let Some(alike) = alike => Reason::new(
                ReasonCode::Unplaced,
                format!(
                    "Kubernetes cannot place pod {}, which is just like it",
                    alike.pod.name
                ),
            ),
            (Some(_), _) if self.is_barred(&entry.pod.namespace) => Reason::new(
                ReasonCode::Unplaced,
                "its namespace has too many pods that Kubernetes cannot place; delete or mend them",
            ),
            (Some((job, _)), _) => match broker.why(part(job)) {
                reason if reason.message.contains(SITE_LABEL) => {
                    Reason::new(reason.code, "no node matches its selectors and tolerations")
                }
                reason => reason,
            },
            (None, _)
                if let Some(name) = needs
                    .resources
                    .0
                    .keys()
                    .find(|&name| !self.offered.contains(name)) =>
            {
                Reason::new(ReasonCode::CannotFit, format!("no node has any {name}"))
            }
            (None, _) => self.why_without_request(entry),
        })
    }

    /// For a gated pod that is not asking for room.
    fn why_without_request(&self, entry: &Entry) -> Reason {
        match self.membership(entry) {
            Membership::Gang(key) => self.why_gang_waits(key),
            Membership::Unknown => Reason::new(
                ReasonCode::Gang,
                "the Job or PodGroup that it belongs to cannot be found",
            ),
            Membership::Alone => Reason::new(
                ReasonCode::Fault,
                "it could not be queued; see the controller's log",
            ),
        }
    }

    pub(super) fn tell_reasons(&mut self, cluster: &mut Cluster) {
        let now = cluster.broker.now;
        let waits = |entries: &FxHashMap<Uid, Entry>, uid: &Uid| {
            entries
                .get(uid)
                .is_some_and(|entry| entry.is_gated() || entry.stuck.is_some())
        };
        while let Some((_, uid)) = self
            .telling
            .due
            .first()
            .filter(|(at, _)| *at <= now)
            .cloned()
        {
            self.telling.due.pop_first();
            match waits(&self.entries, &uid) {
                true => {
                    _ = self
                        .telling
                        .lines
                        .entry(self.entries[&uid].pod.namespace.clone())
                        .or_default()
                        .1
                        .insert(uid)
                }
                false => _ = self.telling.told.remove(&uid),
            }
        }
        let mut lines = std::mem::take(&mut self.telling.lines);
        for (turn, line) in lines.values_mut() {
            while *turn <= now
                && let Some(uid) = line.pop_first()
            {
                self.telling
                    .due
                    .insert((now + LOOK_AGAIN_AFTER, uid.clone()));
                let Some(entry) = self
                    .entries
                    .get(&uid)
                    .filter(|_| waits(&self.entries, &uid))
                else {
                    continue;
                };
                let Some(Reason { code, message, .. }) = self.why_pod(entry, &mut cluster.broker)
                else {
                    continue;
                };
                if self
                    .telling
                    .told
                    .get(&uid)
                    .is_none_or(|(last, at)| *last != code || at + REPEAT_AFTER <= now)
                {
                    let job = entry
                        .job
                        .map_or(String::new(), |(job, _)| format!(" (`weir why {job}`)"));
                    self.orders
                        .push(Order::Tell(uid.clone(), format!("{message}{job}")));
                    self.telling.told.insert(uid, (code, now));
                    *turn = now + SPACING;
                }
            }
        }
        lines.retain(|_, (turn, _)| *turn > now);
        self.telling.lines = lines;
    }
}

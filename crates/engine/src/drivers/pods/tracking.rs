//! Keeps the driver's picture of nodes, pods and their owners up to date.

use std::mem::take;

use weir_protocol::agent::Outcome;
use weir_protocol::units::Micros;
use weir_records::NodeRecord;

use super::{Change, Gang, Node, Phase, Pod, PodDriver, SITE_LABEL, TrackedPod, Uid};
use crate::engine::Engine;

impl PodDriver {
    pub fn apply(&mut self, change: Change, engine: &mut Engine) {
        match change {
            Change::Node(name, node) => self.set_node(name, node, engine),
            Change::Pod(uid, None) => self.remove_pod(&uid, None, None, engine),
            Change::Pod(uid, Some(pod)) => match pod.phase {
                Phase::Ended { exit_code, at } => {
                    self.remove_pod(&uid, Some(Outcome::Exited(exit_code)), at, engine)
                }
                // Such a pod never will run, so it need not have anything until it has gone.
                Phase::Gated { .. } | Phase::Through(_) if pod.is_terminating => {
                    self.remove_pod(&uid, None, None, engine)
                }
                _ => self.set_pod(uid, pod, engine),
            },
            Change::Owner(uid, owner) => self.set_owner(uid, owner),
            Change::Spared { pods, obstacle } => self.spare(&pods, &obstacle, engine),
            Change::Jammed(uid, cause) => self.give_up(&uid, cause, engine),
        }
    }

    fn set_owner(&mut self, uid: Uid, owner: Option<Option<Gang>>) {
        let old = match owner.clone() {
            Some(gang) => self.owners.insert(uid.clone(), gang),
            None => self.owners.remove(&uid),
        };
        if old != owner {
            self.to_review
                .extend(self.owned.get(&uid).into_iter().flatten().cloned());
        }
    }

    fn set_node(&mut self, name: String, node: Option<Node>, engine: &mut Engine) {
        let is_ready = node.as_ref().is_some_and(|node| node.is_ready);
        let mut record = NodeRecord {
            name: name.clone(),
            removed: node.is_none(),
            ..NodeRecord::default()
        };
        if let Some(node) = node {
            self.offered.extend(node.resources.0.keys().cloned());
            let labels = node
                .sites
                .iter()
                .map(|site| (format!("{SITE_LABEL}{site}"), String::new()));
            record.labels = labels.collect();
            record.condition.resources = node.resources;
            record.drained = node.is_cordoned.then(|| "cordoned".into());
        } else if let Some(id) = engine.broker.node_ever_named(&name) {
            for grant in engine.broker.grants_on(id) {
                let uid = self.pods_of_grants[grant].clone();
                self.review_later(&uid);
            }
        }
        for uid in take(&mut self.await_nodes) {
            self.review_later(&uid);
        }
        if let Err(error) = engine.broker.set_foreign_node(record, is_ready) {
            tracing::error!(node = name, %error, "a node's change was refused");
        }
    }

    fn set_pod(&mut self, uid: Uid, pod: Pod, engine: &mut Engine) {
        let with_other_needs = self.pods.get(&uid).filter(|old| old.pod.needs != pod.needs);
        if let Some(job) = with_other_needs.and_then(|old| old.job) {
            self.dissolve(
                job,
                "its pod's needs changed, and it goes on as a new job",
                engine,
            );
        }
        self.disown(&uid);
        self.heard += 1;
        let rank = self
            .pods
            .get(&uid)
            .map_or((pod.created, self.heard), |old| old.rank);
        for owner in &pod.needs.owners {
            self.owned
                .entry(owner.clone())
                .or_default()
                .insert((rank, uid.clone()));
        }
        if let Some(tracked) = self.pods.get_mut(&uid) {
            tracked.pod = pod;
        } else {
            let tracked = TrackedPod {
                pod,
                rank,
                heard_at: engine.now(),
                job: None,
                position: 0,
                grant: None,
                is_lifted: false,
                stuck: None,
                counted_until: self.resumes_from,
            };
            if !tracked.is_bound() {
                self.notices.schedule(&uid, engine.now());
            }
            self.pods.insert(uid.clone(), tracked);
        }
        self.review_later(&uid);
    }

    /// A pod has ended, or with no outcome has been deleted.
    fn remove_pod(
        &mut self,
        uid: &Uid,
        outcome: Option<Outcome>,
        at: Option<Micros>,
        engine: &mut Engine,
    ) {
        self.finish(uid, outcome, at, engine);
        self.disown(uid);
        self.pods.remove(uid);
        self.await_nodes.remove(uid);
        self.note_if_unplaced(uid, engine);
    }

    /// Takes a pod from its owners' lists. What is left of a gang is then reviewed.
    fn disown(&mut self, uid: &Uid) {
        let Some(tracked) = self.pods.get(uid) else {
            return;
        };
        for owner in &tracked.pod.needs.owners {
            if let Some(siblings) = self.owned.get_mut(owner) {
                siblings.remove(&(tracked.rank, uid.clone()));
                self.owners_to_review.insert(owner.clone());
            }
        }
    }
}

//! Pods that are past the gate, and that Kubernetes does not place. A gate cannot be put back, so
//! pods like them are kept gated, or a flood of them would all slip through.

use weir_protocol::JobId;
use weir_records::RequestKey;

use super::jobs::Lift;
use super::{PodDriver, Uid};
use crate::engine::Engine;

/// A namespace with this many kinds of pod stuck gets no more through, or any number could pass the
/// gate by differing a little.
const MOST_KINDS_STUCK: usize = 20;

impl PodDriver {
    /// A gated job is demand, unless a pod like its own is stuck. The rest of a gang is demand all
    /// the same, as the gang's scheduler may be waiting for just those pods.
    pub(super) fn update_demand(&self, id: JobId, engine: &mut Engine) {
        let job = &mut engine.jobs[id];
        let pods = job.pods();
        let likeness = &pods.needs.likeness;
        let is_gated = self
            .gated
            .get(likeness)
            .is_some_and(|jobs| jobs.contains(&id));
        let completes_gang = pods.lift == Lift::WithGang { completes_it: true };
        let is_kept_back =
            (self.stuck.contains_key(likeness) && !completes_gang) || self.is_barred(&job.user);
        let wanted = if is_gated && !is_kept_back {
            job.total
        } else {
            0
        };
        if job.wanted != wanted {
            job.wanted = wanted;
            engine.broker.want(RequestKey::sole(id), wanted.into());
        }
    }

    /// The pod stays with Kubernetes, and is charged again if that places it.
    pub(super) fn give_up(&mut self, uid: &Uid, cause: String, engine: &mut Engine) {
        if self.pods.get(uid).is_none_or(|tracked| tracked.is_bound()) {
            return;
        }
        self.take_grant_from(uid, engine);
        let tracked = self.tracked_mut(uid);
        tracked.stuck = Some(cause);
        let likeness = tracked.pod.needs.likeness;
        let alike = self.stuck.entry(likeness).or_default();
        let is_first = alike.is_empty();
        alike.insert(uid.clone());
        if is_first {
            self.shift_stuck_kinds(uid, 1, engine);
        }
        self.note_if_unplaced(uid, engine);
        self.notices.schedule(uid, engine.now());
    }

    pub(super) fn clear_stuck(&mut self, uid: &Uid, engine: &mut Engine) {
        let Some(tracked) = self
            .pods
            .get_mut(uid)
            .filter(|tracked| tracked.stuck.is_some())
        else {
            return;
        };
        tracked.stuck = None;
        let likeness = tracked.pod.needs.likeness;
        let Some(alike) = self.stuck.get_mut(&likeness) else {
            return;
        };
        alike.remove(uid);
        if alike.is_empty() {
            self.stuck.remove(&likeness);
            self.shift_stuck_kinds(uid, -1, engine);
        }
    }

    /// The pod is the first of its kind to be stuck, or was the last.
    fn shift_stuck_kinds(&mut self, uid: &Uid, change: isize, engine: &mut Engine) {
        let pod = &self.pods[uid].pod;
        let was_barred = self.is_barred(&pod.namespace);
        let kinds = self.stuck_kinds.entry(pod.namespace.clone()).or_default();
        *kinds = kinds.saturating_add_signed(change);
        let affects_every_kind = was_barred != self.is_barred(&pod.namespace);
        for (&likeness, jobs) in &self.gated {
            if affects_every_kind || likeness == pod.needs.likeness {
                for &id in jobs {
                    self.update_demand(id, engine);
                }
            }
        }
    }

    pub(super) fn is_barred(&self, namespace: &str) -> bool {
        self.stuck_kinds
            .get(namespace)
            .is_some_and(|&kinds| kinds >= MOST_KINDS_STUCK)
    }
}

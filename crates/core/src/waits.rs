//! What a waiting request has earned by waiting, in the form that outlives a restart (R5).

use std::collections::BTreeSet;

use crate::reservations::Reservation;
use crate::{NodeId, RequestId, Role, SECOND, Scheduler, Time};

/// After a restart, nodes and job managers have this long to report in, so that one which never
/// does cannot stop reclaim for ever.
const TIME_TO_REPORT: Time = 30 * SECOND;

/// Only an unusual wait is saved. Most requests have waited since they were submitted and have no
/// reservation, so they need none of this.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedWait {
    pub since: Time,
    pub lapses: u32,
    pub outlasted_before: Time,
    /// The reservation of an overdue request: how many tasks on each node, since when, and the end
    /// of its lead time.
    pub reserved: Vec<(NodeId, u64)>,
    pub reserved_since: Time,
    pub not_before: Time,
}

#[derive(Debug, Default)]
pub struct Waits {
    /// When the waits were restored. This stays 0 for a caller that keeps nothing, and changes are
    /// then not noted.
    pub restored_at: Time,
    /// What begins to wait before the first tick after a restart was waiting before it too.
    pub is_before_first_tick: bool,
    changed: BTreeSet<RequestId>,
    /// The requests for which the caller has a wait saved.
    saved: BTreeSet<RequestId>,
}

impl Waits {
    pub fn note_change(&mut self, id: RequestId) {
        if self.restored_at > 0 {
            self.changed.insert(id);
        }
    }
}

impl Scheduler {
    /// Whether nodes and job managers may still be reporting in after a restart. This also asks for
    /// a tick when that time is over.
    pub(crate) fn is_restoring(&self) -> bool {
        if self.waits.restored_at == 0 {
            return false;
        }
        let until = self.waits.restored_at + TIME_TO_REPORT;
        self.wake_at(until);
        self.now < until
    }

    /// The waits that have changed since the last call, for the caller to keep. `None` says to keep
    /// none for a request.
    pub fn take_changed_waits(&mut self) -> Vec<(RequestId, Option<SavedWait>)> {
        let mut changes = Vec::new();
        for id in std::mem::take(&mut self.waits.changed) {
            let wait = self.save_wait(id);
            let was_saved = self.waits.saved.remove(&id);
            if wait.is_some() {
                self.waits.saved.insert(id);
            }
            if wait.is_some() || was_saved {
                changes.push((id, wait));
            }
        }
        changes
    }

    fn save_wait(&self, id: RequestId) -> Option<SavedWait> {
        let request = self.requests.get(&id)?;
        let reservation = self.reservations.by_class.get(&request.class);
        let reservation = reservation.filter(|it| it.request == id && it.is_overdue);
        let began_late = request.waiting_since > request.submitted_at + SECOND;
        let is_unusual = began_late || request.lapses > 0 || reservation.is_some();
        (request.want > 0 && is_unusual).then(|| SavedWait {
            since: request.waiting_since,
            lapses: request.lapses,
            outlasted_before: self.reservations.outlasted_before,
            reserved: reservation.map_or(Vec::new(), |it| it.placement.to_vec()),
            reserved_since: reservation.map_or(0, |it| it.since),
            not_before: reservation.map_or(0, |it| it.not_before),
        })
    }

    /// Gives the requests their ages and reservations back. Every request that is open now was open
    /// before the restart.
    pub(crate) fn restore_waits(&mut self, saved: Vec<(RequestId, SavedWait)>) {
        let now = self.now;
        self.waits.restored_at = now;
        self.waits.is_before_first_tick = true;
        for request in self.requests.values_mut() {
            request.waiting_since = request.submitted_at.min(now);
            // An outside job manager's request waits again only once the manager is back.
            request.keeps_age =
                request.want == 0 && self.classes[request.class].terms.role == Role::Lasting;
        }
        for (id, wait) in saved {
            self.waits.saved.insert(id);
            self.restore_wait(id, wait);
        }
        self.update_all_classes();
    }

    fn restore_wait(&mut self, id: RequestId, wait: SavedWait) {
        let now = self.now;
        let Some(request) = self.requests.get_mut(&id) else {
            // The request has gone, so the caller is told to drop its wait.
            self.waits.note_change(id);
            return;
        };
        request.waiting_since = wait.since.min(now);
        request.lapses = wait.lapses;
        request.keeps_age = request.want == 0;
        let class = request.class;
        let outlasted_before = &mut self.reservations.outlasted_before;
        *outlasted_before = wait.outlasted_before.min(now).max(*outlasted_before);

        let is_open = |&(node, _): &(NodeId, u64)| {
            let node = self.nodes.list.get(node as usize);
            node.is_some_and(|node| node.reserved.is_none())
        };
        let is_first = !self.reservations.by_class.contains_key(&class);
        if is_first && !wait.reserved.is_empty() && wait.reserved.iter().all(is_open) {
            let since = wait.reserved_since.min(now);
            let reservation =
                Reservation::overdue(id, wait.reserved.into(), since, wait.not_before);
            self.reserve(class, reservation);
        }
    }
}

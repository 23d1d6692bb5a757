//! What a waiting request has earned by waiting, in the form that outlives a restart (R5).

use std::collections::BTreeSet;

use crate::queue::Request;
use crate::reservations::Reservation;
use crate::{NodeId, RequestId, Role, SECOND, Scheduler, Time};

/// After a restart, nodes and job managers have this long to report in.
const TIME_TO_REPORT: Time = 30 * SECOND;

/// Most requests have waited since they were submitted and have no reservation. They need none of this.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedWait {
    pub since: Time,
    pub lapses: u32,
    pub outlasted_before: Time,
    /// The reservation of an overdue request: how many tasks on each node, since when, and the end of its lead time.
    pub reserved: Vec<(NodeId, u64)>,
    pub reserved_since: Time,
    pub not_before: Time,
}

#[derive(Debug, Default)]
pub struct Waits {
    /// It is 0 for a caller that keeps nothing, and changes are then not noted.
    pub restored_at: Time,
    /// What begins to wait before the first tick after a restart was waiting before it too.
    pub is_before_first_tick: bool,
    changed: BTreeSet<RequestId>,
    saved: BTreeSet<RequestId>,
}

impl Waits {
    pub fn note_change(&mut self, id: RequestId) {
        self.changed.extend((self.restored_at > 0).then_some(id));
    }
}

impl Scheduler {
    pub(crate) fn is_restoring(&self) -> bool {
        let until = if self.waits.restored_at > 0 {
            self.waits.restored_at + TIME_TO_REPORT
        } else {
            0
        };
        self.wake_at(until);
        self.now < until
    }

    /// The waits that have changed since the last call, for the caller to keep. `None` says to keep none for a request.
    pub fn take_changed_waits(&mut self) -> Vec<(RequestId, Option<SavedWait>)> {
        let mut changes = Vec::new();
        for id in std::mem::take(&mut self.waits.changed) {
            let wait = self
                .requests
                .get(&id)
                .and_then(|request| self.save_wait(id, request));
            let was_saved = self.waits.saved.remove(&id);
            self.waits.saved.extend(wait.is_some().then_some(id));
            changes.extend((was_saved || wait.is_some()).then_some((id, wait)));
        }
        changes
    }

    fn save_wait(&self, id: RequestId, request: &Request) -> Option<SavedWait> {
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

    /// Every request that is open now was open before the restart.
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
            let Some(request) = self.requests.get_mut(&id) else {
                self.waits.note_change(id);
                continue;
            };
            request.waiting_since = wait.since.min(now);
            request.lapses = wait.lapses;
            request.keeps_age = request.want == 0;
            let class = request.class;
            self.reservations.outlasted_before = self
                .reservations
                .outlasted_before
                .max(wait.outlasted_before.min(now));
            let is_open = |&(node, _): &(NodeId, u64)| {
                self.nodes
                    .list
                    .get(node as usize)
                    .is_some_and(|it| it.reserved.is_none())
            };
            let is_first = !self.reservations.by_class.contains_key(&class);
            if is_first && !wait.reserved.is_empty() && wait.reserved.iter().all(is_open) {
                let early =
                    Reservation::new(id, wait.reserved.into(), wait.reserved_since.min(now));
                self.reserve(
                    class,
                    Reservation {
                        not_before: wait.not_before,
                        is_overdue: true,
                        ..early
                    },
                );
            }
        }
        self.judge_all_classes();
    }
}

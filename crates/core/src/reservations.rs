//! Reservations (R5). One names the nodes on which a class will start, and keeps out whatever could delay it. It lasts
//! from pass to pass: choosing afresh at every event would drain the cluster for one job and give the room to another.
//! The constants were chosen on logs and labs, and `bench/run rules` shows what each rule is worth.

use std::cell::Cell;
use std::collections::BTreeMap;

use crate::admit::Blocked;
use crate::grants::{Grant, Standing, Start};
use crate::nodes::ReservedRoom;
use crate::place::Placement;
use crate::queue::ClassId;
use crate::{Effects, HOUR, NodeId, RequestId, Rule, SECOND, Scheduler, Time};

/// Each costs time in every pass, and more were of no use on any log.
pub const MAX_RESERVATIONS: usize = 16;
/// Reservations cover at most one in this many of the nodes that a job could use, unless there is only one.
const ONE_NODE_IN: u64 = 8;
/// Room that should be free within this time is cheap enough to reserve for a job that is not yet overdue.
const SOON: Time = HOUR;
/// A reservation moves to nodes that cost less than this part of its own to wait for.
const WORTH_MOVING: f64 = 0.75;
/// Looking for better nodes reads many, so it is done no more often than this.
const LOOK_AROUND_EVERY: Time = 60 * SECOND;

#[derive(Debug)]
pub struct Reservation {
    pub request: RequestId,
    pub placement: Placement,
    pub since: Time,
    /// When time limits will have freed the room, if they tell.
    pub start: Option<Time>,
    /// Backfill has the room until this, even if the job could start sooner.
    pub not_before: Time,
    /// Otherwise it was made early, and gives way to those of overdue jobs.
    pub is_overdue: bool,
}

#[derive(Debug, Default)]
pub struct Reservations {
    pub by_class: BTreeMap<ClassId, Reservation>,
    /// A task with no time limit that began before this has outlasted a reservation, so no other waits for it.
    pub outlasted_before: Time,
    /// Where the next search of a large cluster begins.
    pub next_node: Cell<usize>,
    look_around_at: Time,
}

impl Scheduler {
    /// Reserves room for a class that is first in the fair order, if the room should soon be free.
    pub(crate) fn reserve_early(&mut self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let may_try = self.tree.policy.has(Rule::EarlyReservations)
            && !self.reservations.by_class.contains_key(&id)
            && class.listed.is_some()
            && self.is_below_quota(class)
            && self.may_reserve(id, 1, |_| true)
            && self.may_go_ahead(class)
            && self.within_bounds(class).is_ok();
        let is_open = |node: NodeId| self.nodes.list[node as usize].reserved.is_none();
        let room = may_try.then(|| self.choose_room(id, self.soon(), is_open)).flatten();
        let Some((placement, _)) = room.filter(|(nodes, _)| self.may_reserve(id, nodes.len(), |_| true))
        else {
            return false;
        };
        self.reserve(id, self.classes[id].first(), placement);
        true
    }

    /// Reserves room for an overdue class, in place of any early reservations that are in the way.
    pub(crate) fn reserve_overdue(&mut self, id: ClassId, lead_time: Time) {
        let is_overdue = |other: &Reservation| other.is_overdue;
        let is_open = |node: NodeId| {
            let other = self.nodes.list[node as usize].reserved_for();
            other.is_none_or(|other| !self.reservations.by_class[&other].is_overdue)
        };
        let request = self.classes[id].first();
        let waits_for_anything = self.now >= self.requests[&request].reserves_again_at;
        let within = if waits_for_anything { Time::MAX } else { self.tree.policy.turn_after };
        let room = self.choose_room(id, within, is_open);
        let Some((placement, _)) = room.filter(|(nodes, _)| self.may_reserve(id, nodes.len(), is_overdue))
        else {
            return;
        };
        let start = self.known_start(id, &placement);
        let mut displaced: Vec<_> = self.reservations.by_class.keys().copied().collect();
        let must_all_go = !self.may_reserve(id, placement.len(), |_| true);
        displaced.retain(|&other| {
            let overlaps =
                |&(node, _): &(NodeId, u64)| self.nodes.list[node as usize].reserved_for() == Some(other);
            let is_in_the_way = other == id || must_all_go || placement.iter().any(overlaps);
            is_in_the_way && !self.reservations.by_class[&other].is_overdue
        });
        displaced.into_iter().for_each(|other| _ = self.cancel_reservation(other));
        let not_before = if start.is_some() { self.now + lead_time } else { 0 };
        let reservation = self.reserve(id, request, placement);
        reservation.is_overdue = true;
        reservation.not_before = not_before;
        self.forecast(id);
    }

    /// Whether the bounds allow a class to reserve so many nodes, beside the reservations that `counts` picks.
    pub(crate) fn may_reserve(
        &self,
        id: ClassId,
        nodes: usize,
        counts: impl Fn(&Reservation) -> bool,
    ) -> bool {
        let class = &self.classes[id];
        let shape = &self.shapes[class.shape];
        let others = self.reservations.by_class.iter().filter(|&(&other, it)| other != id && counts(it));
        let (mut count, mut taken, mut of_group) = (0, 0, class.need.clone());
        for (&other, reservation) in others {
            count += 1;
            if self.nodes.suits(reservation.placement[0].0, &shape.resources, &shape.site) {
                taken += reservation.placement.len();
            }
            if self.tree.shares[self.classes[other].user].parent == self.tree.shares[class.user].parent {
                of_group += &self.classes[other].need.capped(&class.need.times(u64::MAX));
            }
        }
        count < MAX_RESERVATIONS
            && (of_group == class.need || self.own_share(class).has_quota_for(&of_group))
            && (taken == 0 || self.is_small_part(id, taken + nodes))
    }

    fn is_small_part(&self, id: ClassId, nodes: usize) -> bool {
        let shape = &self.shapes[self.classes[id].shape];
        nodes == 1 || nodes as u64 <= self.nodes.slots(&shape.resources, &shape.site, 1) / ONE_NODE_IN
    }

    fn soon(&self) -> Time {
        SOON.min(self.tree.policy.turn_after).max(SECOND)
    }

    /// How long an overdue job's reservation may last. It doubles with each lapse, so tasks that do end are outwaited.
    fn patience(&self, request: RequestId, placement: &Placement) -> Time {
        let request = &self.requests[&request];
        let is_small = self.is_small_part(request.class, placement.len());
        let doublings = request.lapses.min(32) + u32::from(is_small);
        self.tree.policy.turn_after.max(SECOND).saturating_mul(1 << doublings).min(Time::MAX / 4)
    }

    pub(crate) fn reserve(
        &mut self,
        id: ClassId,
        request: RequestId,
        placement: Placement,
    ) -> &mut Reservation {
        let now = self.now;
        let reservation =
            Reservation { request, placement, since: now, start: None, not_before: 0, is_overdue: false };
        self.reservations.by_class.insert(id, reservation);
        self.waits.note_change(request);
        self.forecast(id);
        self.reservation_mut(id)
    }

    fn reservation_mut(&mut self, id: ClassId) -> &mut Reservation {
        self.reservations.by_class.get_mut(&id).expect("the class has a reservation")
    }

    /// Works out when the class can start, and what will be to spare on each of its nodes then.
    pub(crate) fn forecast(&mut self, class: ClassId) {
        let Reservation { placement, not_before, .. } = &self.reservations.by_class[&class];
        let start = self.known_start(class, placement).map(|start| start.max(*not_before));
        for (node, tasks) in placement.clone() {
            let need = self.resources_of(class).times(tasks);
            let ended = start.iter().flat_map(|start| self.nodes.list[node as usize].ending.range(..=start));
            let spare = ended.fold(self.at_hand(node), |free, (_, freed)| free.plus(freed)).less(&need);
            let room = ReservedRoom { class, need, spare, start };
            self.nodes.update(node, true, |node| node.reserved = Some(room.into()));
        }
        self.reservation_mut(class).start = start;
    }

    /// Ends a class's reservation, if it has one. What borrowed the room is then as safe as any other work.
    pub(crate) fn cancel_reservation(&mut self, class: ClassId) -> Option<Reservation> {
        let reservation = self.reservations.by_class.remove(&class)?;
        for &(node, _) in &reservation.placement {
            let borrowers = self.preemptible.on(node).filter(|(cohort, _)| cohort.is_borrowing);
            for (_, grant) in borrowers.flat_map(|(_, members)| members).copied().collect::<Vec<_>>() {
                self.set_standing(grant, Standing::Plain);
            }
            self.nodes.update(node, true, |node| node.reserved = None);
        }
        self.waits.note_change(reservation.request);
        self.pass.begin_again();
        Some(reservation)
    }

    /// A reservation that was restored may be there before its request waits again.
    pub(crate) fn cancel_reservation_of(&mut self, request: RequestId) {
        let class = self.requests[&request].class;
        if self.reservations.by_class.get(&class).is_some_and(|reservation| reservation.request == request) {
            self.cancel_reservation(class);
        }
    }

    /// Before the pass: ends the reservations that no longer stand, and starts the classes whose room is free.
    pub(crate) fn review_reservations(&mut self, out: &mut Effects) {
        let mut ids: Vec<_> = self.reservations.by_class.keys().copied().collect();
        ids.iter().for_each(|&id| self.forecast(id));
        ids.sort_by_key(|id| {
            (!self.reservations.by_class[id].is_overdue, self.reservations.by_class[id].since)
        });
        let looks_around = self.now >= self.reservations.look_around_at && self.tree.policy.has(Rule::Moving);
        if looks_around {
            self.reservations.look_around_at = self.now + LOOK_AROUND_EVERY;
        }
        for id in ids {
            let Some(reservation) = self.reservations.by_class.get(&id) else { continue };
            let class = &self.classes[id];
            let shape = &self.shapes[class.shape];
            let suits = |&(node, tasks): &(NodeId, u64)| {
                self.nodes.suits(node, &shape.resources.times(tasks), &shape.site)
            };
            let stands = class.listed.is_some()
                && reservation.placement.iter().all(suits)
                && self.within_bounds(class).is_ok()
                && (reservation.is_overdue || self.is_below_quota(class));
            let is_down = |&(node, _): &(NodeId, u64)| !self.nodes.list[node as usize].up;
            let may_yet_stand = class.listed.is_none() || reservation.placement.iter().any(is_down);
            if stands && reservation.not_before <= self.now {
                self.start_reserved(id, out);
                self.lapse_if_due(id);
                if looks_around {
                    self.move_to_better_nodes(id);
                }
            } else if !(stands || (may_yet_stand && self.is_restoring())) {
                self.cancel_reservation(id);
            }
        }
    }

    /// Starts a class that has a reservation, or evicts for it, if that can be done now.
    fn start_reserved(&mut self, id: ClassId, out: &mut Effects) {
        if let Ok(placement) = self.admit(id) {
            self.start(id, &placement, Start::Ahead, out);
        } else if let Some(plan) = self.plan_evictions(id) {
            self.claim(id, plan, out);
        }
    }

    fn lapses_at(&self, reservation: &Reservation) -> Time {
        if !reservation.is_overdue {
            return reservation.since + self.soon();
        }
        let patience = self.patience(reservation.request, &reservation.placement);
        let at = reservation.since + patience;
        // A start that is known to be near is worth the rest of the wait.
        reservation.start.filter(|&start| start <= at + patience).map_or(at, |_| Time::MAX)
    }

    /// Ends a reservation that has lasted too long.
    fn lapse_if_due(&mut self, id: ClassId) {
        let Some(reservation) = self.reservations.by_class.get(&id) else { return };
        let Reservation { request, since, start, is_overdue, .. } = *reservation;
        if self.now < self.lapses_at(reservation) {
            return;
        } else if is_overdue {
            let next_patience = 2 * self.patience(request, &reservation.placement);
            let request = self.request_mut(request);
            request.lapses += 1;
            request.reserves_again_at = start.map_or(0, |start| start.saturating_sub(next_patience));
            if start.is_none() {
                self.reservations.outlasted_before = self.reservations.outlasted_before.max(since + 1);
            }
        }
        self.cancel_reservation(id);
    }

    /// Moving wastes what has been drained so far, so the other nodes must look much better.
    fn move_to_better_nodes(&mut self, id: ClassId) {
        if self.reservations.by_class.get(&id).is_none_or(|reservation| !reservation.is_overdue) {
            return;
        }
        let owner = |node: NodeId| self.nodes.list[node as usize].reserved_for();
        let here = self.choose_room(id, Time::MAX, |node| owner(node) == Some(id));
        let best = self.choose_room(id, Time::MAX, |node| owner(node).is_none_or(|class| class == id));
        if let Some(((_, here), (placement, cost))) = here.zip(best)
            && (cost as f64) < here as f64 * WORTH_MOVING
            && self.may_reserve(id, placement.len(), |_| true)
            && let Some(old) = self.cancel_reservation(id)
        {
            self.reservations.by_class.insert(id, Reservation { placement, ..old });
            self.forecast(id);
        }
    }

    /// After the pass, which may have used up a bound that a class needs, or left its room unused in its lead time.
    pub(crate) fn finish_reservations(&mut self, out: &mut Effects) {
        let is_settled = |this: &Self, id: ClassId| {
            this.classes[id].listed.is_none() || this.admit(id) == Err(Blocked::NoRoom)
        };
        while let Some(&id) = self.reservations.by_class.keys().find(|&&id| !is_settled(self, id)) {
            match self.admit(id) {
                Ok(placement) => self.start(id, &placement, Start::Ahead, out),
                Err(_) => _ = self.cancel_reservation(id),
            }
        }
        for (&id, reservation) in &self.reservations.by_class {
            let times = [self.lapses_at(reservation), self.may_reclaim_at(id), reservation.not_before];
            times.into_iter().filter(|&at| at < Time::MAX).for_each(|at| self.wake_at(at));
        }
    }

    /// Whether a class may use reserved room and keep it: the room is its own, or its time limit ends first (backfill),
    /// or its guarantee is owed to it.
    pub(crate) fn may_pass(&self, id: ClassId, room: &ReservedRoom) -> bool {
        let class = &self.classes[id];
        let ends = class.terms.time_limit.map(|limit| self.now + limit);
        id == room.class
            || ends.zip(room.start).is_some_and(|(ends, start)| ends <= start)
            || self.is_owed_before(class, &self.classes[room.class])
    }

    /// Preemptible work may also borrow the room, once the job that reserved it could evict that work again.
    pub(crate) fn may_enter(&self, id: ClassId, room: &ReservedRoom) -> bool {
        let may_borrow = self.classes[id].terms.preemptible && self.may_reclaim_at(room.class) <= self.now;
        may_borrow || self.may_pass(id, room)
    }

    /// Whether a reservation counts on a grant to have gone when it starts.
    pub(crate) fn leaves_in_time(&self, grant: &Grant, room: &ReservedRoom) -> bool {
        let ends_first = self.ends(grant).zip(room.start).is_some_and(|(ends, start)| ends <= start);
        ends_first || grant.standing == Standing::Borrowing
    }

    /// Accounts for one task of a class that is about to start on a node, which may be reserved.
    pub(crate) fn enter_reserved_room(&mut self, id: ClassId, node: NodeId) -> Standing {
        let Some(room) = &self.nodes.list[node as usize].reserved else { return Standing::Plain };
        let resources = self.resources_of(id);
        if self.may_pass(id, room) {
            return Standing::Plain;
        } else if self.classes[id].terms.preemptible && !resources.fits_in(&room.spare) {
            return Standing::Borrowing;
        }
        let spare = room.spare.less(resources);
        self.nodes.update(node, false, |node| node.reserved.as_mut().expect("it is reserved").spare = spare);
        Standing::Plain
    }
}

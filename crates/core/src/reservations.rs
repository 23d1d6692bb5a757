//! Reservations (R5). One names the nodes on which a class will start, and keeps out whatever could delay it. It lasts
//! from pass to pass: choosing afresh at every event would drain the cluster for one job and give the room to another.
//! The constants were chosen on logs and labs, and `bench/run rules` shows what each rule is worth.

use std::cell::Cell;
use std::collections::BTreeMap;

use smallvec::smallvec;

use crate::admit::Blocked;
use crate::grants::{Grant, Standing, Start};
use crate::nodes::ReservedRoom;
use crate::place::Placement;
use crate::queue::{Class, ClassId};
use crate::usage::OpenEndedRuns;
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

impl Reservation {
    pub fn new(request: RequestId, placement: Placement, since: Time) -> Self {
        Self {
            request,
            placement,
            since,
            start: None,
            not_before: 0,
            is_overdue: false,
        }
    }
}

#[derive(Debug, Default)]
pub struct Reservations {
    pub by_class: BTreeMap<ClassId, Reservation>,
    /// A task with no time limit that began before this has outlasted a reservation, so no other waits for it.
    pub outlasted_before: Time,
    /// Where the next search of a large cluster begins.
    pub next_node: Cell<usize>,
    look_around_at: Time,
    pub runs: OpenEndedRuns,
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
            && self.admit(id) == Err(Blocked::NoRoom);
        let is_open = |node: NodeId| self.nodes.list[node as usize].reserved.is_none();
        let room = may_try
            .then(|| self.choose_room(id, Some(self.soon()), is_open))
            .flatten();
        let room = room.filter(|(nodes, _)| self.may_reserve(id, nodes.len(), |_| true));
        room.map(|(placement, _)| {
            self.reserve(
                id,
                Reservation::new(self.classes[id].first(), placement, self.now),
            )
        })
        .is_some()
    }

    /// Reserves room for an overdue class, in place of any early reservations that are in the way. Returns the nodes
    /// that it wanted if other overdue classes have left it too few.
    pub(crate) fn reserve_overdue(&mut self, id: ClassId, lead_time: Time) -> Option<Placement> {
        let owner = |node: NodeId| self.nodes.list[node as usize].reserved_for();
        let is_early = |class: ClassId| !self.reservations.by_class[&class].is_overdue;
        let (placement, _) = self
            .choose_room(id, None, |_| true)
            .filter(|_| self.may_reserve(id, 1, |it| it.is_overdue))?;
        let open = self.choose_room(id, None, |node| owner(node).is_none_or(is_early));
        let Some((placement, _)) =
            open.filter(|(nodes, _)| self.may_reserve(id, nodes.len(), |it| it.is_overdue))
        else {
            return Some(placement);
        };
        let must_all_go = !self.may_reserve(id, placement.len(), |_| true);
        let is_in_the_way = |other| {
            must_all_go || other == id || placement.iter().any(|it| owner(it.0) == Some(other))
        };
        let all = self.reservations.by_class.keys().copied();
        for other in all
            .filter(|&other| is_early(other) && is_in_the_way(other))
            .collect::<Vec<_>>()
        {
            self.cancel_reservation(other);
        }
        let not_before = self
            .known_start(id, &placement)
            .map_or(0, |_| self.now + lead_time);
        let early = Reservation::new(self.classes[id].first(), placement, self.now);
        self.reserve(
            id,
            Reservation {
                not_before,
                is_overdue: true,
                ..early
            },
        );
        None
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
        let others = self
            .reservations
            .by_class
            .iter()
            .filter(|&(&other, it)| other != id && counts(it));
        let (mut count, mut taken, mut of_group) = (0, 0, class.need.clone());
        for (&other, reservation) in others {
            count += 1;
            if self
                .nodes
                .suits(reservation.placement[0].0, &shape.resources, &shape.site)
            {
                taken += reservation.placement.len();
            }
            if self.tree.shares[self.classes[other].user].parent
                == self.tree.shares[class.user].parent
            {
                of_group += &self.classes[other].need.capped(&class.need.times(u64::MAX));
            }
        }
        count < MAX_RESERVATIONS
            && (of_group == class.need || self.own_share(class).has_quota_for(&of_group))
            && (taken == 0 || self.is_small_part(id, taken + nodes))
    }

    pub(crate) fn nodes_reserved_for(&self, id: ClassId) -> impl Iterator<Item = NodeId> + '_ {
        let reservation = self.reservations.by_class.get(&id);
        reservation
            .into_iter()
            .flat_map(|reservation| &reservation.placement)
            .map(|&(node, _)| node)
    }

    fn is_small_part(&self, id: ClassId, nodes: usize) -> bool {
        let shape = &self.shapes[self.classes[id].shape];
        nodes == 1
            || nodes as u64 <= self.nodes.slots(&shape.resources, &shape.site, 1) / ONE_NODE_IN
    }

    fn soon(&self) -> Time {
        SOON.min(self.tree.policy.turn_after).max(SECOND)
    }

    /// How long an overdue job's reservation may last: at least long enough for the usual task to end. It doubles with
    /// each lapse, so any tasks that do end are outwaited.
    fn lifetime(
        &self,
        Reservation {
            request, placement, ..
        }: &Reservation,
    ) -> Time {
        let request = &self.requests[request];
        let is_small = self.is_small_part(request.class, placement.len());
        let least = self.tree.policy.turn_after.max(SECOND) * if is_small { 2 } else { 1 };
        let first = least.max(self.reservations.runs.usual() * 5 / 4);
        first
            .saturating_mul(1 << request.lapses.min(32))
            .min(Time::MAX / 4)
    }

    pub(crate) fn reserve(&mut self, id: ClassId, reservation: Reservation) {
        self.waits.note_change(reservation.request);
        self.reservations.by_class.insert(id, reservation);
        self.forecast(id);
    }

    /// Works out when the class can start, and what will be to spare on each of its nodes then.
    pub(crate) fn forecast(&mut self, class: ClassId) {
        let Reservation {
            placement,
            not_before,
            ..
        } = &self.reservations.by_class[&class];
        let start = self
            .known_start(class, placement)
            .map(|start| start.max(*not_before));
        for (node, tasks) in placement.clone() {
            let need = self.resources_of(class).times(tasks);
            let ended = start
                .iter()
                .flat_map(|start| self.nodes.list[node as usize].ending.range(..=start));
            let spare = ended
                .fold(self.at_hand(node), |free, (_, freed)| free.plus(freed))
                .less(&need);
            let room = ReservedRoom {
                class,
                need,
                spare,
                start,
            };
            self.nodes
                .update(node, true, |node| node.reserved = Some(room.into()));
        }
        self.reservations
            .by_class
            .get_mut(&class)
            .expect("it was just read")
            .start = start;
    }

    /// Ends a class's reservation, if it has one. What borrowed the room is then as safe as any other work.
    pub(crate) fn cancel_reservation(&mut self, class: ClassId) -> Option<Reservation> {
        let reservation = self.reservations.by_class.remove(&class)?;
        for &(node, _) in &reservation.placement {
            let borrowers = self
                .preemptible
                .on(node)
                .filter(|(cohort, _)| cohort.is_borrowing);
            for (_, grant) in borrowers
                .flat_map(|(_, members)| members)
                .copied()
                .collect::<Vec<_>>()
            {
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
        if self
            .reservations
            .by_class
            .get(&class)
            .is_some_and(|reservation| reservation.request == request)
        {
            self.cancel_reservation(class);
        }
    }

    /// Before the pass: ends the reservations that no longer stand, and starts the classes whose room is free.
    pub(crate) fn review_reservations(&mut self, out: &mut Effects) {
        let mut ids: Vec<_> = self.reservations.by_class.keys().copied().collect();
        ids.iter().for_each(|&id| self.forecast(id));
        ids.sort_by_key(|id| {
            (
                !self.reservations.by_class[id].is_overdue,
                self.reservations.by_class[id].since,
            )
        });
        let looks_around =
            self.now >= self.reservations.look_around_at && self.tree.policy.has(Rule::Moving);
        if looks_around {
            self.reservations.look_around_at = self.now + LOOK_AROUND_EVERY;
        }
        for id in ids {
            let Some(reservation) = self.reservations.by_class.get(&id) else {
                continue;
            };
            let class = &self.classes[id];
            let shape = &self.shapes[class.shape];
            let suits = |&(node, tasks): &(NodeId, u64)| {
                self.nodes
                    .suits(node, &shape.resources.times(tasks), &shape.site)
            };
            let stands = class.listed.is_some()
                && reservation.placement.iter().all(suits)
                && self.within_bounds(class).is_ok()
                && (reservation.is_overdue || self.is_below_quota(class));
            if stands && reservation.not_before <= self.now {
                if !self.is_outranked(class) {
                    self.start_reserved(id, out);
                }
                self.lapse_if_due(id);
                if looks_around {
                    self.move_to_better_nodes(id);
                }
            } else if !stands && !self.may_yet_stand(id) {
                self.cancel_reservation(id);
            }
        }
    }

    /// Just after a restart, the nodes and the job that a reservation needs may still be reporting in.
    fn may_yet_stand(&self, id: ClassId) -> bool {
        self.is_restoring()
            && (self.classes[id].listed.is_none() || self.nodes.up < self.nodes.list.len())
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
        let at = reservation.since + self.lifetime(reservation);
        // A start that is known to be near is worth the rest of the wait.
        reservation
            .start
            .filter(|&start| start <= at + self.lifetime(reservation))
            .map_or(at, |_| Time::MAX)
    }

    /// Ends a reservation that has lasted too long, and keeps others from waiting for the same tasks.
    fn lapse_if_due(&mut self, id: ClassId) {
        let is_due = self
            .reservations
            .by_class
            .get(&id)
            .is_some_and(|it| self.lapses_at(it) <= self.now);
        let lapsed = is_due.then(|| self.cancel_reservation(id)).flatten();
        let Some(lapsed) = lapsed.filter(|reservation| reservation.is_overdue) else {
            return;
        };
        self.request_mut(lapsed.request).lapses += 1;
        for &part in &lapsed.placement {
            let start = self.known_start(id, &smallvec![part]);
            let is_near_at = start.map_or(0, |start| start.saturating_sub(self.lifetime(&lapsed)));
            self.nodes.list[part.0 as usize].far_from_free_until = is_near_at;
        }
        if lapsed.start.is_none() {
            self.reservations.outlasted_before =
                self.reservations.outlasted_before.max(lapsed.since + 1);
        }
    }

    /// Moving wastes what has been drained so far, so the other nodes must look much better. A gang stays, as
    /// among its many nodes some could always be bettered.
    fn move_to_better_nodes(&mut self, id: ClassId) {
        if self
            .reservations
            .by_class
            .get(&id)
            .is_none_or(|it| !it.is_overdue || it.placement.len() > 1)
        {
            return;
        }
        let owner = |node: NodeId| self.nodes.list[node as usize].reserved_for();
        let here = self.choose_room(id, None, |node| owner(node) == Some(id));
        let best = self.choose_room(id, None, |node| owner(node).is_none_or(|class| class == id));
        if let Some(((_, here), (placement, cost))) = here.zip(best)
            && (cost as f64) < here as f64 * WORTH_MOVING
            && self.may_reserve(id, placement.len(), |_| true)
            && let Some(old) = self.cancel_reservation(id)
        {
            self.reserve(id, Reservation { placement, ..old });
        }
    }

    /// After the pass, which may have used up a bound that a class needs, or left its room unused in its lead time.
    pub(crate) fn finish_reservations(&mut self, out: &mut Effects) {
        let is_settled =
            |this: &Self, id: ClassId| match this.classes[id].listed.map(|_| this.admit(id)) {
                None | Some(Err(Blocked::NoRoom)) => true,
                Some(verdict) => verdict.is_err() && this.may_yet_stand(id),
            };
        while let Some(&id) = self
            .reservations
            .by_class
            .keys()
            .find(|&&id| !is_settled(self, id))
        {
            match self.admit(id) {
                Ok(placement) => self.start(id, &placement, Start::Ahead, out),
                Err(_) => _ = self.cancel_reservation(id),
            }
        }
        for (&id, reservation) in &self.reservations.by_class {
            let times = [
                self.lapses_at(reservation),
                self.may_reclaim_at(id),
                reservation.not_before,
            ];
            times
                .into_iter()
                .filter(|&at| at < Time::MAX)
                .for_each(|at| self.wake_at(at));
        }
    }

    /// Whether a class may use reserved room and keep it: the room is its own, or its time limit ends first (backfill),
    /// or its guarantee is owed to it, or the same user gave it a higher priority.
    pub(crate) fn may_pass(&self, id: ClassId, room: &ReservedRoom) -> bool {
        let class = &self.classes[id];
        let ends = class.terms.time_limit.map(|limit| self.now + limit);
        let other = &self.classes[room.class];
        let priority = |class: &Class| class.listed.map(|listing| listing.position.priority);
        id == room.class
            || (class.user == other.user && priority(class) < priority(other))
            || ends
                .zip(room.start)
                .is_some_and(|(ends, start)| ends <= start)
            || self.is_owed_before(class, other)
    }

    /// Preemptible work may also borrow the room, once the job that reserved it could evict that work again.
    pub(crate) fn may_enter(&self, id: ClassId, room: &ReservedRoom) -> bool {
        let may_borrow =
            self.classes[id].terms.preemptible && self.may_reclaim_at(room.class) <= self.now;
        may_borrow || self.may_pass(id, room)
    }

    /// Whether a reservation counts on a grant to have gone when it starts.
    pub(crate) fn leaves_in_time(&self, grant: &Grant, room: &ReservedRoom) -> bool {
        let ends_first = self
            .ends(grant)
            .zip(room.start)
            .is_some_and(|(ends, start)| ends <= start);
        ends_first || grant.standing == Standing::Borrowing
    }

    /// Accounts for one task of a class that is about to start on a node, which may be reserved.
    pub(crate) fn enter_reserved_room(&mut self, id: ClassId, node: NodeId) -> Standing {
        let Some(room) = &self.nodes.list[node as usize].reserved else {
            return Standing::Plain;
        };
        let resources = self.resources_of(id);
        if self.may_pass(id, room) {
            return Standing::Plain;
        } else if self.classes[id].terms.preemptible && !resources.fits_in(&room.spare) {
            return Standing::Borrowing;
        }
        let spare = room.spare.less(resources);
        self.nodes.update(node, false, |node| {
            node.reserved.as_mut().expect("it is reserved").spare = spare
        });
        Standing::Plain
    }
}

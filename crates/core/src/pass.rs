//! One scheduling pass: grant in fair order (R3) until nothing that waits can start (R4).

use std::cell::Cell;

use crate::admit::Blocked;
use crate::grants::Start;
use crate::place::Placement;
use crate::queue::ClassId;
use crate::reservations::{MAX_RESERVATIONS, Reservation};
use crate::room::Memo;
use crate::shapes::{ShapeId, ShapeSet};
use crate::tree::{Kind, ROOT, ShareId};
use crate::victims::Plan;
use crate::{Effects, Scheduler, Time};

/// Bounds one tick, so that the caller can commit, send and listen in between.
pub const MAX_STARTS_PER_TICK: usize = 4_096;
/// Searches through the whole queue or all the grants are counted in steps. Up to this many are free. Past
/// that, the next search waits in proportion, so that they never take more than a part of the time.
const FREE_STEPS: usize = 100_000;
const MAX_STEPS_PER_TICK: usize = 250_000;

const STEPS_PER_MICROSECOND: usize = 4;
const LONG_SEARCH: usize = 500;
const SEARCH_AGAIN_AFTER: Time = 5 * crate::SECOND;

/// Room only shrinks during a pass, so whatever it once finds blocked stays blocked.
#[derive(Debug, Default)]
pub struct Pass {
    number: u64,
    /// No waiting shape with a lower id fits anywhere.
    first_hopeful_shape: usize,
    /// Nor does any of these.
    hopeless: ShapeSet,
    /// Classes that did not fit. Room is reserved for them only once something behind them is about to start.
    passed_over: Vec<ClassId>,
    searches: bool,
    pub awaits_nodes: bool,
    next_search_at: Time,
    steps: Cell<usize>,
    wake_at: Cell<Option<Time>>,
}

impl Pass {
    /// Room has grown, so what was found blocked may not be.
    pub fn begin_again(&mut self) {
        self.number += 1;
        (self.first_hopeful_shape, self.hopeless) = (0, ShapeSet::default());
        self.passed_over.clear();
    }

    /// A tick that has spent many steps leaves the rest of the search to a later one.
    pub fn may_search(&self) -> bool {
        self.searches && self.steps.get() < MAX_STEPS_PER_TICK
    }

    pub fn steps(&self) -> usize {
        self.steps.get()
    }

    pub fn spend(&self, steps: usize) {
        self.steps.set(self.steps.get() + steps);
    }
}

enum Move {
    Start(Placement),
    Claim(Plan),
}

impl Scheduler {
    pub(crate) fn tick(&mut self, out: &mut Effects) {
        self.waits.is_before_first_tick = false;
        self.settle();
        self.pass.begin_again();
        self.pass.searches = self.now >= self.pass.next_search_at;
        self.pass.steps.set(0);
        self.pass.wake_at.set(None);
        self.pass.awaits_nodes = self.awaits_nodes();
        self.wake_at(self.pass.next_search_at);

        let effects_before = out.list.len();
        self.start_claimants(out);
        self.review_reservations(out);
        self.serve_overdue(out);
        let mut is_finished = self.grant_in_fair_order(out);
        let number = self.pass.number;
        self.finish_reservations(out);
        // A reservation that has gone since leaves room that the fair order has not been offered.
        is_finished &= self.pass.number == number;
        // A start may have taken a group with a reservation past its `min`, so that other owners may now pass it.
        let has_started = out.list.len() > effects_before;
        is_finished &=
            !(has_started && self.tree.has_guards && !self.reservations.by_class.is_empty());
        if is_finished {
            self.recall_lasting_grants(out);
        }

        if self.pass.searches && self.pass.steps.get() > FREE_STEPS {
            self.pass.next_search_at =
                self.now + (self.pass.steps.get() / STEPS_PER_MICROSECOND) as Time;
            // A search that ran to its end need not be repeated until something changes.
            if !self.pass.may_search() {
                self.wake_at(self.pass.next_search_at);
            }
        }
        out.wake_at = if is_finished {
            self.pass.wake_at.get()
        } else {
            Some(self.now)
        };
    }

    /// Asks for a tick at a time, if that is still to come.
    pub(crate) fn wake_at(&self, at: Time) {
        if at > self.now {
            self.pass.wake_at.set(Some(
                self.pass
                    .wake_at
                    .get()
                    .map_or(at, |earlier| earlier.min(at)),
            ));
        }
    }

    /// Says whether it ran to the end.
    fn grant_in_fair_order(&mut self, out: &mut Effects) -> bool {
        if !self.is_hopeful() {
            return true;
        }
        for _ in 0..MAX_STARTS_PER_TICK {
            // A start turns waiting into allocated and leaves demand as it was, so only the order moves.
            self.tree.settle_order(self.now);
            match self.next_below(ROOT, false) {
                None => return true,
                Some((class, Move::Claim(plan))) => self.claim(class, plan, out),
                Some((class, Move::Start(placement))) => {
                    // A new reservation may cover the room that was found, so then the search is made again.
                    let passed_over = std::mem::take(&mut self.pass.passed_over);
                    if passed_over
                        .into_iter()
                        .filter(|&other| self.reserve_early(other))
                        .count()
                        == 0
                    {
                        self.start(class, &placement, Start::InFairOrder, out);
                    }
                }
            }
        }
        false
    }

    /// The first class in fair order below a share that can start, and how. `has_its_quota` says that the share or one
    /// above it does, so that nothing below reserves room early.
    fn next_below(&mut self, id: ShareId, has_its_quota: bool) -> Option<(ClassId, Move)> {
        if self.tree.shares[id].kind == Kind::User {
            let lane = std::mem::take(&mut self.lanes[id]);
            let mut seen = ShapeSet::default();
            let found = lane.iter().find_map(|&(_, class, shape)| {
                seen |= ShapeSet::of(shape);
                Some((class, self.try_class(class, shape, has_its_quota)?))
            });
            if found.is_none() {
                self.tree.shares[id].waiting_shapes = seen;
            }
            self.lanes[id] = lane;
            return found;
        }
        let (pass, mut has_failed) = (self.pass.number, false);
        if self.tree.shares[id].blocked_front.0 != pass {
            self.tree.shares[id].blocked_front = (pass, 0);
        }
        loop {
            let share = &self.tree.shares[id];
            let Some(&(rank, child)) = share.line.get(share.blocked_front.1) else {
                self.tree.recount_waiting_shapes(id);
                return None;
            };
            let has_its_quota =
                has_its_quota || rank.fullness().is_some_and(|fullness| fullness >= 1.0);
            if self.tree.shares[child].blocked_in != pass
                && !self.may_skip(self.tree.shares[child].waiting_shapes, has_its_quota)
            {
                if has_failed && !self.is_hopeful() {
                    return None;
                } else if let Some(found) = self.next_below(child, has_its_quota) {
                    return Some(found);
                }
                (self.tree.shares[child].blocked_in, has_failed) = (pass, true);
            }
            self.tree.shares[id].blocked_front.1 += 1;
        }
    }

    fn try_class(&mut self, id: ClassId, shape: ShapeId, has_its_quota: bool) -> Option<Move> {
        if self.may_skip(ShapeSet::of(shape), has_its_quota)
            || self.classes[id].blocked_in == self.pass.number
        {
            return None;
        }
        if self
            .reservations
            .by_class
            .get(&id)
            .is_some_and(|reservation| self.now < reservation.not_before)
        {
            return None;
        }
        let blocked = match self.admit(id) {
            Ok(placement) => return Some(Move::Start(placement)),
            Err(blocked) => blocked,
        };
        if self.may_reclaim() && matches!(blocked, Blocked::NoRoom | Blocked::AtMax { .. }) {
            self.pass.spend(1);
            self.wake_at(self.may_reclaim_at(id));
            if let Some(plan) = self.search_victims(id) {
                return Some(Move::Claim(plan));
            }
        }
        self.classes[id].blocked_in = self.pass.number;
        let alike = ShapeSet::of(shape);
        if !self.pass.hopeless.covers(alike)
            && !ShapeSet::alike(shape, self.shapes.id_bound()).any(|id| self.might_fit(id))
        {
            self.pass.hopeless |= alike;
        }
        if blocked == Blocked::NoRoom
            && !has_its_quota
            && self.may_note_passed_over()
            && self.is_below_quota(&self.classes[id])
        {
            self.pass.passed_over.push(id);
        }
        None
    }

    /// A long search that finds nothing is not repeated at every event.
    fn search_victims(&mut self, id: ClassId) -> Option<Plan> {
        if self.now < self.classes[id].next_search_at {
            self.wake_at(self.classes[id].next_search_at);
            return None;
        }
        let before = self.pass.steps.get();
        let plan = self.plan_evictions(id);
        if plan.is_none() && self.pass.steps.get() - before > LONG_SEARCH {
            self.classes[id].next_search_at = self.now + SEARCH_AGAIN_AFTER;
        }
        plan
    }

    /// Where the class's next start would go.
    pub(crate) fn admit(&self, id: ClassId) -> Result<Placement, Blocked> {
        let class = &self.classes[id];
        self.within_bounds(class)?;
        let placement = self.place(id, |room| self.may_enter(id, room));
        // Reserving or reclaiming room would not help a class that only its limit keeps from starting.
        placement.ok_or_else(|| match self.has_room_past_tiny_task_limit(class) {
            true => Blocked::AtTinyTaskLimit,
            false => Blocked::NoRoom,
        })
    }

    fn may_reclaim(&self) -> bool {
        self.pass.may_search() && self.has_anything_to_reclaim()
    }

    fn may_note_passed_over(&self) -> bool {
        self.pass
            .passed_over
            .len()
            .max(self.reservations.by_class.len())
            < MAX_RESERVATIONS
    }

    /// Whether trying classes of these shapes would lead to nothing: no start, no claim and no reservation.
    fn may_skip(&self, shapes: ShapeSet, has_its_quota: bool) -> bool {
        self.pass.hopeless.covers(shapes)
            && (has_its_quota || !self.may_note_passed_over())
            && !self.may_reclaim()
    }

    /// Whether work of a shape waits, and there is room that it may be able to use.
    fn might_fit(&self, id: ShapeId) -> bool {
        let Some(shape) = self.shapes.get(id).filter(|shape| shape.waiting > 0) else {
            return false;
        };
        let nodes = &self.nodes;
        let admits = |(&class, reservation): (&ClassId, &Reservation)| {
            let may_backfill = shape
                .limited
                .first()
                .is_some_and(|&(limit, _)| Some(self.now + limit) <= reservation.start);
            may_backfill || self.is_outranked(&self.classes[class])
        };
        let may_enter = || {
            shape.preemptible > 0
                || self.tree.has_guards
                || self.reservations.by_class.iter().any(admits)
        };
        let fits_reserved = || {
            nodes.find(
                &nodes.reserved_index,
                shape.key(),
                &mut Memo::default(),
                |_| true,
            )
        };
        shape.find_node(nodes).is_some() || (fits_reserved().is_some() && may_enter())
    }

    /// Lets a pass over a full cluster end without asking every group.
    fn is_hopeful(&mut self) -> bool {
        if self.may_reclaim() {
            return true;
        }
        let bound = self.shapes.id_bound();
        let first = (self.pass.first_hopeful_shape..bound).find(|&id| self.might_fit(id));
        self.pass.first_hopeful_shape = first.unwrap_or(bound);
        first.is_some()
    }
}

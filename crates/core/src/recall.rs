//! Gentle recall (R6). A lasting grant is never put up for renewal, so the scheduler asks for it back when R3
//! would give its room to someone who waits. The hand-over is played on a snapshot, counting the grants that are
//! already on their way back, so that no more are recalled than are needed. No room is promised: the pass
//! hands out what comes back.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::admit::Blocked;
use crate::candidates::{Candidates, Cohort};
use crate::grants::{Grant, Standing};
use crate::order::Rank;
use crate::queue::{Class, ClassId, Position};
use crate::snapshot::Snapshot;
use crate::tree::{ROOT, ShareId};
use crate::vector::Vector;
use crate::victims::{Purpose, find_victims};
use crate::{Effect, Effects, GrantId, NodeId, RequestId, SECOND, Scheduler, Time};

/// Reviews are this far apart at least, so that a burst of requests shares one.
const MIN_PAUSE: Time = 20_000;
/// A step takes about a tenth of this, so reviews take a tenth of the time at most.
const PAUSE_PER_STEP: Time = 2;
/// A review stops after about a tenth of a second, and the next goes on from its result.
const MAX_STEPS: usize = 500_000;
/// Only this many of each user's waiting classes are served, as the rest are behind them anyway.
const CLASSES_SEEN: usize = 8;

#[derive(Debug, Default)]
pub struct Lasting {
    pub grants: BTreeSet<GrantId>,
    /// What the grants that are on their way back will free on each node.
    pub leaving_by_node: BTreeMap<NodeId, Vector>,
    next_review_at: Time,
}

impl Lasting {
    /// Counts a leaving grant on its node (1), or ceases to (-1). The room of a grant that is
    /// stopping or borrowing is counted on already.
    pub fn shift_leaving(&mut self, grant: &Grant, resources: &Vector, sign: i64) {
        if grant.standing != Standing::Plain {
            return;
        }
        let leaving = self.leaving_by_node.entry(grant.node).or_default();
        leaving.shift(resources, sign);
        if leaving.is_zero() {
            self.leaving_by_node.remove(&grant.node);
        }
    }
}

struct Review<'a> {
    snapshot: Snapshot<'a>,
    staying: Candidates,
    /// Nodes with room that nobody has yet been given.
    vacated: BTreeSet<NodeId>,
    /// For each class, the vacated nodes below this one have been found to lack room for it.
    first_with_room: BTreeMap<ClassId, NodeId>,
    /// What is on its way back, from all groups together.
    leaving: Vector,
    recalled: Vec<GrantId>,
}

impl Scheduler {
    pub(crate) fn set_leaving(&mut self, id: GrantId, is_leaving: bool) {
        let Some(grant) = self.grants.get_mut(&id) else {
            return;
        };
        self.lasting.grants.insert(id);
        if grant.is_leaving != is_leaving {
            grant.is_leaving = is_leaving;
            let resources = &self.shapes[self.classes[grant.class].shape].resources;
            let sign = if is_leaving { 1 } else { -1 };
            self.lasting.shift_leaving(grant, resources, sign);
        }
    }

    pub(crate) fn recall_lasting_grants(&mut self, out: &mut Effects) {
        if self.lasting.grants.is_empty() || self.pass.awaits_nodes {
            return;
        } else if self.now < self.lasting.next_review_at {
            return self.wake_at(self.lasting.next_review_at);
        }
        self.settle();
        let steps_before = self.pass.steps();
        let mut review = Review::new(self);
        review.recall_the_misplaced();
        let too_large = review.serve_waiting(steps_before + MAX_STEPS);
        for grant in review.recalled {
            self.set_leaving(grant, true);
            let request = self.grants[&grant].request;
            self.request_mut(request).recalled_at = Some(self.now);
            out.list.push(Effect::Recalled { grant, request });
        }
        // The pass reserves room only for a job that is about to be passed, and nothing starts while grants last.
        too_large
            .into_iter()
            .for_each(|class| _ = self.reserve_early(class));
        let steps =
            self.pass.steps() - steps_before + self.lasting.grants.len() + self.ageing.by_due.len();
        self.lasting.next_review_at = self.now + MIN_PAUSE.max(steps as Time * PAUSE_PER_STEP);
        if !self.ageing.by_due.is_empty() {
            // Ages and recent use move by the clock alone.
            self.wake_at(self.lasting.next_review_at.max(self.now + SECOND));
        }
    }

    /// Whether less time has passed than a grant that cannot be split stays with one of those who take turns at it.
    pub(crate) fn is_recent(&self, at: Time) -> bool {
        self.now < at + self.tree.policy.reclaim_after.max(SECOND)
    }

    /// Whether a grant is new, and was made soon after its request had another recalled.
    fn has_come_back(&self, grant: &Grant) -> bool {
        self.is_recent(grant.granted_at) && grant.follows_recall
    }

    /// The pass need not do as the review did, and sizes that do not divide the shares could chase each other for
    /// ever. So a new grant has its turn before it goes to a request that it was chosen over, or that has just lost one.
    fn is_too_soon(&self, grant: &Grant, claimant: RequestId) -> bool {
        let claimant = &self.requests[&claimant];
        let has_just_lost = claimant.recalled_at.is_some_and(|at| self.is_recent(at));
        self.is_recent(grant.granted_at)
            && (claimant.waiting_since < grant.granted_at || has_just_lost)
    }
}

impl<'a> Review<'a> {
    fn new(scheduler: &'a Scheduler) -> Self {
        let mut review = Self {
            snapshot: Snapshot::live(scheduler),
            staying: Candidates::default(),
            vacated: BTreeSet::new(),
            first_with_room: BTreeMap::new(),
            leaving: Vector::default(),
            recalled: Vec::new(),
        };
        for &id in &scheduler.lasting.grants {
            let grant = &scheduler.grants[&id];
            if grant.is_leaving {
                review.vacate(id);
            } else if grant.standing != Standing::Stopping {
                review
                    .staying
                    .shift(id, grant, scheduler.cohort_of(grant), 1);
            }
        }
        review
    }

    fn vacate(&mut self, id: GrantId) {
        let scheduler = self.snapshot.scheduler;
        let grant = &scheduler.grants[&id];
        if !self.snapshot.has_removed(id) {
            self.snapshot.shift_grant(id, -1);
        }
        self.staying
            .shift(id, grant, scheduler.cohort_of(grant), -1);
        self.leaving += scheduler.resources_of(grant.class);
        self.vacated.insert(grant.node);
    }

    fn recall(&mut self, id: GrantId) {
        self.vacate(id);
        self.recalled.push(id);
    }

    /// Recalls what the nodes or the rules no longer allow, and what was in reserved room before it was reserved (R5).
    fn recall_the_misplaced(&mut self) {
        let scheduler = self.snapshot.scheduler;
        let mut staying: Vec<_> = self
            .staying
            .all
            .values()
            .flatten()
            .map(|&(_, id)| id)
            .collect();
        staying.sort_unstable();
        for id in staying.into_iter().rev() {
            let grant = &scheduler.grants[&id];
            let class = &scheduler.classes[grant.class];
            let node = &scheduler.nodes.list[grant.node as usize];
            let is_in_the_way = node.reserved.as_ref().is_some_and(|reserved| {
                let reservation = &scheduler.reservations.by_class[&reserved.class];
                grant.granted_at <= reservation.since
                    && scheduler
                        .ends(grant)
                        .zip(reserved.start)
                        .is_none_or(|(ends, start)| ends >= start)
                    && !scheduler.is_too_soon(grant, reservation.request)
                    && reserved
                        .need
                        .less(&self.snapshot.room(grant.node))
                        .overlaps(&class.need)
            });
            // A node that is down may come back with its tasks. Under a lowered bound, only the excess goes.
            let is_barred = (node.up && !scheduler.still_suits(grant))
                || self.snapshot.bound_passed(class, 0).is_some()
                || (self.takes_a_guarantee(class) && !scheduler.has_come_back(grant));
            if is_in_the_way || is_barred {
                self.recall(id);
            }
        }
    }

    /// Whether firm work would have more than the guarantees leave it, even after the recalls so far. Nodes
    /// that are down count, as their grants do.
    fn takes_a_guarantee(&self, class: &Class) -> bool {
        let tree = &self.snapshot.scheduler.tree;
        let top = tree.path(class.user).last().expect("a user is in a group");
        let has_too_much = |(r, _)| {
            let excess = tree.shares[ROOT]
                .committed
                .get(r)
                .saturating_sub(tree.whole.get(r).into());
            excess > self.leaving.get(r).into()
                && self.snapshot.share(top).0.get(r) > tree.shares[top].guard.get(r)
        };
        self.snapshot.scheduler.is_firm(class) && class.need.iter().any(has_too_much)
    }

    /// A class's place in the fair order.
    fn place_in_line(&self, id: ClassId) -> Vec<(Rank, ShareId)> {
        let scheduler = self.snapshot.scheduler;
        let nothing = Vector::default();
        let path = scheduler.tree.path(scheduler.classes[id].user);
        let mut ranks: Vec<_> = path
            .map(|id| (self.snapshot.rank(id, &nothing, &nothing), id))
            .collect();
        ranks.reverse();
        ranks
    }

    /// Serves the waiting classes in fair order, one start at a time. Returns those that have a claim on some grant,
    /// but need more than can be recalled.
    fn serve_waiting(&mut self, most_steps: usize) -> Vec<ClassId> {
        let scheduler = self.snapshot.scheduler;
        let waiting = scheduler.ageing.by_due.iter();
        let users: BTreeSet<_> = waiting
            .map(|&(_, class)| scheduler.classes[class].user)
            .collect();
        let want = |position: Position| scheduler.requests[&position.request].unclaimed();
        let mut line = BTreeSet::new();
        for &(position, id, _) in users
            .iter()
            .flat_map(|&user| scheduler.lanes[user].iter().take(CLASSES_SEEN))
        {
            let verdict = scheduler.within_bounds(&scheduler.classes[id]);
            if !matches!(verdict, Err(Blocked::Guaranteed(_) | Blocked::Managers)) {
                line.insert((self.place_in_line(id), position, id, want(position)));
            }
        }
        let mut too_large = Vec::new();
        while let Some((place, position, id, left)) = line.pop_first()
            && scheduler.pass.steps() < most_steps
        {
            let class = &scheduler.classes[id];
            let size = u64::from(class.terms.size);
            let recall = Recall {
                id,
                class,
                position,
            };
            let has_claim = |review: &Self| {
                review
                    .staying
                    .all
                    .keys()
                    .any(|&it| recall.excess(&review.snapshot, it, &class.need).is_some())
            };
            if self.place_in_line(id) > place {
                line.insert((self.place_in_line(id), position, id, left));
            } else if self.start(&recall) {
                let later = class
                    .requests
                    .range(position..)
                    .nth(1)
                    .map(|&later| (later, want(later)));
                let next = (left > size).then(|| (position, left - size)).or(later);
                line.extend(
                    next.map(|(position, left)| (self.place_in_line(id), position, id, left)),
                );
            } else if !scheduler.is_recent(class.waiting_since()) && has_claim(self) {
                too_large.push(id);
            }
        }
        too_large
    }

    /// The nodes on which one start of a class can put tasks with no further recall: those that it
    /// has reserved, whose free room is not in the index of open room, and vacated ones.
    fn nodes_with_room(&mut self, id: ClassId) -> Vec<NodeId> {
        let scheduler = self.snapshot.scheduler;
        let class = &scheduler.classes[id];
        let shape = &scheduler.shapes[class.shape];
        let has_room = |&node: &NodeId| {
            scheduler.pass.spend(1);
            scheduler.nodes.suits(node, &shape.resources, &shape.site)
                && shape.resources.fits_in(&self.snapshot.room(node))
        };
        let first = self.first_with_room.entry(id).or_default();
        let vacated = self.vacated.range(*first..).copied().filter(has_room);
        let mut nodes: Vec<_> = vacated.take(class.terms.size as usize).collect();
        *first = nodes.first().copied().unwrap_or(NodeId::MAX);
        // The search uses the last of these first.
        nodes.reverse();
        nodes.extend(scheduler.nodes_reserved_for(id).filter(has_room));
        nodes
    }

    /// Recalls what one start of a class takes, or if that cannot be done fairly, nothing.
    fn start(&mut self, recall: &Recall) -> bool {
        let with_room = self.nodes_with_room(recall.id);
        let reserved = self.snapshot.scheduler.nodes_reserved_for(recall.id);
        let likely = reserved.chain(self.vacated.iter().copied());
        let Some(plan) = find_victims(
            &mut self.snapshot,
            recall.id,
            &self.staying,
            recall,
            with_room,
            likely,
        ) else {
            return false;
        };
        plan.victims
            .into_iter()
            .for_each(|grant| self.recall(grant));
        for (node, tasks) in plan.placement {
            self.snapshot.add(recall.id, Some(node), tasks as i64);
            if !self
                .snapshot
                .scheduler
                .resources_of(recall.id)
                .fits_in(&self.snapshot.room(node))
            {
                self.vacated.remove(&node);
            }
        }
        true
    }
}

/// One start of a waiting request.
struct Recall<'a> {
    id: ClassId,
    class: &'a Class,
    position: Position,
}

impl Recall<'_> {
    /// Where their paths part: the claimant's rank, and the holder's before and after it has lost a grant. `None` if
    /// they are one user.
    fn ranks(&self, snapshot: &Snapshot, holder: ClassId) -> Option<[Rank; 3]> {
        let scheduler = snapshot.scheduler;
        let (ours, theirs) = scheduler
            .tree
            .parting(self.class.user, scheduler.classes[holder].user)?;
        let loss = scheduler.resources_of(holder);
        let nothing = &Vector::default();
        let cases = [
            (ours, nothing, nothing),
            (theirs, loss, nothing),
            (theirs, loss, loss),
        ];
        Some(cases.map(|(share, asks, without)| snapshot.rank(share, asks, without)))
    }
}

impl Purpose for Recall<'_> {
    type Excess = (Option<Rank>, Reverse<i32>);
    /// No work is lost, so the first node that will do is as good as any.
    const NODES_COMPARED: usize = 1;

    /// R3 must give the room to the claimant, and that must bring both nearer their quotas.
    fn excess(&self, snapshot: &Snapshot, cohort: Cohort, _: &Vector) -> Option<Self::Excess> {
        let priority = Reverse(cohort.priority);
        let Some([own, before, after]) = self.ranks(snapshot, cohort.class) else {
            return (self.position.priority < priority).then_some((None, priority));
        };
        let is_short = own.fullness().is_some_and(|ours| ours < 1.0);
        let evens_out = before
            .fullness()
            .is_none_or(|theirs| theirs > 1.0 && is_short);
        (evens_out && own < after).then_some((Some(before), priority))
    }

    fn may_take(&self, snapshot: &Snapshot, grant: &Grant) -> bool {
        let scheduler = snapshot.scheduler;
        let reserved_for = scheduler.nodes.list[grant.node as usize].reserved_for();
        // Like for like, each step brings the shares nearer, unless the room keeps coming back.
        let is_like = self.class.need.same(scheduler.resources_of(grant.class));
        let may_chase = !is_like || scheduler.has_come_back(grant);
        if reserved_for.is_some_and(|class| class != self.id)
            || (may_chase && scheduler.is_too_soon(grant, self.position.request))
        {
            return false;
        }
        // Where the grant would only mirror the imbalance, the two take turns.
        self.ranks(snapshot, grant.class)
            .is_none_or(|[own, _, after]| {
                let has_had_its_turn = !scheduler.is_recent(grant.granted_at);
                !scheduler.is_safe_from(grant, self.class)
                    && (own.level() < after.level() || has_had_its_turn)
            })
    }
}

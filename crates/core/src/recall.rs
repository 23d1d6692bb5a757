//! Gentle recall (R6). A lasting grant is never put up for renewal, so the scheduler asks for it back when R3
//! would give its room to someone who waits. The hand-over is played on paper, counting the grants that are
//! already on their way back, so that no more are recalled than are needed. No room is promised: the pass
//! hands out what comes back.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::admit::Blocked;
use crate::grants::{Grant, Standing};
use crate::order::Rank;
use crate::queue::{Class, ClassId, Turn};
use crate::tree::{ROOT, ShareId};
use crate::vector::Vector;
use crate::{Effect, Effects, GrantId, NodeId, RequestId, SECOND, Scheduler, Time};

const MIN_PAUSE: Time = 20_000;
/// A review costs about this long for each step, and may take a tenth of the time.
const PAUSE_PER_STEP: Time = 2;
const MAX_STEPS: u64 = 500_000;
/// How many waiting classes of each user are considered.
const CLASSES_SEEN: usize = 8;

#[derive(Debug, Default)]
pub struct Lasting {
    /// Every lasting grant, and whether it is on its way back.
    pub leaving: BTreeMap<GrantId, bool>,
    next_review_at: Time,
}

/// The books as they would be once the recalled grants have gone to those who wait.
struct Paper<'a> {
    scheduler: &'a Scheduler,
    /// What each share holds, and in how many grants.
    held: FxHashMap<ShareId, (Vector, u64)>,
    room: FxHashMap<NodeId, Vector>,
    /// Nodes with room that nobody has yet been given.
    vacated: BTreeSet<NodeId>,
    /// The grants that are staying.
    by_request: BTreeMap<RequestId, BTreeSet<GrantId>>,
    by_node: FxHashMap<NodeId, BTreeSet<GrantId>>,
    /// What is on its way back, from all groups together.
    leaving: Vector,
    recalled: Vec<GrantId>,
    /// The request whose start is being played.
    serving: Option<Turn>,
    steps: u64,
}

impl Scheduler {
    pub(crate) fn recall_lasting_grants(&mut self, out: &mut Effects) {
        if self.lasting.leaving.is_empty() || self.pass.is_calm {
            return;
        } else if self.now < self.lasting.next_review_at {
            return self.wake_at(self.lasting.next_review_at);
        }
        self.settle();
        let mut paper = Paper::new(self);
        paper.recall_the_misplaced();
        let probed = paper.serve_waiting();
        let Paper { recalled, steps, .. } = paper;
        probed.into_iter().for_each(|class| self.classes[class].probed_at = self.now);
        self.lasting.next_review_at = self.now + MIN_PAUSE.max(steps * PAUSE_PER_STEP);
        if !self.by_age.is_empty() {
            // Turns and recent use move by the clock alone.
            self.wake_at(self.lasting.next_review_at.max(self.now + SECOND));
        }
        for grant in recalled {
            self.lasting.leaving.insert(grant, true);
            let request = self.grants[&grant].request;
            self.requests.get_mut(&request).expect("a grant's request is open").recalled_at = Some(self.now);
            out.list.push(Effect::Recalled { grant, request });
        }
    }

    /// How long a grant that cannot be split stays with one of those who take turns at it.
    pub(crate) fn turn_length(&self) -> Time {
        self.tree.policy.reclaim_after.max(SECOND)
    }

    /// Whether it is new, and was made soon after its request had another recalled.
    fn has_come_back(&self, grant: &Grant) -> bool {
        self.now < grant.granted_at + self.turn_length() && grant.follows_recall
    }

    /// The pass need not do as the paper did, and sizes that do not divide the shares could chase each other for
    /// ever. So a new grant has its turn before it goes to a request that it was chosen over, or
    /// that has just lost one itself.
    fn is_too_soon(&self, grant: &Grant, claimant: RequestId) -> bool {
        let (claimant, is_recent) =
            (&self.requests[&claimant], |at: Time| self.now < at + self.turn_length());
        is_recent(grant.granted_at)
            && (claimant.waiting_since < grant.granted_at || claimant.recalled_at.is_some_and(is_recent))
    }
}

impl<'a> Paper<'a> {
    fn new(scheduler: &'a Scheduler) -> Self {
        let (held, room, vacated, by_request, by_node, leaving, recalled) = Default::default();
        let steps = scheduler.lasting.leaving.len() as u64;
        let mut paper = Self {
            scheduler,
            held,
            room,
            vacated,
            by_request,
            by_node,
            leaving,
            recalled,
            serving: None,
            steps,
        };
        for (&id, &leaving) in &scheduler.lasting.leaving {
            let grant = &scheduler.grants[&id];
            if grant.standing == Standing::Stopping {
                continue;
            } else if leaving {
                paper.vacate(grant);
            } else {
                paper.list(id);
            }
        }
        paper
    }

    fn list(&mut self, id: GrantId) {
        let grant = &self.scheduler.grants[&id];
        self.by_request.entry(grant.request).or_default().insert(id);
        self.by_node.entry(grant.node).or_default().insert(id);
    }

    fn resources(&self, class: ClassId) -> &'a Vector {
        &self.scheduler.shapes[self.scheduler.classes[class].shape].resources
    }

    fn held(&self, id: ShareId) -> (Vector, u64) {
        let share = &self.scheduler.tree.shares[id];
        self.held.get(&id).cloned().unwrap_or_else(|| (share.held.less(&share.stopping), share.running))
    }

    fn room(&self, node: NodeId) -> Vector {
        self.room.get(&node).cloned().unwrap_or_else(|| self.scheduler.nodes.free_soon(node))
    }

    /// Gives a class one more grant on a node (1), or takes one away (-1).
    fn shift(&mut self, class: ClassId, node: NodeId, sign: i64) {
        let resources = self.resources(class);
        for share in self.scheduler.tree.path(self.scheduler.classes[class].user) {
            let (mut held, tasks) = self.held(share);
            held.shift(resources, sign);
            self.held.insert(share, (held, tasks.strict_add_signed(sign)));
        }
        let room = if sign > 0 { self.room(node).less(resources) } else { self.room(node).plus(resources) };
        _ = if resources.fits_in(&room) { self.vacated.insert(node) } else { self.vacated.remove(&node) };
        self.room.insert(node, room);
    }

    fn recall(&mut self, id: GrantId) {
        let grant = &self.scheduler.grants[&id];
        self.by_request.entry(grant.request).or_default().remove(&id);
        self.by_node.entry(grant.node).or_default().remove(&id);
        self.vacate(grant);
        self.recalled.push(id);
    }

    fn vacate(&mut self, grant: &Grant) {
        self.leaving += self.resources(grant.class);
        self.shift(grant.class, grant.node, -1);
    }

    /// Takes back all but the first `count` recalls.
    fn keep_recalls(&mut self, count: usize) {
        for id in self.recalled.split_off(count) {
            let grant = &self.scheduler.grants[&id];
            self.shift(grant.class, grant.node, 1);
            self.leaving -= self.resources(grant.class);
            self.list(id);
        }
    }

    /// The share whose `max` or task limit would be passed if the class had `more` starts.
    fn bound_passed(&self, class: &Class, more: u64) -> Option<ShareId> {
        let tasks = |share| self.held(share).1 + more * u64::from(class.terms.size);
        let held = |share, r| match class.need.get(r) {
            0 => 0,
            need => self.held(share).0.get(r) + more * need,
        };
        let over_max = || self.scheduler.over_max(class.user, held).map(|(share, ..)| share);
        self.scheduler.over_task_limit(class.user, tasks).or_else(over_max)
    }

    /// Recalls what the nodes or the rules no longer allow, and what was in held room before it was held (R5).
    fn recall_the_misplaced(&mut self) {
        let scheduler = self.scheduler;
        let staying: Vec<_> = self.by_request.values().flatten().copied().collect();
        for id in staying.into_iter().rev() {
            let grant = &scheduler.grants[&id];
            let (class, node) = (&scheduler.classes[grant.class], &scheduler.nodes.list[grant.node as usize]);
            let is_in_the_way = node.held.as_ref().is_some_and(|held| {
                let ends_first =
                    scheduler.ends(grant).zip(held.start).is_some_and(|(ends, start)| ends < start);
                grant.granted_at < scheduler.holds[&held.class].since
                    && !ends_first
                    && !scheduler.is_too_soon(grant, scheduler.classes[held.class].first())
                    && held.need.less(&self.room(grant.node)).overlaps(&class.need)
            });
            // A node that is down may come back with its tasks. Under a lowered bound, only the excess goes.
            let is_barred = (node.up && !scheduler.still_suits(grant))
                || self.bound_passed(class, 0).is_some()
                || (scheduler.is_firm(class)
                    && self.takes_a_guarantee(class)
                    && !scheduler.has_come_back(grant));
            if is_in_the_way || is_barred {
                self.recall(id);
            }
        }
    }

    /// Whether firm work would have more than the guarantees leave it, even after the recalls so far. Nodes
    /// that are down count, as their grants do.
    fn takes_a_guarantee(&self, class: &Class) -> bool {
        let tree = &self.scheduler.tree;
        let top = tree.path(class.user).last().expect("a user is in a group");
        class.need.iter().any(|(r, _)| {
            let excess = tree.shares[ROOT].committed.get(r).saturating_sub(tree.whole.get(r).into());
            excess > self.leaving.get(r).into() && self.held(top).0.get(r) > tree.shares[top].guard.get(r)
        })
    }

    fn rank(&self, id: ShareId, asks: &Vector, without: &Vector) -> Rank {
        let tree = &self.scheduler.tree;
        let asks = tree.shares[id].asks.clone().plus(asks);
        tree.rank_with(self.scheduler.now, id, &self.held(id).0.less(without), &asks)
    }

    /// A class's place in the fair order.
    fn place_in_line(&self, id: ClassId) -> Vec<(Rank, ShareId)> {
        let nothing = Vector::default();
        let path = self.scheduler.tree.path(self.scheduler.classes[id].user);
        let mut ranks: Vec<_> = path.map(|share| (self.rank(share, &nothing, &nothing), share)).collect();
        ranks.reverse();
        ranks
    }

    /// Serves the waiting classes in fair order, one start at a time. Returns those for which it only probed.
    fn serve_waiting(&mut self) -> Vec<ClassId> {
        let scheduler = self.scheduler;
        let users: BTreeSet<_> =
            scheduler.by_age.iter().map(|&(_, class)| scheduler.classes[class].user).collect();
        let lanes = users.into_iter().flat_map(|user| scheduler.lanes[user].iter().take(CLASSES_SEEN));
        let needs_room = |&&(_, id, _): &&(_, ClassId, _)| {
            !matches!(
                scheduler.within_bounds(&scheduler.classes[id]),
                Err(Blocked::Guaranteed(_) | Blocked::Managers)
            )
        };
        let want = |turn: Turn| scheduler.requests[&turn.request].unclaimed();
        let mut line: BTreeSet<_> = lanes
            .filter(needs_room)
            .map(|&(turn, id, _)| (self.place_in_line(id), turn, id, want(turn)))
            .collect();
        self.steps += scheduler.by_age.len() as u64;
        let mut probed = Vec::new();
        while let Some((place, turn, id, left)) = line.pop_first().filter(|_| self.steps < MAX_STEPS) {
            let (place_now, size) = (self.place_in_line(id), scheduler.classes[id].terms.size.into());
            (self.serving, self.steps) = (Some(turn), self.steps + 1);
            if place_now > place {
                line.insert((place_now, turn, id, left));
            } else if self.start(id) {
                let later =
                    scheduler.classes[id].requests.range(turn..).nth(1).map(|&turn| (turn, want(turn)));
                let next = (left > size).then(|| (turn, left - size)).or(later);
                line.extend(next.map(|(turn, left)| (self.place_in_line(id), turn, id, left)));
            } else if self.probe(id) {
                probed.push(id);
            }
        }
        probed
    }

    /// Recalls what one start of the class takes, or if that cannot be done fairly, nothing.
    fn start(&mut self, id: ClassId) -> bool {
        let (class, before) = (&self.scheduler.classes[id], self.recalled.len());
        let mut placed = Vec::new();
        if self.get_under_bounds(class).is_some() {
            while placed.len() < class.terms.size as usize {
                let Some(node) = self.find_room(id).or_else(|| self.make_room(id)) else { break };
                self.room.insert(node, self.room(node).less(self.resources(id)));
                placed.push(node);
            }
        }
        let is_placed = placed.len() == class.terms.size as usize;
        // Its groups are charged only now, as it is judged by what they held before it.
        for &node in &placed {
            self.room.insert(node, self.room(node).plus(self.resources(id)));
        }
        match is_placed {
            true => placed.into_iter().for_each(|node| self.shift(id, node, 1)),
            false => self.keep_recalls(before),
        }
        is_placed
    }

    fn get_under_bounds(&mut self, class: &Class) -> Option<()> {
        let scheduler = self.scheduler;
        while let Some(bound) = self.bound_passed(class, 1) {
            let is_below = |id: &GrantId| {
                scheduler
                    .tree
                    .path(scheduler.classes[scheduler.grants[id].class].user)
                    .any(|share| share == bound)
            };
            let holders = self.holders(class);
            let grants = holders.iter().filter_map(|holder| self.by_request[holder].last().copied());
            let grant = grants.filter(is_below).find(|&id| self.must_yield(id, class))?;
            self.recall(grant);
        }
        Some(())
    }

    fn may_use(&self, id: ClassId, node: NodeId) -> bool {
        let (nodes, shape) =
            (&self.scheduler.nodes, &self.scheduler.shapes[self.scheduler.classes[id].shape]);
        nodes.suits(node, &shape.resources, &shape.site)
            && nodes.list[node as usize].held.as_ref().is_none_or(|held| held.class == id)
    }

    fn find_room(&mut self, id: ClassId) -> Option<NodeId> {
        let scheduler = self.scheduler;
        let open = scheduler.shapes[scheduler.classes[id].shape].find_node(&scheduler.nodes);
        let mut steps = 0;
        let mut nodes = self.vacated.iter().copied().chain(open).inspect(|_| steps += 1);
        let found =
            nodes.find(|&node| self.may_use(id, node) && self.resources(id).fits_in(&self.room(node)));
        self.steps += steps;
        found
    }

    /// The requests with grants that the claimant might have, the furthest above their quota first.
    fn holders(&mut self, claimant: &Class) -> Vec<RequestId> {
        self.steps += self.by_request.len() as u64;
        let class_of = |request: RequestId| self.scheduler.requests[&request].class;
        let oldest =
            self.by_request.iter().filter_map(|(&request, grants)| Some((request, *grants.first()?)));
        let mut holders: Vec<_> = oldest
            .filter(|&(request, grant)| {
                self.resources(class_of(request)).overlaps(&claimant.need) && self.must_yield(grant, claimant)
            })
            .map(|(request, _)| request)
            .collect();
        holders.sort_by_cached_key(|&request| {
            let (tree, class) = (&self.scheduler.tree, class_of(request));
            let rank = |share| self.rank(share, self.resources(class), &Vector::default());
            let parting = tree.parting(claimant.user, self.scheduler.classes[class].user);
            std::cmp::Reverse((
                parting.map(|(_, theirs)| rank(theirs)),
                self.scheduler.requests[&request].turn,
            ))
        });
        holders
    }

    /// Clears a node for one task, starting from the newest grants, which have least to lose.
    fn make_room(&mut self, id: ClassId) -> Option<NodeId> {
        let (scheduler, mut tried) = (self.scheduler, BTreeSet::new());
        let class = &scheduler.classes[id];
        for holder in self.holders(class) {
            let mut below = GrantId::MAX;
            while let Some(&grant) = self.by_request[&holder].range(..below).next_back() {
                let node = scheduler.grants[&grant].node;
                (below, self.steps) = (grant, self.steps + 1);
                if self.may_use(id, node) && tried.insert(node) && self.clear(node, grant, id) {
                    return Some(node);
                }
            }
        }
        None
    }

    fn clear(&mut self, node: NodeId, first: GrantId, id: ClassId) -> bool {
        let (scheduler, before) = (self.scheduler, self.recalled.len());
        let others = self.by_node[&node].iter().rev().copied().filter(|&grant| grant != first);
        for grant in [first].into_iter().chain(others).collect::<Vec<_>>() {
            let lacking = self.resources(id).less(&self.room(node));
            self.steps += 1;
            if self.resources(scheduler.grants[&grant].class).overlaps(&lacking)
                && self.must_yield(grant, &scheduler.classes[id])
            {
                self.recall(grant);
            }
            if self.resources(id).fits_in(&self.room(node)) {
                return true;
            }
        }
        self.keep_recalls(before);
        false
    }

    /// Whether R3 would give the grant's room to the claimant, and that would bring both nearer their quotas.
    fn must_yield(&self, id: GrantId, claimant: &Class) -> bool {
        let (scheduler, grant, nothing) = (self.scheduler, &self.scheduler.grants[&id], Vector::default());
        let serving = self.serving.expect("a start is being played");
        // Like for like, each step brings the shares nearer, unless the room keeps coming back.
        let is_plain = claimant.need.same(self.resources(grant.class)) && !scheduler.has_come_back(grant);
        if !is_plain && scheduler.is_too_soon(grant, serving.request) {
            return false;
        }
        let Some((ours, theirs)) = scheduler.tree.parting(claimant.user, scheduler.classes[grant.class].user)
        else {
            return serving.has_priority_over(scheduler.requests[&grant.request].turn);
        };
        let loss = self.resources(grant.class);
        let (own, before, after) = (
            self.rank(ours, &nothing, &nothing),
            self.rank(theirs, loss, &nothing),
            self.rank(theirs, loss, loss),
        );
        let evens_out = before
            .fullness()
            .is_none_or(|theirs| theirs > 1.0 && own.fullness().is_some_and(|ours| ours < 1.0));
        let has_had_its_turn = scheduler.now >= grant.granted_at + scheduler.turn_length();
        evens_out
            && scheduler.now >= grant.safe_until
            && (own.level() < after.level() || (own < after && has_had_its_turn))
    }

    /// Room is held for a large job only when something is about to pass it (R5), and nothing does while grants
    /// last. So one is put up again now and then.
    fn probe(&mut self, id: ClassId) -> bool {
        let (scheduler, class) = (self.scheduler, &self.scheduler.classes[id]);
        let is_due = scheduler.now >= class.waiting_since().max(class.probed_at) + scheduler.turn_length();
        if !is_due || scheduler.holds.contains_key(&id) || self.bound_passed(class, 1).is_some() {
            return false;
        }
        let holders = self.holders(class);
        let mut grants = holders.iter().flat_map(|holder| self.by_request[holder].iter().copied());
        let grant = grants.find(|grant| self.may_use(id, scheduler.grants[grant].node));
        grant.map(|grant| self.recall(grant)).is_some()
    }
}

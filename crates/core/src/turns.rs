//! Turns (R5): how a job that smaller ones keep passing comes to have room held for it, ahead of the fair
//! order. The constants were chosen on real workload logs; `bench/traces.py` shows what a change does.

use crate::queue::{Class, ClassId};
use crate::tree::Share;
use crate::vector::Vector;
use crate::{Effects, NodeId, SECOND, Scheduler, Time};

/// Turns come sooner than `turn_after` where waits are short: at this part of the longest wait so far, but
/// not within the first hour.
const PART_OF_LONGEST_WAIT: f64 = 0.25;
const SOONEST_TURN: Time = 3600 * SECOND;
/// A job that needs more than this part of the cluster has had to drain it.
const DRAINS: f64 = 0.75;

#[derive(Debug, Default)]
pub struct Turns {
    longest_wait: Time,
    /// For each resource, the starts that no later one has undercut: how much they took, and when.
    starts: Vec<Vec<(u64, Time)>>,
    /// Until when jobs up to this part of the cluster may follow one that drained it, sparing another drain.
    convoy: (Time, f64),
    /// Something has started in the fair order since the last large job's turn.
    pub fair_order_has_moved: bool,
}

impl Turns {
    fn note_start(&mut self, need: &Vector, now: Time) {
        for (resource, amount) in need.iter() {
            self.starts.resize_with(self.starts.len().max(resource + 1), Vec::new);
            let starts = &mut self.starts[resource];
            starts.truncate(starts.partition_point(|&(other, _)| other < amount));
            starts.push((amount, now));
        }
    }

    /// Whether something smaller has started since the class began to wait. Among jobs of one size the fair
    /// order starves nobody, and turns would only make it first come, first served.
    fn has_been_passed(&self, class: &Class) -> bool {
        class.need.iter().any(|(resource, amount)| {
            let smaller =
                self.starts.get(resource).and_then(|starts| starts.iter().rfind(|start| start.0 < amount));
            smaller.is_some_and(|&(_, at)| at >= class.waiting_since())
        })
    }
}

/// Why a class is due, in the order in which turns are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    /// It can use a cluster that has just been drained. The shortest goes first.
    Convoy(Time),
    /// It has waited `turn_after`, and its group has had no turn in that time. The oldest goes first.
    Promised(Time),
    /// It has waited long. Each goes by when it would have ended, had it started at once.
    Aged(Time),
}

impl Scheduler {
    pub(crate) fn own_share(&self, class: &Class) -> &Share {
        &self.tree.shares[self.tree.shares[class.user].parent]
    }

    /// Whether one start of the class is more than the quota of its group, or of one above.
    pub(crate) fn is_oversize(&self, class: &Class) -> bool {
        let mut groups = self.tree.path(class.user).skip(1).map(|id| &self.tree.shares[id]);
        groups.any(|share| {
            class.need.iter().any(|(resource, need)| need as f64 > share.exact_quota.get(resource))
        })
    }

    /// In each resource that the class needs, its group holds less than its quota, or nothing.
    pub(crate) fn is_below_quota(&self, class: &Class) -> bool {
        let own = self.own_share(class);
        class.need.iter().all(|(resource, _)| own.held.get(resource) < own.quota.get(resource).max(1))
    }

    fn waited(&self, class: &Class) -> Time {
        self.now - class.waiting_since()
    }

    fn size(&self, class: &Class) -> f64 {
        class.need.dominant_share(&self.tree.whole)
    }

    /// Whether room is held for a class that is first in the fair order and does not fit. For one that is
    /// larger than its quota and will also run long, the room is dear, and it waits for its turn.
    pub(crate) fn deserves_hold(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        !self.is_oversize(class)
            || self.waited(class) >= 16 * self.predicted_run(class).saturating_sub(3600 * SECOND)
    }

    /// A backlog of large jobs would otherwise hold the room again at once, each time that it is its turn to
    /// wait: holding nothing, it is always first in the fair order.
    pub(crate) fn gives_way(&self, id: ClassId, to: ClassId) -> bool {
        let (class, other) = (&self.classes[id], &self.classes[to]);
        let used = |class| self.tree.recent_use(self.now, self.own_share(class));
        let is_repeat = self.own_share(class).last_large_start.is_some_and(|at| at >= class.waiting_since());
        is_repeat && self.is_oversize(class) && used(class) > used(other)
    }

    /// Whether a hold stands against work that has come to be ahead of it in the fair order.
    pub(crate) fn keeps_hold(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        match self.holds[&id].turn {
            Some(Due::Convoy(_)) => self.now < self.turns.convoy.0,
            Some(_) => true,
            None => {
                self.is_below_quota(class)
                    && (!self.is_oversize(class) || self.waited(class) >= 10 * self.predicted_run(class))
            }
        }
    }

    fn turn_threshold(&self) -> Time {
        let usual = (self.turns.longest_wait as f64 * PART_OF_LONGEST_WAIT) as Time;
        usual.max(SOONEST_TURN).min(self.tree.policy.turn_after)
    }

    pub(crate) fn turn_promised_by(&self, class: &Class) -> Time {
        class.waiting_since().max(self.own_share(class).last_turn.unwrap_or(0)) + self.tree.policy.turn_after
    }

    pub(crate) fn a_turn_may_be_due(&self) -> bool {
        self.by_age.first().is_some_and(|&(since, _)| since + self.turn_threshold() <= self.now)
    }

    /// Notes that a class is starting, and returns until when it is then safe from reclaim.
    pub(crate) fn note_start(&mut self, id: ClassId) -> Time {
        let class = &self.classes[id];
        let hold = self.holds.get(&id).filter(|_| self.is_oversize(class));
        let safe_until = hold.map_or(0, |_| self.now + self.tree.policy.turn_after);
        if let Some(hold) = hold {
            if self.now >= self.turns.convoy.0 && self.size(class) > DRAINS {
                self.turns.convoy = (self.now + (self.now - hold.since), self.size(class));
            }
            let own = self.tree.shares[class.user].parent;
            self.tree.shares[own].last_large_start = Some(self.now);
            if hold.turn.is_some() {
                (self.tree.shares[own].last_turn, self.turns.fair_order_has_moved) = (Some(self.now), false);
            }
        }
        self.turns.longest_wait = self.turns.longest_wait.max(self.waited(class));
        self.turns.note_start(&class.need, self.now);
        self.end_hold(id);
        (self.classes[id].failed_holds, self.classes[id].last_hold) = (0, None);
        safe_until
    }

    /// Gives turns to the classes that are due, as far as there are nodes that no other turn has.
    pub(crate) fn take_turns(&mut self, out: &mut Effects) {
        let mut due = self.due_classes().into_iter();
        while let Some((turn, id)) = due.next().filter(|_| self.has_room_for_a_turn()) {
            // Backfill may have started it, or used up its bounds, since the list was made.
            if self.classes[id].listed.is_none() || self.within_bounds(&self.classes[id]).is_err() {
                continue;
            }
            let is_open = |node: NodeId| {
                self.nodes.list[node as usize]
                    .held
                    .as_ref()
                    .is_none_or(|held| self.holds[&held.class].turn.is_none())
            };
            let Some((placement, _)) = self.soonest_room(id, is_open) else { continue };
            let was_promised_room = self.holds.contains_key(&id);
            let displaced =
                placement.iter().filter_map(|&(node, _)| self.nodes.list[node as usize].held.as_ref());
            for other in displaced.map(|held| held.class).chain([id]).collect::<Vec<_>>() {
                self.end_hold(other);
            }
            self.hold_on(id, placement, Some(turn));
            if !was_promised_room && !matches!(turn, Due::Convoy(_)) {
                self.fix_start(id);
            }
            if self.start_holder(id, out) {
                due = self.due_classes().into_iter();
            }
        }
    }

    fn has_room_for_a_turn(&self) -> bool {
        let turns = self.holds.values().filter(|hold| hold.turn.is_some());
        let has_nodes = turns.clone().map(|hold| hold.placement.len()).sum::<usize>() < self.nodes.up;
        has_nodes && turns.count() < crate::holds::MAX_HOLDS && self.pass.may_search()
    }

    /// A large job whose turn comes early is promised a start that does not move up as tasks end early, and
    /// that is some way off if it will run long. Short work fills the time, and would otherwise wait behind it.
    fn fix_start(&mut self, id: ClassId) {
        let class = &self.classes[id];
        if self.is_oversize(class) {
            let gap = (class.terms.time_limit.unwrap_or(0) / 2).min(self.waited(class));
            let latest = self.turn_promised_by(class);
            self.hold_until(id, self.holds[&id].start.unwrap_or(0).max(self.now + gap).min(latest));
        }
    }

    fn due_classes(&self) -> Vec<(Due, ClassId)> {
        let is_convoy = self.now < self.turns.convoy.0;
        if !(is_convoy || self.a_turn_may_be_due()) || !self.has_room_for_a_turn() {
            return Vec::new();
        }
        let (threshold, lightest) =
            (self.turn_threshold(), std::cell::LazyCell::new(|| self.least_use_of_the_shut_out()));
        let old = self.by_age.iter().take_while(|&&(since, _)| is_convoy || since + threshold <= self.now);
        let due = |&(since, id): &(Time, ClassId)| {
            let (class, own) = (&self.classes[id], self.own_share(&self.classes[id]));
            self.pass.spend(1);
            let has_turn = self.holds.get(&id).is_some_and(|hold| hold.turn.is_some());
            let is_oversize = self.is_oversize(class);
            if has_turn
                || !(is_oversize || own.has_quota_for(&class.need))
                || !self.turns.has_been_passed(class)
            {
                return None;
            }
            let is_repeat = own.last_turn.is_some_and(|at| at >= since);
            let promised = self.turn_promised_by(class);
            let may_join = is_convoy
                && class.terms.time_limit.is_some()
                && (DRAINS..=self.turns.convoy.1).contains(&self.size(class));
            let turn = match () {
                () if is_oversize && may_join => Due::Convoy(self.predicted_run(class)),
                () if is_oversize && promised <= self.now => Due::Promised(promised),
                () if self.waited(class) < threshold => return None,
                // A backlog of large jobs takes turn and turn about with the groups that it would shut out.
                () if is_repeat
                    && !self.turns.fair_order_has_moved
                    && *lightest < self.tree.recent_use(self.now, own) =>
                {
                    return None;
                }
                () => Due::Aged(since + if is_oversize { self.predicted_run(class) } else { 0 }),
            };
            self.within_bounds(class).is_ok().then_some((turn, id))
        };
        let mut due: Vec<_> = old.filter_map(due).collect();
        due.sort_unstable();
        due
    }

    /// The least recent use among the groups that hold nothing, although work that is within their quota has waited long.
    fn least_use_of_the_shut_out(&self) -> f64 {
        let turn_after = self.tree.policy.turn_after;
        let old =
            self.by_age.iter().take_while(|&&(since, _)| since + SOONEST_TURN.min(turn_after) <= self.now);
        let shut_out = old.map(|&(_, id)| &self.classes[id]).filter(|class| {
            self.own_share(class).held.is_zero()
                && !self.is_oversize(class)
                && self.within_bounds(class).is_ok()
        });
        shut_out.map(|class| self.tree.recent_use(self.now, self.own_share(class))).fold(f64::MAX, f64::min)
    }
}

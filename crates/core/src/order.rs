//! Who is next (R3). Each share keeps its waiting children in a line, and moves only those that changed.

use std::mem::{replace, take};

use crate::shapes::ShapeSet;
use crate::tree::{Kind, ROOT, ShareId, Tree};
use crate::vector::Vector;
use crate::{SECOND, Time};

/// Recent use changes by the clock alone, so all lines are sorted afresh this often.
const RESORT_EVERY: Time = SECOND;

/// The lowest goes first. The numbers are the bits of floats that are not negative, which sort as they do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    no_quota: bool,
    /// Single precision, so that rounding errors do not break ties that recent use should.
    fullness: u32,
    usage: u64,
}

impl Rank {
    /// The rank without the tie-break.
    pub fn level(self) -> (bool, u32) {
        (self.no_quota, self.fullness)
    }

    /// Held over quota, if it has one.
    pub fn fullness(self) -> Option<f32> {
        (!self.no_quota).then(|| f32::from_bits(self.fullness))
    }
}

impl Tree {
    /// Changes what a user holds, and with it what every share above holds, by `tasks` of `resources`.
    pub fn shift_allocated(&mut self, now: Time, user: ShareId, resources: &Vector, tasks: i64) {
        let mut id = user;
        while id != ROOT {
            self.account_use(now, id);
            let share = &mut self.shares[id];
            share.allocated.shift(resources, tasks);
            share.running = share.running.strict_add_signed(tasks);
            id = share.parent;
        }
    }

    /// Notes that a class of work that needs `resources` has begun or ceased to wait.
    pub fn shift_asks(&mut self, user: ShareId, resources: &Vector, change: i64) {
        let mut id = user;
        while id != ROOT {
            for (resource, _) in resources.iter() {
                let count = self.shares[id].asks.at(resource);
                *count = count.strict_add_signed(change);
            }
            self.mark_rank(id);
            id = self.shares[id].parent;
        }
    }

    /// The rank that a share would have if it held `held` and asked for the resources in `asks`.
    pub fn rank_with(&self, now: Time, id: ShareId, allocated: &Vector, asks: &Vector) -> Rank {
        let share = &self.shares[id];
        if !share.has_siblings {
            return Rank::default();
        }
        let asked = asks.iter().map(|(resource, _)| resource);
        let has_quota = |&resource: &usize| share.exact_quota.get(resource) > 0.0;
        // A guarantee of GPUs must not be void because weight 0 gives no quota of the CPUs that go with them.
        let owed = asked
            .clone()
            .any(|resource| allocated.get(resource) < share.min.get(resource));
        let no_quota = share.kind == Kind::User || !(owed || asked.clone().all(|r| has_quota(&r)));
        let fullness = |resource| {
            let whole = if no_quota {
                self.capacity().get(resource) as f64
            } else {
                share.exact_quota.get(resource)
            };
            if whole > 0.0 {
                allocated.get(resource) as f64 / whole
            } else {
                0.0
            }
        };
        Rank {
            no_quota,
            fullness: (asked.map(fullness).fold(0.0, f64::max) as f32).to_bits(),
            usage: self.recent_use(now, share).to_bits(),
        }
    }

    pub fn recount_waiting_shapes(&mut self, id: ShareId) {
        let mut shapes = ShapeSet::default();
        self.shares[id]
            .line
            .iter()
            .for_each(|&(_, child)| shapes |= self.shares[child].waiting_shapes);
        self.shares[id].waiting_shapes = shapes;
    }

    fn rank(&self, now: Time, id: ShareId) -> Option<Rank> {
        let share = &self.shares[id];
        (!share.asks.is_zero()).then(|| self.rank_with(now, id, &share.allocated, &share.asks))
    }

    /// Moves what depends on the clock alone. It may change weights, so it comes before the quotas.
    pub fn settle_clock(&mut self, now: Time) {
        if now >= self.sorted_at + RESORT_EVERY {
            self.sorted_at = now;
            self.mark_lines_below(ROOT);
            if self.policy.use_scales_weight {
                self.scale_weights(now, ROOT);
            }
        }
    }

    pub fn settle_order(&mut self, now: Time) {
        while let Some(id) = self.to_rank.pop() {
            self.shares[id].must_rank = false;
            self.move_in_line(now, id);
        }
        while let Some(parent) = self.to_sort.pop() {
            let mut line = take(&mut self.shares[parent].line);
            for (rank, id) in &mut line {
                *rank = self
                    .rank(now, *id)
                    .expect("only shares with waiting work are in line");
                self.shares[*id].rank = Some(*rank);
            }
            line.sort();
            let share = &mut self.shares[parent];
            (share.line, share.must_sort, share.blocked_front.1) = (line, false, 0);
        }
    }

    fn move_in_line(&mut self, now: Time, id: ShareId) {
        let new = self.rank(now, id);
        let old = replace(&mut self.shares[id].rank, new);
        if old == new {
            return;
        }
        let parent = self.shares[id].parent;
        let parent = &mut self.shares[parent];
        if let Some(rank) = old {
            let place = parent
                .line
                .binary_search(&(rank, id))
                .expect("a ranked share is in line");
            parent.line.remove(place);
            parent.blocked_front.1 = parent.blocked_front.1.min(place);
        }
        if let Some(rank) = new {
            let place = parent.line.partition_point(|&other| other < (rank, id));
            parent.line.insert(place, (rank, id));
            parent.blocked_front.1 = parent.blocked_front.1.min(place);
        }
    }

    pub fn mark_rank(&mut self, id: ShareId) {
        let share = &mut self.shares[id];
        if (share.rank.is_some() || !share.asks.is_zero()) && !replace(&mut share.must_rank, true) {
            self.to_rank.push(id);
        }
    }

    pub fn mark_line(&mut self, id: ShareId) {
        if !self.shares[id].line.is_empty() && !replace(&mut self.shares[id].must_sort, true) {
            self.to_sort.push(id);
        }
    }

    pub fn mark_all_lines(&mut self) {
        self.mark_lines_below(ROOT);
    }

    fn mark_lines_below(&mut self, id: ShareId) {
        if self.shares[id].children.len() > 1 {
            self.mark_line(id);
        }
        for place in 0..self.shares[id].line.len() {
            self.mark_lines_below(self.shares[id].line[place].1);
        }
    }
}

//! Whose turn it is to have room held (R5), and the turns of jobs that are larger than their group's quota.

use crate::queue::{Class, ClassId};
use crate::tree::Kind;
use crate::{Effects, Scheduler, Time};

impl Scheduler {
    /// Whether one start of the class is more than the quota of its group, or of one above.
    pub(crate) fn is_oversize(&self, class: &Class) -> bool {
        let mut groups =
            self.tree.path(class.user).map(|id| &self.tree.shares[id]).filter(|s| s.kind != Kind::User);
        groups.any(|share| {
            class.need.iter().any(|(resource, need)| need as f64 > share.exact_quota.get(resource))
        })
    }

    fn is_below_quota(&self, class: &Class) -> bool {
        let own = &self.tree.shares[self.tree.shares[class.user].parent];
        class.need.iter().all(|(resource, _)| {
            own.held.get(resource) == 0 || own.held.get(resource) < own.quota.get(resource)
        })
    }

    /// Whether room is held for a class that is first in the fair order and does not fit.
    pub(crate) fn deserves_hold(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let k = self.tree.policy.knobs;
        !self.is_oversize(class)
            || (self.now - class.waiting_since()) as f64
                >= k[4] * 1e6 + k[9] * class.terms.time_limit.unwrap_or(0) as f64
    }

    /// Whether its hold stands against work that has come to be ahead of it.
    pub(crate) fn keeps_hold(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let k = self.tree.policy.knobs;
        self.is_below_quota(class) && (self.now - class.waiting_since()) as f64 >= k[5] * 1e6
    }

    pub(crate) fn a_turn_may_be_due(&self) -> bool {
        self.by_age.first().is_some_and(|&(since, _)| since + self.tree.policy.turn_after <= self.now)
    }

    /// Notes that a class is starting, and returns how long it is then safe from reclaim.
    pub(crate) fn begin_turn(&mut self, id: ClassId) -> Time {
        let class = &self.classes[id];
        let is_turn = self.holds.contains_key(&id) && self.is_oversize(class);
        if self.holds.get(&id).is_some_and(|hold| hold.is_turn) {
            let own = self.tree.shares[class.user].parent;
            let k = self.tree.policy.knobs;
            let length = class.terms.time_limit.unwrap_or(self.tree.policy.turn_after) as f64;
            self.tree.shares[own].last_turn = Some(self.now + (k[6] * 1e6 + k[7] * length) as Time);
        }
        self.classes[id].failed_holds = 0;
        self.end_hold(id);
        if is_turn { self.now + self.tree.policy.turn_after } else { 0 }
    }

    /// Gives a turn to the large job that has waited longest, if that is `turn_after`.
    pub(crate) fn take_turns(&mut self, out: &mut Effects) {
        let k = self.tree.policy.knobs;
        while !self.holds.values().any(|hold| hold.is_turn) {
            let due =
                self.by_age.iter().take_while(|&&(since, _)| since + self.tree.policy.turn_after <= self.now);
            let may_displace =
                |node: crate::NodeId| self.nodes.list[node as usize].held.is_none() || k[10] == 0.0;
            let turn = due.map(|&(_, id)| id).find_map(|id| {
                let class = &self.classes[id];
                let own = &self.tree.shares[self.tree.shares[class.user].parent];
                let is_due = own.last_turn.is_none_or(|at| at <= self.now)
                    && (k[8] == 2.0 || self.is_oversize(class))
                    && (k[8] >= 1.0 || self.is_below_quota(class))
                    && self.within_bounds(class).is_ok();
                is_due
                    .then(|| self.soonest_room(id, may_displace))
                    .flatten()
                    .map(|(placement, _)| (id, placement))
            });
            let Some((id, placement)) = turn else { return };
            self.end_hold(id);
            for &(node, _) in &placement {
                self.nodes.list[node as usize]
                    .held
                    .as_ref()
                    .map(|held| held.class)
                    .into_iter()
                    .for_each(|other| self.end_hold(other));
            }
            self.hold_on(id, placement, true);
            let Some(placement) = self.place(id, |held| held.class == id) else { return };
            self.start(id, &placement, out);
        }
    }
}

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

    fn predicted(&self, class: &Class) -> f64 {
        class.terms.time_limit.map_or(0.0, |l| self.tree.shares[class.user].run_times.predict(l, self.tree.policy.knobs[2]) as f64)
    }

    pub(crate) fn deserves_hold(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let k = self.tree.policy.knobs;
        !self.is_oversize(class) || (self.now - class.waiting_since()) as f64 >= k[9] * (self.predicted(class) - k[4] * 1e6)
    }

    pub(crate) fn keeps_hold(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let k = self.tree.policy.knobs;
        if k[12] == 1.0 && !self.is_oversize(class) { return self.is_below_quota(class) }
        self.is_below_quota(class) && (self.now - class.waiting_since()) as f64 >= k[5] * (self.predicted(class) - k[13] * 1e6)
    }

    pub(crate) fn a_turn_may_be_due(&self) -> bool {
        self.by_age.first().is_some_and(|&(since, _)| since + self.threshold() <= self.now)
    }

    fn threshold(&self) -> Time {
        let k = self.tree.policy.knobs;
        if k[6] == 0.0 { return self.tree.policy.turn_after }
        self.tree.policy.turn_after.min((self.pass.longest as f64 * k[6]) as Time)
    }

    pub(crate) fn begin_turn(&mut self, id: ClassId) -> Time {
        let class = &self.classes[id];
        let k = self.tree.policy.knobs;
        let is_turn = self.holds.contains_key(&id) && self.is_oversize(class);
        if k[11] == 0.0 { self.pass.longest = self.pass.longest.max(self.now - class.waiting_since()); }
        else if let Some(h) = self.holds.get(&id) { self.pass.longest = self.pass.longest.max(self.now - h.since); }
        if is_turn && self.holds.get(&id).is_some_and(|hold| hold.is_turn) {
            let own = self.tree.shares[class.user].parent;
            self.tree.shares[own].last_turn = Some(self.now);
        }
        self.classes[id].failed_holds = 0;
        self.end_hold(id);
        if is_turn { self.now + self.tree.policy.turn_after } else { 0 }
    }

    pub(crate) fn take_turns(&mut self, out: &mut Effects) {
        let k = self.tree.policy.knobs;
        while !self.holds.values().any(|hold| hold.is_turn) {
            let threshold = self.threshold();
            let due = self.by_age.iter().take_while(|&&(since, _)| since + threshold <= self.now);
            let may_displace = |node: crate::NodeId| self.nodes.list[node as usize].held.is_none() || k[10] == 0.0;
            let turn = due.filter_map(|&(since, id)| {
                let class = &self.classes[id];
                let own = &self.tree.shares[self.tree.shares[class.user].parent];
                let big = self.is_oversize(class);
                let is_due = (big || (k[8] >= 1.0 && own.has_quota_for(&class.need))) && self.within_bounds(class).is_ok();
                let clock = if big && k[7] > 0.0 { since.max(own.last_turn.unwrap_or(0).saturating_sub((k[7] * 3.6e9) as Time)) } else { since };
                is_due.then_some((clock + (k[14] * self.predicted(class)) as Time, id))
            }).min().and_then(|(_, id)| self.soonest_room(id, may_displace).map(|(placement, _)| (id, placement)));
            let Some((id, placement)) = turn else { return };
            self.end_hold(id);
            for &(node, _) in &placement {
                self.nodes.list[node as usize].held.as_ref().map(|held| held.class).into_iter().for_each(|other| self.end_hold(other));
            }
            self.hold_on(id, placement, true);
            let Some(placement) = self.place(id, |held| held.class == id) else { return };
            self.start(id, &placement, out);
        }
    }
}

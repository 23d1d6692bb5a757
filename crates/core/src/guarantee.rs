//! Guarantees are lent only to work that can be got back (R4). Other work is firm. Each group commits the
//! cluster to the larger of its guard and what is committed below it, and firm work may not take the total
//! past the capacity.

use crate::fill::Vessel;
use crate::grants::Grant;
use crate::queue::Class;
use crate::tree::{ROOT, Share, ShareId, Tree};
use crate::vector::{Resource, Vector};
use crate::{MAX_AMOUNT, Scheduler};

impl Scheduler {
    pub(crate) fn is_firm(&self, class: &Class) -> bool {
        !class.terms.preemptible
            && class
                .terms
                .time_limit
                .is_none_or(|limit| limit > self.tree.policy.loan)
    }

    /// Whether a class would be within a `min` that it does not share with the other class, and the other would not.
    pub(crate) fn is_owed_before(&self, class: &Class, other: &Class) -> bool {
        let Some((ours, theirs)) = self
            .tree
            .parting(class.user, other.user)
            .filter(|_| self.tree.has_guards)
        else {
            return false;
        };
        let is_within_min = |class: &Class, id: ShareId, more: u64| {
            let share = &self.tree.shares[id];
            let mut guaranteed = class
                .need
                .iter()
                .filter(|&(resource, _)| share.min.get(resource) > 0);
            share.min.overlaps(&class.need)
                && guaranteed.all(|(r, need)| share.staying(r) + more * need <= share.min.get(r))
        };
        is_within_min(class, ours, 1)
            && !is_within_min(other, theirs, other.listed.is_some().into())
    }

    /// A job that has just had its turn (R5) is safe for a while, though not from the owner of a `min`.
    pub(crate) fn is_safe_from(&self, grant: &Grant, claimant: &Class) -> bool {
        self.wake_at(grant.safe_until);
        self.now < grant.safe_until && !self.is_owed_before(claimant, &self.classes[grant.class])
    }

    /// Works out the guards and the commitments afresh, if the rules, the groups or the capacity have changed.
    pub(crate) fn settle_guards(&mut self) {
        if !std::mem::take(&mut self.tree.must_guard) {
            return;
        }
        self.tree.set_guards();
        if !self.tree.has_guards {
            return;
        }
        let claimed = self
            .claims
            .iter()
            .map(|claim| self.requests[&claim.request].class);
        let claimed = claimed.map(|class| (class, self.classes[class].terms.size.into()));
        for (class, tasks) in self
            .grants
            .values()
            .map(|grant| (grant.class, 1))
            .chain(claimed)
        {
            let class = &self.classes[class];
            if self.is_firm(class) {
                self.tree
                    .commit(class.user, &self.shapes[class.shape].resources, tasks);
            }
        }
    }
}

impl Share {
    fn commitment(&self, resource: Resource, below: u128) -> u128 {
        below.max(self.guard.get(resource).into())
    }
}

impl Tree {
    /// Leaves the commitments as they would be with no firm work.
    fn set_guards(&mut self) {
        for share in &mut self.shares {
            (share.guard, share.firm, share.committed) =
                (share.min.clone(), Vector::default(), Vector::default());
        }
        if self.policy.guard_shares {
            for (resource, amount) in self.capacity().clone().iter() {
                self.guard_busy_shares(ROOT, resource, amount);
            }
        }
        self.has_guards = self.shares.iter().any(|share| !share.guard.is_zero());
        for id in (1..self.shares.len()).rev() {
            for (resource, _) in self.shares[id].guard.clone().iter() {
                let share = &self.shares[id];
                let (commitment, parent) = (
                    share.commitment(resource, share.committed.get(resource)),
                    share.parent,
                );
                *self.shares[parent].committed.at(resource) += commitment;
            }
        }
    }

    /// Gives each subgroup, as its guard, the quota that it would have if all wanted everything.
    fn guard_busy_shares(&mut self, parent: ShareId, resource: Resource, amount: u64) {
        let mut groups = self.shares[parent].children.clone();
        groups.retain(|&id| self.shares[id].is_known);
        self.basin.vessels.clear();
        self.basin
            .vessels
            .extend(groups.iter().map(|&id| &self.shares[id]).map(|share| {
                Vessel::new(
                    share.stated_weight,
                    share.min.get(resource),
                    share.max_of(resource).unwrap_or(MAX_AMOUNT),
                )
            }));
        self.basin.fill(amount);
        for (id, Vessel { quota, .. }) in groups.into_iter().zip(self.basin.vessels.clone()) {
            // Whole units, so that a third of four GPUs does not guard a second one.
            let guard = self.shares[id].guard.at(resource);
            *guard = (quota - quota % 1000).max(*guard);
            self.guard_busy_shares(id, resource, quota);
        }
    }

    /// Adds firm tasks, or with a negative count takes them away. It does nothing if all is about to be redone.
    pub fn commit(&mut self, user: ShareId, resources: &Vector, tasks: i64) {
        if self.must_guard || !self.has_guards {
            return;
        }
        self.update_path(user, |share| share.firm.shift(resources, tasks));
        self.shares[ROOT].firm.shift(resources, tasks);
        for (resource, amount) in resources.iter() {
            let (mut id, mut change) = (
                self.shares[user].parent,
                i128::from(amount) * i128::from(tasks),
            );
            while change != 0 {
                let share = &mut self.shares[id];
                let before = share.committed.get(resource);
                let after = before.strict_add_signed(change);
                *share.committed.at(resource) = after;
                change = share.commitment(resource, after) as i128
                    - share.commitment(resource, before) as i128;
                if id == ROOT {
                    break;
                }
                id = share.parent;
            }
        }
    }

    /// Whether firm work already has some of what is guarded, as after a guarantee is added.
    pub fn is_overcommitted(&self, resources: &Vector) -> bool {
        resources
            .iter()
            .any(|(r, _)| self.shares[ROOT].committed.get(r) > self.capacity().get(r).into())
    }

    /// The resource, if any, of which firm work would take what is guarded for others and unused by them.
    pub fn breaks_guard(&self, user: ShareId, need: &Vector) -> Option<Resource> {
        let breaks = |&(resource, amount): &(Resource, u64)| {
            let mut more = u128::from(amount);
            self.path(self.shares[user].parent).chain([ROOT]).any(|id| {
                let share = &self.shares[id];
                let before = share.committed.get(resource);
                let room = if id == ROOT {
                    Some(share.quota.get(resource))
                } else {
                    share.max_of(resource)
                };
                let is_over = more > 0 && room.is_some_and(|room| before + more > room.into());
                // With no idle guard in the sum, this is only a lack of room.
                let idle_guards =
                    (before + more).saturating_sub(u128::from(share.firm.get(resource) + amount));
                more =
                    share.commitment(resource, before + more) - share.commitment(resource, before);
                is_over && idle_guards > 0
            })
        };
        self.has_guards
            .then(|| need.iter().find(breaks))
            .flatten()
            .map(|(resource, _)| resource)
    }
}

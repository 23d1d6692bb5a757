//! Demand goes up the tree and quotas come down it (R1). Only the parts that changed are divided again.

use std::collections::BTreeMap;
use std::mem::take;

use crate::fill::{Basin, Vessel};
use crate::tree::{Kind, ROOT, ShareId, Tree};
use crate::vector::{Catalog, Resource, Vector};
use crate::{Amounts, GroupStatus, MAX_AMOUNT, Rules, Scheduler, UserQuota};

/// The quotas for a capacity and each group's own demand, with no cluster behind them.
pub fn quotas(
    rules: &Rules,
    capacity: &Amounts,
    demands: &BTreeMap<String, Amounts>,
) -> Vec<GroupStatus> {
    let mut catalog = Catalog::default();
    let mut tree = Tree::new(rules, &mut catalog);
    tree.set_capacity(catalog.vector(capacity));
    for (group, demand) in demands {
        let own = tree.own(group);
        for (resource, amount) in catalog.vector(demand).iter() {
            tree.shift_demand(own, resource, amount.into());
        }
    }
    tree.settle_quotas(catalog.len());
    tree.statuses(&catalog)
}

impl Scheduler {
    /// For accounting. Scheduling has no need of them, as it serves whichever user holds least.
    pub fn user_quotas(&mut self) -> Vec<UserQuota> {
        self.settle();
        let mut demands = BTreeMap::<ShareId, BTreeMap<ShareId, Vector>>::new();
        for (_, class) in self.classes.iter() {
            let (user, shape) = (&self.tree.shares[class.user], &self.shapes[class.shape]);
            let demand = demands
                .entry(user.parent)
                .or_default()
                .entry(class.user)
                .or_insert_with(|| user.allocated.less(&user.claimed));
            for (resource, each) in shape.resources.iter() {
                let waiting = each.saturating_mul(class.counted.min(shape.slots));
                *demand.at(resource) = demand.get(resource).saturating_add(waiting).min(MAX_AMOUNT);
            }
        }
        let (mut all, mut basin) = (Vec::new(), Basin::default());
        for (own, mut users) in demands {
            for resource in (0..self.catalog.len()).map(|resource| resource as Resource) {
                basin.vessels = users
                    .values()
                    .map(|demand| Vessel::new(1, 0, demand.get(resource)))
                    .collect();
                basin.fill(self.tree.shares[own].quota.get(resource));
                users
                    .values_mut()
                    .zip(&basin.vessels)
                    .for_each(|(amounts, vessel)| *amounts.at(resource) = vessel.quota);
            }
            all.extend(users.into_iter().filter(|(_, quota)| !quota.is_zero()).map(
                |(user, quota)| UserQuota {
                    group: self.tree.group_name(own),
                    user: self.tree.shares[user].name.clone(),
                    quota: self.catalog.amounts(&quota),
                },
            ));
        }
        all
    }
}

impl Tree {
    pub fn set_capacity(&mut self, capacity: Vector) {
        self.shares[ROOT].quota = capacity;
        self.must_guard = true;
        self.mark_division(ROOT);
        self.mark_all_lines();
    }

    /// Changes the demand of a group's own jobs, and of its ancestors as far as their `max` lets it through.
    pub fn shift_demand(&mut self, mut id: ShareId, resource: Resource, mut change: i128) {
        while id != ROOT && change != 0 {
            let share = &mut self.shares[id];
            let before = share.capped_demand(resource);
            let demand = share.demand.at(resource);
            *demand = demand.strict_add_signed(change);
            let after = share.capped_demand(resource);
            change = i128::from(after) - i128::from(before);
            // A group that was short and stays short moves nobody's quota: the usual case on a busy cluster.
            let stays_short =
                before.min(after) > share.quota.get(resource).max(share.min.get(resource));
            let parent = share.parent;
            self.mark_demanding(id);
            if change != 0 && !stays_short {
                self.mark_division(parent);
            }
            id = parent;
        }
    }

    /// Sums every group's demand afresh, after the caps have changed.
    pub fn resum_demand(&mut self) {
        for id in (0..self.shares.len()).rev() {
            if self.shares[id].kind != Kind::Group {
                continue;
            }
            let mut sum = Vector::<u128>::default();
            for child in self.shares[id]
                .children
                .iter()
                .map(|&child| &self.shares[child])
            {
                child
                    .demand
                    .iter()
                    .for_each(|(r, _)| *sum.at(r) += u128::from(child.capped_demand(r)));
            }
            if id != ROOT {
                self.shares[id].demand = sum;
                self.mark_demanding(id);
            }
            self.mark_division(id);
        }
        self.mark_all_lines();
    }

    pub fn settle_quotas(&mut self, resources: usize) {
        // Parents first, so that a child is divided once.
        self.to_divide.sort_unstable_by(|a, b| b.cmp(a));
        while let Some(parent) = self.to_divide.pop() {
            self.shares[parent].must_divide = false;
            let mut children = take(&mut self.shares[parent].demanding);
            for resource in 0..resources {
                self.divide(parent, &children, resource);
            }
            children.retain(|&child| {
                let share = &mut self.shares[child];
                share.is_demanding = !share.demand.is_zero();
                share.is_demanding
            });
            self.shares[parent].demanding = children;
        }
    }

    fn divide(&mut self, parent: ShareId, children: &[ShareId], resource: Resource) {
        let shares = children.iter().map(|&child| &self.shares[child]);
        if shares
            .clone()
            .all(|share| share.demand.get(resource) == 0 && share.exact_quota.get(resource) == 0.0)
        {
            return;
        }
        self.basin.vessels.clear();
        self.basin.vessels.extend(shares.map(|share| {
            Vessel::new(
                share.weight,
                share.min.get(resource),
                share.capped_demand(resource),
            )
        }));
        self.basin.fill(self.shares[parent].quota.get(resource));
        for (index, &child) in children.iter().enumerate() {
            let (share, vessel) = (&mut self.shares[child], self.basin.vessels[index]);
            let moved =
                std::mem::replace(share.exact_quota.at(resource), vessel.exact) != vessel.exact;
            let changed = std::mem::replace(share.quota.at(resource), vessel.quota) != vessel.quota;
            if changed && share.kind == Kind::Group {
                self.mark_division(child);
            }
            if moved {
                self.mark_rank(child);
            }
        }
    }

    fn mark_demanding(&mut self, id: ShareId) {
        if !std::mem::replace(&mut self.shares[id].is_demanding, true) {
            let parent = self.shares[id].parent;
            self.shares[parent].demanding.push(id);
        }
    }

    pub fn mark_division(&mut self, id: ShareId) {
        if !std::mem::replace(&mut self.shares[id].must_divide, true) {
            self.to_divide.push(id);
        }
    }
}

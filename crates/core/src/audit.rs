//! Checks the books against the grants and requests that they were derived from.

use crate::tree::{Kind, ROOT, Share};
use crate::vector::Vector;
use crate::{NodeId, Scheduler};

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(format!($($message)+));
        }
    };
}

impl Scheduler {
    /// Names the first invariant that does not hold. It reads everything, so it is for tests.
    pub fn audit(&mut self) -> Result<(), String> {
        self.settle();
        self.audit_grants()?;
        self.audit_demand()?;
        self.audit_lines()?;
        self.tree
            .shares
            .iter()
            .filter(|share| share.kind == Kind::Group)
            .try_for_each(|s| self.audit_quotas(s))
    }

    fn audit_grants(&self) -> Result<(), String> {
        let mut used = vec![Vector::default(); self.nodes.list.len()];
        let mut held = vec![Vector::default(); self.tree.shares.len()];
        for grant in self.grants.values() {
            let class = &self.classes[self.requests[&grant.request].class];
            let resources = &self.shapes[class.shape].resources;
            used[grant.node as usize] += resources;
            self.tree.path(class.user).for_each(|share| held[share] += resources);
        }
        for ((id, node), used) in (0 as NodeId..).zip(&self.nodes.list).zip(&used) {
            ensure!(node.used.same(used), "node {id} records {:?} but its grants sum to {used:?}", node.used);
            ensure!(node.shrunk || used.fits_in(&self.nodes.kind(id).capacity), "node {id} is over-granted");
            let indexed: Vector =
                (0..self.catalog.len()).map(|r| (r, self.nodes.index.free_at(node.place, r))).collect();
            ensure!(indexed.same(&self.nodes.free(id)), "the index has {indexed:?} free on node {id}");
        }
        for (share, held) in self.tree.shares.iter().zip(&held) {
            ensure!(share.held.same(held), "{} records {:?} but holds {held:?}", share.name, share.held);
        }
        Ok(())
    }

    fn audit_demand(&self) -> Result<(), String> {
        let mut counts = vec![(0, 0); self.accounts.id_bound()];
        for request in self.requests.values() {
            let class = &self.classes[request.class];
            counts[class.account].0 += request.granted;
            counts[class.account].1 += if class.possible { request.want } else { 0 };
        }
        let mut demands = vec![Vector::<u128>::default(); self.tree.shares.len()];
        for (id, account) in self.accounts.iter() {
            ensure!(
                (account.held, account.waiting) == counts[id],
                "{account:?} should count {:?}",
                counts[id]
            );
            for (resource, amount) in self.shapes[account.shape].resources.iter() {
                *demands[account.own].at(resource) += u128::from(amount) * u128::from(account.counted);
            }
        }
        for (id, share) in self.tree.shares.iter().enumerate().skip(1).rev() {
            ensure!(share.demand.same(&demands[id]), "{} should demand {:?}", share.name, demands[id]);
            share
                .demand
                .iter()
                .for_each(|(r, _)| *demands[share.parent].at(r) += u128::from(share.capped_demand(r)));
        }
        Ok(())
    }

    fn audit_lines(&self) -> Result<(), String> {
        for (id, share) in self.tree.shares.iter().enumerate() {
            ensure!(share.line.is_sorted(), "the line of {} is out of order", share.name);
            let waits = !share.line.is_empty() || self.lanes.get(id).is_some_and(|lane| !lane.is_empty());
            let in_line = self.tree.shares[share.parent].line.iter().any(|&(_, child)| child == id);
            ensure!(
                id == ROOT || waits == in_line,
                "{} waits: {waits}, but is in line: {in_line}",
                share.name
            );
        }
        Ok(())
    }

    fn audit_quotas(&self, parent: &Share) -> Result<(), String> {
        let children = parent.children.iter().map(|&child| &self.tree.shares[child]);
        for resource in 0..self.catalog.len() {
            let floor = |child: &Share| child.min.get(resource).min(child.capped_demand(resource));
            let ceiling =
                |child: &Share| if child.weight == 0 { floor(child) } else { child.capped_demand(resource) };
            let sum = |of: &dyn Fn(&Share) -> u64| children.clone().map(|c| u128::from(of(c))).sum::<u128>();
            let (has, given) =
                (u128::from(parent.quota.get(resource)), sum(&|child| child.quota.get(resource)));
            ensure!(given == has.min(sum(&ceiling)), "{:?} has {has} and gives out {given}", parent.name);
            let floors_fit = sum(&floor) <= has;
            for child in children.clone() {
                let quota = child.quota.get(resource);
                ensure!(quota <= ceiling(child), "{} has a quota above its demand", child.name);
                ensure!(!floors_fit || quota >= floor(child), "{} has a quota below its minimum", child.name);
            }
        }
        Ok(())
    }
}

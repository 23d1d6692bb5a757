//! Checks the books against the grants and requests that they were derived from.

use crate::grants::Standing;
use crate::queue::Class;
use crate::shapes::ShapeSet;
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
        self.audit_reservations()?;
        self.audit_demand()?;
        self.audit_lines()?;
        self.tree
            .shares
            .iter()
            .filter(|share| share.kind == Kind::Group)
            .try_for_each(|s| self.audit_quotas(s))
    }

    fn audit_grants(&self) -> Result<(), String> {
        let mut nodes: Vec<[Vector; 3]> = vec![Default::default(); self.nodes.list.len()];
        let mut allocated = vec![Vector::default(); self.tree.shares.len()];
        let mut enter = |class: &Class, node: NodeId, book: usize| {
            let resources = &self.shapes[class.shape].resources;
            nodes[node as usize][book] += resources;
            self.tree
                .path(class.user)
                .filter(|_| book != 2)
                .for_each(|share| allocated[share] += resources);
        };
        for grant in self.grants.values() {
            enter(&self.classes[grant.class], grant.node, 0);
            if grant.standing == Standing::Stopping {
                enter(&self.classes[grant.class], grant.node, 2);
            }
        }
        for claim in &self.claims {
            let class = &self.classes[self.requests[&claim.request].class];
            claim
                .placement
                .iter()
                .for_each(|&(node, count)| (0..count).for_each(|_| enter(class, node, 1)));
        }
        for ((id, node), [used, claimed, stopping]) in
            (0 as NodeId..).zip(&self.nodes.list).zip(&nodes)
        {
            let agrees =
                node.used.same(used) && node.claimed.same(claimed) && node.stopping.same(stopping);
            ensure!(
                agrees,
                "node {id} records {node:?} but has {used:?}, {claimed:?} and {stopping:?}"
            );
            let capacity = &self.nodes.kind(id).capacity;
            ensure!(
                node.shrunk || used.fits_in(capacity),
                "node {id} is over-granted"
            );
            ensure!(
                node.shrunk || used.less(stopping).plus(claimed).fits_in(capacity),
                "node {id} is over-claimed"
            );
            let indexed = self.nodes.index.free_at(node.place);
            ensure!(
                indexed.same(&self.nodes.open(id)),
                "the index has {indexed:?} open on node {id}"
            );
        }
        for (share, allocated) in self.tree.shares.iter().zip(&allocated) {
            ensure!(
                share.allocated.same(allocated),
                "{} records {:?} but holds {allocated:?}",
                share.name,
                share.allocated
            );
        }
        Ok(())
    }

    fn audit_reservations(&self) -> Result<(), String> {
        let reservations = &self.reservations.by_class;
        for (id, node) in (0 as NodeId..).zip(&self.nodes.list) {
            let owner = reservations
                .iter()
                .find(|(_, it)| it.placement.iter().any(|&(own, _)| own == id));
            let recorded = node.reserved_for();
            ensure!(
                owner.map(|(&class, _)| class) == recorded,
                "node {id} is reserved for {recorded:?}"
            );
            ensure!(
                recorded.is_some() || node.borrowed.is_zero(),
                "node {id} lends room that is not reserved"
            );
        }
        let is_wanted =
            |&class: &usize| self.classes[class].listed.is_some() || self.is_restoring();
        ensure!(
            reservations.keys().all(is_wanted),
            "room is reserved for nothing"
        );
        Ok(())
    }

    fn audit_demand(&self) -> Result<(), String> {
        let mut counts = vec![(0, 0); self.demand.accounts.id_bound()];
        for request in self.requests.values() {
            let class = &self.classes[request.class];
            counts[class.account].0 += request.granted + request.claimed;
        }
        for (id, class) in self.classes.iter() {
            let want: u64 = class
                .requests
                .iter()
                .map(|it| self.requests[&it.request].unclaimed())
                .sum();
            ensure!(
                class.want == want,
                "class {id} records a want of {} and not {want}",
                class.want
            );
            counts[class.account].1 += if class.possible {
                want.min(class.allowance)
            } else {
                0
            };
        }
        let mut demands = vec![Vector::<u128>::default(); self.tree.shares.len()];
        for (id, account) in self.demand.accounts.iter() {
            ensure!(
                (account.allocated, account.waiting) == counts[id],
                "{account:?} should count {:?}",
                counts[id]
            );
            for (resource, amount) in self.shapes[account.shape].resources.iter() {
                *demands[account.own].at(resource) +=
                    u128::from(amount) * u128::from(account.counted);
            }
        }
        for (id, share) in self.tree.shares.iter().enumerate().skip(1).rev() {
            ensure!(
                share.demand.same(&demands[id]),
                "{} should demand {:?}",
                share.name,
                demands[id]
            );
            share.demand.iter().for_each(|(r, _)| {
                *demands[share.parent].at(r) += u128::from(share.capped_demand(r))
            });
        }
        Ok(())
    }

    fn audit_lines(&self) -> Result<(), String> {
        for class in self.ageing.by_due.iter().map(|&(_, id)| &self.classes[id]) {
            let mut path = self.tree.path(class.user).map(|id| &self.tree.shares[id]);
            ensure!(
                path.all(|share| share.waiting_shapes.covers(ShapeSet::of(class.shape))),
                "a pass could skip {class:?}"
            );
        }
        for (id, share) in self.tree.shares.iter().enumerate() {
            ensure!(
                share.line.is_sorted(),
                "the line of {} is out of order",
                share.name
            );
            let waits =
                !share.line.is_empty() || self.lanes.get(id).is_some_and(|lane| !lane.is_empty());
            let in_line = self.tree.shares[share.parent]
                .line
                .iter()
                .any(|&(_, child)| child == id);
            ensure!(
                id == ROOT || waits == in_line,
                "{} waits: {waits}, but is in line: {in_line}",
                share.name
            );
        }
        Ok(())
    }

    fn audit_quotas(&self, parent: &Share) -> Result<(), String> {
        let children = parent
            .children
            .iter()
            .map(|&child| &self.tree.shares[child]);
        for resource in 0..self.catalog.len() {
            let floor = |child: &Share| child.min.get(resource).min(child.capped_demand(resource));
            let ceiling = |child: &Share| {
                if child.weight == 0 {
                    floor(child)
                } else {
                    child.capped_demand(resource)
                }
            };
            let sum = |of: &dyn Fn(&Share) -> u64| {
                children.clone().map(|c| u128::from(of(c))).sum::<u128>()
            };
            let (has, given) = (
                u128::from(parent.quota.get(resource)),
                sum(&|child| child.quota.get(resource)),
            );
            ensure!(
                given == has.min(sum(&ceiling)),
                "{:?} has {has} and gives out {given}",
                parent.name
            );
            let floors_fit = sum(&floor) <= has;
            for child in children.clone() {
                let quota = child.quota.get(resource);
                ensure!(
                    quota <= ceiling(child),
                    "{} has a quota above its demand",
                    child.name
                );
                ensure!(
                    !floors_fit || quota >= floor(child),
                    "{} has a quota below its minimum",
                    child.name
                );
            }
        }
        Ok(())
    }
}

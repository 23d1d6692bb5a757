//! The scheduler's books as they would be after some tasks have gone and others have started. Reclaim, recall, renewal
//! and the rules for job managers all try their changes here, so nothing is stopped on a guess.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::grants::Standing;
use crate::order::Rank;
use crate::queue::{Class, ClassId};
use crate::tree::ShareId;
use crate::vector::Vector;
use crate::{GrantId, NodeId, Scheduler};

/// Tasks of a class come, or with a negative count go.
#[derive(Clone, Copy)]
struct Change {
    class: ClassId,
    node: Option<NodeId>,
    tasks: i64,
    /// Set if the task is one that really runs.
    grant: Option<GrantId>,
}

/// It records only what differs from its base, so making one costs nothing.
pub struct Snapshot<'a> {
    pub scheduler: &'a Scheduler,
    starts_empty: bool,
    /// What each share is allocated, and in how many tasks.
    shares: FxHashMap<ShareId, (Vector, u64)>,
    pub used: BTreeMap<NodeId, Vector>,
    removed: FxHashSet<GrantId>,
    changes: Vec<Change>,
}

impl<'a> Snapshot<'a> {
    /// The cluster as it will be once the victims that are stopping have gone, and their claimants have started.
    pub fn live(scheduler: &'a Scheduler) -> Self {
        let (shares, used, removed, changes) = Default::default();
        Self {
            scheduler,
            starts_empty: false,
            shares,
            used,
            removed,
            changes,
        }
    }

    /// The cluster with nothing running.
    pub fn empty(scheduler: &'a Scheduler) -> Self {
        Self {
            starts_empty: true,
            ..Self::live(scheduler)
        }
    }

    /// Starts tasks, or with a negative count ends them. With no node, only their groups are charged.
    pub fn add(&mut self, class: ClassId, node: Option<NodeId>, tasks: i64) {
        self.apply(Change {
            class,
            node,
            tasks,
            grant: None,
        });
    }

    /// Takes a grant out (-1), or puts it back (1).
    pub fn shift_grant(&mut self, id: GrantId, tasks: i64) {
        let grant = &self.scheduler.grants[&id];
        if grant.standing != Standing::Stopping {
            self.apply(Change {
                class: grant.class,
                node: Some(grant.node),
                tasks,
                grant: Some(id),
            });
        }
    }

    pub fn checkpoint(&self) -> usize {
        self.changes.len()
    }

    /// Undoes every change that was made after a checkpoint.
    pub fn undo(&mut self, checkpoint: usize) {
        for change in self.changes.split_off(checkpoint).into_iter().rev() {
            self.enter(Change {
                tasks: -change.tasks,
                ..change
            });
        }
    }

    fn apply(&mut self, change: Change) {
        self.enter(change);
        self.changes.push(change);
    }

    fn enter(
        &mut self,
        Change {
            class,
            node,
            tasks,
            grant,
        }: Change,
    ) {
        let resources = self.scheduler.resources_of(class);
        for share in self.scheduler.tree.path(self.scheduler.classes[class].user) {
            let (mut allocated, running) = self.share(share);
            allocated.shift(resources, tasks);
            self.shares
                .insert(share, (allocated, running.strict_add_signed(tasks)));
        }
        if let Some(node) = node {
            let mut used = self.used_on(node);
            used.shift(resources, tasks);
            self.used.insert(node, used);
        }
        if let Some(grant) = grant {
            _ = if tasks < 0 {
                self.removed.insert(grant)
            } else {
                self.removed.remove(&grant)
            };
        }
    }

    pub fn has_removed(&self, grant: GrantId) -> bool {
        self.removed.contains(&grant)
    }

    /// What a share is allocated, and in how many tasks.
    pub fn share(&self, id: ShareId) -> (Vector, u64) {
        let share = &self.scheduler.tree.shares[id];
        match self.shares.get(&id) {
            Some(changed) => changed.clone(),
            None if self.starts_empty => Default::default(),
            None => (share.allocated.less(&share.stopping), share.running),
        }
    }

    fn used_on(&self, node: NodeId) -> Vector {
        match self.used.get(&node) {
            Some(changed) => changed.clone(),
            None if self.starts_empty => Vector::default(),
            None => self.scheduler.nodes.list[node as usize].used_soon(),
        }
    }

    pub fn room(&self, node: NodeId) -> Vector {
        self.scheduler
            .nodes
            .kind(node)
            .capacity
            .less(&self.used_on(node))
    }

    /// A share's place in the fair order (R3), if it also asked for `asks` and had given up `without`.
    pub fn rank(&self, id: ShareId, asks: &Vector, without: &Vector) -> Rank {
        let tree = &self.scheduler.tree;
        let asks = tree.shares[id].asks.clone().plus(asks);
        tree.rank_with(
            self.scheduler.now,
            id,
            &self.share(id).0.less(without),
            &asks,
        )
    }

    /// The share whose task limit or `max` so many more starts of the class would pass, and what it has too much of.
    pub fn bound_passed(&self, class: &Class, starts: u64) -> Option<(ShareId, Vector)> {
        let tasks = |share| self.share(share).1 + starts * u64::from(class.terms.size);
        if let Some(share) = self.scheduler.over_task_limit(class.user, tasks) {
            return Some((share, class.need.clone()));
        }
        let after = |share, resource| match class.need.get(resource) {
            0 => 0,
            need => self.share(share).0.get(resource) + starts * need,
        };
        let (share, resource, max) = self.scheduler.over_max(class.user, after)?;
        Some((
            share,
            Vector::from_iter([(resource, after(share, resource) - max)]),
        ))
    }
}

//! The nodes, and placement on them. Nodes that are alike share a kind, so that questions about the whole
//! cluster cost as much as there are kinds.

use rustc_hash::FxHashMap;

use crate::room::{Memo, RoomIndex};
use crate::vector::{Catalog, Vector};
use crate::{Labels, NodeId};

#[derive(Debug)]
pub struct NodeKind {
    pub capacity: Vector,
    pub labels: Labels,
    pub known: u64,
    pub up: u64,
}

impl NodeKind {
    pub fn has(&self, labels: &Labels) -> bool {
        labels.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }
}

#[derive(Debug, Default)]
pub struct Node {
    pub kind: usize,
    pub up: bool,
    pub used: Vector,
    /// It has more in use than it now offers, having shrunk under its grants.
    pub shrunk: bool,
    pub place: usize,
}

#[derive(Debug, Default)]
pub struct Nodes {
    pub list: Vec<Node>,
    pub kinds: Vec<NodeKind>,
    pub index: RoomIndex,
    /// What all known nodes offer, up or not.
    pub known_capacity: Vector,
    kind_ids: FxHashMap<(Vector, Labels), usize>,
    by_place: Vec<NodeId>,
    /// Nodes have changed, and the index must be rebuilt before it is used.
    stale: bool,
}

impl Nodes {
    pub fn new() -> Self {
        Self { stale: true, ..Self::default() }
    }

    pub fn kind(&self, node: NodeId) -> &NodeKind {
        &self.kinds[self.list[node as usize].kind]
    }

    pub fn set(&mut self, id: NodeId, capacity: Vector, labels: Labels, up: bool) {
        if let Some(old) = self.list.get(id as usize) {
            let kind = &mut self.kinds[old.kind];
            kind.known -= 1;
            kind.up -= u64::from(old.up);
            self.known_capacity -= &kind.capacity;
        } else {
            assert_eq!(id as usize, self.list.len(), "node ids count up from 0");
            self.list.push(Node::default());
        }
        self.known_capacity += &capacity;
        let node = &mut self.list[id as usize];
        (node.up, node.shrunk) = (up, !node.used.fits_in(&capacity));
        node.kind = *self.kind_ids.entry((capacity, labels)).or_insert_with_key(|(capacity, labels)| {
            self.kinds.push(NodeKind { capacity: capacity.clone(), labels: labels.clone(), known: 0, up: 0 });
            self.kinds.len() - 1
        });
        self.kinds[node.kind].known += 1;
        self.kinds[node.kind].up += u64::from(up);
        self.stale = true;
    }

    /// Rebuilds the index if nodes have changed, and says whether they had.
    pub fn settle(&mut self, resources: usize) -> bool {
        if !std::mem::take(&mut self.stale) {
            return false;
        }
        // Plain nodes fill first, so that plain work does not take the CPUs that a GPU needs beside it.
        let rarities = |id| self.kind(id).capacity.iter().filter(|&(r, _)| r >= Catalog::ORDINARY).count();
        let mut order: Vec<NodeId> = (0..self.list.len() as NodeId).collect();
        order.sort_by_cached_key(|&id| rarities(id));
        self.index.reset(order.len(), resources);
        for (place, &id) in order.iter().enumerate() {
            self.list[id as usize].place = place;
            self.reindex(id, true);
        }
        self.by_place = order;
        true
    }

    pub fn live_capacity(&self) -> Vector {
        let mut total = Vector::default();
        for kind in &self.kinds {
            kind.capacity.iter().for_each(|(resource, amount)| *total.at(resource) += amount * kind.up);
        }
        total
    }

    /// How many of a shape the live nodes could hold at once, if they were empty.
    pub fn slots(&self, resources: &Vector, labels: &Labels) -> u64 {
        let usable = self.kinds.iter().filter(|kind| kind.has(labels));
        usable.map(|kind| resources.count_in(&kind.capacity) * kind.up).sum()
    }

    pub fn free(&self, id: NodeId) -> Vector {
        let node = &self.list[id as usize];
        if node.up { self.kinds[node.kind].capacity.less(&node.used) } else { Vector::default() }
    }

    pub fn find(&self, resources: &Vector, labels: &Labels, memo: &mut Memo) -> Option<NodeId> {
        let place = self.index.find(resources, memo, |place| self.kind(self.by_place[place]).has(labels))?;
        Some(self.by_place[place])
    }

    pub fn take(&mut self, id: NodeId, resources: &Vector) {
        self.list[id as usize].used += resources;
        self.reindex(id, false);
    }

    pub fn give_back(&mut self, id: NodeId, resources: &Vector) {
        self.list[id as usize].used -= resources;
        self.reindex(id, true);
    }

    fn reindex(&mut self, id: NodeId, gained: bool) {
        if !self.stale {
            self.index.set(self.list[id as usize].place, &self.free(id), gained);
        }
    }
}

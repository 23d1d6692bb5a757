//! The nodes, and placement on them. Nodes that are alike share a kind, so that questions about the whole
//! cluster cost as much as there are kinds.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::queue::ClassId;
use crate::room::{Memo, RoomIndex};
use crate::shapes::Site;
use crate::tree::ShareId;
use crate::vector::{Catalog, Vector};
use crate::{GrantId, Labels, NodeId, OWNER_LABEL, Time};

#[derive(Debug)]
pub struct NodeKind {
    pub capacity: Vector,
    pub labels: Labels,
    pub known: u64,
    pub up: u64,
}

impl NodeKind {
    fn is_at(&self, site: &Site) -> bool {
        site.undeclared.is_empty()
            && site
                .labels
                .iter()
                .all(|(key, value)| self.labels.get(key) == Some(value))
            && self
                .labels
                .get(OWNER_LABEL)
                .is_none_or(|owner| site.owner.as_ref() == Some(owner))
    }
}

/// A node's part in a reservation (R5).
#[derive(Debug)]
pub struct ReservedRoom {
    pub class: ClassId,
    pub need: Vector,
    /// What will be free beyond `need` when that class starts. Anyone may have it.
    pub spare: Vector,
    pub start: Option<Time>,
}

/// What every grant touches comes first, to share two lines of the cache.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Node {
    pub kind: usize,
    pub place: usize,
    pub up: bool,
    /// It has more in use than it now offers, having shrunk under its grants.
    pub shrunk: bool,
    pub used: Vector,
    /// Promised to claimants, out of what is free or stopping.
    pub claimed: Vector,
    pub reserved: Option<Box<ReservedRoom>>,
    /// The grants that have no time limit, and are neither stopping nor borrowing, in order.
    pub open_ended: SmallVec<[GrantId; 15]>,
    /// The parts of `used` that are sure to come free: victims that are stopping, work that borrows
    /// reserved room, and the rest by when its time limits end.
    pub stopping: Vector,
    pub borrowed: Vector,
    pub ending: BTreeMap<Time, Vector>,
    pub tiny_tasks: TinyTasks,
    /// A reservation lapsed here behind a long time limit. Until this, others wait only for tasks that end soon.
    pub far_from_free_until: Time,
}

impl Node {
    /// What will be in use once the victims have gone and the claimants have started.
    pub fn used_soon(&self) -> Vector {
        self.used.less(&self.stopping).plus(&self.claimed)
    }

    pub fn reserved_for(&self) -> Option<ClassId> {
        self.reserved.as_ref().map(|room| room.class)
    }
}

/// The tiny tasks on a node, by the share of their user.
#[derive(Debug, Default)]
pub struct TinyTasks {
    /// For each user.
    pub limit: Option<u64>,
    running: FxHashMap<ShareId, u64>,
}

impl TinyTasks {
    pub fn shift(&mut self, user: ShareId, change: i64) {
        let running = self.running.entry(user).or_default();
        *running = running.strict_add_signed(change);
        if *running == 0 {
            self.running.remove(&user);
        }
    }

    /// How many more the user may start.
    pub fn left_for(&self, user: ShareId) -> u64 {
        let running = self.running.get(&user).copied().unwrap_or(0);
        self.limit
            .map_or(u64::MAX, |limit| limit.saturating_sub(running))
    }
}

#[derive(Debug, Default)]
pub struct Nodes {
    pub list: Vec<Node>,
    pub kinds: Vec<NodeKind>,
    /// The room that is open to all, and the free room on reserved nodes.
    pub index: RoomIndex,
    pub reserved_index: RoomIndex,
    pub up: usize,
    /// What all known nodes offer, up or not.
    pub known_capacity: Vector,
    kind_ids: FxHashMap<(Vector, Labels), usize>,
    /// Those that no node has any more, so that nodes which keep changing do not make ever more.
    spare_kinds: Vec<usize>,
    by_place: Vec<NodeId>,
    /// Nodes have changed, and the index must be rebuilt before it is used.
    stale: bool,
}

impl Nodes {
    pub fn new() -> Self {
        Self {
            stale: true,
            ..Self::default()
        }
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
            self.up -= usize::from(old.up);
            if kind.known == 0 {
                self.kind_ids
                    .remove(&(kind.capacity.clone(), kind.labels.clone()));
                self.spare_kinds.push(old.kind);
            }
        } else {
            assert_eq!(id as usize, self.list.len(), "node ids count up from 0");
            self.list.push(Node::default());
        }
        self.known_capacity += &capacity;
        self.up += usize::from(up);
        let node = &mut self.list[id as usize];
        (node.up, node.shrunk) = (up, !node.used.fits_in(&capacity));
        node.kind =
            *self
                .kind_ids
                .entry((capacity, labels))
                .or_insert_with_key(|(capacity, labels)| {
                    let kind = NodeKind {
                        capacity: capacity.clone(),
                        labels: labels.clone(),
                        known: 0,
                        up: 0,
                    };
                    let id = self.spare_kinds.pop().unwrap_or(self.kinds.len());
                    self.kinds
                        .splice(id..(id + 1).min(self.kinds.len()), [kind]);
                    id
                });
        self.kinds[node.kind].known += 1;
        self.kinds[node.kind].up += u64::from(up);
        self.stale = true;
    }

    /// Rebuilds the index if nodes have changed, and says whether they had.
    pub fn settle(&mut self) -> bool {
        if !std::mem::take(&mut self.stale) {
            return false;
        }
        // Plain nodes fill first, so that plain work does not take the CPUs that a GPU needs beside it.
        let rarities = |id| {
            self.kind(id)
                .capacity
                .iter()
                .filter(|&(r, _)| r >= Catalog::ORDINARY)
                .count()
        };
        let mut order: Vec<NodeId> = (0..self.list.len() as NodeId).collect();
        order.sort_by_cached_key(|&id| rarities(id));
        self.index.reset(order.len());
        self.reserved_index.reset(order.len());
        for (place, &id) in order.iter().enumerate() {
            self.list[id as usize].place = place;
            self.reindex(id, true, true);
        }
        self.by_place = order;
        true
    }

    pub fn live_capacity(&self) -> Vector {
        let mut total = Vector::default();
        for kind in &self.kinds {
            kind.capacity
                .iter()
                .for_each(|(resource, amount)| *total.at(resource) += amount * kind.up);
        }
        total
    }

    /// How many of a shape the live nodes could hold at once, if they were empty.
    pub fn slots(&self, resources: &Vector, site: &Site, most_on_a_node: u64) -> u64 {
        self.kinds_at(site)
            .map(|(kind, _, up)| resources.count_in(&kind.capacity).min(most_on_a_node) * up)
            .sum()
    }

    /// The kinds of node at a site, each with how many are known there and how many are up.
    pub fn kinds_at<'a>(
        &'a self,
        site: &'a Site,
    ) -> impl Iterator<Item = (&'a NodeKind, u64, u64)> + Clone {
        let less_avoided = move |(id, kind): (usize, &'a NodeKind)| {
            let avoided = site.avoided.iter().map(|&node| &self.list[node as usize]);
            let avoided = avoided.filter(move |node| node.kind == id);
            let known = kind.known - avoided.clone().count() as u64;
            let up = kind.up - avoided.filter(|node| node.up).count() as u64;
            (kind, known, up)
        };
        let any = self
            .kinds
            .iter()
            .enumerate()
            .filter(|_| site.nodes.is_empty())
            .map(less_avoided);
        let named = site.nodes.difference(&site.avoided);
        let named = named.map(|&id| (self.kind(id), 1, u64::from(self.list[id as usize].up)));
        any.chain(named)
            .filter(|&(kind, known, _)| known > 0 && kind.is_at(site))
    }

    /// What could be granted now, reservations aside.
    pub fn free(&self, id: NodeId) -> Vector {
        let node = &self.list[id as usize];
        let unused = if node.up {
            self.kinds[node.kind].capacity.less(&node.used)
        } else {
            Vector::default()
        };
        if node.claimed.is_zero() {
            unused
        } else {
            unused.less(&node.claimed)
        }
    }

    /// What anyone could be granted now.
    pub fn open(&self, id: NodeId) -> Vector {
        match &self.list[id as usize].reserved {
            Some(reserved) => self.free(id).capped(&reserved.spare),
            None => self.free(id),
        }
    }

    pub fn suits(&self, id: NodeId, resources: &Vector, site: &Site) -> bool {
        let kind = self.kind(id);
        self.list[id as usize].up
            && resources.fits_in(&kind.capacity)
            && kind.is_at(site)
            && (site.nodes.is_empty() || site.nodes.contains(&id))
            && !site.avoided.contains(&id)
    }

    /// The first node in an index with the room, at the site, that `accepts` agrees to.
    pub fn find(
        &self,
        index: &RoomIndex,
        (resources, site): (&Vector, &Site),
        memo: &mut Memo,
        mut accepts: impl FnMut(NodeId) -> bool,
    ) -> Option<NodeId> {
        let mut allows =
            |id| self.kind(id).is_at(site) && !site.avoided.contains(&id) && accepts(id);
        if !site.nodes.is_empty() {
            let has_room =
                |id: NodeId| resources.fits_in(index.free_at(self.list[id as usize].place));
            return site
                .nodes
                .iter()
                .copied()
                .find(|&id| has_room(id) && allows(id));
        }
        index
            .find(resources, memo, |place| allows(self.by_place[place]))
            .map(|place| self.by_place[place])
    }

    /// Changes a node's books. `gains` must be set if that may leave more room.
    pub fn update(&mut self, id: NodeId, gains: bool, change: impl FnOnce(&mut Node)) {
        let node = &mut self.list[id as usize];
        let was_reserved = node.reserved.is_some();
        change(node);
        self.reindex(id, gains, was_reserved);
    }

    fn reindex(&mut self, id: NodeId, gained: bool, was_reserved: bool) {
        if self.stale {
            return;
        }
        let node = &self.list[id as usize];
        self.index.set(node.place, self.open(id), gained);
        if node.reserved.is_some() {
            self.reserved_index.set(node.place, self.free(id), true);
        } else if was_reserved {
            self.reserved_index
                .set(node.place, Vector::default(), false);
        }
    }
}

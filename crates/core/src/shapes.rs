//! Shapes: the distinct pairs of resources and sites that requests ask for.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::Hash;
use std::ops::{BitOrAssign, Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::nodes::Nodes;
use crate::queue::ClassId;
use crate::room::Memo;
use crate::vector::Vector;
use crate::{Amounts, Ask, Labels, NodeId, Time};

pub type ShapeId = usize;

/// A set of shapes in a fixed number of bits. Where there are more shapes than bits, several share one.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShapeSet(u128);

impl ShapeSet {
    const BITS: usize = u128::BITS as usize;

    pub fn of(id: ShapeId) -> Self {
        Self(1 << (id % Self::BITS))
    }

    /// The ids below `bound` that share a bit with this one.
    pub fn alike(id: ShapeId, bound: usize) -> impl Iterator<Item = ShapeId> {
        (id % Self::BITS..bound).step_by(Self::BITS)
    }

    pub fn covers(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }
}

impl BitOrAssign for ShapeSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// Where a request may run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub owner: Option<String>,
    pub labels: Labels,
    /// If there are none, any node will do.
    pub nodes: BTreeSet<NodeId>,
    pub avoided: BTreeSet<NodeId>,
    /// What it needs of resources that neither a node nor the rules have named. While there are any, no node will do.
    pub undeclared: Amounts,
}

impl Site {
    pub fn of(ask: &Ask) -> Self {
        Self {
            owner: ask.owner.clone(),
            labels: ask.labels.clone(),
            nodes: ask.nodes.iter().copied().collect(),
            avoided: BTreeSet::new(),
            undeclared: Amounts::new(),
        }
    }
}

#[derive(Debug)]
pub struct Shape {
    pub resources: Vector,
    pub site: Site,
    /// How many of it the live nodes could hold at once.
    pub slots: u64,
    /// How many classes of it are waiting, and how many of those are preemptible.
    pub waiting: u64,
    pub preemptible: u64,
    /// Those of them that have a time limit, shortest first.
    pub limited: BTreeSet<(Time, ClassId)>,
    pub memo: Cell<Memo>,
}

impl Shape {
    pub fn key(&self) -> (&Vector, &Site) {
        (&self.resources, &self.site)
    }

    /// The first node with open room for it.
    pub fn find_node(&self, nodes: &Nodes) -> Option<NodeId> {
        let mut memo = self.memo.get();
        let node = nodes.find(&nodes.index, self.key(), &mut memo, |_| true);
        self.memo.set(memo);
        node
    }
}

/// Values that are shared by key, and last as long as somebody uses them.
#[derive(Debug)]
pub struct Pool<K, V> {
    ids: FxHashMap<K, usize>,
    entries: Slab<(K, u64, V)>,
}

impl<K, V> Default for Pool<K, V> {
    fn default() -> Self {
        Self {
            ids: FxHashMap::default(),
            entries: Slab::new(),
        }
    }
}

impl<K: Clone + Eq + Hash, V> Pool<K, V> {
    pub fn acquire(&mut self, key: K, make: impl FnOnce(&K) -> V) -> usize {
        let id = *self
            .ids
            .entry(key)
            .or_insert_with_key(|key| self.entries.insert((key.clone(), 0, make(key))));
        self.entries[id].1 += 1;
        id
    }

    pub fn release(&mut self, id: usize) {
        self.entries[id].1 -= 1;
        if self.entries[id].1 == 0 {
            self.ids.remove(&self.entries.remove(id).0);
        }
    }

    pub fn id_of(&self, key: &K) -> usize {
        self.ids[key]
    }

    pub fn get(&self, id: usize) -> Option<&V> {
        self.entries.get(id).map(|entry| &entry.2)
    }

    pub fn get_mut(&mut self, id: usize) -> Option<&mut V> {
        self.entries.get_mut(id).map(|entry| &mut entry.2)
    }

    /// Every id in use is below this.
    pub fn id_bound(&self) -> usize {
        self.entries.capacity()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &V)> {
        self.entries.iter().map(|(id, entry)| (id, &entry.2))
    }

    pub fn ids(&self) -> Vec<usize> {
        self.iter().map(|(id, _)| id).collect()
    }
}

impl<K, V> Index<usize> for Pool<K, V> {
    type Output = V;

    fn index(&self, id: usize) -> &V {
        &self.entries[id].2
    }
}

impl<K, V> IndexMut<usize> for Pool<K, V> {
    fn index_mut(&mut self, id: usize) -> &mut V {
        &mut self.entries[id].2
    }
}

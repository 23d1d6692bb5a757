//! Values that are shared by key, and last for as long as they have users.

use std::hash::Hash;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

/// Each value has a small id, which is used again once the value has gone.
#[derive(Debug)]
pub struct Pool<K, V> {
    ids: FxHashMap<K, usize>,
    entries: Slab<Entry<K, V>>,
}

#[derive(Debug)]
struct Entry<K, V> {
    key: K,
    references: u64,
    value: V,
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
    /// Finds or makes the value for a key, and keeps it until the matching `release`.
    pub fn acquire(&mut self, key: K, make: impl FnOnce(&K) -> V) -> usize {
        let id = *self.ids.entry(key).or_insert_with_key(|key| {
            self.entries.insert(Entry {
                key: key.clone(),
                references: 0,
                value: make(key),
            })
        });
        self.entries[id].references += 1;
        id
    }

    pub fn release(&mut self, id: usize) {
        self.entries[id].references -= 1;
        if self.entries[id].references == 0 {
            let entry = self.entries.remove(id);
            self.ids.remove(&entry.key);
        }
    }

    pub fn id_of(&self, key: &K) -> usize {
        self.ids[key]
    }

    pub fn get(&self, id: usize) -> Option<&V> {
        self.entries.get(id).map(|entry| &entry.value)
    }

    pub fn get_mut(&mut self, id: usize) -> Option<&mut V> {
        self.entries.get_mut(id).map(|entry| &mut entry.value)
    }

    /// Every id in use is below this.
    pub fn id_bound(&self) -> usize {
        self.entries.capacity()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &V)> {
        self.entries.iter().map(|(id, entry)| (id, &entry.value))
    }

    pub fn ids(&self) -> Vec<usize> {
        self.iter().map(|(id, _)| id).collect()
    }
}

impl<K, V> Index<usize> for Pool<K, V> {
    type Output = V;

    fn index(&self, id: usize) -> &V {
        &self.entries[id].value
    }
}

impl<K, V> IndexMut<usize> for Pool<K, V> {
    fn index_mut(&mut self, id: usize) -> &mut V {
        &mut self.entries[id].value
    }
}

//! Deadlines, of which each thing has at most one.

use std::collections::BTreeSet;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use weir_protocol::units::Micros;

pub struct Alarms<K> {
    by_time: BTreeSet<(Micros, K)>,
    by_key: FxHashMap<K, Micros>,
}

impl<K> Default for Alarms<K> {
    fn default() -> Self {
        Self {
            by_time: BTreeSet::new(),
            by_key: FxHashMap::default(),
        }
    }
}

impl<K: Clone + Ord + Hash> Alarms<K> {
    /// Replaces any alarm that the key had.
    pub fn set(&mut self, key: K, at: Micros) {
        self.cancel(&key);
        self.by_key.insert(key.clone(), at);
        self.by_time.insert((at, key));
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, at)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn get(&self, key: &K) -> Option<Micros> {
        self.by_key.get(key).copied()
    }

    pub fn next(&self) -> Option<Micros> {
        self.by_time.first().map(|&(at, _)| at)
    }

    pub fn pop_due(&mut self, now: Micros) -> Option<K> {
        if self.next()? > now {
            return None;
        }
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}

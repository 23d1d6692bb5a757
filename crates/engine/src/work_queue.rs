//! A queue that has each item at most once.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::FxHashSet;

/// First in, first out, so an item that keeps coming back delays no other for long.
pub struct WorkQueue<T> {
    order: VecDeque<T>,
    members: FxHashSet<T>,
}

impl<T> Default for WorkQueue<T> {
    fn default() -> Self {
        Self {
            order: VecDeque::new(),
            members: FxHashSet::default(),
        }
    }
}

impl<T: Copy + Eq + Hash> WorkQueue<T> {
    pub fn push(&mut self, item: T) {
        if self.members.insert(item) {
            self.order.push_back(item);
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let item = self.order.pop_front()?;
        self.members.remove(&item);
        Some(item)
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

impl<T: Copy + Eq + Hash> Extend<T> for WorkQueue<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        for item in items {
            self.push(item);
        }
    }
}

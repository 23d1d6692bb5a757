//! An index of free room: a binary tree over the nodes, in which each branch knows the most that any one
//! node below it has free, and when one of them last gained room.

use crate::vector::Vector;

/// What earlier searches for one shape found, so that the next skips nodes that have gained no room since.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memo {
    none_at: u64,
    first: usize,
    first_at: u64,
}

#[derive(Debug, Default)]
pub struct RoomIndex {
    leaves: usize,
    resources: usize,
    most_free: Vec<u64>,
    gained_at: Vec<u64>,
    clock: u64,
}

impl RoomIndex {
    /// Empties the index, for this many nodes and resources.
    pub fn reset(&mut self, nodes: usize, resources: usize) {
        (self.leaves, self.resources) = (nodes.next_power_of_two(), resources);
        self.most_free = vec![0; 2 * self.leaves * resources];
        self.gained_at = vec![0; 2 * self.leaves];
    }

    pub fn most_free(&self, resource: usize) -> u64 {
        self.free(1, resource)
    }

    pub fn free_at(&self, place: usize, resource: usize) -> u64 {
        self.free(self.leaves + place, resource)
    }

    fn free(&self, branch: usize, resource: usize) -> u64 {
        if resource < self.resources { self.most_free[branch * self.resources + resource] } else { 0 }
    }

    pub fn set(&mut self, place: usize, free: &Vector, gained: bool) {
        let (mut branch, width) = (self.leaves + place, self.resources);
        for resource in 0..width {
            self.most_free[branch * width + resource] = free.get(resource);
        }
        if gained {
            self.clock += 1;
            self.gained_at[branch] = self.clock;
        }
        while branch > 1 {
            branch /= 2;
            let mut changed = gained;
            for resource in 0..width {
                let most = self.free(2 * branch, resource).max(self.free(2 * branch + 1, resource));
                changed |= std::mem::replace(&mut self.most_free[branch * width + resource], most) != most;
            }
            if !changed {
                break;
            }
            if gained {
                self.gained_at[branch] = self.clock;
            }
        }
    }

    /// The first place with room for `need` that `allows` accepts.
    pub fn find(
        &self,
        need: &Vector,
        memo: &mut Memo,
        mut allows: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        let found = self.search(1, self.leaves, need, memo, &mut allows);
        match found {
            Some(place) => (memo.first, memo.first_at) = (place, self.clock),
            None => memo.none_at = self.clock,
        }
        found
    }

    fn search(
        &self,
        branch: usize,
        span: usize,
        need: &Vector,
        memo: &Memo,
        allows: &mut impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        let start = branch * span - self.leaves;
        let tried_at =
            if start + span <= memo.first { memo.first_at.max(memo.none_at) } else { memo.none_at };
        if self.gained_at[branch] <= tried_at || need.iter().any(|(r, amount)| amount > self.free(branch, r))
        {
            return None;
        }
        if span == 1 {
            return allows(start).then_some(start);
        }
        self.search(2 * branch, span / 2, need, memo, allows)
            .or_else(|| self.search(2 * branch + 1, span / 2, need, memo, allows))
    }
}

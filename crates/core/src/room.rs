//! An index of free room: a binary tree over the nodes, in which each branch knows the most that
//! any one node below it has free, and when one of them last gained room.

use crate::vector::Vector;

/// What earlier searches for one shape found, so that the next skips nodes that have gained no room
/// since. The times are those of the index's own clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memo {
    /// When a search last found no node at all.
    none_at: u64,
    /// The leaf that a search last found, and when. No leaf before it would do then.
    first: usize,
    first_at: u64,
}

#[derive(Clone, Debug, Default)]
struct Branch {
    most_free: Vector,
    gained_at: u64,
}

#[derive(Debug, Default)]
pub struct RoomIndex {
    /// The root is at 1, and the children of the branch at `i` are at `2i` and `2i + 1`.
    branches: Vec<Branch>,
    /// Counts the times that a node has gained room.
    clock: u64,
}

impl RoomIndex {
    /// Empties the index, for this many nodes.
    pub fn reset(&mut self, nodes: usize) {
        self.branches.clear();
        self.branches
            .resize(2 * nodes.next_power_of_two(), Branch::default());
    }

    fn leaves(&self) -> usize {
        self.branches.len() / 2
    }

    pub fn most_free(&self) -> &Vector {
        &self.branches[1].most_free
    }

    pub fn free_at(&self, leaf: usize) -> &Vector {
        &self.branches[self.leaves() + leaf].most_free
    }

    /// Records what is free at a leaf. `gained` must be set if that may be more than before.
    pub fn set(&mut self, leaf: usize, free: Vector, gained: bool) {
        let mut at = self.leaves() + leaf;
        let mut most = free;
        while at > 0 && self.branches[at].most_free != most {
            let sibling = &self.branches[at ^ 1];
            let most_above = most.raised_to(&sibling.most_free);
            self.branches[at].most_free = most;
            most = most_above;
            at /= 2;
        }
        if gained {
            self.clock += 1;
            let mut at = self.leaves() + leaf;
            while at > 0 {
                self.branches[at].gained_at = self.clock;
                at /= 2;
            }
        }
    }

    /// The first leaf with room for `need` that `allows` accepts.
    pub fn find(
        &self,
        need: &Vector,
        memo: &mut Memo,
        mut allows: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        let leaves = self.leaves();
        // With no gain since the last search, this one goes on from where that stopped.
        let goes_on = memo.first_at == self.clock && memo.none_at < self.clock;
        let (mut at, mut height) = if goes_on {
            (leaves + memo.first, 0)
        } else {
            (1, leaves.trailing_zeros())
        };
        loop {
            let branch = &self.branches[at];
            // The first leaf past this branch.
            let end = ((at + 1) << height) - leaves;
            let tried_at = if end <= memo.first {
                memo.first_at.max(memo.none_at)
            } else {
                memo.none_at
            };
            if branch.gained_at > tried_at && need.fits_in(&branch.most_free) {
                if height > 0 {
                    at *= 2;
                    height -= 1;
                    continue;
                }
                let leaf = at - leaves;
                if allows(leaf) {
                    memo.first = leaf;
                    memo.first_at = self.clock;
                    return Some(leaf);
                }
            }
            if end == leaves {
                memo.none_at = self.clock;
                return None;
            }
            // Climb while this is a right child, and then step to the right.
            let climb = at.trailing_ones();
            at = (at >> climb) + 1;
            height += climb;
        }
    }
}

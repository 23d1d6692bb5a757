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

#[derive(Clone, Debug, Default)]
struct Branch {
    most_free: Vector,
    gained_at: u64,
}

#[derive(Debug, Default)]
pub struct RoomIndex {
    /// The root is at 1, and the children of each at twice its place and the next.
    branches: Vec<Branch>,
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

    pub fn free_at(&self, place: usize) -> &Vector {
        &self.branches[self.leaves() + place].most_free
    }

    pub fn set(&mut self, place: usize, free: Vector, gained: bool) {
        let (mut at, mut most) = (self.leaves() + place, free);
        self.clock += u64::from(gained);
        while at > 0 && self.branches[at].most_free != most {
            let above = most.raised_to(&self.branches[at ^ 1].most_free);
            self.branches[at].most_free = std::mem::replace(&mut most, above);
            at /= 2;
        }
        at = self.leaves() + place;
        while gained && at > 0 {
            self.branches[at].gained_at = self.clock;
            at /= 2;
        }
    }

    /// The first place with room for `need` that `allows` accepts.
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
            let (branch, end) = (&self.branches[at], ((at + 1) << height) - leaves);
            let tried_at = if end <= memo.first {
                memo.first_at.max(memo.none_at)
            } else {
                memo.none_at
            };
            if branch.gained_at > tried_at && need.fits_in(&branch.most_free) {
                if height > 0 {
                    (at, height) = (2 * at, height - 1);
                    continue;
                } else if allows(at - leaves) {
                    (memo.first, memo.first_at) = (at - leaves, self.clock);
                    return Some(at - leaves);
                }
            }
            if end == leaves {
                memo.none_at = self.clock;
                return None;
            }
            let climb = at.trailing_ones();
            (at, height) = ((at >> climb) + 1, height + climb);
        }
    }
}

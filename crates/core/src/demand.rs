//! Demand is what could run (R2). It is counted for each group and shape.

use std::collections::BTreeSet;

use crate::Scheduler;
use crate::queue::ClassId;
use crate::shapes::{Pool, ShapeId};
use crate::tree::{Kind, ShareId};

pub type AccountId = usize;

/// One group's tasks of one shape.
#[derive(Debug)]
pub struct Account {
    pub own: ShareId,
    pub shape: ShapeId,
    pub allocated: u64,
    pub waiting: u64,
    /// How many are in the group's demand.
    pub counted: u64,
    touched: bool,
}

#[derive(Debug, Default)]
pub struct Demand {
    pub accounts: Pool<(ShareId, ShapeId), Account>,
    /// What has changed since demand was last settled: accounts, and the shares that have task limits.
    touched_accounts: Vec<AccountId>,
    pub touched_limits: BTreeSet<ShareId>,
}

impl Account {
    pub fn new(own: ShareId, shape: ShapeId) -> Self {
        Self {
            own,
            shape,
            allocated: 0,
            waiting: 0,
            counted: 0,
            touched: false,
        }
    }
}

impl Scheduler {
    /// Changes an account. The demand follows at the next settling, by when most changes have cancelled out.
    pub(crate) fn touch_account(&mut self, id: AccountId, change: impl FnOnce(&mut Account)) {
        let account = &mut self.demand.accounts[id];
        change(account);
        if !std::mem::replace(&mut account.touched, true) {
            self.demand.touched_accounts.push(id);
        }
    }

    /// Notes that what a user runs or waits for has changed, which may change what a task limit leaves.
    pub(crate) fn touch_limits(&mut self, user: ShareId) {
        if !self.tree.has_task_limits {
            return;
        }
        let outermost = self
            .tree
            .path(user)
            .filter(|&id| self.tree.shares[id].max_running.is_some())
            .last();
        self.demand.touched_limits.extend(outermost);
    }

    /// Counts as demand only as many waiting tasks as the task limits would let start, and returns how many.
    /// Each subgroup is offered all that is left, since any one of them could take it.
    fn allot(&mut self, id: ShareId, mut left: u64) -> u64 {
        let share = &self.tree.shares[id];
        left = left.min(
            share
                .max_running
                .map_or(u64::MAX, |limit| limit.saturating_sub(share.running)),
        );
        let (before, is_group) = (left, share.kind == Kind::Group);
        for child in share.children.clone() {
            let taken = self.allot(child, left);
            left -= if is_group { 0 } else { taken };
        }
        for class in self
            .lanes
            .get(id)
            .into_iter()
            .flatten()
            .map(|&(_, class, _)| class)
            .collect::<Vec<_>>()
        {
            let class_size = u64::from(self.classes[class].terms.size);
            self.classes[class].allowance = left - left % class_size;
            left -= self.count_waiting(class);
        }
        before - left
    }

    /// Tells the class's account how many of its waiting tasks are demand, and returns that.
    pub(crate) fn count_waiting(&mut self, id: ClassId) -> u64 {
        let class = &mut self.classes[id];
        let count = if class.possible {
            class.want.min(class.allowance)
        } else {
            0
        };
        let (before, account) = (std::mem::replace(&mut class.counted, count), class.account);
        if count != before {
            self.touch_account(account, |account| {
                account.waiting = account.waiting - before + count
            });
        }
        count
    }

    pub(crate) fn settle_demand(&mut self) {
        while let Some(id) = self.demand.touched_limits.pop_first() {
            self.allot(id, u64::MAX);
        }
        while let Some(id) = self.demand.touched_accounts.pop() {
            if let Some(account) = self.demand.accounts.get_mut(id) {
                account.touched = false;
                self.recount(id);
            }
        }
    }

    pub(crate) fn recount(&mut self, id: AccountId) {
        let account = &mut self.demand.accounts[id];
        let shape = &self.shapes[account.shape];
        let count = (account.allocated + account.waiting)
            .min(shape.slots)
            .max(account.allocated);
        let change = i128::from(count) - i128::from(std::mem::replace(&mut account.counted, count));
        for (resource, amount) in shape.resources.iter() {
            self.tree
                .shift_demand(account.own, resource, change * i128::from(amount));
        }
    }
}

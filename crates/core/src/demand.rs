//! Demand is what could run (R2). It is counted for each group and shape.

use crate::Scheduler;
use crate::shapes::ShapeId;
use crate::tree::ShareId;

pub type AccountId = usize;

/// One group's tasks of one shape.
#[derive(Debug)]
pub struct Account {
    pub own: ShareId,
    pub shape: ShapeId,
    pub held: u64,
    pub waiting: u64,
    /// How many are in the group's demand.
    pub counted: u64,
    touched: bool,
}

impl Account {
    pub fn new(own: ShareId, shape: ShapeId) -> Self {
        Self { own, shape, held: 0, waiting: 0, counted: 0, touched: false }
    }
}

impl Scheduler {
    /// Changes an account. The demand follows at the next settling, by when most changes have cancelled out.
    pub(crate) fn touch_account(&mut self, id: AccountId, change: impl FnOnce(&mut Account)) {
        let account = &mut self.accounts[id];
        change(account);
        if !std::mem::replace(&mut account.touched, true) {
            self.touched_accounts.push(id);
        }
    }

    pub(crate) fn settle_demand(&mut self) {
        while let Some(id) = self.touched_accounts.pop() {
            if let Some(account) = self.accounts.get_mut(id) {
                account.touched = false;
                self.recount(id);
            }
        }
    }

    pub(crate) fn recount(&mut self, id: AccountId) {
        let account = &mut self.accounts[id];
        let shape = &self.shapes[account.shape];
        let count = (account.held + account.waiting).min(shape.slots).max(account.held);
        let change = i128::from(count) - i128::from(std::mem::replace(&mut account.counted, count));
        for (resource, amount) in shape.resources.iter() {
            self.tree.shift_demand(account.own, resource, change * i128::from(amount));
        }
    }
}

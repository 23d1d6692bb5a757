//! Tells which jobs are in share: those to which fair sharing makes a promise, whatever the policy.

use rustc_hash::FxHashMap;
use weir_core::{Amounts, Ask};

/// What each group's unfinished jobs ask for.
#[derive(Default)]
pub struct Unfinished<'a> {
    groups: FxHashMap<&'a str, Work<'a>>,
}

#[derive(Default)]
struct Work<'a> {
    jobs: u64,
    amounts: FxHashMap<&'a str, u128>,
}

impl<'a> Unfinished<'a> {
    /// Adds a job, and says whether it is in share: whether its group's unfinished work, with the
    /// job, fits an equal split of the capacity between the groups that have any.
    pub fn add(&mut self, ask: &'a Ask, tasks: u32, capacity: &Amounts) -> bool {
        self.groups.entry(&ask.group).or_default().jobs += 1;
        let groups = self.groups.len() as u128;
        let work = self
            .groups
            .get_mut(ask.group.as_str())
            .expect("the group has just been entered");
        let mut fits = true;
        for (name, &each) in &ask.resources {
            let amount = work.amounts.entry(name).or_default();
            *amount += u128::from(each) * u128::from(tasks);
            let capacity = capacity.get(name).copied().unwrap_or(0);
            if amount.saturating_mul(groups) > capacity.into() {
                fits = false;
            }
        }
        fits
    }

    pub fn remove(&mut self, ask: &'a Ask, tasks: u32) {
        let work = self
            .groups
            .get_mut(ask.group.as_str())
            .expect("the job was added");
        for (name, &each) in &ask.resources {
            *work.amounts.entry(name).or_default() -= u128::from(each) * u128::from(tasks);
        }
        work.jobs -= 1;
        if work.jobs == 0 {
            self.groups.remove(ask.group.as_str());
        }
    }
}

//! Counts the pods of each gang, and keeps track of which gangs' sizes must be looked up.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use weir_manager::pods::{Change, Gang, Uid};

use crate::gangs::{GangRef, Size};
use crate::pod_groups::PodGroup;

struct TrackedGang {
    reference: GangRef,
    /// `None` until the PodGroup has been looked up, and `Some(None)` if nothing gives a size.
    size: Option<Option<u32>>,
    pods: u32,
    succeeded: u32,
    is_being_looked_up: bool,
}

/// The gangs that pods refer to.
#[derive(Default)]
pub struct GangTracker {
    gangs: FxHashMap<Uid, TrackedGang>,
    changed: BTreeSet<Uid>,
    to_look_up: BTreeSet<Uid>,
    lookups_under_way: usize,
}

impl GangTracker {
    pub fn add_pod(&mut self, reference: &GangRef, has_succeeded: bool) {
        let new = || TrackedGang {
            reference: reference.clone(),
            size: None,
            pods: 0,
            succeeded: 0,
            is_being_looked_up: false,
        };
        let gang = self.gangs.entry(reference.key.clone()).or_insert_with(new);
        gang.pods += 1;
        gang.succeeded += u32::from(has_succeeded);
        match reference.size {
            Size::Stated(size) => gang.size = Some(size.or(gang.size.flatten())),
            Size::In(_) if gang.size.is_none() => {
                self.to_look_up.insert(reference.key.clone());
            }
            Size::In(_) => {}
        }
        self.changed.insert(reference.key.clone());
    }

    pub fn remove_pod(&mut self, reference: &GangRef, has_succeeded: bool) {
        let gang = self
            .gangs
            .get_mut(&reference.key)
            .expect("the pod was added");
        gang.pods -= 1;
        gang.succeeded -= u32::from(has_succeeded);
        self.changed.insert(reference.key.clone());
    }

    /// A gang that waits may be waiting on a size that has changed since.
    pub fn look_up_again(&mut self, key: &Uid) {
        if let Some(gang) = self.gangs.get(key)
            && gang.size != Some(Some(1))
        {
            self.to_look_up.insert(key.clone());
        }
    }

    pub fn take_lookups(&mut self) -> Vec<(Uid, PodGroup)> {
        let mut lookups = Vec::new();
        for key in std::mem::take(&mut self.to_look_up) {
            if let Some(gang) = self.gangs.get_mut(&key)
                && !gang.is_being_looked_up
                && let Size::In(group) = &gang.reference.size
            {
                gang.is_being_looked_up = true;
                lookups.push((key, group.clone()));
            }
        }
        self.lookups_under_way += lookups.len();
        lookups
    }

    pub fn has_lookups_under_way(&self) -> bool {
        self.lookups_under_way > 0
    }

    pub fn finish_lookup(&mut self, key: Uid, size: Option<u32>) {
        self.lookups_under_way -= 1;
        if let Some(gang) = self.gangs.get_mut(&key) {
            gang.is_being_looked_up = false;
            gang.size = Some(size.or(gang.size.flatten()));
            self.changed.insert(key);
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        for key in std::mem::take(&mut self.changed) {
            let gang = &self.gangs[&key];
            if gang.pods == 0 {
                self.gangs.remove(&key);
                changes.push(Change::Owner(key, None));
            } else if let Some(size) = gang.size {
                let is_gang = size.is_none_or(|size| size > 1);
                let name = gang.reference.name.clone();
                let gang = is_gang.then_some(Gang {
                    name,
                    size,
                    succeeded: gang.succeeded,
                });
                changes.push(Change::Owner(key, Some(gang)));
            }
        }
        changes
    }
}

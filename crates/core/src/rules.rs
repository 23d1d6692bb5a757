//! The administrator's rules: the policy, and each group's weight and bounds.

use std::collections::BTreeMap;

use crate::{Amounts, HOUR, MAX_AMOUNT, SECOND, Time};

/// Weights are counted in millionths.
pub const UNIT_WEIGHT: u64 = 1_000_000;

/// The parts of R5 that are there only to shorten waits. A benchmark leaves one out to show what it is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    EarlyReservations,
    Prediction,
    ShortestFirst,
    LeadTime,
    Convoys,
    Moving,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub half_life: Time,
    pub reclaim_after: Time,
    pub loan: Time,
    pub turn_after: Time,
    /// Guards the share that each group has when all are busy, as a `min` is guarded.
    pub guard_shares: bool,
    pub use_scales_weight: bool,
    pub max_running_per_user: Option<u64>,
    pub without: Option<Rule>,
}

impl Policy {
    pub(crate) fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            half_life: 24 * HOUR,
            reclaim_after: 30 * SECOND,
            loan: 4 * HOUR,
            turn_after: 24 * HOUR,
            guard_shares: false,
            use_scales_weight: false,
            max_running_per_user: None,
            without: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupRules {
    pub weight: u64,
    pub min: Amounts,
    pub max: Amounts,
    /// Running tasks, with those of the groups below it.
    pub max_running: Option<u64>,
    /// For each user in this group, and in each below it that sets no other.
    pub max_running_per_user: Option<u64>,
}

impl Default for GroupRules {
    fn default() -> Self {
        Self {
            weight: UNIT_WEIGHT,
            min: Amounts::new(),
            max: Amounts::new(),
            max_running: None,
            max_running_per_user: None,
        }
    }
}

/// Rules that are known to agree with each other.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub policy: Policy,
    groups: BTreeMap<String, GroupRules>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RulesFault {
    MinAboveMax {
        group: String,
        resource: String,
        min: u64,
        max: u64,
    },
    MinBelowChildren {
        group: String,
        resource: String,
        min: u64,
        children: u64,
    },
}

pub fn parent_name(group: &str) -> Option<&str> {
    group.rsplit_once('/').map(|(parent, _)| parent)
}

impl Rules {
    /// Adds the parents that `groups` only imply, and gives each parent its children's minimums (R1).
    pub fn new(
        policy: Policy,
        mut groups: BTreeMap<String, GroupRules>,
    ) -> Result<Self, RulesFault> {
        let mut checked = BTreeMap::new();
        let mut children_min = BTreeMap::<String, Amounts>::new();
        // A name sorts after its parent's, so from the end every child comes before its parent.
        while let Some((group, mut rules)) = groups.pop_last() {
            for (resource, children) in children_min.remove(&group).unwrap_or_default() {
                let min = *rules.min.entry(resource.clone()).or_insert(children);
                if min < children {
                    return Err(RulesFault::MinBelowChildren {
                        group,
                        resource,
                        min,
                        children,
                    });
                }
            }
            for (resource, &min) in &rules.min {
                if let Some(&max) = rules.max.get(resource).filter(|&&max| max < min) {
                    return Err(RulesFault::MinAboveMax {
                        group,
                        resource: resource.clone(),
                        min,
                        max,
                    });
                }
            }
            if let Some(parent) = parent_name(&group) {
                groups.entry(parent.to_owned()).or_default();
                let sums = children_min.entry(parent.to_owned()).or_default();
                for (resource, min) in &rules.min {
                    let sum = sums.entry(resource.clone()).or_default();
                    *sum = (*sum + min).min(MAX_AMOUNT);
                }
            }
            checked.insert(group, rules);
        }
        Ok(Self {
            policy,
            groups: checked,
        })
    }

    pub fn groups(&self) -> &BTreeMap<String, GroupRules> {
        &self.groups
    }
}

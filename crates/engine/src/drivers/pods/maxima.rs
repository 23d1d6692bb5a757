//! Keeping to each group's `max` with pods that are past the gate and have no grant.
//!
//! A gate cannot be put back, so Kubernetes may place such a pod at any time. The pod holds no
//! room, which other groups may use. But the scheduler is given a `max` that is lower by what the
//! pod asks for, so that its group is still within the real one when the pod starts.

use std::collections::BTreeMap;
use weir_core::lineage;

use weir_core::{Amounts, GroupRules, GroupStatus, Rules, parent_name};
use weir_protocol::{JobId, Reason, ReasonCode, Resources};

use super::{PodDriver, TrackedPod, Uid};
use crate::engine::Engine;

#[derive(Default)]
pub struct Unplaced {
    /// With the group of each, and what it asks for.
    pods: BTreeMap<Uid, (String, Resources)>,
    is_outdated: bool,
    /// What the scheduler has in place of the configuration's rules, if they differ.
    lowered_rules: Option<Rules>,
}

impl Unplaced {
    /// The scheduler has just been given the configuration's own rules.
    pub fn forget_rules(&mut self) {
        self.lowered_rules = None;
        self.is_outdated = true;
    }
}

/// The group and the resource whose `max` would be passed if `more` were added to what `statuses`
/// says that each holds.
pub fn group_over_max(
    rules: &Rules,
    group: &str,
    more: &Resources,
    statuses: &[GroupStatus],
) -> Option<(String, String)> {
    for name in lineage(group) {
        for (resource, &max) in rules
            .groups()
            .get(name)
            .into_iter()
            .flat_map(|own| &own.max)
        {
            let status = statuses.iter().find(|status| status.name == name);
            let held = status
                .and_then(|status| status.allocated.get(resource))
                .copied()
                .unwrap_or(0);
            if more.get(resource) > max.saturating_sub(held) {
                return Some((name.into(), resource.clone()));
            }
        }
    }
    None
}

/// Lowers minimums until none is above its group's `max`, and no group's children have more than it
/// has.
fn fit_minimums(groups: &mut BTreeMap<String, GroupRules>) {
    let mut left_for_children = BTreeMap::<String, Amounts>::new();
    // A parent's name sorts before its children's.
    for (name, group) in groups {
        for (resource, min) in &mut group.min {
            *min = group.max.get(resource).map_or(*min, |&max| max.min(*min));
            let parent = parent_name(name).and_then(|parent| left_for_children.get_mut(parent));
            if let Some(left) = parent.and_then(|parent| parent.get_mut(resource)) {
                *min = (*min).min(*left);
                *left -= *min;
            }
        }
        left_for_children.insert(name.clone(), group.min.clone());
    }
}

fn lower_maxima<'a>(
    rules: &Rules,
    unplaced: impl Iterator<Item = &'a (String, Resources)>,
) -> Rules {
    let mut groups = rules.groups().clone();
    for (group, resources) in unplaced {
        for name in lineage(group) {
            let Some(own) = groups.get_mut(name) else {
                continue;
            };
            for (resource, max) in &mut own.max {
                *max = max.saturating_sub(resources.get(resource));
            }
            own.max_running = own.max_running.map(|limit| limit.saturating_sub(1));
        }
    }
    fit_minimums(&mut groups);
    Rules::new(rules.policy.clone(), groups).expect("the minimums have been made to fit")
}

impl PodDriver {
    /// Call this whenever a pod may have passed the gate, gained or lost its grant, or gone.
    pub(super) fn note_if_unplaced(&mut self, uid: &Uid, engine: &Engine) {
        let is_unplaced = |tracked: &&TrackedPod| {
            !tracked.is_gated() && tracked.grant.is_none() && !tracked.is_bound()
        };
        let id = self
            .pods
            .get(uid)
            .filter(is_unplaced)
            .and_then(|tracked| tracked.job);
        let job = id.map(|id| engine.jobs[id].pods());
        let new = job.map(|job| (job.group.clone(), job.needs.resources.clone()));
        let old = match new.clone() {
            Some(new) => self.unplaced.pods.insert(uid.clone(), new),
            None => self.unplaced.pods.remove(uid),
        };
        self.unplaced.is_outdated |= old != new;
    }

    /// Gives the scheduler new rules, if the pods that have no grant call for them.
    pub(super) fn update_maxima(&mut self, engine: &mut Engine) {
        if !std::mem::take(&mut self.unplaced.is_outdated) {
            return;
        }
        let configured = &engine.config().rules;
        let lowered = lower_maxima(configured, self.unplaced.pods.values());
        if lowered != *self.unplaced.lowered_rules.as_ref().unwrap_or(configured) {
            self.unplaced.lowered_rules =
                Some(lowered.clone()).filter(|lowered| lowered != configured);
            engine.broker.configure(lowered);
        }
    }

    /// A DaemonSet's pod can run only on its own node, even a cordoned or a full one, so it does
    /// not wait for room. It waits only while its group is at its `max`.
    pub(super) fn lift_daemons(&mut self, engine: &mut Engine) {
        if self.gated_daemons.is_empty() {
            return;
        }
        let statuses = engine.broker.groups();
        for id in self.gated_daemons.clone() {
            let rules = self
                .unplaced
                .lowered_rules
                .as_ref()
                .unwrap_or(&engine.config().rules);
            let job = engine.jobs[id].pods();
            if group_over_max(rules, &job.group, &job.needs.resources, &statuses).is_none() {
                let uid = job.members[0].clone();
                self.ungate(id, engine);
                self.lift_avoiding(&uid, Default::default());
                self.note_if_unplaced(&uid, engine);
                self.update_maxima(engine);
            }
        }
    }

    /// The scheduler's own words would give the lowered `max` as if it were the configuration's.
    pub(super) fn why_at_lowered_max(&self, id: JobId, engine: &mut Engine) -> Option<Reason> {
        let job = engine.jobs[id].pods();
        let lowered = self.unplaced.lowered_rules.as_ref()?;
        let statuses = engine.broker.groups();
        let (group, resource) =
            group_over_max(lowered, &job.group, &self.total_of(&job.members), &statuses)?;
        let counts_towards_it = |(_, (own, asks)): &(&Uid, &(String, Resources))| {
            asks.get(&resource) > 0 && lineage(own).any(|name| name == group)
        };
        let (uid, _) = self.unplaced.pods.iter().find(counts_towards_it)?;
        let pod = &self.pods.get(uid)?.pod;
        let message = format!(
            "group `{group}` is at its max of {resource}, counting pods that Kubernetes has yet to place, such as {}/{}; \
             delete or mend them",
            pod.namespace, pod.name
        );
        Some(Reason::new(ReasonCode::GroupMax, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minimums_give_way_to_a_lowered_max() {
        let cpu = |amount| Amounts::from([("cpu".to_owned(), amount)]);
        let groups = [
            (
                "lab",
                GroupRules {
                    max: cpu(10),
                    max_running: Some(3),
                    ..GroupRules::default()
                },
            ),
            (
                "lab/a",
                GroupRules {
                    min: cpu(4),
                    ..GroupRules::default()
                },
            ),
            (
                "lab/b",
                GroupRules {
                    min: cpu(4),
                    max: cpu(6),
                    ..GroupRules::default()
                },
            ),
        ];
        let rules = Rules::new(
            Default::default(),
            groups.map(|(name, own)| (name.into(), own)).into(),
        )
        .unwrap();
        let lowered = lower_maxima(&rules, [("lab/b".to_owned(), Resources(cpu(5)))].iter());
        let bounds = |name: &str| {
            let own = &lowered.groups()[name];
            (own.min["cpu"], own.max.get("cpu").copied(), own.max_running)
        };
        assert_eq!(bounds("lab"), (5, Some(5), Some(2)));
        assert_eq!(bounds("lab/a"), (4, None, None));
        assert_eq!(bounds("lab/b"), (1, Some(1), None));
    }
}

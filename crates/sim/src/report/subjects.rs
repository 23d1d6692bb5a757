//! Which groups and resources are worth a chart.

use std::collections::BTreeMap;

use crate::Workload;

/// Each charted group or resource takes a row of the page, so only the main ones are.
const GROUPS_CHARTED: usize = 6;
const RESOURCES_CHARTED: usize = 4;

pub struct Group {
    pub name: String,
    /// The resource that the group asks for the largest part of.
    pub resource: String,
    /// The group's part of all the work that is asked of that resource.
    pub share_of_work: f64,
}

pub struct Subjects {
    /// The groups that have jobs, the heaviest first.
    pub groups: Vec<Group>,
    /// The resources that jobs ask for, the scarcest first.
    pub resources: Vec<String>,
}

impl Subjects {
    pub fn of(workload: &Workload) -> Self {
        let capacity = workload.capacity();
        // Work is the time for which it would fill the cluster, so that resources can be compared.
        let mut by_group = BTreeMap::<&str, BTreeMap<&str, f64>>::new();
        let mut by_resource = BTreeMap::<&str, f64>::new();
        for job in &workload.jobs {
            for (resource, &amount) in &job.profile.ask.resources {
                let Some(&whole) = capacity.get(resource).filter(|&&whole| whole >= amount) else {
                    continue;
                };
                let work =
                    amount as f64 / whole as f64 * f64::from(job.tasks) * job.runs.max(1) as f64;
                let of_group = by_group.entry(&job.profile.ask.group).or_default();
                *of_group.entry(resource).or_default() += work;
                *by_resource.entry(resource).or_default() += work;
            }
        }
        let heaviest = by_group.into_iter().filter_map(|(name, works)| {
            let (resource, work) = works.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
            let share_of_work = work / by_resource[resource];
            Some((
                Group {
                    name: name.into(),
                    resource: resource.into(),
                    share_of_work,
                },
                work,
            ))
        });
        Self {
            groups: largest_first(heaviest),
            resources: largest_first(by_resource.iter().map(|(&name, &work)| (name.into(), work))),
        }
    }

    pub fn charted_groups(&self) -> &[Group] {
        &self.groups[..self.groups.len().min(GROUPS_CHARTED)]
    }

    pub fn charted_resources(&self) -> &[String] {
        &self.resources[..self.resources.len().min(RESOURCES_CHARTED)]
    }
}

fn largest_first<T>(weighed: impl Iterator<Item = (T, f64)>) -> Vec<T> {
    let mut weighed: Vec<_> = weighed.collect();
    weighed.sort_by(|a, b| b.1.total_cmp(&a.1));
    weighed.into_iter().map(|(item, _)| item).collect()
}

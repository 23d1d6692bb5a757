//! Turns a file into checked settings.

use std::collections::BTreeMap;
use std::path::Path;

use weir_core::{Amounts, GroupRules, Policy, Rules, RulesFault, SECOND, UNIT_WEIGHT, parent_name};
use weir_protocol::limits::MAX_GROUPS;
use weir_protocol::units::{MEM, Micros};
use weir_protocol::{Code, Error, text};

use crate::document::{Document, amount, amounts, duration, positive_duration, positive_size};
use crate::source::Source;

const MAX_WEIGHT: f64 = 1e12;
const DAY: Micros = 86_400 * SECOND;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub rules: Rules,
    /// The groups that list members, in the file's order, each with its users and `@` Unix groups.
    members: Vec<(String, Vec<String>)>,
    pub grace: Micros,
    pub default_mem: u64,
    /// How long a job outlives its job manager, or across a restart the `weir run` that follows it.
    pub lease: Micros,
    /// How long a job manager may leave a grant with no task.
    pub idle_after: Micros,
    /// How long after a job's end its output, and then its record, are kept.
    pub keep_output: Micros,
    pub keep_history: Micros,
    /// For each attempt at a task.
    pub max_output: u64,
    /// For each user on each node.
    pub max_output_per_user: u64,
    /// What one user's jobs may take up in the store.
    pub max_stored_per_user: u64,
    /// On the manager and on each node.
    pub min_free_disk: u64,
    /// Those that have not ended, with steps.
    pub max_jobs_per_user: u32,
    /// For each user.
    pub max_tasks_on_a_node: u32,
    pub max_processes: u32,
    /// Users and `@` Unix groups.
    admins: Vec<String>,
    preemptible: BTreeMap<String, bool>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rules: Rules::default(),
            members: Vec::new(),
            grace: 30 * SECOND,
            default_mem: 0,
            lease: 900 * SECOND,
            idle_after: 60 * SECOND,
            keep_output: 30 * DAY,
            keep_history: 730 * DAY,
            max_output: 1 << 30,
            max_output_per_user: 50 << 30,
            max_stored_per_user: 20 << 30,
            min_free_disk: 2 << 30,
            max_jobs_per_user: 500_000,
            max_tasks_on_a_node: 512,
            max_processes: 16_384,
            admins: Vec::new(),
            preemptible: BTreeMap::new(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let source = Source::read(path)?;
        let document: Document = source.parse()?;
        document.refuse_quota_keys(&source)?;
        document.refuse_scenario_keys(&source)?;
        Self::check(&source, &document)
    }

    /// Whether the group's jobs are preemptible unless they say otherwise. A group is as its parent is.
    pub fn is_preemptible(&self, group: &str) -> bool {
        let mut lineage = std::iter::successors(Some(group), |name| parent_name(name));
        lineage
            .find_map(|name| self.preemptible.get(name).copied())
            .unwrap_or(false)
    }

    /// The first group in the file that lists a user, or else a group of their own.
    pub fn group_of(&self, user: &str) -> String {
        self.group_of_member(user, |_| false)
    }

    /// The same, for a user who may be listed by way of a Unix group.
    pub fn group_of_member(&self, user: &str, is_in_unix_group: impl Fn(&str) -> bool) -> String {
        let listed = self
            .members
            .iter()
            .find(|(_, members)| lists(members, user, &is_in_unix_group));
        listed.map_or(user, |(group, _)| group).into()
    }

    /// A group with no members has its parent's. At the top it has none, unless it is the user's own (R9).
    pub fn is_member(
        &self,
        group: &str,
        user: &str,
        is_in_unix_group: impl Fn(&str) -> bool,
    ) -> bool {
        let mut lineage = std::iter::successors(Some(group), |name| parent_name(name));
        match lineage.find_map(|name| self.members.iter().find(|(listed, _)| listed == name)) {
            Some((_, members)) => lists(members, user, is_in_unix_group),
            None => {
                group.split('/').next() == Some(user)
                    && self.group_of_member(user, is_in_unix_group) == user
            }
        }
    }

    pub fn is_admin(&self, user: &str, is_in_unix_group: impl Fn(&str) -> bool) -> bool {
        lists(&self.admins, user, is_in_unix_group)
    }

    pub fn names_unix_groups(&self) -> bool {
        self.members
            .iter()
            .flat_map(|(_, members)| members)
            .any(|member| member.starts_with('@'))
    }

    pub fn has_admins(&self) -> bool {
        !self.admins.is_empty()
    }

    pub(crate) fn check(source: &Source, document: &Document) -> Result<Self, Error> {
        let (defaults, table) = (Self::default(), &document.policy);
        let usual = &defaults.rules.policy;
        let policy = Policy {
            half_life: source
                .check_if_set(&table.half_life, positive_duration)?
                .unwrap_or(usual.half_life),
            reclaim_after: source
                .check_if_set(&table.reclaim_after, duration)?
                .unwrap_or(usual.reclaim_after),
            loan: source
                .check_if_set(&table.loan, duration)?
                .unwrap_or(usual.loan),
            turn_after: source
                .check_if_set(&table.turn_after, duration)?
                .unwrap_or(usual.turn_after),
            guard_shares: table.guard_shares,
            use_scales_weight: table.use_scales_weight,
            without: None,
            max_running_per_user: table.max_running_per_user,
        };
        let mut listed: Vec<_> = document.groups.iter().collect();
        listed.sort_by_key(|(name, _)| name.span().start);
        let members = listed
            .iter()
            .filter_map(|(name, group)| Some((name.get_ref().clone(), group.members.clone()?)));
        let size = |value| source.check_if_set(value, |value| amount(MEM, value));
        let positive_size = |value| source.check_if_set(value, positive_size);
        Ok(Self {
            rules: rules(source, document, policy)?,
            members: members.collect(),
            lease: source
                .check_if_set(&table.lease, positive_duration)?
                .unwrap_or(defaults.lease),
            idle_after: source
                .check_if_set(&table.idle_after, positive_duration)?
                .unwrap_or(defaults.idle_after),
            keep_output: source
                .check_if_set(&table.keep_output, positive_duration)?
                .unwrap_or(defaults.keep_output),
            keep_history: source
                .check_if_set(&table.keep_history, positive_duration)?
                .unwrap_or(defaults.keep_history),
            max_output: size(&table.max_output)?.unwrap_or(defaults.max_output),
            max_output_per_user: positive_size(&table.max_output_per_user)?
                .unwrap_or(defaults.max_output_per_user),
            max_stored_per_user: positive_size(&table.max_stored_per_user)?
                .unwrap_or(defaults.max_stored_per_user),
            min_free_disk: size(&table.min_free_disk)?.unwrap_or(defaults.min_free_disk),
            max_jobs_per_user: table
                .max_jobs_per_user
                .map_or(defaults.max_jobs_per_user, Into::into),
            max_tasks_on_a_node: table
                .max_tasks_on_a_node
                .map_or(defaults.max_tasks_on_a_node, Into::into),
            max_processes: table
                .max_processes
                .map_or(defaults.max_processes, Into::into),
            admins: table.admins.clone(),
            preemptible: listed
                .iter()
                .filter_map(|(name, group)| Some((name.get_ref().clone(), group.preemptible?)))
                .collect(),
            grace: source
                .check_if_set(&table.grace, duration)?
                .unwrap_or(defaults.grace),
            default_mem: size(&table.default_mem)?.unwrap_or(0),
        })
    }
}

fn lists(members: &[String], user: &str, is_in_unix_group: impl Fn(&str) -> bool) -> bool {
    members.iter().any(|member| {
        member
            .strip_prefix('@')
            .map_or(member == user, &is_in_unix_group)
    })
}

/// A capacity and demands, for `weir quota`.
#[derive(Clone, Debug)]
pub struct QuotaFile {
    pub rules: Rules,
    pub capacity: Amounts,
    pub demands: BTreeMap<String, Amounts>,
}

impl QuotaFile {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let source = Source::read(path)?;
        let document: Document = source.parse()?;
        document.refuse_scenario_keys(&source)?;
        let rules = Config::check(&source, &document)?.rules;
        let Some(capacity) = &document.capacity else {
            let message = format!("{} has no capacity to share", path.display());
            return Err(Error::invalid(
                message,
                "add a [capacity] table, such as `cpu = 100`",
            ));
        };
        let mut demands = BTreeMap::new();
        for (name, group) in &document.groups {
            if let Some(demand) = &group.demand {
                demands.insert(name.get_ref().clone(), amounts(&source, demand.get_ref())?);
            }
        }
        Ok(Self {
            rules,
            capacity: amounts(&source, capacity.get_ref())?,
            demands,
        })
    }
}

pub fn weight(&weight: &f64) -> Result<u64, Error> {
    if weight != 0.0 && !(1e-6..=MAX_WEIGHT).contains(&weight) {
        let hint = format!("use 0, or a number from 0.000001 to {MAX_WEIGHT}");
        return Err(Error::invalid(format!("{weight} is not a weight"), hint));
    }
    Ok((weight * UNIT_WEIGHT as f64).round() as u64)
}

fn rules(source: &Source, document: &Document, policy: Policy) -> Result<Rules, Error> {
    let mut groups = BTreeMap::new();
    for (name, table) in &document.groups {
        source.check(name, |name| text::check_group_name(name))?;
        if groups.len() == MAX_GROUPS {
            let message = format!("there are {} groups", document.groups.len());
            return Err(source.point(
                name.span(),
                Error::new(Code::TooLarge, message, format!("keep to {MAX_GROUPS}")),
            ));
        }
        let group = GroupRules {
            weight: source
                .check_if_set(&table.weight, weight)?
                .unwrap_or(UNIT_WEIGHT),
            min: amounts(source, &table.min)?,
            max: amounts(source, &table.max)?,
            max_running: table.max_running,
            max_running_per_user: table.max_running_per_user,
        };
        groups.insert(name.get_ref().clone(), group);
    }
    Rules::new(policy, groups).map_err(|fault| point_at(source, document, &fault))
}

fn point_at(source: &Source, document: &Document, fault: &RulesFault) -> Error {
    let (RulesFault::MinAboveMax {
        group, resource, ..
    }
    | RulesFault::MinBelowChildren {
        group, resource, ..
    }) = fault;
    let table = &document.groups[group.as_str()];
    let mut bounds = table.min.iter().chain(&table.max);
    let stated = bounds.find(|(name, _)| name.get_ref().to_lowercase() == *resource);
    source.point(
        stated.expect("a fault is about a stated bound").1.span(),
        crate::words::rules_fault(fault),
    )
}

//! The rules and the demands that the page tries out.

use std::collections::BTreeMap;

use weir_config::{weight, words};
use weir_core::{Amounts, GroupRules, Rules, parent_name};
use weir_protocol::text::{check_group_name, shorten};
use weir_protocol::units::{MEM, parse_amount, show_amount};
use weir_protocol::{Error, Group, Resources};

use crate::widgets::filled_in;

/// The cluster's rules, with the changes that were typed in the form.
pub struct Trial {
    pub rules: Rules,
    /// The changes, as they would be written in the configuration.
    pub toml: String,
}

impl Trial {
    pub fn new(rules: &Rules, fields: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut groups = rules.groups().clone();
        drop_implied_minimums(&mut groups);
        let mut lines_by_group = BTreeMap::<&str, Vec<String>>::new();
        for (field, text) in fields {
            let Some(text) = filled_in(text) else {
                continue;
            };
            if let Some(name) = field.strip_prefix("weight ") {
                let line = set_weight(groups.entry(name.into()).or_default(), &text)?;
                lines_by_group.entry(name).or_default().push(line);
            } else if let Some(rest) = field.strip_prefix("min ")
                && let Some((resource, name)) = rest.split_once(' ')
            {
                let line = set_min(groups.entry(name.into()).or_default(), resource, &text)?;
                lines_by_group.entry(name).or_default().push(line);
            }
        }
        for name in groups.keys() {
            check_group_name(name)?;
        }
        let tables: Vec<_> = lines_by_group
            .iter()
            .map(|(name, lines)| format!("[groups.{}]\n{}\n", quoted(name), lines.join("\n")))
            .collect();
        let rules = Rules::new(rules.policy.clone(), groups);
        Ok(Self {
            rules: rules.map_err(|fault| words::rules_fault(&fault))?,
            toml: tables.join("\n"),
        })
    }
}

/// Drops each minimum that is only the sum of its children's, so that it follows their changes.
fn drop_implied_minimums(groups: &mut BTreeMap<String, GroupRules>) {
    let mut sums = BTreeMap::<String, Amounts>::new();
    for (name, group) in groups.iter() {
        let Some(parent) = parent_name(name) else {
            continue;
        };
        let sum = sums.entry(parent.into()).or_default();
        for (resource, min) in &group.min {
            *sum.entry(resource.clone()).or_default() += min;
        }
    }
    for (name, group) in groups {
        if let Some(sum) = sums.get(name) {
            group
                .min
                .retain(|resource, min| sum.get(resource) != Some(min));
        }
    }
}

/// Returns the line of the configuration that would do the same.
fn set_weight(group: &mut GroupRules, text: &str) -> Result<String, Error> {
    let Ok(number) = text.parse() else {
        let message = format!("`{}` is not a weight", shorten(text, 40));
        return Err(Error::invalid(message, "use a number, such as 2 or 0.5"));
    };
    group.weight = weight(&number)?;
    Ok(format!("weight = {number}"))
}

/// Returns the line of the configuration that would do the same.
fn set_min(group: &mut GroupRules, resource: &str, text: &str) -> Result<String, Error> {
    let amount = parse_amount(resource, text)?;
    group.min.insert(resource.into(), amount);
    let is_bare_key = resource.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let key = if is_bare_key {
        resource.into()
    } else {
        quoted(resource)
    };
    let value = match resource {
        MEM => quoted(text),
        _ => show_amount(resource, amount),
    };
    Ok(format!("min.{key} = {value}"))
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// What each group wants apart from the groups below it. If `is_greedy`, each group that has none
/// below it wants everything, and the others want nothing of their own.
pub fn own_demands(
    groups: &[Group],
    capacity: &Resources,
    is_greedy: bool,
) -> BTreeMap<String, Amounts> {
    let mut demands = BTreeMap::new();
    for group in groups {
        let demand = if is_greedy { capacity } else { &group.demand };
        demands.insert(group.name.clone(), demand.0.clone());
    }
    for child in groups {
        let Some(of_parent) = parent_name(&child.name).and_then(|name| demands.get_mut(name))
        else {
            continue;
        };
        for (resource, amount) in of_parent {
            if is_greedy {
                *amount = 0;
            } else {
                let max = child.max.0.get(resource).copied().unwrap_or(u64::MAX);
                *amount = amount.saturating_sub(child.demand.get(resource).min(max));
            }
        }
    }
    demands
}

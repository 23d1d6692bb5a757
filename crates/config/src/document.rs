//! The keys that a file may have, and the values that they take.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::{Spanned, Value};
use weir_core::Amounts;
use weir_protocol::Error;
use weir_protocol::units::{self, Micros};

use crate::scenario::{JobTable, NodeTable};
use crate::source::Source;

/// A number, or text with a unit.
pub type Quantity = Spanned<Value>;
pub type AmountTable = BTreeMap<Spanned<String>, Quantity>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Document {
    pub policy: PolicyTable,
    pub groups: BTreeMap<Spanned<String>, GroupTable>,
    pub capacity: Option<Spanned<AmountTable>>,
    pub until: Option<Quantity>,
    pub nodes: Vec<Spanned<NodeTable>>,
    pub jobs: Vec<Spanned<JobTable>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyTable {
    pub grace: Option<Quantity>,
    pub half_life: Option<Quantity>,
    pub default_mem: Option<Quantity>,
    pub reclaim_after: Option<Quantity>,
    pub loan: Option<Quantity>,
    pub lease: Option<Quantity>,
    pub idle_after: Option<Quantity>,
    pub keep_output: Option<Quantity>,
    pub keep_history: Option<Quantity>,
    pub max_output: Option<Quantity>,
    pub max_output_per_user: Option<Quantity>,
    pub max_stored_per_user: Option<Quantity>,
    pub min_free_disk: Option<Quantity>,
    pub max_jobs_per_user: Option<std::num::NonZeroU32>,
    pub max_tasks_on_a_node: Option<std::num::NonZeroU32>,
    pub max_processes: Option<std::num::NonZeroU32>,
    pub admins: Vec<String>,
    pub turn_after: Option<Quantity>,
    pub guard_shares: bool,
    pub use_scales_weight: bool,
    pub max_running_per_user: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupTable {
    pub weight: Option<Spanned<f64>>,
    pub min: AmountTable,
    pub max: AmountTable,
    pub members: Option<Vec<String>>,
    pub preemptible: Option<bool>,
    pub max_running: Option<u64>,
    pub max_running_per_user: Option<u64>,
    pub demand: Option<Spanned<AmountTable>>,
}

impl Document {
    pub fn refuse_quota_keys(&self, source: &Source) -> Result<(), Error> {
        let demands = self.groups.values().map(|group| ("demand", &group.demand));
        let mut keys = demands.chain([("capacity", &self.capacity)]);
        let found = keys.find_map(|(key, value)| Some((key, value.as_ref()?.span())));
        refuse(
            source,
            found,
            "weir quota",
            "remove it: capacity comes from the nodes, and demand from the jobs",
        )
    }

    pub fn refuse_scenario_keys(&self, source: &Source) -> Result<(), Error> {
        let until = self.until.as_ref().map(|until| ("until", until.span()));
        let nodes = self.nodes.first().map(|node| ("nodes", node.span()));
        let jobs = self.jobs.first().map(|job| ("jobs", job.span()));
        refuse(
            source,
            until.or(nodes).or(jobs),
            "weir simulate",
            "remove it, or simulate this file",
        )
    }
}

fn refuse(
    source: &Source,
    found: Option<(&str, Range<usize>)>,
    command: &str,
    hint: &str,
) -> Result<(), Error> {
    let Some((key, span)) = found else {
        return Ok(());
    };
    Err(source.point(
        span,
        Error::invalid(format!("`{key}` is for `{command}`"), hint),
    ))
}

pub fn amount(resource: &str, value: &Value) -> Result<u64, Error> {
    units::parse_amount(
        resource,
        &value
            .as_str()
            .map_or_else(|| value.to_string(), String::from),
    )
}

/// A bare number is seconds.
pub fn duration(value: &Value) -> Result<Micros, Error> {
    match *value {
        Value::Integer(seconds) => units::duration_from_seconds(seconds as f64),
        Value::Float(seconds) => units::duration_from_seconds(seconds),
        Value::String(ref text) => units::parse_duration(text),
        ref other => units::parse_duration(&other.to_string()),
    }
}

pub fn positive_duration(value: &Value) -> Result<Micros, Error> {
    match duration(value)? {
        0 => Err(Error::invalid(
            "this duration cannot be zero",
            "use one such as \"1h\"",
        )),
        micros => Ok(micros),
    }
}

pub fn positive_size(value: &Value) -> Result<u64, Error> {
    match amount(units::MEM, value)? {
        0 => Err(Error::invalid(
            "this size cannot be zero",
            "use one such as \"10G\"",
        )),
        bytes => Ok(bytes),
    }
}

pub fn amounts(source: &Source, table: &AmountTable) -> Result<Amounts, Error> {
    let mut amounts = Amounts::new();
    for (key, value) in table {
        let name = source.check(key, |name| units::resource_name(name))?;
        let amount = source.check(value, |value| amount(&name, value))?;
        if amounts.insert(name.clone(), amount).is_some() {
            let error = Error::invalid(
                format!("`{name}` is given twice"),
                "resource names ignore case, so keep one",
            );
            return Err(source.point(key.span(), error));
        }
    }
    Ok(amounts)
}

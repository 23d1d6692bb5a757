//! The file that `weir quota` reads: a configuration with a capacity and demands.

use std::collections::BTreeMap;
use std::path::Path;

use weir_core::{Amounts, Rules};
use weir_protocol::Error;

use crate::config::Config;
use crate::document::Document;
use crate::source::Source;
use crate::values::amounts;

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

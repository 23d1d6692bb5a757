//! Sets of resources, which travel as cores and bytes but are kept as exact integers.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Number;

use crate::Error;
use crate::units::{self, CPU, GPU, MEM};

pub type Labels = BTreeMap<String, String>;

/// Bytes for `mem`, and thousandths for the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<String, f64>")]
pub struct Resources(pub BTreeMap<String, u64>);

impl Resources {
    pub fn get(&self, resource: &str) -> u64 {
        self.0.get(resource).copied().unwrap_or(0)
    }

    /// CPU, memory and GPU first, then the rest by name.
    pub fn in_order(&self) -> Vec<(&str, u64)> {
        let mut entries: Vec<_> = self.0.iter().map(|(name, &amount)| (name.as_str(), amount)).collect();
        entries.sort_by_key(|(name, _)| [CPU, MEM, GPU].iter().position(|known| known == name).unwrap_or(3));
        entries
    }

    /// The number of GPUs, which are handed out whole.
    pub fn whole_gpus(&self) -> Result<u64, Error> {
        let amount = self.get(GPU);
        if !amount.is_multiple_of(1000) {
            let message = format!("{} is not a whole number of GPUs", units::show_amount(GPU, amount));
            return Err(Error::invalid(message, "a GPU has one owner at a time, so round up"));
        }
        Ok(amount / 1000)
    }
}

impl TryFrom<BTreeMap<String, f64>> for Resources {
    type Error = Error;

    fn try_from(numbers: BTreeMap<String, f64>) -> Result<Self, Error> {
        let entry = |(name, number): (String, f64)| {
            let name = units::resource_name(&name)?;
            units::amount_from_number(&name, number).map(|amount| (name, amount))
        };
        numbers.into_iter().map(entry).collect::<Result<_, _>>().map(Self)
    }
}

impl Serialize for Resources {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, &amount)| {
            let scale = units::scale(name);
            let whole = amount.is_multiple_of(scale).then(|| Number::from(amount / scale));
            (name, whole.or_else(|| Number::from_f64(amount as f64 / scale as f64)))
        }))
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let present = self.in_order().into_iter().filter(|&(_, amount)| amount > 0);
        let parts: Vec<_> = present.map(|(name, amount)| units::show_resource(name, amount)).collect();
        formatter.write_str(&if parts.is_empty() { "nothing".into() } else { parts.join(", ") })
    }
}

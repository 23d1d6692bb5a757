//! Sets of resources, which travel as cores and bytes but are kept as exact integers.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Number;
use utoipa::openapi::{Object, OneOfBuilder, RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::Error;
use crate::limits::MAX_AMOUNT;
use crate::units::{self, CPU, GPU, MEM};

pub type Labels = BTreeMap<String, String>;

/// Bytes for `mem`, and thousandths for the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<String, Amount>")]
pub struct Resources(pub BTreeMap<String, u64>);

impl Resources {
    pub fn get(&self, resource: &str) -> u64 {
        self.0.get(resource).copied().unwrap_or(0)
    }

    /// CPU, memory and GPUs, which are what is accounted for.
    pub fn size(&self) -> [u64; 3] {
        [CPU, MEM, GPU].map(|name| self.get(name))
    }

    /// CPU, memory and GPU first, then the rest by name.
    pub fn in_order(&self) -> Vec<(&str, u64)> {
        let mut entries: Vec<_> = self
            .0
            .iter()
            .map(|(name, &amount)| (name.as_str(), amount))
            .collect();
        entries.sort_by_key(|(name, _)| {
            [CPU, MEM, GPU]
                .iter()
                .position(|known| known == name)
                .unwrap_or(3)
        });
        entries
    }

    /// Checks the names of a set that is coming in. Reading a set checks none, so that whatever was
    /// once stored can be read back.
    pub fn check_names(&self) -> Result<(), Error> {
        self.0
            .keys()
            .try_for_each(|name| units::resource_name(name).map(drop))
    }

    /// The number of GPUs, which are handed out whole.
    pub fn whole_gpus(&self) -> Result<u64, Error> {
        let amount = self.get(GPU);
        if !amount.is_multiple_of(1000) {
            let message = format!(
                "{} is not a whole number of GPUs",
                units::show_amount(GPU, amount)
            );
            return Err(Error::invalid(
                message,
                "a GPU has one owner at a time, so round up",
            ));
        }
        Ok(amount / 1000)
    }
}

/// A number of cores, bytes or pieces, or text such as `4G`.
#[derive(Deserialize)]
#[serde(untagged, expecting = "an amount is a number, or text such as \"4G\"")]
enum Amount {
    /// A float cannot hold every whole number of bytes.
    Whole(u64),
    Number(f64),
    Text(String),
}

impl PartialSchema for Resources {
    fn schema() -> RefOr<Schema> {
        let description = "Amounts by name: `cpu` in cores, `mem` in bytes or as text such as `4G`, `gpu`, and any other.";
        let amount = OneOfBuilder::new()
            .item(f64::schema())
            .item(String::schema());
        let amount = amount.description(Some(
            "A number of cores, bytes or pieces, or text such as `4G`.",
        ));
        let amount: RefOr<Schema> = amount.into();
        Object::builder()
            .description(Some(description))
            .additional_properties(Some(amount))
            .into()
    }
}

impl ToSchema for Resources {}

impl TryFrom<BTreeMap<String, Amount>> for Resources {
    type Error = Error;

    fn try_from(amounts: BTreeMap<String, Amount>) -> Result<Self, Error> {
        let entry = |(name, amount): (String, Amount)| {
            let name = name.to_lowercase();
            let scale = units::scale(&name);
            let amount = match amount {
                Amount::Whole(number) if number <= MAX_AMOUNT / scale => number * scale,
                // The amount is too large. As a float it might round down into range, so it is
                // nudged up to be refused.
                Amount::Whole(number) => {
                    units::amount_from_number(&name, (number as f64).next_up())?
                }
                Amount::Number(number) => units::amount_from_number(&name, number)?,
                // A near miss such as `memory = "4G"` is better refused for its name than for its
                // amount.
                Amount::Text(text) => units::parse_amount(&name, &text).map_err(|bad_amount| {
                    units::resource_name(&name).err().unwrap_or(bad_amount)
                })?,
            };
            Ok((name, amount))
        };
        amounts
            .into_iter()
            .map(entry)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl Serialize for Resources {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, &amount)| {
            let scale = units::scale(name);
            let whole = amount
                .is_multiple_of(scale)
                .then(|| Number::from(amount / scale));
            (
                name,
                whole.or_else(|| Number::from_f64(amount as f64 / scale as f64)),
            )
        }))
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let present = self
            .in_order()
            .into_iter()
            .filter(|&(_, amount)| amount > 0);
        let parts: Vec<_> = present
            .map(|(name, amount)| units::show_resource(name, amount))
            .collect();
        if parts.is_empty() {
            return formatter.write_str("nothing");
        }
        formatter.write_str(&parts.join(", "))
    }
}

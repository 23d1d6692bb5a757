//! The keys that a file may have, and the values that they take.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::{Spanned, Value};
use weir_api::Error;
use weir_api::units::{self, Micros};
use weir_core::Amounts;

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
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyTable {
    pub grace: Option<Quantity>,
    pub half_life: Option<Quantity>,
    pub default_mem: Option<Quantity>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupTable {
    pub weight: Option<Spanned<f64>>,
    pub min: AmountTable,
    pub max: AmountTable,
    pub members: Option<Vec<String>>,
    pub demand: Option<Spanned<AmountTable>>,
}

pub fn amount(resource: &str, value: &Value) -> Result<u64, Error> {
    match *value {
        Value::Integer(number) => units::amount_from_number(resource, number as f64),
        Value::Float(number) => units::amount_from_number(resource, number),
        Value::String(ref text) => units::parse_amount(resource, text),
        ref other => units::parse_amount(resource, &other.to_string()),
    }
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
        0 => Err(Error::invalid("this duration cannot be zero", "use one such as \"1h\"")),
        micros => Ok(micros),
    }
}

pub fn amounts(source: &Source, table: &AmountTable) -> Result<Amounts, Error> {
    let mut amounts = Amounts::new();
    for (key, value) in table {
        let name = source.check(key, |name| units::resource_name(name))?;
        let amount = source.check(value, |value| amount(&name, value))?;
        if amounts.insert(name.clone(), amount).is_some() {
            let error =
                Error::invalid(format!("`{name}` is given twice"), "resource names ignore case, so keep one");
            return Err(source.point(key.span(), error));
        }
    }
    Ok(amounts)
}

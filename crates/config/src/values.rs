//! The values that keys take: amounts, durations and weights.

use std::collections::BTreeMap;

use toml::{Spanned, Value};
use weir_core::{Amounts, UNIT_WEIGHT};
use weir_protocol::Error;
use weir_protocol::units::{self, Micros};

use crate::source::Source;

/// The scheduler counts weights in millionths, so this is the least that is not zero.
const MIN_WEIGHT: f64 = 1e-6;
/// In millionths, this is still within the scheduler's `MAX_AMOUNT`.
const MAX_WEIGHT: f64 = 1e12;

/// A number, or text with a unit.
pub type Quantity = Spanned<Value>;
pub type AmountTable = BTreeMap<Spanned<String>, Quantity>;

pub fn amount(resource: &str, value: &Value) -> Result<u64, Error> {
    match value {
        Value::String(text) => units::parse_amount(resource, text),
        other => units::parse_amount(resource, &other.to_string()),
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
        if amounts.contains_key(&name) {
            let error = Error::invalid(
                format!("`{name}` is given twice"),
                "resource names ignore case, so keep one",
            );
            return Err(source.point(key.span(), error));
        }
        amounts.insert(name, amount);
    }
    Ok(amounts)
}

/// Checks a weight, and converts it to the scheduler's millionths.
pub fn weight(&weight: &f64) -> Result<u64, Error> {
    if weight != 0.0 && !(MIN_WEIGHT..=MAX_WEIGHT).contains(&weight) {
        let hint = format!("use 0, or a number from 0.000001 to {MAX_WEIGHT}");
        return Err(Error::invalid(format!("{weight} is not a weight"), hint));
    }
    Ok((weight * UNIT_WEIGHT as f64).round() as u64)
}

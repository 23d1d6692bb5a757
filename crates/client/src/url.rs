//! Encodes the parts of a request's URL.

use serde::Serialize;

pub fn query(fields: &impl Serialize) -> String {
    serde_urlencoded::to_string(fields).expect("queries are flat")
}

/// Encodes text as one segment of a path.
pub fn segment(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

//! The rows of what ran, and of what each group was due.

use serde::{Deserialize, Serialize};
use weir_core::{PastUse, UseOf};
use weir_protocol::JobId;
use weir_protocol::units::Micros;
use weir_records::{Reading, Span, Totals};

use super::format::{self, stored_as};

stored_as! {
    Span => SpanRow,
    Reading => ReadingRow,
    PastUse => PastUseRow,
    UseOf => UseOfRow,
}

/// A span is packed by position, so the order of these fields is part of the format.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Span")]
struct SpanRow {
    job: JobId,
    attempt: u32,
    started: Micros,
    ended: Micros,
    size: [u64; 3],
    cpu_seconds: f64,
    peak_memory: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Reading")]
struct ReadingRow {
    at: Micros,
    groups: Totals<String, 3>,
    users: Totals<(String, String), 1>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PastUse")]
struct PastUseRow {
    group: String,
    #[serde(with = "format")]
    of: UseOf,
    seconds: f64,
    at: Micros,
    rate: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "UseOf")]
enum UseOfRow {
    Group,
    OwnJobs,
    User(String),
}

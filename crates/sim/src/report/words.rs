//! Figures and names as people read them.

use std::time::Duration;

use weir_protocol::text::printable;
use weir_protocol::units::{CPU, GPU, MEM, show_duration, show_resource};

use crate::{Policy, Workload};

/// A number with its thousands marked, such as "28,481".
pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

pub fn span(seconds: f64) -> String {
    if seconds <= 0.0 {
        "0s".into()
    } else {
        show_duration(Duration::from_secs_f64(seconds))
    }
}

/// The cluster in a few words, such as "64 CPUs and 16 GPUs in 2 nodes".
pub fn machine(workload: &Workload) -> String {
    let amounts: Vec<_> = workload
        .capacity()
        .iter()
        .map(|(name, &amount)| show_resource(name, amount))
        .collect();
    match workload.nodes.len() {
        1 => amounts.join(" and "),
        nodes => format!(
            "{} in {}",
            amounts.join(" and "),
            counted(nodes as u64, "node")
        ),
    }
}

pub fn counted(how_many: u64, noun: &str) -> String {
    let plural = if how_many == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", number(how_many))
}

pub fn policy(policy: Policy) -> &'static str {
    match policy {
        Policy::Weir => "Weir",
        Policy::Easy => "EASY",
        Policy::Fifo => "FIFO",
    }
}

pub fn resource(name: &str) -> &str {
    match name {
        CPU => "CPUs",
        GPU => "GPUs",
        MEM => "memory",
        other => other,
    }
}

/// SWF numbers its users and groups, and a bare number would read as a figure.
pub fn group(name: &str) -> String {
    let sign = if name.parse::<u64>().is_ok() { "#" } else { "" };
    format!("{sign}{}", printable(name))
}

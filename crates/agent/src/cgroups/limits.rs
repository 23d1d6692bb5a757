//! Reads the limits that bind a cgroup.

use std::fs;
use std::path::Path;

use super::{ancestors, read_number};

/// A cgroup's own limit on memory, on v2 or v1.
pub fn own_memory_limit(folder: &Path) -> Option<u64> {
    read_number(folder, "memory.max").or_else(|| read_number(folder, "memory.limit_in_bytes"))
}

/// The tightest limit on memory, of this cgroup and those above it.
pub fn memory_limit(folder: &Path) -> Option<u64> {
    ancestors(folder).filter_map(own_memory_limit).min()
}

/// The tightest limit on processes, of this cgroup and those above it.
pub fn process_limit(folder: &Path) -> Option<u64> {
    ancestors(folder)
        .filter_map(|folder| read_number(folder, "pids.max"))
        .min()
}

/// The quota of a v2 cgroup, in hundredths of a CPU.
pub fn cpu_percent(folder: &Path) -> Option<u64> {
    let own_percent = |folder: &Path| {
        let text = fs::read_to_string(folder.join("cpu.max")).ok()?;
        let (quota, period) = text.trim().split_once(' ')?;
        Some((quota.parse::<u64>().ok()? * 100).div_ceil(period.parse().ok()?))
    };
    ancestors(folder).filter_map(own_percent).min()
}

//! What this machine has, within the limits of the cgroups that the node runs in.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::sys::kernel;
use procfs::{Current, Meminfo};
use weir_protocol::Resources;
use weir_protocol::units::{CPU, MEM};

use crate::cgroups::{Cgroup, ancestors, own_folder, read_number};

/// One process id in this many is left for the system, the supervisors and an administrator's login.
const RESERVED_PROCESS_IDS_ONE_IN: u64 = 8;

/// Adds the CPUs and memory that were not declared. `base` is the parent of the tasks' cgroups.
pub fn complete(mut resources: Resources, base: &Cgroup) -> Resources {
    resources
        .0
        .entry(CPU.into())
        .or_insert_with(|| cpus() * 1000);
    resources
        .0
        .entry(MEM.into())
        .or_insert_with(|| memory(base));
    resources.0.retain(|_, amount| *amount > 0);
    resources
}

/// Within this process's affinity, and the quotas of its cgroup and those above.
fn cpus() -> u64 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u64)
}

/// The cgroup whose limits tasks are under. Where the node can make none, they stay in the agent's.
fn enclosing(base: &Option<PathBuf>, controller: &str) -> Option<PathBuf> {
    base.clone()
        .or_else(|| own_folder(Some(controller)))
        .or_else(|| own_folder(None))
}

/// The most memory that the node's tasks can have together.
pub fn memory(base: &Cgroup) -> u64 {
    let machine = Meminfo::current().map_or(0, |memory| memory.mem_total);
    let limit = enclosing(&base.memory, "memory").and_then(|folder| memory_limit(&folder));
    limit.map_or(machine, |limit| limit.min(machine))
}

/// How many processes and threads the node's tasks can have in all.
pub fn process_ids(base: &Cgroup) -> Option<u64> {
    let limits = [
        kernel::pid_max().ok().map(|limit| limit as u64),
        kernel::threads_max().ok().map(u64::from),
        enclosing(&base.pids, "pids").and_then(|folder| process_limit(&folder)),
    ];
    let limit = limits.into_iter().flatten().min()?;
    Some(limit - limit / RESERVED_PROCESS_IDS_ONE_IN)
}

/// A cgroup's own limit on memory, on v2 or v1.
pub fn own_memory_limit(folder: &Path) -> Option<u64> {
    read_number(folder, "memory.max").or_else(|| read_number(folder, "memory.limit_in_bytes"))
}

pub fn memory_limit(folder: &Path) -> Option<u64> {
    ancestors(folder).filter_map(own_memory_limit).min()
}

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

//! What this machine has.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use weir_api::Resources;
use weir_api::units::{CPU, MEM};

/// Adds the CPUs and memory that were not declared.
pub fn complete(mut resources: Resources) -> Resources {
    resources.0.entry(CPU.into()).or_insert_with(|| cpus() * 1000);
    resources.0.entry(MEM.into()).or_insert_with(memory);
    resources.0.retain(|_, amount| *amount > 0);
    resources
}

/// Within this process's affinity and cgroup.
fn cpus() -> u64 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u64)
}

fn memory() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    system.map_or(0, |system| {
        system.cgroup_limits().map_or(u64::MAX, |l| l.total_memory).min(system.total_memory())
    })
}

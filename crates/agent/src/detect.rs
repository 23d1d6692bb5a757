//! What this machine has.

use nvml_wrapper::Nvml;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use weir_api::Resources;
use weir_api::units::{CPU, GPU, MEM};

/// Adds the CPUs, memory and GPUs that were not declared.
pub fn complete(mut resources: Resources) -> Resources {
    resources.0.entry(CPU.into()).or_insert_with(|| cpus() * 1000);
    resources.0.entry(MEM.into()).or_insert_with(memory);
    resources.0.entry(GPU.into()).or_insert_with(|| gpus() * 1000);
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

/// No driver means no GPUs.
fn gpus() -> u64 {
    Nvml::init().and_then(|nvml| nvml.device_count()).map_or(0, u64::from)
}

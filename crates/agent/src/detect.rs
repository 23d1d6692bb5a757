//! What this machine has.

use nvml_wrapper::Nvml;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use weir_api::limits::MAX_GPUS_ON_A_NODE;
use weir_api::units::{CPU, GPU, MEM};
use weir_api::{Code, Error, Resources};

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
    Nvml::init()
        .and_then(|nvml| nvml.device_count())
        .map_or(0, u64::from)
        .min(visible_gpus().map_or(u64::MAX, |names| names.len() as u64))
}

/// Whoever starts the agent may have been given only some of the machine's GPUs.
fn visible_gpus() -> Option<Vec<String>> {
    let list = std::env::var("CUDA_VISIBLE_DEVICES").ok()?;
    // CUDA reads no further than an index that cannot be, such as -1.
    Some(
        list.split(',')
            .map(str::trim)
            .take_while(|name| !name.is_empty() && !name.starts_with('-'))
            .map(String::from)
            .collect(),
    )
}

/// The names under which tasks are given the node's GPUs.
pub fn gpu_names(count: u64) -> Result<Vec<String>, Error> {
    match visible_gpus().filter(|names| !names.is_empty()) {
        _ if count > MAX_GPUS_ON_A_NODE => {
            let hint = format!("declare at most {MAX_GPUS_ON_A_NODE}");
            Err(Error::new(Code::TooLarge, format!("{count} GPUs are too many for one node"), hint))
        }
        Some(names) if (names.len() as u64) < count => {
            let message =
                format!("{count} GPUs are declared, but CUDA_VISIBLE_DEVICES is {}", names.join(","));
            Err(Error::invalid(message, "declare fewer, or unset the variable"))
        }
        Some(names) => Ok(names[..count as usize].to_vec()),
        None => Ok((0..count).map(|number| number.to_string()).collect()),
    }
}

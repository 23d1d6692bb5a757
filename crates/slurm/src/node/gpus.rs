//! The variables that say which GPUs a script or a task sees.

use super::env_var;
use crate::job::allocation::{Variables, set_to};

// The variables by which NVIDIA's runtime, and AMD's two layers, choose GPUs.
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// On AMD the GPUs are named in ROCr's variable, and the other two hold indices into that list.
fn is_amd() -> bool {
    std::env::var_os(ROCR).is_some()
}

/// The GPUs that the supervisor has given to this wrapper.
pub fn granted() -> Vec<String> {
    let list = env_var::<String>(if is_amd() { ROCR } else { CUDA }).unwrap_or_default();
    list.split(',')
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect()
}

/// Slurm's variables for GPUs. `list_name` gets the names, and neither variable is set if there are
/// none.
pub fn describe(list_name: &'static str, seen: &[String], on_node: usize) -> Variables {
    vec![
        (
            list_name,
            set_to(seen.join(",")).filter(|_| !seen.is_empty()),
        ),
        (
            "SLURM_GPUS_ON_NODE",
            set_to(on_node).filter(|_| on_node > 0),
        ),
    ]
}

/// The variables that hide all other GPUs from a task.
pub fn show_only(seen: &[String]) -> Variables {
    if !is_amd() {
        return vec![(CUDA, set_to(seen.join(",")))];
    }
    let indices = (0..seen.len())
        .map(|index| index.to_string())
        .collect::<Vec<_>>()
        .join(",");
    vec![
        (ROCR, set_to(seen.join(","))),
        (CUDA, set_to(&indices)),
        (HIP, set_to(&indices)),
    ]
}

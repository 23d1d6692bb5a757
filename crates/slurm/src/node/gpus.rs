//! The variables that say which GPUs a script or a task sees.

use super::variable;
use crate::job::allocation::{Variables, set};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// On AMD the GPUs are named in ROCr's variable, and the others have places in the list that it leaves.
fn is_amd() -> bool {
    std::env::var_os(ROCR).is_some()
}

/// The GPUs that the supervisor has given to this wrapper.
pub fn granted() -> Vec<String> {
    let list = variable::<String>(if is_amd() { ROCR } else { CUDA }).unwrap_or_default();
    list.split(',')
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect()
}

/// `list_name` gets the names, and neither variable is set if there are none.
pub fn describe(list_name: &'static str, seen: &[String], on_node: usize) -> Variables {
    vec![
        (list_name, set(seen.join(",")).filter(|_| !seen.is_empty())),
        ("SLURM_GPUS_ON_NODE", set(on_node).filter(|_| on_node > 0)),
    ]
}

/// Hides all others from a task.
pub fn show_only(seen: &[String]) -> Variables {
    if !is_amd() {
        return vec![(CUDA, set(seen.join(",")))];
    }
    let places = (0..seen.len())
        .map(|place| place.to_string())
        .collect::<Vec<_>>()
        .join(",");
    vec![
        (ROCR, set(seen.join(","))),
        (CUDA, set(&places)),
        (HIP, set(&places)),
    ]
}

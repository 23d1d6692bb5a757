//! `--gpu-bind`: which of a step's GPUs on a node each of its tasks there sees.

use serde::{Deserialize, Serialize};

use crate::error::{BAD_OPTION, SlurmError};
use crate::getopt::Options;

/// A GPU is named by its index among the step's, as it is in a Slurm that confines jobs to their
/// devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuBinding {
    /// Weir binds no task to cores, so every GPU is also the `closest`.
    All,
    /// Each task has this many GPUs of its own.
    PerTask(u32),
    /// This many consecutive tasks share one GPU.
    Single(u32),
    /// `map_gpu` and `mask_gpu`: each set of GPUs is for a number of consecutive tasks. The list
    /// starts again when it runs out.
    Listed(Vec<(Vec<u32>, u32)>),
}

impl GpuBinding {
    pub fn read(options: &Options) -> Result<Option<Self>, SlurmError> {
        let Some(text) = options.get("gpu-bind") else {
            return Ok(None);
        };
        let invalid = || {
            SlurmError::error(format!("Invalid --gpu-bind argument: gpu:{text}"))
                .with_code(BAD_OPTION)
        };
        Self::parse(text).map(Some).ok_or_else(invalid)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("verbose,").unwrap_or(text);
        match text.split_once(':') {
            None if text == "none" || text == "closest" => Some(Self::All),
            Some(("per_task", count)) => positive(count).map(Self::PerTask),
            Some(("single", count)) => positive(count).map(Self::Single),
            Some(("map_gpu", list)) => Self::parse_list(list, gpu_at_index),
            Some(("mask_gpu", list)) => Self::parse_list(list, gpus_in_mask),
            _ => None,
        }
    }

    /// Reads a list such as `0*2,1`, where `*2` repeats an item for two tasks.
    fn parse_list(list: &str, parse_gpus: fn(&str) -> Option<Vec<u32>>) -> Option<Self> {
        let mut sets = Vec::new();
        for item in list.split(',') {
            let (gpus, tasks) = item.split_once('*').unwrap_or((item, "1"));
            sets.push((parse_gpus(gpus)?, positive(tasks)?));
        }
        Some(Self::Listed(sets))
    }

    /// The indices of the GPUs that a task sees, given its number on the node and how many GPUs the
    /// step has there. The result is empty if the binding names none of them.
    pub fn gpus_of_task(&self, task: u32, gpu_count: u32) -> Vec<u32> {
        let is_bound = |&gpu: &u32| match self {
            Self::All => true,
            Self::PerTask(each) => gpu.checked_div(*each) == Some(task),
            Self::Single(tasks) => task
                .checked_div(*tasks)
                .is_some_and(|block| block % gpu_count == gpu),
            Self::Listed(sets) => {
                let by_task = sets
                    .iter()
                    .flat_map(|(set, tasks)| std::iter::repeat_n(set, *tasks as usize));
                let own = by_task.cycle().nth(task as usize);
                own.is_some_and(|set| set.contains(&gpu))
            }
        };
        (0..gpu_count).filter(is_bound).collect()
    }
}

fn positive(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&count| count > 0)
}

fn gpu_at_index(text: &str) -> Option<Vec<u32>> {
    Some(vec![text.parse().ok()?])
}

fn gpus_in_mask(text: &str) -> Option<Vec<u32>> {
    let mask = u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()?;
    Some((0..u64::BITS).filter(|bit| mask >> bit & 1 == 1).collect())
}

//! What a job was asked for in Slurm's terms. It is kept as the job's memo and is read by nodes of other releases, so a
//! new field needs a default, and no field may change its form.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_protocol::Job;
use weir_protocol::text::OsText;

use crate::values::patterns::{self, Values};

pub const PARTITION_TAG: &str = "partition";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A signal that comes some seconds before the time limit, or when the job is preempted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: u8,
    pub seconds: u64,
    pub is_for_script: bool,
}

/// Where a script's or a step's streams go, as patterns.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Files {
    pub input: Option<OsText>,
    pub output: Option<OsText>,
    pub error: Option<OsText>,
    pub append: bool,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub is_batch: bool,
    /// For each node, how many tasks.
    pub tasks: Vec<u32>,
    pub cpus_on_node: u32,
    /// These are set only if they were asked for. Memory is in MiB.
    pub ntasks: Option<u32>,
    pub ntasks_per_node: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub gpus_per_task: Option<u32>,
    pub mem_per_node: Option<u64>,
    pub mem_per_cpu: Option<u64>,
    pub warning: Option<Warning>,
    pub no_requeue: bool,
    /// The script also gets the variables that a login on its node would set.
    pub login_environment: bool,
    pub folder: OsText,
    pub submit_folder: OsText,
    pub submit_host: String,
    pub files: Files,
    /// These are only shown.
    pub script: Option<String>,
    pub comment: Option<String>,
    pub dependency: Option<String>,
    pub constraint: Option<String>,
    pub required: String,
    pub excluded: String,
}

impl Plan {
    /// `None` for a job that came another way, or is another user's.
    pub fn stored_in(job: &Job) -> Option<Self> {
        serde_json::from_str(&job.memo)
            .ok()
            .filter(|plan: &Self| !plan.tasks.is_empty())
    }

    /// A job with no stored plan has what can be told without one.
    pub fn of(job: &Job) -> Self {
        Self::stored_in(job).unwrap_or_else(|| Self {
            tasks: vec![1; job.gang.unwrap_or(1) as usize],
            cpus_on_node: job.resources.get(weir_protocol::units::CPU).div_ceil(1000) as u32,
            mem_per_node: Some(job.resources.get(weir_protocol::units::MEM) >> 20)
                .filter(|&size| size > 0),
            folder: job.folder.clone(),
            ..Self::default()
        })
    }

    /// What Slurm would need of a node, as it may spread a job's tasks thinner.
    pub fn least_cpus(&self) -> u32 {
        match (self.ntasks, self.ntasks_per_node) {
            (Some(_), None) => self.cpus_per_task.unwrap_or(1),
            _ => self.cpus_on_node,
        }
    }

    pub fn output_pattern(&self, is_array: bool) -> OsText {
        let usual = if is_array {
            "slurm-%A_%a.out"
        } else {
            "slurm-%j.out"
        };
        self.files.output.clone().unwrap_or(usual.into())
    }

    pub fn path_of(&self, pattern: &OsText, values: Values) -> PathBuf {
        Path::new(self.folder.as_os_str()).join(patterns::expand(pattern, values))
    }
}

/// As evenly as they go, or with `per_node`, filling each in turn while leaving the rest one each.
pub fn spread(tasks: u32, nodes: u32, per_node: Option<u32>) -> Vec<u32> {
    let mut left = tasks;
    let share = |later: u32| {
        let count = per_node.map_or(left.div_ceil(later + 1), |most| {
            most.min(left.saturating_sub(later))
        });
        left -= count;
        count
    };
    (0..nodes).rev().map(share).collect()
}

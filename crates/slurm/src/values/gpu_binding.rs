//! `--gpu-bind`: which of a step's GPUs on a node each of its tasks there sees.

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::getopt::Given;

/// A GPU is named by its place among the step's, as it is in a Slurm that confines jobs to their devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuBinding {
    /// Weir binds no task to cores, so every GPU is also the `closest`.
    All,
    /// Each task has this many of its own.
    PerTask(u32),
    /// This many tasks in a row share one.
    Single(u32),
    /// Each set of GPUs is for a number of tasks in a row. The list starts again when it runs out.
    Listed(Vec<(Vec<u32>, u32)>),
}

impl GpuBinding {
    pub fn read(given: &Given) -> Result<Option<Self>, Fault> {
        let Some(text) = given.get("gpu-bind") else {
            return Ok(None);
        };
        let invalid =
            || Fault::error(format!("Invalid --gpu-bind argument: gpu:{text}")).with_code(255);
        Self::parse(text).map(Some).ok_or_else(invalid)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let positive = |text: &str| text.parse().ok().filter(|&count: &u32| count > 0);
        let listed = |list: &str, gpus: fn(&str) -> Option<Vec<u32>>| {
            let item = |item: &str| {
                let (set, tasks) = item.split_once('*').unwrap_or((item, "1"));
                Some((gpus(set)?, positive(tasks)?))
            };
            list.split(',')
                .map(item)
                .collect::<Option<_>>()
                .map(Self::Listed)
        };
        let text = text.strip_prefix("verbose,").unwrap_or(text);
        match text.split_once(':') {
            None => ["none", "closest"].contains(&text).then_some(Self::All),
            Some(("per_task", count)) => positive(count).map(Self::PerTask),
            Some(("single", count)) => positive(count).map(Self::Single),
            Some(("map_gpu", list)) => listed(list, |place| Some(vec![place.parse().ok()?])),
            Some(("mask_gpu", list)) => listed(list, |mask| {
                let mask = u64::from_str_radix(mask.trim_start_matches("0x"), 16).ok()?;
                Some(
                    (0..u64::BITS)
                        .filter(|place| mask >> place & 1 == 1)
                        .collect(),
                )
            }),
            Some(_) => None,
        }
    }

    /// The places for the task with this number on its node. It is empty if none of the `gpus` is meant.
    pub fn places(&self, task: u32, gpus: u32) -> Vec<u32> {
        let is_meant = |&place: &u32| match self {
            Self::All => true,
            Self::PerTask(each) => place.checked_div(*each) == Some(task),
            Self::Single(tasks) => task.checked_div(*tasks).map(|turn| turn % gpus) == Some(place),
            Self::Listed(sets) => {
                let in_turn = sets
                    .iter()
                    .flat_map(|(set, tasks)| std::iter::repeat_n(set, *tasks as usize));
                in_turn
                    .cycle()
                    .nth(task as usize)
                    .is_some_and(|set| set.contains(&place))
            }
        };
        (0..gpus).filter(is_meant).collect()
    }
}

//! How many of a job's GPUs a step has on each node, and which of them each task sees.

use weir_protocol::units::GPU;

use super::allocation::Allocation;
use super::options::count;
use super::size::{gpu_option, gres_on_node};
use super::variables;
use crate::error::SlurmError;
use crate::getopt::Options;
use crate::values::gpu_binding::GpuBinding;

pub struct StepGpus {
    /// With neither count, the step sees all of the job's GPUs and keeps no other step from them.
    on_node: Option<u32>,
    pub per_task: Option<u32>,
    pub binding: Option<GpuBinding>,
}

/// How many GPUs the options ask for on each of this many nodes.
pub fn asked_on_node(options: &Options, nodes: u32) -> Result<Option<u32>, SlurmError> {
    if options
        .get("gres")
        .is_some_and(|list| list.eq_ignore_ascii_case("none"))
    {
        return Ok(Some(0));
    }
    let listed = gres_on_node(options)?
        .into_iter()
        .find(|gres| gres.name == GPU)
        .map(|gres| gres.count);
    let share_of_all = gpu_option(options, "gpus")?.map(|all| all.count.div_ceil(nodes));
    Ok(listed.or(share_of_all))
}

fn asked_per_task(options: &Options) -> Result<Option<u32>, SlurmError> {
    Ok(gpu_option(options, "gpus-per-task")?.map(|each| each.count))
}

impl StepGpus {
    /// `tasks` has the count for each of the step's nodes. `made_the_job` says that the same
    /// options made the allocation.
    pub fn new(
        allocation: &Allocation,
        options: &Options,
        tasks: &[u32],
        made_the_job: bool,
    ) -> Result<Self, SlurmError> {
        let nodes = tasks.len() as u32;
        let most_tasks = tasks.iter().copied().max().unwrap_or(1);
        let inherited = variables::inherited_gpu_options()?;

        let own_tasks_per_gpu = count(options, &["ntasks-per-gpu"])?;

        let mut on_node = if made_the_job {
            None
        } else {
            asked_on_node(options, nodes)?
        };
        let mut per_task = asked_per_task(options)?;
        if on_node.is_none() && per_task.is_none() && !made_the_job {
            // A variable that only repeats what the whole job has leaves its steps free to share
            // that.
            let fits = |each: &u32| each.saturating_mul(most_tasks) <= allocation.gpus_on_node;
            per_task = asked_per_task(&inherited)?
                .or(allocation.details.gpus_per_task)
                .filter(fits);
            on_node = match own_tasks_per_gpu {
                Some(sharers) => Some(most_tasks.div_ceil(sharers)),
                None => {
                    asked_on_node(&inherited, nodes)?.filter(|&gpus| gpus < allocation.gpus_on_node)
                }
            };
        }
        let tasks_per_gpu = own_tasks_per_gpu.or(count(&inherited, &["ntasks-per-gpu"])?);
        let implied = per_task
            .filter(|&each| each > 0)
            .map(GpuBinding::PerTask)
            .or(tasks_per_gpu.map(GpuBinding::Single));
        Ok(Self {
            on_node,
            per_task,
            binding: GpuBinding::read(options)?.or(implied),
        })
    }

    /// How many GPUs the step has on a node with this many of its tasks.
    pub fn for_tasks(&self, tasks: u32) -> Option<u32> {
        self.on_node
            .max(self.per_task.map(|each| each.saturating_mul(tasks)))
    }
}

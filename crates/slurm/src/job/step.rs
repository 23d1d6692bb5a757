//! Which of an allocation's nodes a step uses, and what on each.

use weir_protocol::agent::STEP_VARIABLE;
use weir_protocol::text::OsText;
use weir_protocol::units::{CPU, GPU};
use weir_protocol::{
    Condition, Gate, JobId, Milestone, Output, Resources, Run, Submission, Within, Wrapped,
};

use super::allocation::Allocation;
use super::details::distribute_tasks;
use super::options::{count, hosts, node_count, program_name};
use super::size::check_distribution;
use super::step_gpus::{StepGpus, asked_on_node};
use super::{export, request, variables};
use crate::values::MILLIS_PER_UNIT;

use crate::error::SlurmError;
use crate::getopt::Options;
use crate::node::step::{self, StepLaunch};
use crate::node::{LAUNCH_VARIABLE, PROGRAM};
use crate::values::gpu_binding::GpuBinding;

/// Slurm has two names for this option.
const TASKS_PER_NODE: [&str; 2] = ["ntasks-per-node", "tasks-per-node"];

pub struct Step {
    pub launch: StepLaunch,
    /// For each of the step's nodes, its index among the allocation's. `None` is whichever has
    /// room.
    node_indices: Vec<Option<u32>>,
    environment: Vec<OsText>,
    gpus: StepGpus,
    /// Whether the step runs beside others, and so reserves none of the job's CPUs and GPUs.
    overlaps: bool,
}

/// Where a step's tasks run.
struct StepLayout {
    /// The step's nodes, as indices into the allocation's.
    node_indices: Vec<usize>,
    /// How many tasks each of them has.
    tasks: Vec<u32>,
    /// The step has one node, and any of the job's will do.
    is_anywhere: bool,
    /// The count of tasks is the job's own, so the tasks have room whatever CPUs they have.
    is_jobs_own: bool,
}

/// Slurm's words for refusing a step.
pub fn refuse(allocation: &Allocation, cause: &str) -> SlurmError {
    SlurmError::error(format!(
        "Unable to create step for job {}: {cause}",
        allocation.raw_id()
    ))
}

impl StepLayout {
    fn new(
        allocation: &Allocation,
        size: &Options,
        own_cpus: Option<u32>,
    ) -> Result<Self, SlurmError> {
        let details = &allocation.details;
        let required = hosts(size, "nodelist")?;
        let excluded = hosts(size, "exclude")?;
        let mut node_indices: Vec<_> = (0..allocation.nodes.len())
            .filter(|&index| !excluded.contains(&allocation.nodes[index]))
            .collect();
        node_indices.sort_by_key(|&index| !required.contains(&allocation.nodes[index]));
        if node_indices.is_empty() || required.iter().any(|name| !allocation.nodes.contains(name)) {
            return Err(refuse(
                allocation,
                "Requested node configuration is not available",
            ));
        }

        // A step has all of the job's nodes unless it counts fewer. Naming some only says that they
        // are among its own.
        let ntasks = count(size, &["ntasks"])?;
        let per_node = count(size, &TASKS_PER_NODE)?;
        let by_tasks = ntasks
            .zip(per_node)
            .map(|(tasks, each)| tasks.div_ceil(each));
        let asked = node_count(size)?.map(|(least, _)| least).or(by_tasks);
        let nodes = asked
            .unwrap_or(node_indices.len() as u32)
            .min(ntasks.unwrap_or(u32::MAX));
        if nodes as usize > node_indices.len() {
            return Err(SlurmError::error(format!(
                "Only allocated {} nodes asked for {nodes}",
                node_indices.len()
            )));
        }
        let is_anywhere = nodes == 1
            && node_indices.len() == allocation.nodes.len()
            && node_indices.len() > 1
            && required.is_empty();
        node_indices.truncate(nodes as usize);
        node_indices.sort_unstable();

        let has_all_nodes = node_indices.len() == allocation.nodes.len();
        let tasks_per_gpu = count(size, &["ntasks-per-gpu"])?;
        let gpus = asked_on_node(size, nodes)?;
        let by_gpus = tasks_per_gpu
            .zip(gpus)
            .map(|(each, gpus)| each.saturating_mul(gpus).max(1));
        let per_node = per_node.or(by_gpus);
        let total = ntasks.or(per_node.map(|each| each.saturating_mul(nodes)));
        let tasks = match (total, details.ntasks, own_cpus) {
            (Some(tasks), ..) => distribute_tasks(tasks, nodes, per_node),
            (None, Some(_), _) if has_all_nodes => details.tasks.clone(),
            // As in Slurm, fewer nodes do not mean fewer tasks.
            (None, Some(tasks), _) => distribute_tasks(tasks, nodes, None),
            (None, None, Some(cpus)) => {
                vec![(details.cpus_on_node / cpus).max(1); node_indices.len()]
            }
            (None, None, None) => vec![1; node_indices.len()],
        };
        let is_jobs_own = total.is_none() && has_all_nodes && own_cpus.is_none();
        Ok(Self {
            node_indices,
            tasks,
            is_anywhere,
            is_jobs_own,
        })
    }
}

/// The job's variables are defaults for what the command line leaves open.
fn with_changed_counts(allocation: &Allocation, options: &Options) -> Result<Options, SlurmError> {
    let mut counts = if options.has("jobid") {
        Options::default()
    } else {
        variables::changed_counts(allocation)?
    };
    if options.last_of(&TASKS_PER_NODE).is_some() {
        counts.settings.retain(|setting| setting.name != "ntasks");
    }
    Ok(counts.overridden_by(options.clone()))
}

/// In place of a file, `--input`, `--output` and `--error` take `all`, or the one task whose stream
/// is srun's. This removes either from the pattern, and returns that task.
fn take_only_task(pattern: &mut Option<OsText>, tasks: u32) -> Option<u32> {
    let word = pattern.as_ref()?.lossy();
    let task = word.parse().ok().filter(|&task| task < tasks);
    if task.is_some() || word.eq_ignore_ascii_case("all") {
        *pattern = None;
    }
    task
}

impl Step {
    /// `made_the_job` says that the allocation was made for this step, by the same options.
    pub fn new(
        allocation: Allocation,
        options: &Options,
        made_the_job: bool,
    ) -> Result<Self, SlurmError> {
        let details = &allocation.details;
        let size = if made_the_job {
            Options::default()
        } else {
            with_changed_counts(&allocation, options)?
        };
        let is_new_constraint = size
            .get("constraint")
            .is_some_and(|own| details.constraint.as_deref() != Some(own));
        if is_new_constraint && allocation.nodes.len() > 1 {
            return Err(SlurmError::unsupported(
                "A step's own --constraint, in a job of several nodes,",
            ));
        }
        let own_cpus = count(options, &["cpus-per-task"])?;
        let StepLayout {
            node_indices,
            tasks,
            is_anywhere,
            is_jobs_own,
        } = StepLayout::new(&allocation, &size, own_cpus)?;
        let most_tasks = tasks.iter().copied().max().unwrap_or(1);
        // With one node, or one task on each, every distribution is the same.
        if tasks.len() > 1 && most_tasks > 1 {
            check_distribution(options)?;
        }

        let fits =
            |each: &u32| u64::from(*each) * u64::from(most_tasks) <= details.cpus_on_node.into();
        let cpus_per_task = own_cpus.or(details.cpus_per_task.filter(fits));
        if !fits(&cpus_per_task.unwrap_or(1)) && !options.has("overcommit") && !is_jobs_own {
            return Err(refuse(
                &allocation,
                "More processors requested than permitted",
            ));
        }
        let gpus = StepGpus::new(&allocation, options, &tasks, made_the_job)?;
        if gpus
            .for_tasks(most_tasks)
            .is_some_and(|gpus| gpus > allocation.gpus_on_node)
        {
            return Err(refuse(
                &allocation,
                "Invalid generic resource (gres) specification",
            ));
        }

        let mut environment = export::environment(options)?;
        if made_the_job {
            variables::apply(
                &mut environment,
                variables::of_a_new_job(&Options::default()),
            );
        }
        let total = tasks.iter().sum();
        let mut files = request::files(options)?;
        let named_reader = take_only_task(&mut files.input, u32::MAX);
        let only_reader = named_reader.or(options.has("pty").then_some(0));
        if only_reader.is_some() {
            files.input = None;
        }
        let only_output = take_only_task(&mut files.output, total);
        let only_error = if files.error.is_some() {
            take_only_task(&mut files.error, total)
        } else {
            only_output
        };
        let mut named_nodes = Vec::new();
        if !is_anywhere {
            named_nodes.extend(
                node_indices
                    .iter()
                    .map(|&index| allocation.nodes[index].clone()),
            );
        }
        let is_exact = own_cpus.is_some() || options.has("exact") || options.has("exclusive");
        let launch = StepLaunch {
            nodes: named_nodes,
            tasks,
            node_number: 0,
            cpus_per_task,
            gpus_per_task: gpus
                .per_task
                .filter(|&each| gpus.binding == Some(GpuBinding::PerTask(each))),
            folder: request::folder(options.bytes("chdir"))?,
            files,
            only_reader,
            labels: options.has("label"),
            stops_at_failure: options
                .get("kill-on-bad-exit")
                .is_some_and(|value| value != "0"),
            name: options.get("job-name").map(String::from),
            is_exact: is_exact && !made_the_job && !options.has("whole"),
            gpus: None,
            gpu_binding: gpus.binding.clone(),
            only_output,
            only_error,
            is_unbuffered: options.has("unbuffered") && !options.has("pty"),
            keeps_jobs_counts: options.has("preserve-env"),
            wait_seconds: if options.get("wait") == Some("0") {
                None
            } else {
                count(options, &["wait"])?
            },
            allocation,
        };
        let overlaps = options.has("overlap")
            || options.has("overcommit")
            || std::env::var_os(STEP_VARIABLE).is_some();
        let node_indices = node_indices
            .into_iter()
            .map(|index| (!is_anywhere).then_some(index as u32))
            .collect();
        Ok(Self {
            launch,
            node_indices,
            environment,
            gpus,
            overlaps,
        })
    }

    /// The job that runs the step on one of its nodes. The manager gives the first of them the
    /// step's number. Each starts after the `previous`, as two steps that each took a node that the
    /// other needs might wait for ever.
    pub fn submission(
        &self,
        node_number: usize,
        number: Option<u32>,
        previous: Option<JobId>,
        options: &Options,
    ) -> Result<Submission, SlurmError> {
        let allocation = &self.launch.allocation;
        let tasks = self.launch.tasks[node_number];
        let gpus = self.gpus.for_tasks(tasks);
        let launch = StepLaunch {
            node_number: node_number as u32,
            gpus,
            ..self.launch.clone()
        };
        let mut environment = self.environment.clone();
        export::set(
            &mut environment,
            LAUNCH_VARIABLE,
            serde_json::to_string(&launch).expect("the launch is plain data"),
        );
        let cpus = if options.has("whole") {
            allocation.details.cpus_on_node
        } else {
            launch.cpus_of_tasks()
        };
        let mut resources = Resources::default();
        if !self.overlaps {
            for (name, count) in [(CPU, cpus), (GPU, gpus.unwrap_or(0))] {
                resources
                    .0
                    .insert(name.into(), u64::from(count) * MILLIS_PER_UNIT);
            }
        }
        let host_task = match allocation.array {
            Some(_) => Some(allocation.index),
            None => self.node_indices[node_number],
        };
        let program: Vec<OsText> = options.operands.iter().cloned().map(Into::into).collect();
        Ok(Submission {
            run: Run {
                command: [PROGRAM.into(), step::SUBCOMMAND.into()]
                    .into_iter()
                    .chain(program.clone())
                    .collect(),
                folder: "/".into(),
                umask: request::own_umask(),
                time_limit: request::time_limit(options)?,
                one_stream: weir_console::output::streams_are_one(),
                ..Run::default()
            },
            wraps: Some(Wrapped {
                command: program,
                folder: launch.folder,
                output: Output::Kept,
            }),
            environment,
            name: options
                .get("job-name")
                .map(String::from)
                .or(options.operands.first().map(program_name)),
            resources,
            attached: true,
            within: Some(Within {
                job: allocation.id,
                task: host_task,
                step: number,
            }),
            gate: previous.filter(|_| !self.overlaps).map(|job| Gate {
                conditions: vec![Condition {
                    job,
                    task: None,
                    has: Milestone::Started,
                }],
                ..Gate::default()
            }),
            // sacct reads the count of tasks from the memo.
            memo: tasks.to_string(),
            ..Submission::default()
        })
    }
}

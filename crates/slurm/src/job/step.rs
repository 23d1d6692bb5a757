//! Which of an allocation's nodes a step uses, and what on each.

use weir_protocol::agent::STEP_VARIABLE;
use weir_protocol::text::OsText;
use weir_protocol::units::{CPU, GPU};
use weir_protocol::{
    Condition, Gate, JobId, Milestone, Output, Resources, Run, Submission, Within, Wrapped,
};

use super::allocation::Allocation;
use super::options::{count, hosts, node_count, program_name};
use super::plan::spread;
use super::size::check_distribution;
use super::step_gpus::{StepGpus, asked_on_node};
use super::{export, request, variables};
use crate::values::MILLIS_PER_UNIT;

use crate::fault::Fault;
use crate::getopt::Given;
use crate::node::step::{self, Orders};
use crate::node::{ORDERS, PROGRAM};
use crate::values::gpu_binding::GpuBinding;

/// Slurm has two names for this option.
const TASKS_PER_NODE: [&str; 2] = ["ntasks-per-node", "tasks-per-node"];

pub struct Step {
    pub orders: Orders,
    /// For each of the step's nodes, its index among the allocation's. `None` is whichever has
    /// room.
    node_indices: Vec<Option<u32>>,
    environment: Vec<OsText>,
    gpus: StepGpus,
    /// Whether the step runs beside others, and so reserves none of the job's CPUs and GPUs.
    overlaps: bool,
}

/// Where a step's tasks run.
struct Layout {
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
pub fn refuse(allocation: &Allocation, cause: &str) -> Fault {
    Fault::error(format!(
        "Unable to create step for job {}: {cause}",
        allocation.raw_id()
    ))
}

impl Layout {
    fn new(allocation: &Allocation, size: &Given, own_cpus: Option<u32>) -> Result<Self, Fault> {
        let plan = &allocation.plan;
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
            return Err(Fault::error(format!(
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
        let tasks = match (total, plan.ntasks, own_cpus) {
            (Some(tasks), ..) => spread(tasks, nodes, per_node),
            (None, Some(_), _) if has_all_nodes => plan.tasks.clone(),
            // As in Slurm, fewer nodes do not mean fewer tasks.
            (None, Some(tasks), _) => spread(tasks, nodes, None),
            (None, None, Some(cpus)) => vec![(plan.cpus_on_node / cpus).max(1); node_indices.len()],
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
fn with_changed_counts(allocation: &Allocation, given: &Given) -> Result<Given, Fault> {
    let mut counts = if given.has("jobid") {
        Given::default()
    } else {
        variables::changed_counts(allocation)?
    };
    if given.last_of(&TASKS_PER_NODE).is_some() {
        counts.options.retain(|setting| setting.name != "ntasks");
    }
    Ok(counts.overridden_by(given.clone()))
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
    /// `is_whole` says that the allocation was made for this step, by the same options.
    pub fn new(allocation: Allocation, given: &Given, is_whole: bool) -> Result<Self, Fault> {
        let plan = &allocation.plan;
        let size = if is_whole {
            Given::default()
        } else {
            with_changed_counts(&allocation, given)?
        };
        let is_new_constraint = size
            .get("constraint")
            .is_some_and(|own| plan.constraint.as_deref() != Some(own));
        if is_new_constraint && allocation.nodes.len() > 1 {
            return Err(Fault::unsupported(
                "A step's own --constraint, in a job of several nodes,",
            ));
        }
        let own_cpus = count(given, &["cpus-per-task"])?;
        let Layout {
            node_indices,
            tasks,
            is_anywhere,
            is_jobs_own,
        } = Layout::new(&allocation, &size, own_cpus)?;
        let most_tasks = tasks.iter().copied().max().unwrap_or(1);
        // With one node, or one task on each, every distribution is the same.
        if tasks.len() > 1 && most_tasks > 1 {
            check_distribution(given)?;
        }

        let fits =
            |each: &u32| u64::from(*each) * u64::from(most_tasks) <= plan.cpus_on_node.into();
        let cpus_per_task = own_cpus.or(plan.cpus_per_task.filter(fits));
        if !fits(&cpus_per_task.unwrap_or(1)) && !given.has("overcommit") && !is_jobs_own {
            return Err(refuse(
                &allocation,
                "More processors requested than permitted",
            ));
        }
        let gpus = StepGpus::new(&allocation, given, &tasks, is_whole)?;
        if gpus
            .for_tasks(most_tasks)
            .is_some_and(|gpus| gpus > allocation.gpus_on_node)
        {
            return Err(refuse(
                &allocation,
                "Invalid generic resource (gres) specification",
            ));
        }

        let mut environment = export::environment(given)?;
        if is_whole {
            variables::apply(&mut environment, variables::of_a_new_job(&Given::default()));
        }
        let total = tasks.iter().sum();
        let mut files = request::files(given)?;
        let named_reader = take_only_task(&mut files.input, u32::MAX);
        let only_reader = named_reader.or(given.has("pty").then_some(0));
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
        let is_exact = own_cpus.is_some() || given.has("exact") || given.has("exclusive");
        let orders = Orders {
            nodes: named_nodes,
            tasks,
            node_number: 0,
            cpus_per_task,
            gpus_per_task: gpus
                .per_task
                .filter(|&each| gpus.binding == Some(GpuBinding::PerTask(each))),
            folder: request::folder(given.bytes("chdir"))?,
            files,
            only_reader,
            labels: given.has("label"),
            stops_at_failure: given
                .get("kill-on-bad-exit")
                .is_some_and(|value| value != "0"),
            name: given.get("job-name").map(String::from),
            is_exact: is_exact && !is_whole && !given.has("whole"),
            gpus: None,
            gpu_binding: gpus.binding.clone(),
            only_output,
            only_error,
            is_unbuffered: given.has("unbuffered") && !given.has("pty"),
            keeps_jobs_counts: given.has("preserve-env"),
            wait_seconds: if given.get("wait") == Some("0") {
                None
            } else {
                count(given, &["wait"])?
            },
            allocation,
        };
        let overlaps = given.has("overlap")
            || given.has("overcommit")
            || std::env::var_os(STEP_VARIABLE).is_some();
        let node_indices = node_indices
            .into_iter()
            .map(|index| (!is_anywhere).then_some(index as u32))
            .collect();
        Ok(Self {
            orders,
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
        given: &Given,
    ) -> Result<Submission, Fault> {
        let allocation = &self.orders.allocation;
        let tasks = self.orders.tasks[node_number];
        let gpus = self.gpus.for_tasks(tasks);
        let orders = Orders {
            node_number: node_number as u32,
            gpus,
            ..self.orders.clone()
        };
        let mut environment = self.environment.clone();
        export::set(
            &mut environment,
            ORDERS,
            serde_json::to_string(&orders).expect("the launch is plain data"),
        );
        let cpus = if given.has("whole") {
            allocation.plan.cpus_on_node
        } else {
            orders.cpus_of_tasks()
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
        let program: Vec<OsText> = given.operands.iter().cloned().map(Into::into).collect();
        Ok(Submission {
            run: Run {
                command: [PROGRAM.into(), step::WORD.into()]
                    .into_iter()
                    .chain(program.clone())
                    .collect(),
                folder: "/".into(),
                umask: request::own_umask(),
                time_limit: request::time_limit(given)?,
                one_stream: weir_console::output::streams_are_one(),
                ..Run::default()
            },
            wraps: Some(Wrapped {
                command: program,
                folder: orders.folder,
                output: Output::Kept,
            }),
            environment,
            name: given
                .get("job-name")
                .map(String::from)
                .or(given.operands.first().map(program_name)),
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

//! Which of an allocation's nodes a step uses, and what on each.

use weir_api::units::{CPU, GPU};
use weir_api::{Condition, Gate, JobId, Milestone, Resources, Submission, Within};

use super::allocation::Allocation;
use super::options::{count, hosts, node_count};
use super::plan::{Files, spread};
use super::size::bad_gres;
use super::{export, request};
use crate::commands::salloc::program_name;
use crate::fault::Fault;
use crate::getopt::Given;
use crate::node::step::{self, Orders};
use crate::node::{ORDERS, PROGRAM};
use crate::values;

pub struct Step {
    pub orders: Orders,
    /// For each of its nodes, which of the allocation's that is. `None` is whichever has room.
    places: Vec<Option<u32>>,
    /// What each task keeps other steps from having.
    cpus_per_task: u32,
    gpus_on_node: Option<u32>,
    overlaps: bool,
}

impl Step {
    /// `is_whole` says that the allocation was made for it, by the same options.
    pub fn new(allocation: Allocation, given: &Given, is_whole: bool) -> Result<Self, Fault> {
        let refuse = |cause: &str| {
            Fault::error(format!("Unable to create step for job {}: {cause}", allocation.raw_id()))
        };
        let (plan, nothing) = (&allocation.plan, Given::default());
        let size = if is_whole { &nothing } else { given };
        let (required, excluded) = (hosts(size, "nodelist")?, hosts(size, "exclude")?);
        let mut places: Vec<_> = (0..allocation.nodes.len())
            .filter(|&place| !excluded.contains(&allocation.nodes[place]))
            .collect();
        places.sort_by_key(|&place| !required.contains(&allocation.nodes[place]));
        if places.is_empty() || required.iter().any(|name| !allocation.nodes.contains(name)) {
            return Err(refuse("Requested node configuration is not available"));
        }

        let (ntasks, per_node) =
            (count(size, &["ntasks"])?, count(size, &["ntasks-per-node", "tasks-per-node"])?);
        let by_tasks = ntasks.zip(per_node).map(|(tasks, each)| tasks.div_ceil(each));
        let asked = node_count(size)?
            .map(|(least, _)| least)
            .or((!required.is_empty()).then_some(required.len() as u32))
            .or(by_tasks);
        let nodes = asked.unwrap_or(places.len() as u32).min(ntasks.unwrap_or(u32::MAX));
        if nodes as usize > places.len() {
            return Err(Fault::error(format!("Only allocated {} nodes asked for {nodes}", places.len())));
        }
        let is_anywhere =
            nodes == 1 && places.len() == allocation.nodes.len() && places.len() > 1 && required.is_empty();
        places.truncate(nodes as usize);
        places.sort_unstable();
        let tasks = match ntasks.or(per_node.map(|each| each.saturating_mul(nodes))) {
            Some(tasks) => spread(tasks, nodes, per_node),
            None => places.iter().map(|&place| plan.tasks[place]).collect(),
        };

        let (own_cpus, most) = (count(given, &["cpus-per-task"])?, tasks.iter().copied().max().unwrap_or(1));
        let fits = |each: &u32| u64::from(*each) * u64::from(most) <= plan.cpus_on_node.into();
        let cpus_per_task = own_cpus.or(plan.cpus_per_task.filter(fits));
        let overlaps = given.has("overlap")
            || given.has("overcommit")
            || std::env::var_os(weir_api::agent::STEP_VARIABLE).is_some();
        let is_overcommitted = given.has("overcommit") || (ntasks.is_none() && own_cpus.is_none());
        if !fits(&cpus_per_task.unwrap_or(1)) && !is_overcommitted {
            return Err(refuse("More processors requested than permitted"));
        }

        let gpus = |name| {
            size.get(name)
                .map(|text| values::gres(&format!("gpu:{text}")).map(|gres| gres.count).ok_or_else(bad_gres))
                .transpose()
        };
        let listed = size
            .list("gres")
            .into_iter()
            .filter_map(values::gres)
            .find(|gres| gres.name == GPU)
            .map(|gres| gres.count);
        let on_node = listed.or(gpus("gpus-per-node")?).or(gpus("gpus")?.map(|all| all.div_ceil(nodes)));
        let gpus_per_task = gpus("gpus-per-task")?
            .or(plan.gpus_per_task.filter(|_| on_node.is_none() && most <= plan.tasks[0]));

        let files = request::files(given)?;
        let only_reader =
            files.input.as_ref().and_then(|word| word.parse().ok()).or(given.has("pty").then_some(0));
        let orders = Orders {
            nodes: places
                .iter()
                .filter(|_| !is_anywhere)
                .map(|&place| allocation.nodes[place].clone())
                .collect(),
            tasks,
            node_number: 0,
            cpus_per_task,
            gpus_per_task,
            folder: request::folder(given.get("chdir"))?,
            files: Files {
                input: files.input.filter(|word| only_reader.is_none() && !word.eq_ignore_ascii_case("all")),
                ..files
            },
            only_reader,
            labels: given.has("label"),
            stops_at_failure: given.get("kill-on-bad-exit").is_some_and(|value| value != "0"),
            allocation,
        };
        let places = places.into_iter().map(|place| (!is_anywhere).then_some(place as u32)).collect();
        Ok(Self {
            orders,
            places,
            cpus_per_task: cpus_per_task.unwrap_or(1),
            gpus_on_node: on_node,
            overlaps,
        })
    }

    /// The job for one of its nodes. The first is given the step's number. Each starts after the `previous`, as two
    /// steps that each took a node that the other needs might wait for ever.
    pub fn submission(
        &self,
        node_number: usize,
        number: Option<u32>,
        previous: Option<JobId>,
        given: &Given,
    ) -> Result<Submission, Fault> {
        let (allocation, tasks) = (&self.orders.allocation, u64::from(self.orders.tasks[node_number]));
        let orders = Orders { node_number: node_number as u32, ..self.orders.clone() };
        let mut environment = export::environment(given.get("export"));
        export::set(&mut environment, ORDERS, &serde_json::to_string(&orders).expect("it is plain text"));
        let cpus = (tasks * u64::from(self.cpus_per_task)).min(allocation.plan.cpus_on_node.into());
        let gpus = self
            .gpus_on_node
            .map(u64::from)
            .or(orders.gpus_per_task.map(|each| u64::from(each) * tasks))
            .unwrap_or(0);
        let taken = [(CPU.to_owned(), cpus * 1000), (GPU.to_owned(), gpus * 1000)]
            .into_iter()
            .filter(|_| !self.overlaps);
        Ok(Submission {
            command: [PROGRAM.into(), step::WORD.into()]
                .into_iter()
                .chain(given.operands.iter().cloned().map(Into::into))
                .collect(),
            folder: "/".into(),
            environment,
            umask: request::own_umask(),
            name: given.get("job-name").map(String::from).or(given.operands.first().map(program_name)),
            resources: Resources(taken.collect()),
            time_limit: request::time_limit(given)?,
            attached: true,
            one_stream: weir_console::output::streams_are_one(),
            within: Some(Within {
                job: allocation.id,
                task: allocation.array.as_ref().map_or(self.places[node_number], |_| Some(allocation.index)),
                step: number,
            }),
            gate: previous.filter(|_| !self.overlaps).map(|job| Gate {
                conditions: vec![Condition { job, task: None, has: Milestone::Started }],
                ..Gate::default()
            }),
            memo: tasks.to_string(),
            ..Submission::default()
        })
    }
}

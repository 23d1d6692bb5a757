//! How many nodes a job has, and what on each. Slurm packs tasks wherever they fit; here every node of a job has the
//! same, so the fewest nodes are taken that some kind of node allows.

use weir_protocol::limits::MAX_GANG;
use weir_protocol::units::{CPU, GPU, MEM};
use weir_protocol::{Node, Resources};

use super::options::{MEMORY, count, node_count};
use super::plan::{Plan, spread};
use crate::fault::Fault;
use crate::getopt::Given;
use crate::values::gpu_binding::GpuBinding;
use crate::values::{self, Gres};

pub struct Size {
    nodes: Option<(u32, u32)>,
    ntasks: Option<u32>,
    per_node: Option<u32>,
    cpus_per_task: Option<u32>,
    cpus_per_gpu: Option<u32>,
    least_cpus: u32,
    /// The option that asks for it, and MiB.
    memory: Option<(&'static str, u64)>,
    /// For each node, for each task, and in all.
    pub gres: Vec<Gres>,
    gpus_per_task: Option<Gres>,
    gpus: Option<Gres>,
    overcommits: bool,
}

pub fn bad_gres() -> Fault {
    Fault::error("Invalid generic resource (gres) specification")
}

/// The value of `--gpus`, `--gpus-per-node` or `--gpus-per-task`.
pub fn gpu_option(given: &Given, name: &str) -> Result<Option<Gres>, Fault> {
    given
        .get(name)
        .map(|text| values::gres(&format!("gpu:{text}")).ok_or_else(bad_gres))
        .transpose()
}

/// What each node must have. A resource that is named twice counts once, and `--gres` overrides `--gpus-per-node`.
pub fn gres_on_node(given: &Given) -> Result<Vec<Gres>, Fault> {
    let list = given
        .get("gres")
        .filter(|list| !list.eq_ignore_ascii_case("none"))
        .unwrap_or_default();
    let mut all = Vec::<Gres>::new();
    for item in list.split(',').filter(|item| !item.is_empty()) {
        let gres = values::gres(item).ok_or_else(bad_gres)?;
        all.retain(|earlier| earlier.name != gres.name || earlier.kind != gres.kind);
        all.push(gres);
    }
    if let Some(per_node) = gpu_option(given, "gpus-per-node")? {
        match all.iter_mut().find(|gres| gres.name == GPU) {
            Some(listed) => listed.kind = listed.kind.take().or(per_node.kind),
            None => all.push(per_node),
        }
    }
    Ok(all)
}

/// Refuses a `--distribution` that would put ranks on other nodes than `block` does.
pub fn check_distribution(given: &Given) -> Result<(), Fault> {
    // Its first part says which rank goes to which node. The rest is about sockets and cores.
    match given.get("distribution") {
        Some(text) if !matches!(text.split([':', ',']).next(), Some("block" | "*")) => {
            Err(Fault::unsupported(&format!("--distribution={text}")))
        }
        _ => Ok(()),
    }
}

impl Size {
    pub fn read(given: &Given) -> Result<Self, Fault> {
        check_distribution(given)?;
        GpuBinding::read(given)?;
        let memory = given.last_of(&MEMORY).map(|(name, text)| {
            values::mebibytes(text)
                .map(|size| (name, size))
                .ok_or_else(|| Fault::invalid(name))
        });
        let mut size = Self {
            nodes: node_count(given)?,
            ntasks: count(given, &["ntasks"])?,
            per_node: count(given, &["ntasks-per-node", "tasks-per-node"])?,
            cpus_per_task: count(given, &["cpus-per-task"])?,
            cpus_per_gpu: count(given, &["cpus-per-gpu"])?,
            least_cpus: count(given, &["mincpus"])?.unwrap_or(1),
            memory: memory.transpose()?,
            gres: gres_on_node(given)?,
            gpus_per_task: gpu_option(given, "gpus-per-task")?,
            gpus: gpu_option(given, "gpus")?,
            overcommits: given.has("overcommit"),
        };
        if let Some(per_gpu) = count(given, &["ntasks-per-gpu"])? {
            match (
                size.ntasks,
                size.gpus_on_node(1, 1).min(u32::MAX.into()) as u32,
            ) {
                (Some(tasks), 0) => {
                    size.gpus = Some(Gres {
                        name: GPU.into(),
                        kind: None,
                        count: tasks.div_ceil(per_gpu),
                    })
                }
                (None, gpus @ 1..) if size.gpus.is_some() => {
                    size.ntasks = Some(gpus.saturating_mul(per_gpu))
                }
                (None, gpus @ 1..) => size.per_node = Some(gpus.saturating_mul(per_gpu)),
                _ => {}
            }
        } else if let (None, None, Some(all), Some(each @ Gres { count: 1.., .. })) =
            (size.ntasks, size.per_node, &size.gpus, &size.gpus_per_task)
        {
            size.ntasks = Some((all.count / each.count).max(1));
        }
        Ok(size)
    }

    /// The types of GPU that it names.
    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.gres
            .iter()
            .chain(&self.gpus_per_task)
            .chain(&self.gpus)
            .filter_map(|gres| gres.kind.as_deref())
    }

    pub fn depends_on_nodes(&self) -> bool {
        let (least, most) = self.node_range(0);
        least < most || self.memory == Some(("mem", 0))
    }

    /// More nodes than tasks would have nothing to run.
    pub fn surplus_nodes(&self) -> Option<(u32, u32)> {
        self.ntasks
            .zip(self.nodes)
            .filter(|&(tasks, (least, _))| tasks < least)
            .map(|(tasks, (least, _))| (tasks, least))
    }

    fn node_range(&self, named: u32) -> (u32, u32) {
        let needed = self
            .ntasks
            .zip(self.per_node)
            .map_or(1, |(tasks, each)| tasks.div_ceil(each));
        let most_useful = self
            .ntasks
            .or(self.gpus.as_ref().map(|gpus| gpus.count))
            .unwrap_or(1);
        let (least, most) = self.nodes.unwrap_or(if named > 0 {
            (named, named)
        } else {
            (
                1,
                if self.per_node.is_some() {
                    1
                } else {
                    most_useful
                },
            )
        });
        let least = least.max(needed).min(self.ntasks.unwrap_or(u32::MAX));
        (
            least,
            most.min(self.ntasks.unwrap_or(u32::MAX))
                .min(MAX_GANG)
                .max(least),
        )
    }

    fn gpus_on_node(&self, tasks: u32, nodes: u32) -> u64 {
        let for_node = self
            .gres
            .iter()
            .filter(|gres| gres.name == GPU)
            .map(|gres| u64::from(gres.count))
            .sum();
        let for_tasks = self
            .gpus_per_task
            .as_ref()
            .map_or(0, |each| u64::from(each.count) * u64::from(tasks));
        u64::max(for_node, for_tasks).max(
            self.gpus
                .as_ref()
                .map_or(0, |all| all.count.div_ceil(nodes).into()),
        )
    }

    fn tasks(&self, nodes: u32) -> u32 {
        self.ntasks
            .unwrap_or(self.per_node.unwrap_or(1).saturating_mul(nodes))
    }

    /// What each of this many nodes must have. It is no less than `whole`, which is for a job that takes a node to itself.
    pub fn on_each(&self, nodes: u32, whole: &Resources) -> Resources {
        let tasks = self.per_node.unwrap_or(self.tasks(nodes).div_ceil(nodes));
        let gpus = self.gpus_on_node(tasks, nodes).max(whole.get(GPU) / 1000);
        let for_tasks = u64::from(if self.overcommits { 1 } else { tasks })
            * u64::from(self.cpus_per_task.unwrap_or(1));
        let cpus = for_tasks
            .max(gpus.saturating_mul(self.cpus_per_gpu.unwrap_or(0).into()))
            .max(self.least_cpus.into())
            .max(whole.get(CPU) / 1000);
        let memory = self.memory.map(|(name, size)| {
            size.saturating_mul(if name == "mem" {
                1
            } else if name == "mem-per-cpu" {
                cpus
            } else {
                gpus
            })
        });
        let others = self
            .gres
            .iter()
            .map(|gres| (gres.name.clone(), u64::from(gres.count)));
        let mut amounts: weir_protocol::Resources = Resources(
            others
                .chain([(CPU.into(), cpus), (GPU.into(), gpus)])
                .map(|(name, count)| (name, count.saturating_mul(1000)))
                .collect(),
        );
        amounts
            .0
            .extend(memory.map(|size| (MEM.into(), size.saturating_mul(1 << 20))));
        amounts.0.extend(whole.0.clone());
        amounts.0.retain(|_, amount| *amount > 0);
        amounts
    }

    /// `named` is how many nodes were asked for by name.
    pub fn node_count(&self, named: u32, kinds: &[&Node]) -> u32 {
        let (least, most) = self.node_range(named);
        let fits = |&nodes: &u32| {
            kinds
                .iter()
                .any(|kind| fits(&self.on_each(nodes, &Resources::default()), kind))
        };
        (least..=most).find(fits).unwrap_or(least)
    }

    /// For `--spread-job`: as many as it may have, of the `available` nodes.
    pub fn widest_node_count(&self, named: u32, available: u32) -> u32 {
        let (least, most) = self.node_range(named);
        available.clamp(least, most)
    }

    /// `--mem=0` asks for all that the smallest of the nodes has.
    pub fn fill_in(&self, plan: &mut Plan, nodes: u32, each: &mut Resources, kinds: &[&Node]) {
        if self.memory == Some(("mem", 0)) {
            let smallest = kinds
                .iter()
                .filter(|kind| fits(each, kind))
                .map(|kind| kind.resources.get(MEM))
                .min();
            each.0.extend(smallest.map(|size| (MEM.into(), size)));
        }
        let asked = |option| {
            self.memory
                .filter(|&(name, _)| name == option)
                .map(|(_, size)| size)
        };
        plan.tasks = spread(self.tasks(nodes), nodes, self.per_node);
        plan.cpus_on_node = (each.get(CPU) / 1000).min(u32::MAX.into()) as u32;
        plan.ntasks = self.ntasks.or(self.per_node).map(|_| self.tasks(nodes));
        (plan.ntasks_per_node, plan.cpus_per_task) = (self.per_node, self.cpus_per_task);
        (plan.mem_per_node, plan.mem_per_cpu) = (asked("mem"), asked("mem-per-cpu"));
        plan.gpus_per_task = self.gpus_per_task.as_ref().map(|each| each.count);
    }
}

pub fn fits(need: &Resources, node: &Node) -> bool {
    need.0
        .iter()
        .all(|(name, &amount)| amount <= node.resources.get(name))
}

//! GPUs that dynamic resource allocation (DRA) serves, and resources that no node lists.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weir_manager::pods::Uid;
use weir_protocol::Resources;
use weir_protocol::units::GPU;

use crate::objects::{Device, ResourceClaimTemplate, ResourceSlice};
use crate::requests::GPU_NAMES;
use crate::sites::NodeInfo;

/// The drivers that serve [`GPU_NAMES`], in the same order. Each has a DeviceClass of its own name
/// for whole GPUs.
const GPU_DRIVERS: [&str; 2] = ["gpu.nvidia.com", "gpu.amd.com"];
/// What those drivers give as the `type` of a whole GPU. They also list partitions, and GPUs for
/// virtual machines.
const WHOLE_GPU_TYPES: [&str; 2] = ["gpu", "amdgpu"];
/// Weir counts GPUs in thousandths.
const ONE_GPU: u64 = 1000;

fn gpu_name_of(driver: &str) -> Option<&'static str> {
    let index = GPU_DRIVERS.iter().position(|&known| known == driver)?;
    Some(GPU_NAMES[index])
}

/// The GPUs in one ResourceSlice.
#[derive(Clone, PartialEq)]
pub struct GpuSlice {
    node: Uid,
    gpu_name: &'static str,
    pool: String,
    generation: i64,
    count: u64,
}

impl GpuSlice {
    pub fn read(ResourceSlice { spec, .. }: ResourceSlice) -> Option<Self> {
        let is_whole = |device: &&Device| {
            let kind = device
                .attributes
                .get("type")
                .and_then(|kind| kind.string.as_deref());
            kind.is_none_or(|kind| WHOLE_GPU_TYPES.contains(&kind))
        };
        Some(Self {
            node: spec.node_name?.into(),
            gpu_name: gpu_name_of(&spec.driver)?,
            pool: spec.pool.name,
            generation: spec.pool.generation,
            count: spec.devices.iter().flatten().filter(is_whole).count() as u64,
        })
    }
}

/// How many whole GPUs each claim that is made from a template asks for.
pub fn gpus_in_template(template: ResourceClaimTemplate) -> u64 {
    let requests = template.spec["spec"]["devices"]["requests"].as_array();
    let exact = requests
        .into_iter()
        .flatten()
        .map(|request| &request["exactly"]);
    let of_gpus = exact.filter(|request| {
        request["deviceClassName"]
            .as_str()
            .and_then(gpu_name_of)
            .is_some()
    });
    // A claim has at most 32 devices, so a larger count can never be met, and need not be exact.
    of_gpus
        .map(|request| request["count"].as_u64().unwrap_or(1).min(u16::MAX.into()))
        .sum()
}

#[derive(Default)]
pub struct Devices {
    slices: FxHashMap<Uid, GpuSlice>,
    slices_of_node: FxHashMap<Uid, BTreeSet<Uid>>,
    /// By namespace and name. Templates with no GPUs are left out.
    gpus_of_template: FxHashMap<Uid, u64>,
    /// The resources that some node has offered since the controller started. Nothing is forgotten,
    /// so that pods do not flood past the gate while a device plugin restarts.
    listed: BTreeSet<String>,
}

impl Devices {
    /// Returns the nodes that this changes.
    pub fn set_slice(&mut self, name: Uid, slice: Option<GpuSlice>) -> Vec<Uid> {
        let mut nodes = Vec::new();
        if let Some(old) = self.slices.remove(&name) {
            let siblings = self.slices_of_node.entry(old.node.clone()).or_default();
            siblings.remove(&name);
            if siblings.is_empty() {
                self.slices_of_node.remove(&old.node);
            }
            nodes.push(old.node);
        }
        if let Some(slice) = slice {
            self.slices_of_node
                .entry(slice.node.clone())
                .or_default()
                .insert(name.clone());
            nodes.push(slice.node.clone());
            self.slices.insert(name, slice);
        }
        nodes
    }

    pub fn set_template(&mut self, key: Uid, gpus: u64) {
        if gpus == 0 {
            self.gpus_of_template.remove(&key);
        } else {
            self.gpus_of_template.insert(key, gpus);
        }
    }

    pub fn gpus_of_template(&self, key: &str) -> u64 {
        self.gpus_of_template.get(key).copied().unwrap_or(0)
    }

    /// Adds a node's GPUs from DRA to what it lists itself. Where a device plugin lists them too,
    /// they count once.
    pub fn with_dra_gpus(&self, node: &NodeInfo) -> NodeInfo {
        let mut pools = BTreeMap::<_, BTreeMap<i64, u64>>::new();
        for name in self.slices_of_node.get(&*node.name).into_iter().flatten() {
            let slice = &self.slices[name];
            let generations = pools.entry((slice.gpu_name, &slice.pool)).or_default();
            *generations.entry(slice.generation).or_default() += slice.count;
        }
        let mut completed = node.clone();
        for ((gpu_name, _), generations) in pools {
            // Only a pool's latest generation is valid.
            let count = generations.last_key_value().map_or(0, |(_, &count)| count);
            if count > 0 && !node.gpus.contains(&gpu_name) {
                *completed.allocatable.0.entry(GPU.into()).or_default() += count * ONE_GPU;
                completed.gpus.push(gpu_name);
            }
        }
        completed
    }

    /// Records the node's resources, and returns whether it has one that no node had before.
    pub fn note_listed(&mut self, node: &NodeInfo) -> bool {
        let before = self.listed.len();
        self.listed.extend(node.allocatable.0.keys().cloned());
        self.listed
            .extend(node.gpus.iter().map(|&name| name.to_owned()));
        self.listed.len() > before
    }

    pub fn is_listed(&self, name: &str) -> bool {
        self.listed.contains(name)
    }

    /// What a pod is charged for, including the GPUs that it claims by DRA. The charge leaves out
    /// extended resources that no node lists, as a scheduler or its extender may serve them all the
    /// same, and only that can tell.
    pub fn charged(
        &self,
        requested: &Resources,
        gpu_names: &[&str],
        templates: &[Uid],
    ) -> Resources {
        let mut charged = requested.clone();
        charged
            .0
            .retain(|name, _| !name.contains('/') || self.is_listed(name));
        if !gpu_names.iter().any(|name| self.is_listed(name)) {
            charged.0.remove(GPU);
        }
        let claimed: u64 = templates.iter().map(|key| self.gpus_of_template(key)).sum();
        if claimed > 0 && self.is_listed(GPU) {
            *charged.0.entry(GPU.into()).or_default() += claimed * ONE_GPU;
        }
        charged
    }
}

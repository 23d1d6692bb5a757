//! Keeps a picture of the cluster's namespaces, nodes, devices and pods, and works out what of it is news to the manager.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1 as api;
use kube::{Client, Resource, ResourceExt};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{mpsc, watch as signal};
use tokio::task::JoinSet;
use weir_manager::Manager;
use weir_manager::pods::{self, Change, Gang, Order, Phase, Site, Uid};
use weir_protocol::units::GPU;
use weir_protocol::{Error, Resources};

use crate::ENABLED;
use crate::devices::{Devices, GpuSlice, gpus_in_template};
use crate::gangs::{Gangs, gang_of_job};
use crate::objects::{Pod, ResourceClaimTemplate, ResourceSlice};
use crate::orders::{Hands, Target};
use crate::pods::{Seen, owner_key, read};
use crate::sites::{Constraints, Node};
use crate::watch::{Kind, watch};

const NEWS_AT_A_TIME: usize = 4096;
/// So that many changes share a turn of the engine, and a sync.
const GATHER_FOR: Duration = Duration::from_millis(15);
const SWEEP_EVERY: Duration = Duration::from_secs(300);
/// PodGroups are not watched, so those of gated pods are read again this often.
const READ_POD_GROUPS_EVERY: Duration = Duration::from_secs(30);

pub enum News {
    Namespace(Uid, Option<bool>),
    Node(Uid, Option<Node>),
    Job(Uid, Option<Option<Gang>>),
    Slice(Uid, Option<GpuSlice>),
    /// With how many GPUs it asks for.
    ClaimTemplate(Uid, u64),
    /// With its size, if that could be read.
    PodGroup(Uid, Option<u32>),
    Pod(Uid, Option<Box<(Seen, Constraints)>>),
    /// One kind has been listed for the first time.
    Listed,
    /// From carrying out an order.
    Outcome(Change),
}

pub fn is_enabled(namespace: &api::Namespace) -> bool {
    namespace
        .labels()
        .get(ENABLED)
        .is_some_and(|value| value == "true")
}

#[derive(Default)]
struct World {
    enabled: FxHashSet<Uid>,
    nodes: FxHashMap<Uid, Node>,
    pods: FxHashMap<Uid, Seen>,
    /// What each pod counts as asking for, by [`Devices::charged`].
    charges: FxHashMap<Uid, Resources>,
    sites: FxHashMap<Site, Constraints>,
    /// The sites that managed pods have.
    used_sites: BTreeSet<Site>,
    /// What the pods that Weir does not manage take on each node.
    taken: FxHashMap<String, BTreeMap<String, u64>>,
    changed_nodes: BTreeSet<Uid>,
    changes: Vec<Change>,
    /// Gated pods in namespaces that seem to have opted out.
    strays: Vec<Uid>,
    devices: Devices,
    gangs: Gangs,
}

impl World {
    fn hear(&mut self, news: News) {
        match news {
            News::Namespace(name, is_enabled)
                if (is_enabled == Some(true)) != self.enabled.contains(&name) =>
            {
                let pods = self.pods_that(|seen| seen.pod.namespace == *name);
                pods.iter().for_each(|uid| self.count(uid, false));
                if is_enabled == Some(true) {
                    self.enabled.insert(name)
                } else {
                    self.enabled.remove(&name)
                };
                for uid in pods {
                    self.changes.push(Change::Pod(uid.clone(), None));
                    self.count(&uid, true);
                }
            }
            News::Node(name, node) if self.nodes.get(&name) != node.as_ref() => {
                self.nodes.remove(&name);
                self.nodes.extend(node.map(|node| (name.clone(), node)));
                self.note_node(name);
            }
            News::Slice(name, slice) => {
                for node in self.devices.set_slice(name, slice) {
                    self.note_node(node);
                }
            }
            News::ClaimTemplate(key, gpus) if gpus != self.devices.gpus_of_template(&key) => {
                // A pod keeps the claims that were made for it, even if their template is deleted or replaced.
                let is_affected = |seen: &Seen| {
                    seen.claim_templates.contains(&key)
                        && (gpus > 0 || matches!(seen.pod.phase, Phase::Gated { .. }))
                };
                let pods = self.pods_that(is_affected);
                self.devices.set_template(key, gpus);
                self.charge_again(&pods);
            }
            News::PodGroup(key, size) => self.gangs.hear_size(key, size),
            News::Pod(uid, pod) if self.pods.get(&uid) != pod.as_ref().map(|pod| &pod.0) => {
                self.count(&uid, false);
                let is_same_request = |old: &Seen| {
                    pod.as_ref()
                        .is_some_and(|new| new.0.pod.needs.resources == old.pod.needs.resources)
                };
                if !self.pods.get(&uid).is_some_and(is_same_request) {
                    self.charges.remove(&uid);
                }
                let was_managed = self
                    .pods
                    .remove(&uid)
                    .is_some_and(|old| self.enabled.contains(&*old.pod.namespace));
                let Some((seen, constraints)) = pod.map(|pod| *pod) else {
                    return self
                        .changes
                        .extend(was_managed.then_some(Change::Pod(uid, None)));
                };
                self.sites.entry(seen.pod.needs.site).or_insert(constraints);
                self.pods.insert(uid.clone(), seen);
                self.count(&uid, true);
            }
            News::Job(uid, gang) => self.changes.push(Change::Owner(uid, gang)),
            News::Outcome(change) => self.changes.push(change),
            _ => {}
        }
    }

    fn pods_that(&self, holds: impl Fn(&Seen) -> bool) -> Vec<Uid> {
        self.pods
            .iter()
            .filter(|(_, seen)| holds(seen))
            .map(|(uid, _)| uid.clone())
            .collect()
    }

    fn note_node(&mut self, name: Uid) {
        let node = self
            .nodes
            .get(&name)
            .map(|node| self.devices.with_dra_gpus(node));
        self.changed_nodes.insert(name);
        if node.is_some_and(|node| self.devices.note_listed(&node)) {
            self.changed_nodes.extend(self.nodes.keys().cloned());
            let is_undercharged = |seen: &Seen| {
                !seen.claim_templates.is_empty()
                    || seen
                        .pod
                        .needs
                        .resources
                        .0
                        .keys()
                        .any(|name| name == GPU || name.contains('/'))
            };
            self.charge_again(&self.pods_that(is_undercharged));
        }
    }

    fn charge_again(&mut self, pods: &[Uid]) {
        for uid in pods {
            self.count(uid, false);
            self.charges.remove(uid);
            self.count(uid, true);
        }
    }

    /// Enters a pod, or takes it out before it changes.
    fn count(&mut self, uid: &Uid, is_entering: bool) {
        let Some(seen) = self.pods.get(uid) else {
            return;
        };
        let pod = &seen.pod;
        let charge = || {
            self.devices
                .charged(&pod.needs.resources, &seen.gpu_names, &seen.claim_templates)
        };
        let charged = self.charges.entry(uid.clone()).or_insert_with(charge);
        let has_succeeded = matches!(pod.phase, Phase::Ended { exit_code: 0, .. });
        let is_managed = self.enabled.contains(&*pod.namespace);
        match &pod.phase {
            _ if is_managed && is_entering => {
                seen.gangs
                    .iter()
                    .for_each(|gang| self.gangs.add_pod(gang, has_succeeded));
                if self.used_sites.insert(pod.needs.site) {
                    let site = &self.sites[&pod.needs.site];
                    let allowed = self.nodes.iter().filter(|(_, node)| site.allow(node));
                    self.changed_nodes
                        .extend(allowed.map(|(name, _)| name.clone()));
                }
                let mut pod = pod.clone();
                pod.needs.resources = charged.clone();
                self.changes.push(Change::Pod(uid.clone(), Some(pod)));
            }
            _ if is_managed => seen
                .gangs
                .iter()
                .for_each(|gang| self.gangs.remove_pod(gang, has_succeeded)),
            Phase::Bound { node, .. } => {
                let taken = self.taken.entry(node.clone()).or_default();
                for (name, &amount) in &charged.0 {
                    let sum = taken.entry(name.clone()).or_default();
                    *sum = if is_entering {
                        *sum + amount
                    } else {
                        *sum - amount
                    };
                }
                self.changed_nodes.extend(
                    self.nodes
                        .contains_key(&**node)
                        .then(|| node.as_str().into()),
                );
            }
            Phase::Gated { .. } if is_entering => self.strays.push(uid.clone()),
            _ => {}
        }
    }

    /// Forgets the sites and the sums that no pod has.
    fn sweep(&mut self) {
        let wanted: FxHashSet<_> = self.pods.values().map(|seen| seen.pod.needs.site).collect();
        self.sites.retain(|site, _| wanted.contains(site));
        self.used_sites.retain(|site| wanted.contains(site));
        self.taken
            .retain(|_, taken| taken.values().any(|&amount| amount > 0));
        self.changed_nodes.extend(self.nodes.keys().cloned());
    }

    fn look_up_waiting_gangs_again(&mut self) {
        let gated = self
            .pods
            .values()
            .filter(|seen| matches!(seen.pod.phase, Phase::Gated { .. }));
        for gang in gated.flat_map(|seen| &seen.gangs) {
            self.gangs.look_up_again(&gang.key);
        }
    }

    /// Nodes go first, as pods refer to them.
    fn take_changes(&mut self) -> Vec<Change> {
        let names = std::mem::take(&mut self.changed_nodes);
        let describe = |node: &Node| {
            let node = &self.devices.with_dra_gpus(node);
            let suits = |site: &Site| {
                let has_gpus =
                    |name: &&str| node.gpus.contains(name) || !self.devices.is_listed(name);
                self.sites[site].allow(node) && self.sites[site].gpus.iter().all(has_gpus)
            };
            let (mut resources, taken) = (node.allocatable.clone(), self.taken.get(&node.name));
            resources.0.iter_mut().for_each(|(name, amount)| {
                *amount =
                    amount.saturating_sub(*taken.and_then(|taken| taken.get(name)).unwrap_or(&0))
            });
            let sites = self.used_sites.iter().copied().filter(suits).collect();
            pods::Node {
                resources,
                sites,
                is_ready: node.is_ready,
                is_cordoned: node.is_cordoned,
            }
        };
        let nodes: Vec<_> = names
            .iter()
            .map(|name| Change::Node(name.to_string(), self.nodes.get(name).map(describe)))
            .collect();
        nodes
            .into_iter()
            .chain(self.gangs.take_changes())
            .chain(self.changes.drain(..))
            .collect()
    }

    fn target(&self, uid: &Uid) -> Option<Target> {
        Some(Target::new(uid.clone(), self.pods.get(uid)?))
    }
}

fn start_watches(client: &Client, news: &mpsc::Sender<News>) -> JoinSet<Option<()>> {
    fn name<K: Resource>(object: &K) -> Option<String> {
        object.meta().name.clone()
    }
    let mut watches = JoinSet::new();

    let namespace =
        |name, it: Option<api::Namespace>| News::Namespace(name, it.as_ref().map(is_enabled));
    watches.spawn(watch(
        client.clone(),
        Kind::Required,
        name,
        namespace,
        news.clone(),
    ));

    let node = |name, it: Option<api::Node>| News::Node(name, it.map(Node::from));
    watches.spawn(watch(
        client.clone(),
        Kind::Required,
        name,
        node,
        news.clone(),
    ));

    let job_key = |it: &Job| Some(owner_key(&it.metadata, &it.uid()?));
    let job = |key, it: Option<Job>| News::Job(key, it.map(gang_of_job));
    watches.spawn(watch(
        client.clone(),
        Kind::Required,
        job_key,
        job,
        news.clone(),
    ));

    let pod = |uid, it: Option<Pod>| News::Pod(uid, it.map(|pod| read(pod).into()));
    watches.spawn(watch(
        client.clone(),
        Kind::Required,
        Pod::uid,
        pod,
        news.clone(),
    ));

    let slice = |name, it: Option<ResourceSlice>| News::Slice(name, it.and_then(GpuSlice::read));
    watches.spawn(watch(
        client.clone(),
        Kind::Optional,
        name,
        slice,
        news.clone(),
    ));

    let template_key = |it: &ResourceClaimTemplate| Some(owner_key(&it.metadata, &name(it)?));
    let template = |key, it: Option<_>| News::ClaimTemplate(key, it.map_or(0, gpus_in_template));
    watches.spawn(watch(
        client.clone(),
        Kind::Optional,
        template_key,
        template,
        news.clone(),
    ));
    watches
}

pub async fn follow(
    client: Client,
    manager: Arc<Manager>,
    mut orders: mpsc::UnboundedReceiver<Order>,
    leading: signal::Receiver<bool>,
) -> Error {
    let (sender, mut inbox) = mpsc::channel(NEWS_AT_A_TIME);
    let watches = start_watches(&client, &sender);
    let hands = Hands::new(client, sender, leading);
    let mut world = World::default();
    let mut kinds_listed = 0;
    let mut has_whole_picture = false;
    let mut batch = Vec::new();
    // The store remembers nodes that may have gone since.
    match manager.node_names().await {
        Ok(names) => world.changed_nodes.extend(names.into_iter().map(Uid::from)),
        Err(error) => return error,
    }
    let mut sweeps = tokio::time::interval(SWEEP_EVERY);
    let mut pod_group_readings = tokio::time::interval(READ_POD_GROUPS_EVERY);
    loop {
        tokio::select! {
            biased;
            Some(order) = orders.recv() => {
                match order {
                    Order::Lift(uid, reserved) => world.target(&uid).into_iter().for_each(|pod| hands.lift(pod, reserved.clone())),
                    Order::Evict(uids, grace) => hands.evict(uids.iter().filter_map(|uid| world.target(uid)).collect(), grace),
                    Order::Tell(uid, reason) => world.target(&uid).into_iter().for_each(|pod| hands.tell(pod, reason.clone())),
                }
                continue;
            }
            _ = sweeps.tick() => world.sweep(),
            _ = pod_group_readings.tick() => world.look_up_waiting_gangs_again(),
            _ = inbox.recv_many(&mut batch, NEWS_AT_A_TIME) => {}
        }
        for news in batch.drain(..) {
            kinds_listed += usize::from(matches!(news, News::Listed));
            world.hear(news);
        }
        for (key, group) in world.gangs.take_lookups() {
            hands.look_up(key, group);
        }
        has_whole_picture |= kinds_listed == watches.len() && !world.gangs.has_lookups_under_way();
        // Nothing is decided on a part of the picture.
        if has_whole_picture {
            let strays = std::mem::take(&mut world.strays);
            strays
                .iter()
                .filter_map(|uid| world.target(uid))
                .filter(|pod| !world.enabled.contains(&*pod.namespace))
                .for_each(|pod| hands.free(pod));
            let changes = world.take_changes();
            if !changes.is_empty()
                && let (Err(error), ()) =
                    tokio::join!(manager.change_pods(changes), tokio::time::sleep(GATHER_FOR))
            {
                return error;
            }
        }
    }
}

//! Caches the cluster's namespaces, nodes, devices and pods, and works out which changes the
//! manager must be told of.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use weir_manager::pods::{self, Change, Phase, Site, Uid};
use weir_protocol::Resources;
use weir_protocol::units::GPU;

use crate::devices::Devices;
use crate::gang_tracker::GangTracker;
use crate::pod_api::Target;
use crate::pods::PodInfo;
use crate::sites::{Constraints, NodeInfo};
use crate::update::Update;

#[derive(Clone, Copy, PartialEq)]
enum Accounting {
    Add,
    Remove,
}

#[derive(Default)]
pub struct Cache {
    enabled_namespaces: FxHashSet<Uid>,
    nodes: FxHashMap<Uid, NodeInfo>,
    pods: FxHashMap<Uid, PodInfo>,
    /// What each pod counts as asking for, by [`Devices::charged`].
    charges: FxHashMap<Uid, Resources>,
    sites: FxHashMap<Site, Constraints>,
    /// The sites that managed pods have.
    used_sites: BTreeSet<Site>,
    /// What the pods that Weir does not manage take on each node.
    unmanaged_use: FxHashMap<String, BTreeMap<String, u64>>,
    changed_nodes: BTreeSet<Uid>,
    changes: Vec<Change>,
    /// Gated pods in namespaces that seem to have opted out.
    opted_out_pods: Vec<Uid>,
    devices: Devices,
    pub gangs: GangTracker,
}

impl Cache {
    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Namespace(name, is_enabled) => {
                self.set_namespace(name, is_enabled == Some(true))
            }
            Update::Node(name, node) => self.set_node(name, node),
            Update::Slice(name, slice) => {
                for node in self.devices.set_slice(name, slice) {
                    self.node_changed(node);
                }
            }
            Update::ClaimTemplate(key, gpus) => self.set_claim_template(key, gpus),
            Update::PodGroup(key, size) => self.gangs.finish_lookup(key, size),
            Update::Pod(uid, Some(pod)) => {
                let (info, constraints) = *pod;
                self.set_pod(uid, info, constraints);
            }
            Update::Pod(uid, None) => self.delete_pod(uid),
            Update::Job(uid, gang) => self.changes.push(Change::Owner(uid, gang)),
            Update::Outcome(change) => self.changes.push(change),
            Update::Synced => {}
        }
    }

    fn set_namespace(&mut self, name: Uid, is_enabled: bool) {
        if is_enabled == self.enabled_namespaces.contains(&name) {
            return;
        }
        let pods = self.pods_where(|info| info.pod.namespace == *name);
        for uid in &pods {
            self.account(uid, Accounting::Remove);
        }
        if is_enabled {
            self.enabled_namespaces.insert(name);
        } else {
            self.enabled_namespaces.remove(&name);
        }
        for uid in pods {
            self.changes.push(Change::Pod(uid.clone(), None));
            self.account(&uid, Accounting::Add);
        }
    }

    fn set_node(&mut self, name: Uid, node: Option<NodeInfo>) {
        if self.nodes.get(&name) == node.as_ref() {
            return;
        }
        self.nodes.remove(&name);
        if let Some(node) = node {
            self.nodes.insert(name.clone(), node);
        }
        self.node_changed(name);
    }

    fn set_claim_template(&mut self, key: Uid, gpus: u64) {
        if gpus == self.devices.gpus_of_template(&key) {
            return;
        }
        // A pod keeps the claims that were made for it, even if their template is deleted or
        // replaced.
        let affected = self.pods_where(|info| {
            let is_gated = matches!(info.pod.phase, Phase::Gated { .. });
            info.claim_templates.contains(&key) && (gpus > 0 || is_gated)
        });
        self.devices.set_template(key, gpus);
        self.charge_again(&affected);
    }

    fn set_pod(&mut self, uid: Uid, info: PodInfo, constraints: Constraints) {
        if self.pods.get(&uid) == Some(&info) {
            return;
        }
        self.account(&uid, Accounting::Remove);
        let old = self.pods.remove(&uid);
        if old.is_none_or(|old| old.pod.needs.resources != info.pod.needs.resources) {
            self.charges.remove(&uid);
        }
        self.sites.entry(info.pod.needs.site).or_insert(constraints);
        self.pods.insert(uid.clone(), info);
        self.account(&uid, Accounting::Add);
    }

    fn delete_pod(&mut self, uid: Uid) {
        self.account(&uid, Accounting::Remove);
        let Some(old) = self.pods.remove(&uid) else {
            return;
        };
        self.charges.remove(&uid);
        if self.enabled_namespaces.contains(&*old.pod.namespace) {
            self.changes.push(Change::Pod(uid, None));
        }
    }

    pub fn mark_nodes_changed(&mut self, names: Vec<String>) {
        self.changed_nodes.extend(names.into_iter().map(Uid::from));
    }

    fn pods_where(&self, predicate: impl Fn(&PodInfo) -> bool) -> Vec<Uid> {
        self.pods
            .iter()
            .filter(|(_, info)| predicate(info))
            .map(|(uid, _)| uid.clone())
            .collect()
    }

    fn node_changed(&mut self, name: Uid) {
        let node = self
            .nodes
            .get(&name)
            .map(|node| self.devices.with_dra_gpus(node));
        self.changed_nodes.insert(name);
        let Some(node) = node else { return };
        let lists_a_new_resource = self.devices.note_listed(&node);
        if !lists_a_new_resource {
            return;
        }
        // Pods are not charged for extended resources that no node lists, so some may now owe more.
        self.changed_nodes.extend(self.nodes.keys().cloned());
        let undercharged = self.pods_where(|info| {
            let mut requested = info.pod.needs.resources.0.keys();
            !info.claim_templates.is_empty()
                || requested.any(|name| name == GPU || name.contains('/'))
        });
        self.charge_again(&undercharged);
    }

    fn charge_again(&mut self, pods: &[Uid]) {
        for uid in pods {
            self.account(uid, Accounting::Remove);
            self.charges.remove(uid);
            self.account(uid, Accounting::Add);
        }
    }

    /// Adds a pod to its gangs or to its node's sums, or removes it from them before it changes.
    fn account(&mut self, uid: &Uid, accounting: Accounting) {
        let Some(info) = self.pods.get(uid) else {
            return;
        };
        let pod = &info.pod;
        let charge = || {
            self.devices
                .charged(&pod.needs.resources, &info.gpu_names, &info.claim_templates)
        };
        let charged = self.charges.entry(uid.clone()).or_insert_with(charge);
        let has_succeeded = matches!(pod.phase, Phase::Ended { exit_code: 0, .. });
        let is_managed = self.enabled_namespaces.contains(&*pod.namespace);
        match (is_managed, accounting, &pod.phase) {
            (true, Accounting::Add, _) => {
                for gang in &info.gangs {
                    self.gangs.add_pod(gang, has_succeeded);
                }
                let is_new_site = self.used_sites.insert(pod.needs.site);
                if is_new_site {
                    let site = &self.sites[&pod.needs.site];
                    let allowed = self.nodes.iter().filter(|(_, node)| site.allow(node));
                    self.changed_nodes
                        .extend(allowed.map(|(name, _)| name.clone()));
                }
                let mut pod = pod.clone();
                pod.needs.resources = charged.clone();
                self.changes.push(Change::Pod(uid.clone(), Some(pod)));
            }
            (true, Accounting::Remove, _) => {
                for gang in &info.gangs {
                    self.gangs.remove_pod(gang, has_succeeded);
                }
            }
            (false, _, Phase::Bound { node, .. }) => {
                let sums = self.unmanaged_use.entry(node.clone()).or_default();
                for (name, &amount) in &charged.0 {
                    let sum = sums.entry(name.clone()).or_default();
                    match accounting {
                        Accounting::Add => *sum += amount,
                        Accounting::Remove => *sum -= amount,
                    }
                }
                if self.nodes.contains_key(node.as_str()) {
                    self.changed_nodes.insert(node.as_str().into());
                }
            }
            (false, Accounting::Add, Phase::Gated { .. }) => self.opted_out_pods.push(uid.clone()),
            (false, _, _) => {}
        }
    }

    /// Forgets the sites and the sums that no pod has.
    pub fn sweep(&mut self) {
        let wanted: FxHashSet<_> = self.pods.values().map(|info| info.pod.needs.site).collect();
        self.sites.retain(|site, _| wanted.contains(site));
        self.used_sites.retain(|site| wanted.contains(site));
        self.unmanaged_use
            .retain(|_, sums| sums.values().any(|&amount| amount > 0));
        self.changed_nodes.extend(self.nodes.keys().cloned());
    }

    pub fn look_up_waiting_gangs_again(&mut self) {
        let gated = self
            .pods
            .values()
            .filter(|info| matches!(info.pod.phase, Phase::Gated { .. }));
        for gang in gated.flat_map(|info| &info.gangs) {
            self.gangs.look_up_again(&gang.key);
        }
    }

    /// The node as the manager sees it, without what unmanaged pods use.
    fn node_for_manager(&self, node: &NodeInfo) -> pods::Node {
        let node = self.devices.with_dra_gpus(node);
        let has_gpus = |name: &&str| node.gpus.contains(name) || !self.devices.is_listed(name);
        let suits = |site: &Site| {
            let constraints = &self.sites[site];
            constraints.allow(&node) && constraints.gpus.iter().all(has_gpus)
        };
        let mut resources = node.allocatable.clone();
        for (name, &used) in self.unmanaged_use.get(&node.name).into_iter().flatten() {
            if let Some(amount) = resources.0.get_mut(name) {
                *amount = amount.saturating_sub(used);
            }
        }
        pods::Node {
            resources,
            sites: self.used_sites.iter().copied().filter(suits).collect(),
            is_ready: node.is_ready,
            is_cordoned: node.is_cordoned,
        }
    }

    /// Nodes go first, as pods refer to them.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        for name in std::mem::take(&mut self.changed_nodes) {
            let node = self
                .nodes
                .get(&name)
                .map(|node| self.node_for_manager(node));
            changes.push(Change::Node(name.to_string(), node));
        }
        changes.extend(self.gangs.take_changes());
        changes.append(&mut self.changes);
        changes
    }

    /// The gated pods that still exist, and whose namespaces still seem to have opted out.
    pub fn take_opted_out_pods(&mut self) -> Vec<Target> {
        let uids = std::mem::take(&mut self.opted_out_pods);
        uids.iter()
            .filter_map(|uid| self.target(uid))
            .filter(|pod| !self.enabled_namespaces.contains(&*pod.namespace))
            .collect()
    }

    pub fn target(&self, uid: &Uid) -> Option<Target> {
        Some(Target::new(uid.clone(), self.pods.get(uid)?))
    }
}

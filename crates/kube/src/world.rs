//! Follows namespaces, nodes, Jobs and pods, and works out what of that is news to the manager.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1 as api;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use weir_api::{Array, Error};
use weir_manager::Manager;
use weir_manager::pods::{self, Change, Order, Phase, Site, Uid};

use crate::orders::{Hands, Target};
use crate::pods::{Seen, mark, owner_key, read};
use crate::sites::{Constraints, Node};
use crate::{ENABLED, GANG};

const KINDS: usize = 4;
const NEWS_AT_A_TIME: usize = 4096;
/// So that many changes share a turn of the engine, and a sync.
const GATHER_FOR: Duration = Duration::from_millis(15);
const SWEEP_EVERY: Duration = Duration::from_secs(300);

pub enum News {
    Namespace(Uid, Option<bool>),
    Node(Uid, Option<Node>),
    Job(Uid, Option<Option<(String, u32)>>),
    Pod(Uid, Option<Box<(Seen, Constraints)>>),
    /// One kind has been listed for the first time.
    Listed,
    /// From carrying out an order.
    Outcome(Change),
}

/// The library lists in pages, resumes by version, and lists again when that has expired. Whatever a new list lacks
/// went meanwhile.
async fn watch<K>(
    client: Client,
    key: fn(&K) -> Option<String>,
    convert: fn(Uid, Option<K>) -> News,
    news: mpsc::Sender<News>,
) -> Option<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher::watcher(Api::<K>::all(client), watcher::Config::default()).boxed();
    let (mut known, mut unlisted, mut is_listed, mut failures) =
        (FxHashSet::<Uid>::default(), FxHashSet::default(), false, 0u32);
    loop {
        let (object, is_there) = match events.next().await? {
            Ok(Event::Apply(object) | Event::InitApply(object)) => (object, true),
            Ok(Event::Delete(object)) => (object, false),
            Ok(Event::Init) => {
                unlisted = known.clone();
                continue;
            }
            Ok(Event::InitDone) => {
                for gone in unlisted.drain() {
                    known.remove(&gone);
                    news.send(convert(gone, None)).await.ok()?;
                }
                if !std::mem::replace(&mut is_listed, true) {
                    news.send(News::Listed).await.ok()?;
                }
                failures = 0;
                continue;
            }
            Err(error) => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!(kind = &*K::plural(&()), %error, "a watch failed");
                }
                tokio::time::sleep(Duration::from_millis(fastrand::u64(250..500) << failures.min(3))).await;
                continue;
            }
        };
        let key = Uid::from(key(&object).unwrap_or_default());
        unlisted.remove(&key);
        if is_there {
            known.insert(key.clone())
        } else {
            known.remove(&key)
        };
        failures = 0;
        news.send(convert(key, is_there.then_some(object))).await.ok()?;
    }
}

pub fn is_enabled(namespace: &api::Namespace) -> bool {
    namespace.labels().get(ENABLED).is_some_and(|value| value == "true")
}

/// How many of its pods should be running at once, if it is a gang.
fn gang(job: Job) -> Option<(String, u32)> {
    let (spec, succeeded) =
        (job.spec.as_ref()?, job.status.as_ref().and_then(|status| status.succeeded).unwrap_or(0));
    let template = spec.template.metadata.as_ref().and_then(|metadata| mark(metadata, GANG));
    let failed = job
        .status
        .as_ref()
        .and_then(|status| status.failed_indexes.as_ref()?.parse::<Array>().ok())
        .map_or(0, |failed| failed.count() as i32);
    // With no count of completions, the first success ends the making of pods.
    let left =
        spec.completions.map_or(if succeeded > 0 { 1 } else { i32::MAX }, |all| all - succeeded - failed);
    let size = spec.parallelism.unwrap_or(1).min(left);
    mark(&job.metadata, GANG).or(template)?.then(|| (job.name_any(), size.max(1) as u32))
}

#[derive(Default)]
struct World {
    enabled: FxHashSet<Uid>,
    nodes: FxHashMap<Uid, Node>,
    pods: FxHashMap<Uid, Seen>,
    sites: FxHashMap<Site, Constraints>,
    /// The sites that managed pods have.
    used_sites: BTreeSet<Site>,
    /// What the pods that Weir does not manage take on each node.
    taken: FxHashMap<String, BTreeMap<String, u64>>,
    changed_nodes: BTreeSet<Uid>,
    changes: Vec<Change>,
    /// Gated pods in namespaces that seem to have opted out.
    strays: Vec<Uid>,
}

impl World {
    fn hear(&mut self, news: News) {
        match news {
            News::Namespace(name, is_enabled)
                if (is_enabled == Some(true)) != self.enabled.contains(&name) =>
            {
                let pods: Vec<_> = self
                    .pods
                    .iter()
                    .filter(|(_, seen)| seen.pod.namespace == *name)
                    .map(|(uid, _)| uid.clone())
                    .collect();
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
                self.changed_nodes.insert(name);
            }
            News::Pod(uid, pod) if self.pods.get(&uid) != pod.as_ref().map(|pod| &pod.0) => {
                self.count(&uid, false);
                let was_managed =
                    self.pods.remove(&uid).is_some_and(|old| self.enabled.contains(&*old.pod.namespace));
                let Some((seen, constraints)) = pod.map(|pod| *pod) else {
                    return self.changes.extend(was_managed.then_some(Change::Pod(uid, None)));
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

    /// Enters a pod, or takes it out before it changes.
    fn count(&mut self, uid: &Uid, is_entering: bool) {
        let Some(Seen { pod, .. }) = self.pods.get(uid) else { return };
        match &pod.phase {
            _ if self.enabled.contains(&*pod.namespace) => {
                if is_entering && self.used_sites.insert(pod.needs.site) {
                    let site = &self.sites[&pod.needs.site];
                    self.changed_nodes.extend(
                        self.nodes.iter().filter(|(_, node)| site.allow(node)).map(|(name, _)| name.clone()),
                    );
                }
                self.changes.extend(is_entering.then(|| Change::Pod(uid.clone(), Some(pod.clone()))));
            }
            Phase::Bound { node, .. } => {
                let taken = self.taken.entry(node.clone()).or_default();
                for (name, &amount) in &pod.needs.resources.0 {
                    let sum = taken.entry(name.clone()).or_default();
                    *sum = if is_entering { *sum + amount } else { *sum - amount };
                }
                self.changed_nodes.extend(self.nodes.contains_key(&**node).then(|| node.as_str().into()));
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
        self.taken.retain(|_, taken| taken.values().any(|&amount| amount > 0));
        self.changed_nodes.extend(self.nodes.keys().cloned());
    }

    /// Nodes go first, as pods refer to them.
    fn take_changes(&mut self) -> Vec<Change> {
        let names = std::mem::take(&mut self.changed_nodes);
        let describe = |node: &Node| {
            let (mut resources, taken) = (node.allocatable.clone(), self.taken.get(&node.name));
            resources.0.iter_mut().for_each(|(name, amount)| {
                *amount = amount.saturating_sub(*taken.and_then(|taken| taken.get(name)).unwrap_or(&0))
            });
            let sites = self.used_sites.iter().copied().filter(|site| self.sites[site].allow(node)).collect();
            pods::Node { resources, sites, is_ready: node.is_ready, is_cordoned: node.is_cordoned }
        };
        let nodes: Vec<_> = names
            .iter()
            .map(|name| Change::Node(name.to_string(), self.nodes.get(name).map(describe)))
            .collect();
        nodes.into_iter().chain(self.changes.drain(..)).collect()
    }

    fn target(&self, uid: &Uid) -> Option<Target> {
        Some(Target::new(uid.clone(), self.pods.get(uid)?))
    }
}

pub async fn follow(
    client: Client,
    manager: Arc<Manager>,
    mut orders: mpsc::UnboundedReceiver<Order>,
    leading: watch::Receiver<bool>,
) -> Error {
    let ((sender, mut inbox), mut watches) = (mpsc::channel(NEWS_AT_A_TIME), JoinSet::new());
    let namespace =
        |name, namespace: Option<api::Namespace>| News::Namespace(name, namespace.as_ref().map(is_enabled));
    watches.spawn(watch(
        client.clone(),
        |it: &api::Namespace| it.metadata.name.clone(),
        namespace,
        sender.clone(),
    ));
    watches.spawn(watch(
        client.clone(),
        |it: &api::Node| it.metadata.name.clone(),
        |name, node| News::Node(name, node.map(Node::from)),
        sender.clone(),
    ));
    watches.spawn(watch(
        client.clone(),
        |it: &Job| Some(owner_key(&it.metadata, &it.uid()?)),
        |uid, job| News::Job(uid, job.map(gang)),
        sender.clone(),
    ));
    watches.spawn(watch(
        client.clone(),
        api::Pod::uid,
        |uid, pod| News::Pod(uid, pod.map(|pod| read(pod).into())),
        sender.clone(),
    ));
    let (hands, mut world, mut listed, mut batch) =
        (Hands::new(client, sender, leading), World::default(), 0, Vec::new());
    // The store remembers nodes that may have gone since.
    match manager.node_names().await {
        Ok(names) => world.changed_nodes.extend(names.into_iter().map(Uid::from)),
        Err(error) => return error,
    }
    let mut sweeps = tokio::time::interval(SWEEP_EVERY);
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
            _ = inbox.recv_many(&mut batch, NEWS_AT_A_TIME) => {}
        }
        for news in batch.drain(..) {
            listed += usize::from(matches!(news, News::Listed));
            world.hear(news);
        }
        // Nothing is decided on a part of the picture.
        if listed == KINDS {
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

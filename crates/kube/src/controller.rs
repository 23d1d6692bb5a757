//! The leader's loop: updates go through the cache to the manager, and orders go to the executor.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::{Client, Resource, ResourceExt};
use tokio::sync::mpsc;
use weir_manager::Manager;
use weir_manager::pods::Order;
use weir_protocol::Error;

use crate::cache::Cache;
use crate::devices::{GpuSlice, gpus_in_template};
use crate::election::Election;
use crate::executor::Executor;
use crate::gangs::gang_of_job;
use crate::metadata::{is_enabled, namespaced_key};
use crate::objects::{Pod, ResourceClaimTemplate, ResourceSlice};
use crate::pods;
use crate::sites::NodeInfo;
use crate::update::Update;
use crate::watch::{Availability, Watches};

/// Bounds the queue of updates, and so how many are applied before orders are looked at again.
const MAX_UPDATES_PER_BATCH: usize = 4096;
/// Batches are at least this far apart, so that many changes share one commit of the manager's.
const BATCH_INTERVAL: Duration = Duration::from_millis(15);
/// A sweep visits every pod and sends every node again, so it is rare.
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);
/// PodGroups are not watched, so those of gated pods are read again this often.
const POD_GROUP_POLL_INTERVAL: Duration = Duration::from_secs(30);

/// Runs for as long as the manager does.
pub async fn control(
    client: Client,
    manager: Arc<Manager>,
    mut orders: mpsc::UnboundedReceiver<Order>,
    election: &Election,
) -> Error {
    let (sender, mut updates) = mpsc::channel(MAX_UPDATES_PER_BATCH);
    let watches = start_watches(client.clone(), sender.clone());
    let executor = Executor::new(client, sender, election.leading());
    let mut cache = Cache::default();
    let mut kinds_synced = 0;
    let mut has_synced = false;
    let mut batch = Vec::new();
    // The store remembers nodes that may have gone since.
    match manager.node_names().await {
        Ok(names) => cache.mark_nodes_changed(names),
        Err(error) => return error,
    }
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    let mut pod_group_polls = tokio::time::interval(POD_GROUP_POLL_INTERVAL);
    loop {
        tokio::select! {
            biased;
            Some(order) = orders.recv() => {
                dispatch(order, &cache, &executor);
                continue;
            }
            _ = sweeps.tick() => cache.sweep(),
            _ = pod_group_polls.tick() => cache.look_up_waiting_gangs_again(),
            _ = updates.recv_many(&mut batch, MAX_UPDATES_PER_BATCH) => {}
        }
        for update in batch.drain(..) {
            if matches!(update, Update::Synced) {
                kinds_synced += 1;
            }
            cache.apply(update);
        }
        for (key, group) in cache.gangs.take_lookups() {
            executor.look_up(key, group);
        }
        if kinds_synced == watches.count() && !cache.gangs.has_lookups_under_way() {
            has_synced = true;
        }
        // The manager must not decide anything while it knows only a part of the cluster.
        if !has_synced {
            continue;
        }
        for pod in cache.take_opted_out_pods() {
            executor.lift_gate_if_opted_out(pod);
        }
        let changes = cache.take_changes();
        if !changes.is_empty() {
            let pause = tokio::time::sleep(BATCH_INTERVAL);
            let (sent, ()) = tokio::join!(manager.change_pods(changes), pause);
            if let Err(error) = sent {
                return error;
            }
        }
    }
}

/// Pods that have gone since the manager gave the order are left out.
fn dispatch(order: Order, cache: &Cache, executor: &Executor) {
    match order {
        Order::Lift(uid, reserved_nodes) => {
            if let Some(pod) = cache.target(&uid) {
                executor.lift_gate(pod, reserved_nodes);
            }
        }
        Order::Evict(uids, grace) => {
            let pods = uids.iter().filter_map(|uid| cache.target(uid)).collect();
            executor.evict(pods, grace);
        }
        Order::Tell(uid, reason) => {
            if let Some(pod) = cache.target(&uid) {
                executor.record_event(pod, reason);
            }
        }
    }
}

fn start_watches(client: Client, updates: mpsc::Sender<Update>) -> Watches {
    fn name<K: Resource>(object: &K) -> Option<String> {
        object.meta().name.clone()
    }
    let mut watches = Watches::new(client, updates);
    watches.start::<Namespace>(Availability::Required, name, |name, namespace| {
        Update::Namespace(name, namespace.as_ref().map(is_enabled))
    });
    watches.start::<Node>(Availability::Required, name, |name, node| {
        Update::Node(name, node.map(NodeInfo::from))
    });
    watches.start::<Job>(
        Availability::Required,
        |job| Some(namespaced_key(&job.metadata, &job.uid()?)),
        |key, job| Update::Job(key, job.map(gang_of_job)),
    );
    watches.start::<Pod>(Availability::Required, Pod::uid, |uid, pod| {
        Update::Pod(uid, pod.map(pods::read).map(Box::new))
    });
    watches.start::<ResourceSlice>(Availability::Optional, name, |name, slice| {
        Update::Slice(name, slice.and_then(GpuSlice::read))
    });
    watches.start::<ResourceClaimTemplate>(
        Availability::Optional,
        |template| Some(namespaced_key(&template.metadata, &name(template)?)),
        |key, template| Update::ClaimTemplate(key, template.map_or(0, gpus_in_template)),
    );
    watches
}

//! Carries out the manager's orders in the background, with retries and a bound on concurrent
//! calls.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use tokio::sync::{RwLock, Semaphore, mpsc, watch};
use weir_manager::pods::{Change, Uid};
use weir_protocol::units::Micros;

use crate::budgets;
use crate::errors::{describe, status_code};
use crate::metadata::is_enabled;
use crate::pod_api::{self, Target};
use crate::pod_groups::PodGroup;
use crate::update::Update;

/// Bounds the load that a burst of orders puts on the API server.
const MAX_CONCURRENT_CALLS: usize = 16;
/// Events have a few permits of their own, so that they never delay a gate or an eviction.
const MAX_CONCURRENT_EVENTS: usize = 2;
/// Events only inform, so those beyond this many are dropped to bound memory.
const MAX_QUEUED_EVENTS: usize = 10_000;
/// The pause before a retry starts short, as most conflicts pass at once, and doubles.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// At this pause, a call that the API server keeps refusing is given up.
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A gate must be lifted in the end, so a call that was given up starts again after this long.
const REQUEUE_DELAY: Duration = Duration::from_secs(30);

/// What the status 429, Too Many Requests, means for a call.
#[derive(Clone, Copy, PartialEq)]
enum TooManyRequests {
    Throttled,
    /// A disruption budget refuses an eviction with this status.
    Refused,
}

/// Whether the error is a conflict, throttling or an outage.
fn is_transient(error: &kube::Error, too_many_requests: TooManyRequests) -> bool {
    match status_code(error) {
        None | Some(401 | 409 | 500..) => true,
        Some(429) => too_many_requests == TooManyRequests::Throttled,
        Some(_) => false,
    }
}

/// How long the API server has asked us to wait.
fn retry_after(error: &kube::Error) -> Duration {
    if let kube::Error::Api(status) = error
        && let Some(details) = &status.details
    {
        Duration::from_secs(details.retry_after_seconds.into())
    } else {
        Duration::ZERO
    }
}

#[derive(Clone)]
pub struct Executor {
    client: Client,
    updates: mpsc::Sender<Update>,
    leading: watch::Receiver<bool>,
    /// Permits are given first come, first served, so gates are lifted in the order that was
    /// decided.
    call_permits: Arc<Semaphore>,
    event_permits: Arc<Semaphore>,
    event_queue_slots: Arc<Semaphore>,
    /// An order for several victims locks this for writing, so that no other order spends the
    /// disruption budgets that it has counted on.
    budgets: Arc<RwLock<()>>,
}

impl Executor {
    pub fn new(
        client: Client,
        updates: mpsc::Sender<Update>,
        leading: watch::Receiver<bool>,
    ) -> Self {
        Self {
            client,
            updates,
            leading,
            call_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS)),
            event_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_EVENTS)),
            event_queue_slots: Arc::new(Semaphore::new(MAX_QUEUED_EVENTS)),
            budgets: Arc::default(),
        }
    }

    /// Repeats a call whose error is transient, and makes none while the Lease is in doubt.
    async fn retry_with<T, F: Future<Output = kube::Result<T>>>(
        &self,
        permits: &Semaphore,
        too_many_requests: TooManyRequests,
        call: impl Fn() -> F,
    ) -> kube::Result<T> {
        let _permit = permits.acquire().await;
        let mut backoff = FIRST_BACKOFF;
        loop {
            let _ = self.leading.clone().wait_for(|&leads| leads).await;
            let error = match call().await {
                Err(error) if is_transient(&error, too_many_requests) => error,
                result => return result,
            };
            // One pod's endless trouble, such as another webhook's, must not keep a permit for
            // ever.
            if backoff == MAX_BACKOFF && status_code(&error).is_some() {
                return Err(error);
            }
            tokio::time::sleep(backoff.max(retry_after(&error))).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }

    async fn retry<T, F: Future<Output = kube::Result<T>>>(
        &self,
        call: impl Fn() -> F,
    ) -> kube::Result<T> {
        self.retry_with(&self.call_permits, TooManyRequests::Throttled, call)
            .await
    }

    async fn report(&self, change: Change) {
        let _ = self.updates.send(Update::Outcome(change)).await;
    }

    pub fn lift_gate(&self, pod: Target, reserved_nodes: Arc<[String]>) {
        let executor = self.clone();
        tokio::spawn(async move {
            let lift = || pod_api::lift_gate(&executor.client, &pod, &reserved_nodes);
            while let Err(error) = executor.retry(lift).await {
                let error = describe(&error);
                tracing::warn!(
                    namespace = pod.namespace,
                    pod = pod.name,
                    error,
                    "a gate cannot be lifted"
                );
                executor
                    .report(Change::Jammed(pod.uid.clone(), error))
                    .await;
                tokio::time::sleep(REQUEUE_DELAY).await;
            }
        });
    }

    /// The watch of namespaces may only be behind, so the pod's namespace is read afresh.
    pub fn lift_gate_if_opted_out(&self, pod: Target) {
        let executor = self.clone();
        tokio::spawn(async move {
            let namespaces = Api::<Namespace>::all(executor.client.clone());
            let lift = async || {
                let namespace = namespaces.get(&pod.namespace).await?;
                if is_enabled(&namespace) {
                    return Ok(());
                }
                pod_api::lift_gate(&executor.client, &pod, &[]).await
            };
            while let Err(error) = executor.retry(&lift).await
                && status_code(&error) != Some(404)
            {
                tokio::time::sleep(REQUEUE_DELAY).await;
            }
        });
    }

    pub fn look_up(&self, key: Uid, group: PodGroup) {
        let executor = self.clone();
        tokio::spawn(async move {
            let permit = executor.call_permits.acquire().await;
            let size = group.look_up_size(&executor.client).await;
            drop(permit);
            let _ = executor.updates.send(Update::PodGroup(key, size)).await;
        });
    }

    pub fn evict(&self, pods: Vec<Target>, grace: Micros) {
        let executor = self.clone();
        tokio::spawn(async move {
            if pods.len() > 1 {
                executor.evict_all_or_none(&pods, grace).await;
            } else {
                let _shared = executor.budgets.read().await;
                executor.evict_each(&pods, grace).await;
            }
        });
    }

    /// Makes a dry run first, so that no pod dies for a claimant that another pod keeps out (R6).
    async fn evict_all_or_none(&self, pods: &[Target], grace: Micros) {
        for pod in pods {
            if let Err(error) = self.try_evicting(pod, grace, true).await {
                return self.spare(pods, &pod.uid, &describe(&error)).await;
            }
        }
        let _exclusive = self.budgets.write().await;
        let find_protected = || budgets::find_protected(&self.client, pods);
        match self.retry(find_protected).await {
            Ok(None) => self.evict_each(pods, grace).await,
            Ok(Some(protected)) => {
                let cause = "a disruption budget allows only some of the victims";
                self.spare(pods, &protected, cause).await;
            }
            Err(error) if status_code(&error) == Some(403) => {
                tracing::warn!(
                    "disruption budgets cannot be read; apply this version's deploy/kubernetes.yaml"
                );
                self.evict_each(pods, grace).await;
            }
            Err(error) => self.spare(pods, &pods[0].uid, &describe(&error)).await,
        }
    }

    async fn try_evicting(&self, pod: &Target, grace: Micros, dry_run: bool) -> kube::Result<()> {
        let evict = || pod_api::evict(&self.client, pod, grace, dry_run);
        self.retry_with(&self.call_permits, TooManyRequests::Refused, evict)
            .await
    }

    /// Evicts the pods in order, and stops at the first that is refused.
    async fn evict_each(&self, pods: &[Target], grace: Micros) {
        for (done, pod) in pods.iter().enumerate() {
            if let Err(error) = self.try_evicting(pod, grace, false).await {
                return self.spare(&pods[done..], &pod.uid, &describe(&error)).await;
            }
        }
    }

    /// Tells the manager that these pods stay, because `obstacle` cannot be evicted.
    async fn spare(&self, pods: &[Target], obstacle: &Uid, cause: &str) {
        if let Some(pod) = pods.iter().find(|pod| pod.uid == *obstacle) {
            tracing::info!(
                namespace = pod.namespace,
                pod = pod.name,
                cause,
                "a pod is spared"
            );
        }
        let spared = Change::Spared {
            pods: pods.iter().map(|pod| pod.uid.clone()).collect(),
            obstacle: obstacle.clone(),
        };
        self.report(spared).await;
    }

    /// Records an Event that says why the pod waits.
    pub fn record_event(&self, pod: Target, reason: String) {
        let Ok(slot) = self.event_queue_slots.clone().try_acquire_owned() else {
            return;
        };
        let executor = self.clone();
        tokio::spawn(async move {
            let event = pod_api::waiting_event(&pod, &reason);
            let create = || pod_api::create_event(&executor.client, &pod, &event);
            // A failure is ignored, as a namespace that is being deleted takes no Events.
            let _ = executor
                .retry_with(&executor.event_permits, TooManyRequests::Throttled, create)
                .await;
            drop(slot);
        });
    }
}

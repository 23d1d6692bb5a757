//! What is done to pods: lifting gates, evicting, and saying why they wait.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod, PreferredSchedulingTerm};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{RwLock, Semaphore, mpsc, watch};
use weir_manager::pods::{Change, Phase, Uid};
use weir_protocol::units::Micros;
use weir_protocol::{Code, Error};

use crate::gangs::PodGroup;
use crate::pods::Seen;
use crate::world::{News, is_enabled};
use crate::{GATE, NAME, budgets, cannot, describe, objects, pods, status};

const CALLS_AT_ONCE: usize = 16;
const EVENTS_AT_ONCE: usize = 2;
const MOST_EVENTS_WAITING: usize = 10_000;
const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_WHILE_REFUSED: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Target {
    pub uid: Uid,
    pub namespace: String,
    pub name: String,
    preferred: Vec<PreferredSchedulingTerm>,
    grace_seconds: i64,
}

impl Target {
    pub fn new(
        uid: Uid,
        Seen {
            pod,
            preferred,
            grace_seconds,
            ..
        }: &Seen,
    ) -> Self {
        Self {
            uid,
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            preferred: preferred.clone(),
            grace_seconds: *grace_seconds,
        }
    }

    fn request<K: Resource<DynamicType = ()>>(&self) -> Request {
        Request::new(K::url_path(&(), Some(&self.namespace)))
    }
}

/// The answer is not read, as the watch brings it.
async fn send(
    client: &Client,
    request: Result<axum::http::Request<Vec<u8>>, kube::core::request::Error>,
) -> kube::Result<()> {
    let answer = tokio::time::timeout(
        PATIENCE,
        client.request_text(request.map_err(kube::Error::BuildRequest)?),
    )
    .await;
    answer
        .map_err(|elapsed| kube::Error::Service(elapsed.into()))?
        .map(drop)
}

/// Also if another pod now has its name.
fn has_gone(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.code == 404
        || causes.any(|cause| cause.field == "metadata.uid")
        || status.message.contains("the UID in the precondition")
        || status.message.contains("UID in precondition")
}

/// It names no version, so it conflicts with no other change. The uid keeps it from a new pod of the same name.
async fn lift(client: &Client, pod: &Target, reserved: &[String]) -> kube::Result<()> {
    let mut patch = json!({ "metadata": { "uid": pod.uid }, "spec": { "schedulingGates": [{ "name": GATE, "$patch": "delete" }] } });
    if !reserved.is_empty() {
        // Kubernetes would otherwise choose just the nodes that are being emptied for a large pod.
        let fields: Vec<_> = reserved
            .iter()
            .map(|node| json!({ "key": "metadata.name", "operator": "NotIn", "values": [node] }))
            .collect();
        let terms = pod
            .preferred
            .iter()
            .map(|term| json!(term))
            .chain([json!({ "weight": 100, "preference": { "matchFields": fields } })]);
        patch["spec"]["affinity"] = json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": terms.collect::<Value>() } });
    }
    match send(
        client,
        pod.request::<Pod>()
            .patch(&pod.name, &PatchParams::default(), &Patch::Strategic(patch)),
    )
    .await
    {
        Err(error) if has_gone(&error) => Ok(()),
        result => result,
    }
}

async fn evict(client: &Client, pod: &Target, grace: Micros, dry_run: bool) -> kube::Result<()> {
    // With 0 it would be taken for gone before it had stopped.
    let seconds = pod
        .grace_seconds
        .min(grace.div_ceil(1_000_000).max(1) as i64);
    let options = json!({ "gracePeriodSeconds": seconds, "preconditions": { "uid": pod.uid }, "dryRun": dry_run.then_some(["All"]) });
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod.name }, "deleteOptions": options });
    let request = pod.request::<Pod>().create_subresource(
        "eviction",
        &pod.name,
        &PostParams::default(),
        eviction.to_string().into(),
    );
    match send(client, request).await {
        Err(error) if has_gone(&error) => Ok(()),
        result => result,
    }
}

#[derive(Clone)]
pub struct Hands {
    client: Client,
    outcomes: mpsc::Sender<News>,
    leading: watch::Receiver<bool>,
    /// First come, first served, so gates are lifted in the order that was decided.
    calls: Arc<Semaphore>,
    events: Arc<Semaphore>,
    room_for_events: Arc<Semaphore>,
    /// An order for several victims has this to itself, so that no other spends the budgets that it has counted on.
    budgets: Arc<RwLock<()>>,
}

impl Hands {
    pub fn new(
        client: Client,
        outcomes: mpsc::Sender<News>,
        leading: watch::Receiver<bool>,
    ) -> Self {
        let [calls, events, room_for_events] = [CALLS_AT_ONCE, EVENTS_AT_ONCE, MOST_EVENTS_WAITING]
            .map(|most| Semaphore::new(most).into());
        Self {
            client,
            outcomes,
            leading,
            calls,
            events,
            room_for_events,
            budgets: Arc::default(),
        }
    }

    /// Repeats a call that meets a conflict, throttling or an outage, and makes none while the Lease is in doubt.
    async fn persist<T, F: Future<Output = kube::Result<T>>>(
        &self,
        turns: &Semaphore,
        also_final: u16,
        call: impl Fn() -> F,
    ) -> kube::Result<T> {
        let (_turn, mut pause) = (turns.acquire().await, Duration::from_millis(100));
        loop {
            let _ = self.leading.clone().wait_for(|&leads| leads).await;
            let error = match call().await {
                Err(error)
                    if matches!(status(&error), 0 | 401 | 409 | 429 | 500..)
                        && status(&error) != also_final =>
                {
                    error
                }
                result => return result,
            };
            let asked = if let kube::Error::Api(status) = &error {
                status
                    .details
                    .as_ref()
                    .map_or(0, |details| details.retry_after_seconds)
            } else {
                0
            };
            // One pod's endless trouble, such as another webhook's, must not take a turn for ever.
            if pause == LONGEST_PAUSE && status(&error) != 0 {
                return Err(error);
            }
            tokio::time::sleep(pause.max(Duration::from_secs(asked.into()))).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn report(&self, change: Change) {
        let _ = self.outcomes.send(News::Outcome(change)).await;
    }

    pub fn lift(&self, pod: Target, reserved: Arc<[String]>) {
        let hands = self.clone();
        tokio::spawn(async move {
            while let Err(error) = hands
                .persist(&hands.calls, u16::MAX, || {
                    lift(&hands.client, &pod, &reserved)
                })
                .await
            {
                tracing::warn!(
                    namespace = pod.namespace,
                    pod = pod.name,
                    error = describe(&error),
                    "a gate cannot be lifted"
                );
                hands
                    .report(Change::Jammed(pod.uid.clone(), describe(&error)))
                    .await;
                tokio::time::sleep(PAUSE_WHILE_REFUSED).await;
            }
        });
    }

    /// For a pod whose namespace has opted out. Our watch of namespaces may only be behind, so that is asked afresh.
    pub fn free(&self, pod: Target) {
        let hands = self.clone();
        tokio::spawn(async move {
            let free = async || match is_enabled(
                &Api::<Namespace>::all(hands.client.clone())
                    .get(&pod.namespace)
                    .await?,
            ) {
                true => Ok(()),
                false => lift(&hands.client, &pod, &[]).await,
            };
            while hands
                .persist(&hands.calls, u16::MAX, &free)
                .await
                .is_err_and(|error| status(&error) != 404)
            {
                tokio::time::sleep(PAUSE_WHILE_REFUSED).await;
            }
        });
    }

    pub fn look_up(&self, key: Uid, group: PodGroup) {
        let hands = self.clone();
        tokio::spawn(async move {
            let turn = hands.calls.acquire().await;
            let size = group.look_up_size(&hands.client).await;
            drop(turn);
            let _ = hands.outcomes.send(News::PodGroup(key, size)).await;
        });
    }

    /// Several are first tried without effect, so that none dies for a claimant that another keeps out (R6).
    pub fn evict(&self, pods: Vec<Target>, grace: Micros) {
        let hands = self.clone();
        tokio::spawn(async move {
            if pods.len() <= 1 {
                let _shared = hands.budgets.read().await;
                return hands.evict_in_turn(&pods, grace).await;
            }
            for pod in &pods {
                if let Err(error) = hands.try_evicting(pod, grace, true).await {
                    return hands.spare(&pods, &pod.uid, &describe(&error)).await;
                }
            }
            let _exclusive = hands.budgets.write().await;
            match hands
                .persist(&hands.calls, u16::MAX, || {
                    budgets::find_protected(&hands.client, &pods)
                })
                .await
            {
                Ok(None) => hands.evict_in_turn(&pods, grace).await,
                Ok(Some(protected)) => {
                    hands
                        .spare(
                            &pods,
                            &protected,
                            "a disruption budget allows only some of the victims",
                        )
                        .await
                }
                Err(error) if status(&error) == 403 => {
                    tracing::warn!(
                        "disruption budgets cannot be read; apply this version's deploy/kubernetes.yaml"
                    );
                    hands.evict_in_turn(&pods, grace).await
                }
                Err(error) => hands.spare(&pods, &pods[0].uid, &describe(&error)).await,
            }
        });
    }

    async fn try_evicting(&self, pod: &Target, grace: Micros, dry_run: bool) -> kube::Result<()> {
        // A disruption budget refuses with 429.
        self.persist(&self.calls, 429, || {
            evict(&self.client, pod, grace, dry_run)
        })
        .await
    }

    /// Stops at the first that is refused.
    async fn evict_in_turn(&self, pods: &[Target], grace: Micros) {
        for (done, pod) in pods.iter().enumerate() {
            if let Err(error) = self.try_evicting(pod, grace, false).await {
                return self.spare(&pods[done..], &pod.uid, &describe(&error)).await;
            }
        }
    }

    async fn spare(&self, pods: &[Target], obstacle: &Uid, cause: &str) {
        if let Some(pod) = pods.iter().find(|pod| pod.uid == *obstacle) {
            tracing::info!(
                namespace = pod.namespace,
                pod = pod.name,
                cause,
                "a pod is spared"
            );
        }
        let pods = pods.iter().map(|pod| pod.uid.clone()).collect();
        self.report(Change::Spared {
            pods,
            obstacle: obstacle.clone(),
        })
        .await;
    }

    pub fn tell(&self, pod: Target, reason: String) {
        let (hands, Ok(room)) = (
            self.clone(),
            self.room_for_events.clone().try_acquire_owned(),
        ) else {
            return;
        };
        tokio::spawn(async move {
            let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
            let event = json!({
                "metadata": { "generateName": "weir-" },
                "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid },
                "type": "Normal", "reason": "WaitingForShare", "message": reason, "source": { "component": NAME },
                "count": 1, "firstTimestamp": now, "lastTimestamp": now,
            });
            let create = || {
                send(
                    &hands.client,
                    pod.request::<Event>()
                        .create(&PostParams::default(), event.to_string().into()),
                )
            };
            // A namespace that is being deleted takes none.
            let _ = (hands.persist(&hands.events, u16::MAX, create).await, room);
        });
    }
}

/// For removing Weir. Returns how many there were.
pub async fn lift_every_gate(client: Client) -> Result<u64, Error> {
    let webhook = Api::<MutatingWebhookConfiguration>::all(client.clone())
        .get_opt(NAME)
        .await;
    if webhook
        .map_err(|error| cannot("look for the webhook", &error))?
        .is_some()
    {
        return Err(Error::new(
            Code::Conflict,
            "Weir is still installed, and would gate more pods",
            "first run `kubectl delete -f deploy/kubernetes.yaml`",
        ));
    }
    let (mut page, mut lifted) = (ListParams::default().fields("spec.nodeName=").limit(500), 0);
    // The API server takes a moment to notice that the webhook and the policy have gone.
    tokio::time::sleep(Duration::from_secs(2)).await;
    loop {
        let list = match Api::<objects::Pod>::all(client.clone()).list(&page).await {
            Err(error) if status(&error) == 410 => {
                page.continue_token = None;
                continue;
            }
            list => list.map_err(|error| cannot("list the pods", &error))?,
        };
        for pod in list.items {
            let (uid, (seen, _)) = (pod.uid().unwrap_or_default().into(), pods::read(pod));
            if matches!(seen.pod.phase, Phase::Gated { .. }) {
                let done = lift(&client, &Target::new(uid, &seen), &[]).await;
                done.map_err(|error| {
                    Error::new(
                        Code::Unavailable,
                        format!("cannot lift a gate: {}", describe(&error)),
                        "run this again",
                    )
                })?;
                lifted += 1;
            }
        }
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(lifted);
        }
    }
}

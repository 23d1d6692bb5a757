//! Single calls to the API server about one pod: lifting its gate, evicting it, and recording an
//! Event.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, Pod, PreferredSchedulingTerm};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Client, Resource};
use serde_json::{Value, json};
use weir_manager::pods::Uid;
use weir_protocol::units::Micros;

use crate::names::{GATE, NAME};
use crate::pods::PodInfo;

/// A call that hangs must fail in the end, so that it can be retried.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The greatest weight that Kubernetes allows a preferred scheduling term.
const MAX_AFFINITY_WEIGHT: u32 = 100;

/// The pod that a call is about.
#[derive(Clone)]
pub struct Target {
    pub uid: Uid,
    pub namespace: String,
    pub name: String,
    preferred: Vec<PreferredSchedulingTerm>,
    grace_seconds: i64,
}

impl Target {
    pub fn new(uid: Uid, info: &PodInfo) -> Self {
        Self {
            uid,
            namespace: info.pod.namespace.clone(),
            name: info.pod.name.clone(),
            preferred: info.preferred.clone(),
            grace_seconds: info.grace_seconds,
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
    let request = request.map_err(kube::Error::BuildRequest)?;
    match tokio::time::timeout(CALL_TIMEOUT, client.request_text(request)).await {
        Ok(answer) => answer.map(drop),
        Err(elapsed) => Err(kube::Error::Service(elapsed.into())),
    }
}

/// Whether the pod no longer exists, even if another pod now has its name.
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

/// The patch names no resource version, so it conflicts with no other change. The uid keeps it from
/// a new pod of the same name.
pub async fn lift_gate(
    client: &Client,
    pod: &Target,
    reserved_nodes: &[String],
) -> kube::Result<()> {
    let mut patch = json!({
        "metadata": { "uid": pod.uid },
        "spec": { "schedulingGates": [{ "name": GATE, "$patch": "delete" }] },
    });
    if !reserved_nodes.is_empty() {
        // Kubernetes would otherwise choose just the nodes that are being emptied for a large pod.
        patch["spec"]["affinity"] = affinity_avoiding(pod, reserved_nodes);
    }
    let request =
        pod.request::<Pod>()
            .patch(&pod.name, &PatchParams::default(), &Patch::Strategic(patch));
    match send(client, request).await {
        Err(error) if has_gone(&error) => Ok(()),
        result => result,
    }
}

/// The pod's own preferred node affinity, with a term against these nodes.
fn affinity_avoiding(pod: &Target, nodes: &[String]) -> Value {
    let not_on = |node| json!({ "key": "metadata.name", "operator": "NotIn", "values": [node] });
    let fields: Vec<_> = nodes.iter().map(not_on).collect();
    let mut terms: Vec<_> = pod.preferred.iter().map(|term| json!(term)).collect();
    terms.push(json!({ "weight": MAX_AFFINITY_WEIGHT, "preference": { "matchFields": fields } }));
    json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": terms } })
}

pub async fn evict(
    client: &Client,
    pod: &Target,
    grace: Micros,
    dry_run: bool,
) -> kube::Result<()> {
    // With a grace period of 0, the pod would be taken for gone before it had stopped.
    let longest_seconds = grace.div_ceil(1_000_000).max(1) as i64;
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "name": pod.name },
        "deleteOptions": {
            "gracePeriodSeconds": pod.grace_seconds.min(longest_seconds),
            "preconditions": { "uid": pod.uid },
            "dryRun": dry_run.then_some(["All"]),
        },
    });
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

/// An Event, dated now, that says why the pod waits.
pub fn waiting_event(pod: &Target, reason: &str) -> Value {
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    json!({
        "metadata": { "generateName": "weir-" },
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        },
        "type": "Normal",
        "reason": "WaitingForShare",
        "message": reason,
        "source": { "component": NAME },
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    })
}

pub async fn create_event(client: &Client, pod: &Target, event: &Value) -> kube::Result<()> {
    let body = event.to_string().into();
    let request = pod.request::<Event>().create(&PostParams::default(), body);
    send(client, request).await
}

//! A pod as the manager is told of it.

use k8s_openapi::api::core::v1::{self as api, PreferredSchedulingTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use weir_api::units::{self, Micros};
use weir_manager::pods::{Needs, Phase, Pod};

use crate::requests::requested;
use crate::sites::{Constraints, fingerprint};
use crate::{GATE, PREEMPTIBLE};

/// A label or an annotation that says yes or no.
pub fn mark(metadata: &ObjectMeta, name: &str) -> Option<bool> {
    let value =
        [&metadata.labels, &metadata.annotations].into_iter().flatten().find_map(|marks| marks.get(name))?;
    Some(["true", "yes", "1"].iter().any(|yes| value.trim().eq_ignore_ascii_case(yes)))
}

/// For a Job in the same namespace as an object.
pub fn owner_key(beside: &ObjectMeta, uid: &str) -> String {
    format!("{}/{uid}", beside.namespace.as_deref().unwrap_or_default())
}

fn micros(Time(at): &Time) -> Micros {
    at.as_microsecond().max(0) as Micros
}

#[derive(PartialEq)]
pub struct Seen {
    pub pod: Pod,
    /// Its own wishes, to which more may be added as it is let through.
    pub preferred: Vec<PreferredSchedulingTerm>,
    pub grace_seconds: i64,
}

fn phase(spec: &api::PodSpec, status: &api::PodStatus) -> Phase {
    let scheduled = status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled");
    let ends = status
        .container_statuses
        .iter()
        .flatten()
        .filter_map(|container| container.state.as_ref()?.terminated.as_ref());
    let at = ends.clone().filter_map(|end| end.finished_at.as_ref()).map(micros).max();
    let gates = spec.scheduling_gates.as_deref().unwrap_or_default();
    match (status.phase.as_deref(), spec.node_name.clone().filter(|name| !name.is_empty())) {
        (Some("Succeeded"), _) => Phase::Ended { exit_code: 0, at },
        (Some("Failed"), _) => {
            Phase::Ended { exit_code: ends.map(|end| end.exit_code).find(|&code| code != 0).unwrap_or(1), at }
        }
        (_, Some(node)) => {
            let since = scheduled
                .and_then(|condition| condition.last_transition_time.as_ref())
                .or(status.start_time.as_ref());
            Phase::Bound { node, since: since.map_or_else(units::now, micros) }
        }
        _ if gates.iter().any(|gate| gate.name == GATE) => Phase::Gated { alone: gates.len() == 1 },
        _ => {
            let failed = scheduled.filter(|condition| {
                condition.status == "False" && condition.reason.as_deref() != Some("SchedulingGated")
            });
            Phase::Through(failed.map(|condition| condition.message.clone().unwrap_or_default()))
        }
    }
}

pub fn read(pod: api::Pod) -> (Seen, Constraints) {
    let (resources, gpus) = requested(&pod);
    let (metadata, spec, status) =
        (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
    let (constraints, phase) = (Constraints::of(&spec, gpus), phase(&spec, &status));
    let (site, affinity) = (fingerprint(&constraints), spec.affinity.unwrap_or_default());
    let volumes: Vec<_> = spec
        .volumes
        .iter()
        .flatten()
        .map(|volume| (&volume.persistent_volume_claim, &volume.ephemeral))
        .filter(|claims| *claims != (&None, &None))
        .collect();
    let ports: Vec<_> = spec
        .containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten())
        .filter_map(|port| port.host_port)
        .collect();
    let neighbours = (&affinity.pod_affinity, &affinity.pod_anti_affinity, &spec.topology_spread_constraints);
    let owner = metadata.owner_references.iter().flatten().find(|owner| {
        owner.controller == Some(true) && (&*owner.api_version, &*owner.kind) == ("batch/v1", "Job")
    });
    let needs = Needs {
        likeness: fingerprint(&(
            &metadata.namespace,
            &resources,
            site,
            volumes,
            ports,
            neighbours,
            &spec.scheduler_name,
            &spec.resource_claims,
        )),
        resources,
        site,
        priority: spec.priority.unwrap_or(0),
        preemptible: mark(&metadata, PREEMPTIBLE),
        time_limit: spec.active_deadline_seconds.map(|seconds| seconds as Micros * 1_000_000),
        owner: owner.map(|owner| owner_key(&metadata, &owner.uid).into()),
    };
    let (created, is_terminating) =
        (metadata.creation_timestamp.as_ref().map_or(0, micros), metadata.deletion_timestamp.is_some());
    let pod = Pod {
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        created,
        needs,
        phase,
        is_terminating,
    };
    let preferred = affinity
        .node_affinity
        .and_then(|affinity| affinity.preferred_during_scheduling_ignored_during_execution);
    (
        Seen {
            pod,
            preferred: preferred.unwrap_or_default(),
            grace_seconds: spec.termination_grace_period_seconds.unwrap_or(i64::MAX),
        },
        constraints,
    )
}

//! A pod as the manager is told of it.

use k8s_openapi::api::core::v1::{self as api, PreferredSchedulingTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use weir_manager::pods::{Needs, Phase, Pod, Uid};
use weir_protocol::units::{self, Micros};

use crate::gangs::{Reference, marked_gang_of, pod_group_of};
use crate::objects;
use crate::requests::requested;
use crate::sites::{Constraints, fingerprint};
use crate::{GATE, PREEMPTIBLE};

/// A label, or else an annotation.
pub fn mark_text<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    let mut marks = [&metadata.labels, &metadata.annotations]
        .into_iter()
        .flatten();
    marks
        .find_map(|marks| marks.get(name))
        .map(|value| value.trim())
}

pub fn is_yes(value: &str) -> bool {
    ["true", "yes", "1"]
        .iter()
        .any(|yes| value.eq_ignore_ascii_case(yes))
}

pub fn controller_of(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata
        .owner_references
        .iter()
        .flatten()
        .find(|owner| owner.controller == Some(true))
}

/// For something in the same namespace as an object.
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
    pub gangs: Vec<Reference>,
    /// The kinds of GPU that it requests, by their names in Kubernetes.
    pub gpu_names: Vec<&'static str>,
    /// The keys of the ResourceClaimTemplates from which it gets devices.
    pub claim_templates: Vec<Uid>,
}

fn phase(spec: &api::PodSpec, status: &api::PodStatus) -> Phase {
    let scheduled = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "PodScheduled");
    let ends = status
        .container_statuses
        .iter()
        .flatten()
        .filter_map(|container| container.state.as_ref()?.terminated.as_ref());
    let at = ends
        .clone()
        .filter_map(|end| end.finished_at.as_ref())
        .map(micros)
        .max();
    let gates = spec.scheduling_gates.as_deref().unwrap_or_default();
    match (
        status.phase.as_deref(),
        spec.node_name.clone().filter(|name| !name.is_empty()),
    ) {
        (Some("Succeeded"), _) => Phase::Ended { exit_code: 0, at },
        (Some("Failed"), _) => Phase::Ended {
            exit_code: ends
                .map(|end| end.exit_code)
                .find(|&code| code != 0)
                .unwrap_or(1),
            at,
        },
        (_, Some(node)) => {
            let since = scheduled
                .and_then(|condition| condition.last_transition_time.as_ref())
                .or(status.start_time.as_ref());
            Phase::Bound {
                node,
                since: since.map_or_else(units::now, micros),
            }
        }
        _ if gates.iter().any(|gate| gate.name == GATE) => Phase::Gated {
            alone: gates.len() == 1,
        },
        _ => {
            let failed = scheduled.filter(|condition| {
                condition.status == "False"
                    && condition.reason.as_deref() != Some("SchedulingGated")
            });
            Phase::Through(failed.map(|condition| condition.message.clone().unwrap_or_default()))
        }
    }
}

pub fn read(pod: objects::Pod) -> (Seen, Constraints) {
    let objects::Pod {
        metadata,
        spec,
        status,
    } = pod;
    let pod_group = pod_group_of(&metadata, &spec);
    let spec = spec.rest;
    let (resources, gpu_names) = requested(&spec, &status);
    let phase = phase(&spec, &status);
    let controller_of_kind = |api_version: &str, kind: &str| {
        controller_of(&metadata)
            .filter(|owner| owner.api_version == api_version && owner.kind == kind)
    };

    let job = controller_of_kind("batch/v1", "Job");
    let gangs: Vec<_> = pod_group
        .into_iter()
        .chain(marked_gang_of(&metadata, job.is_some()))
        .collect();
    let mut owners: Vec<Uid> = gangs.iter().map(|gang| gang.key.clone()).collect();
    owners.extend(job.map(|job| owner_key(&metadata, &job.uid).into()));

    let templates = spec
        .resource_claims
        .iter()
        .flatten()
        .flat_map(|claim| &claim.resource_claim_template_name);
    let claim_templates: Vec<Uid> = templates
        .map(|name| owner_key(&metadata, name).into())
        .collect();
    // A pod with devices is work and not part of its node, so it takes its turn even if a DaemonSet has made it.
    let has_devices = !gpu_names.is_empty() || !claim_templates.is_empty();
    let is_daemon = controller_of_kind("apps/v1", "DaemonSet").is_some() && !has_devices;
    // Each of a DaemonSet's pods names its node, which would make as many sites as there are nodes.
    let constraints = if is_daemon {
        Constraints::none()
    } else {
        Constraints::of(&spec, gpu_names.clone())
    };
    let site = fingerprint(&constraints);
    let affinity = spec.affinity.unwrap_or_default();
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
    let neighbours = (
        &affinity.pod_affinity,
        &affinity.pod_anti_affinity,
        &spec.topology_spread_constraints,
    );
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
        // A DaemonSet would only make the pod again.
        preemptible: if is_daemon {
            Some(false)
        } else {
            mark_text(&metadata, PREEMPTIBLE).map(is_yes)
        },
        time_limit: spec
            .active_deadline_seconds
            .map(|seconds| seconds as Micros * 1_000_000),
        owners: if is_daemon { Vec::new() } else { owners },
        is_daemon,
    };
    let (created, is_terminating) = (
        metadata.creation_timestamp.as_ref().map_or(0, micros),
        metadata.deletion_timestamp.is_some(),
    );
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
            gangs,
            gpu_names,
            claim_templates,
        },
        constraints,
    )
}

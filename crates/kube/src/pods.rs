//! Reads a pod into what the manager is told of it.

use k8s_openapi::api::core::v1::{self as api, PreferredSchedulingTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use weir_manager::pods::{Needs, Phase, Pod, Site, Uid};
use weir_protocol::Resources;
use weir_protocol::units::{self, Micros};

use crate::gangs::{GangRef, labelled_gang_of, pod_group_of};
use crate::metadata::{controller_of, is_yes, label_or_annotation, namespaced_key};
use crate::names::{GATE, PREEMPTIBLE};
use crate::objects;
use crate::requests::requested;
use crate::sites::{Constraints, fingerprint};

fn micros(Time(at): &Time) -> Micros {
    at.as_microsecond().max(0) as Micros
}

/// What the cache keeps of a pod.
#[derive(PartialEq)]
pub struct PodInfo {
    pub pod: Pod,
    /// The pod's own preferred node affinity, to which terms may be added when its gate is lifted.
    pub preferred: Vec<PreferredSchedulingTerm>,
    pub grace_seconds: i64,
    pub gangs: Vec<GangRef>,
    /// The kinds of GPU that the pod requests, by their names in Kubernetes.
    pub gpu_names: Vec<&'static str>,
    /// The keys of the ResourceClaimTemplates from which the pod gets devices.
    pub claim_templates: Vec<Uid>,
}

fn phase(spec: &api::PodSpec, status: &api::PodStatus) -> Phase {
    let scheduled = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "PodScheduled");
    let terminations = status
        .container_statuses
        .iter()
        .flatten()
        .filter_map(|container| container.state.as_ref()?.terminated.as_ref());
    let at = terminations
        .clone()
        .filter_map(|end| end.finished_at.as_ref())
        .map(micros)
        .max();
    let gates = spec.scheduling_gates.as_deref().unwrap_or_default();
    let node = spec.node_name.clone().filter(|name| !name.is_empty());
    match (status.phase.as_deref(), node) {
        (Some("Succeeded"), _) => Phase::Ended { exit_code: 0, at },
        (Some("Failed"), _) => Phase::Ended {
            exit_code: terminations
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

fn controller_of_kind<'a>(
    metadata: &'a ObjectMeta,
    api_version: &str,
    kind: &str,
) -> Option<&'a OwnerReference> {
    controller_of(metadata).filter(|owner| owner.api_version == api_version && owner.kind == kind)
}

/// A hash of what Kubernetes' scheduler looks at, which is the same for pods that it would place
/// alike.
fn equivalence_hash(
    metadata: &ObjectMeta,
    spec: &api::PodSpec,
    resources: &Resources,
    site: Site,
) -> u64 {
    let volumes: Vec<_> = spec
        .volumes
        .iter()
        .flatten()
        .map(|volume| (&volume.persistent_volume_claim, &volume.ephemeral))
        .filter(|claims| *claims != (&None, &None))
        .collect();
    let host_ports: Vec<_> = spec
        .containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten())
        .filter_map(|port| port.host_port)
        .collect();
    let affinity = spec.affinity.as_ref();
    let topology = (
        affinity.and_then(|affinity| affinity.pod_affinity.as_ref()),
        affinity.and_then(|affinity| affinity.pod_anti_affinity.as_ref()),
        &spec.topology_spread_constraints,
    );
    fingerprint(&(
        &metadata.namespace,
        resources,
        site,
        volumes,
        host_ports,
        topology,
        &spec.scheduler_name,
        &spec.resource_claims,
    ))
}

pub fn read(pod: objects::Pod) -> (PodInfo, Constraints) {
    let objects::Pod {
        metadata,
        spec,
        status,
    } = pod;
    let pod_group = pod_group_of(&metadata, &spec);
    let spec = spec.rest;
    let (resources, gpu_names) = requested(&spec, &status);
    let phase = phase(&spec, &status);

    let job = controller_of_kind(&metadata, "batch/v1", "Job");
    let gangs: Vec<_> = pod_group
        .into_iter()
        .chain(labelled_gang_of(&metadata, job.is_some()))
        .collect();
    let mut owners: Vec<Uid> = gangs.iter().map(|gang| gang.key.clone()).collect();
    owners.extend(job.map(|job| namespaced_key(&metadata, &job.uid).into()));

    let templates = spec
        .resource_claims
        .iter()
        .flatten()
        .flat_map(|claim| &claim.resource_claim_template_name);
    let claim_templates: Vec<Uid> = templates
        .map(|name| namespaced_key(&metadata, name).into())
        .collect();
    // A pod with devices is work and not part of its node, so it waits for its share even if a
    // DaemonSet has made it.
    let has_devices = !gpu_names.is_empty() || !claim_templates.is_empty();
    let is_daemon = controller_of_kind(&metadata, "apps/v1", "DaemonSet").is_some() && !has_devices;
    // Each of a DaemonSet's pods names its node, which would make as many sites as there are nodes.
    let constraints = if is_daemon {
        Constraints::none()
    } else {
        Constraints::of(&spec, gpu_names.clone())
    };
    let site = fingerprint(&constraints);
    let needs = Needs {
        likeness: equivalence_hash(&metadata, &spec, &resources, site),
        resources,
        site,
        priority: spec.priority.unwrap_or(0),
        // A DaemonSet would only make the pod again.
        preemptible: if is_daemon {
            Some(false)
        } else {
            label_or_annotation(&metadata, PREEMPTIBLE).map(is_yes)
        },
        time_limit: spec
            .active_deadline_seconds
            .map(|seconds| seconds as Micros * 1_000_000),
        owners: if is_daemon { Vec::new() } else { owners },
        is_daemon,
    };
    let created = metadata.creation_timestamp.as_ref().map_or(0, micros);
    let is_terminating = metadata.deletion_timestamp.is_some();
    let pod = Pod {
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        created,
        needs,
        phase,
        is_terminating,
    };
    let node_affinity = spec.affinity.and_then(|affinity| affinity.node_affinity);
    let preferred = node_affinity
        .and_then(|affinity| affinity.preferred_during_scheduling_ignored_during_execution);
    let info = PodInfo {
        pod,
        preferred: preferred.unwrap_or_default(),
        grace_seconds: spec.termination_grace_period_seconds.unwrap_or(i64::MAX),
        gangs,
        gpu_names,
        claim_templates,
    };
    (info, constraints)
}

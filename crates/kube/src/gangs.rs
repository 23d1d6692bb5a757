//! What makes pods a gang: a Job or a pod template that is labelled `weir/gang`, or the PodGroup of
//! a gang scheduler.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use weir_manager::pods::{Gang, Uid};
use weir_protocol::Array;

use crate::metadata::{controller_of, is_no, is_yes, label_or_annotation, namespaced_key};
use crate::names::{GANG, GANG_SIZE};
use crate::objects::PodSpec;
use crate::pod_groups::{NATIVE_POD_GROUP, NATIVE_WORKLOAD, POD_GROUP_LABELS, PodGroup};

/// Labels that tie together pods of several controllers: those of a JobSet, and of one group of a
/// LeaderWorkerSet.
const WORKLOAD_LABELS: [&str; 2] = [
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/group-key",
];
/// Kubernetes' limit on the name of an object.
const MAX_NAME_BYTES: usize = 253;

#[derive(Clone, Debug, PartialEq)]
pub enum Size {
    /// The pods state the size themselves, if anything does.
    Stated(Option<u32>),
    In(PodGroup),
}

/// A gang that a pod says that it is in.
#[derive(Clone, Debug, PartialEq)]
pub struct GangRef {
    pub key: Uid,
    pub name: String,
    pub size: Size,
}

/// The name goes into a URL, and an annotation may have any text.
fn is_object_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
}

pub fn pod_group_of(metadata: &ObjectMeta, spec: &PodSpec) -> Option<GangRef> {
    let native = spec
        .scheduling_group
        .as_ref()
        .and_then(|group| group.pod_group_name.as_deref());
    let workload = spec.workload_ref.as_ref();
    let (api, name) = match (native, workload) {
        (Some(name), _) => (&NATIVE_POD_GROUP, name),
        (None, Some(workload)) => (&NATIVE_WORKLOAD, workload.name.as_str()),
        (None, None) => POD_GROUP_LABELS
            .iter()
            .find_map(|&(label, api)| Some((api, label_or_annotation(metadata, label)?)))?,
    };
    if !is_object_name(name) {
        return None;
    }
    let replica = workload.map_or(String::new(), |workload| {
        format!("/{}/{}", workload.pod_group, workload.pod_group_replica_key)
    });
    let group = PodGroup {
        api,
        namespace: metadata.namespace.clone().unwrap_or_default(),
        name: name.into(),
        entry: workload.map(|workload| workload.pod_group.clone()),
    };
    let key = namespaced_key(metadata, &format!("{}/{name}{replica}", api.group));
    Some(GangRef {
        key: key.into(),
        name: name.into(),
        size: Size::In(group),
    })
}

/// The gang of a pod that has `weir/gang` or `weir/gang-size`. Gives `None` where the pod's Job
/// defines the gang.
pub fn labelled_gang_of(metadata: &ObjectMeta, is_of_a_job: bool) -> Option<GangRef> {
    let size = label_or_annotation(metadata, GANG_SIZE);
    // A size alone implies a gang.
    let value = label_or_annotation(metadata, GANG).or(size.map(|_| "true"))?;
    if is_no(value) {
        return None;
    }
    let workload = WORKLOAD_LABELS
        .iter()
        .find_map(|&label| Some((label, label_or_annotation(metadata, label)?)));
    let (id, name) = match (workload, controller_of(metadata)) {
        _ if !is_yes(value) => (format!("{GANG}/{value}"), value),
        (Some((label, name)), _) => (format!("{label}/{name}"), name),
        _ if is_of_a_job && size.is_none() => return None,
        (None, Some(owner)) => (format!("owner/{}", owner.uid), owner.name.as_str()),
        (None, None) => (GANG.to_owned(), "of unowned pods"),
    };
    let size = size.and_then(|size| size.parse().ok());
    Some(GangRef {
        key: namespaced_key(metadata, &id).into(),
        name: name.into(),
        size: Size::Stated(size),
    })
}

/// A Job's gang is as many of its pods as should be running at once.
pub fn gang_of_job(job: Job) -> Option<Gang> {
    let spec = job.spec.as_ref()?;
    let in_template = spec
        .template
        .metadata
        .as_ref()
        .and_then(|metadata| label_or_annotation(metadata, GANG));
    if is_no(label_or_annotation(&job.metadata, GANG).or(in_template)?) {
        return None;
    }
    let status = job.status.clone().unwrap_or_default();
    let succeeded = status.succeeded.unwrap_or(0);
    let failed_indexes = status
        .failed_indexes
        .and_then(|indexes| indexes.parse::<Array>().ok());
    let failed = failed_indexes.map_or(0, |failed| failed.count() as i32);
    let left = match spec.completions {
        Some(all) => all - succeeded - failed,
        // With no count of completions, the first success ends the making of pods.
        None if succeeded > 0 => 1,
        None => i32::MAX,
    };
    let size = spec.parallelism.unwrap_or(1).min(left).max(1);
    Some(Gang {
        name: job.name_any(),
        size: Some(size as u32),
        succeeded: 0,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::objects::Pod;

    fn group_of(metadata: Value, spec: Value) -> Option<(Uid, PodGroup)> {
        let pod: Pod = from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
        let GangRef {
            key,
            size: Size::In(group),
            ..
        } = pod_group_of(&pod.metadata, &pod.spec)?
        else {
            panic!("a PodGroup has its own size");
        };
        Some((key, group))
    }

    /// The control plane of the other tests is older than these fields.
    #[test]
    fn kubernetes_own_gangs_are_read() {
        let (_, group) = group_of(
            json!({}),
            json!({ "schedulingGroup": { "podGroupName": "g" } }),
        )
        .unwrap();
        let with_policy = |policy| json!({ "spec": { "schedulingPolicy": policy } });
        assert_eq!(
            group.size_in(&with_policy(json!({ "gang": { "minCount": 4 } }))),
            Some(4)
        );
        assert_eq!(group.size_in(&with_policy(json!({ "basic": {} }))), Some(1));

        let replica = |key| {
            let reference =
                json!({ "name": "w", "podGroup": "workers", "podGroupReplicaKey": key });
            group_of(json!({}), json!({ "workloadRef": reference })).unwrap()
        };
        let entry =
            |name, count| json!({ "name": name, "policy": { "gang": { "minCount": count } } });
        let workload =
            json!({ "spec": { "podGroups": [entry("driver", 1), entry("workers", 3)] } });
        assert_eq!(replica("0").1.size_in(&workload), Some(3));
        assert_ne!(replica("0").0, replica("1").0);
    }

    #[test]
    fn an_annotation_cannot_name_another_path() {
        let naming = |name| {
            group_of(
                json!({ "annotations": { "scheduling.k8s.io/group-name": name } }),
                json!({}),
            )
        };
        assert!(naming("job-1.a").is_some());
        assert!(
            ["..", "a/../b", "a?b", ""]
                .into_iter()
                .all(|name| naming(name).is_none())
        );
    }
}

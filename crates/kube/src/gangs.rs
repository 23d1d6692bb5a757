//! What makes pods a gang: a Job or a pod template that is marked `weir/gang`, or the PodGroup of a gang scheduler.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Client, ResourceExt};
use rustc_hash::FxHashMap;
use serde_json::Value;
use weir_manager::pods::{Change, Gang, Uid};
use weir_protocol::Array;

use crate::objects::PodSpec;
use crate::pods::{controller_of, is_yes, mark_text, owner_key};
use crate::{GANG, GANG_SIZE, describe, status};

/// Labels that tie together pods of several controllers: those of a JobSet, and of one group of a LeaderWorkerSet.
const WORKLOAD_LABELS: [&str; 2] = [
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/group-key",
];
/// The gang waits for the answer, and does well enough without one.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(5);

/// Where a gang scheduler keeps a gang's size.
#[derive(Debug, PartialEq)]
pub struct Api {
    group: &'static str,
    /// `None` for whichever the server prefers.
    version: Option<&'static str>,
    plural: &'static str,
}

const COSCHEDULING: Api = Api {
    group: "scheduling.x-k8s.io",
    version: Some("v1alpha1"),
    plural: "podgroups",
};
const VOLCANO: Api = Api {
    group: "scheduling.volcano.sh",
    version: Some("v1beta1"),
    plural: "podgroups",
};
const KAI: Api = Api {
    group: "scheduling.run.ai",
    version: Some("v2alpha2"),
    plural: "podgroups",
};
const NATIVE_POD_GROUP: Api = Api {
    group: "scheduling.k8s.io",
    version: None,
    plural: "podgroups",
};
const NATIVE_WORKLOAD: Api = Api {
    group: "scheduling.k8s.io",
    version: None,
    plural: "workloads",
};

/// The labels and annotations by which pods name a PodGroup.
const POD_GROUP_MARKS: [(&str, &Api); 4] = [
    ("scheduling.x-k8s.io/pod-group", &COSCHEDULING),
    ("scheduling.k8s.io/group-name", &VOLCANO),
    ("scheduling.volcano.sh/group-name", &VOLCANO),
    ("pod-group-name", &KAI),
];

/// A gang scheduler's object that describes a gang.
#[derive(Clone, Debug, PartialEq)]
pub struct PodGroup {
    api: &'static Api,
    namespace: String,
    name: String,
    /// Which of a Workload's groups is meant.
    entry: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Size {
    /// By the pods themselves, if at all.
    Stated(Option<u32>),
    In(PodGroup),
}

/// A gang that a pod says that it is in.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub key: Uid,
    name: String,
    size: Size,
}

/// `weir/gang` says yes, says no, or gives the gang's name.
fn is_no(value: &str) -> bool {
    ["false", "no", "0", ""]
        .iter()
        .any(|no| value.eq_ignore_ascii_case(no))
}

/// The name goes into a URL, and an annotation may have any text.
fn is_object_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
}

pub fn pod_group_of(metadata: &ObjectMeta, spec: &PodSpec) -> Option<Reference> {
    let native = spec
        .scheduling_group
        .as_ref()
        .and_then(|group| group.pod_group_name.as_deref());
    let workload = spec.workload_ref.as_ref();
    let (api, name) = match (native, workload) {
        (Some(name), _) => (&NATIVE_POD_GROUP, name),
        (None, Some(workload)) => (&NATIVE_WORKLOAD, workload.name.as_str()),
        (None, None) => POD_GROUP_MARKS
            .iter()
            .find_map(|&(mark, api)| Some((api, mark_text(metadata, mark)?)))?,
    };
    if !is_object_name(name) {
        return None;
    }
    let replica = workload.map_or(String::new(), |it| {
        format!("/{}/{}", it.pod_group, it.pod_group_replica_key)
    });
    let group = PodGroup {
        api,
        namespace: metadata.namespace.clone().unwrap_or_default(),
        name: name.into(),
        entry: workload.map(|workload| workload.pod_group.clone()),
    };
    let key = owner_key(metadata, &format!("{}/{name}{replica}", api.group));
    Some(Reference {
        key: key.into(),
        name: name.into(),
        size: Size::In(group),
    })
}

/// The gang of a pod that is marked `weir/gang`. It is `None` where the pod's Job says it all.
pub fn marked_gang_of(metadata: &ObjectMeta, is_of_a_job: bool) -> Option<Reference> {
    let size = mark_text(metadata, GANG_SIZE);
    let value = mark_text(metadata, GANG)
        .or(size.map(|_| "true"))
        .filter(|value| !is_no(value))?;
    let workload = WORKLOAD_LABELS
        .iter()
        .find_map(|&label| Some((label, mark_text(metadata, label)?)));
    let (id, name) = match (workload, controller_of(metadata)) {
        _ if !is_yes(value) => (format!("{GANG}/{value}"), value),
        (Some((label, name)), _) => (format!("{label}/{name}"), name),
        _ if is_of_a_job && size.is_none() => return None,
        (None, Some(owner)) => (format!("owner/{}", owner.uid), owner.name.as_str()),
        (None, None) => (GANG.to_owned(), "of unowned pods"),
    };
    let size = size.and_then(|size| size.parse().ok());
    Some(Reference {
        key: owner_key(metadata, &id).into(),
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
        .and_then(|metadata| mark_text(metadata, GANG));
    if is_no(mark_text(&job.metadata, GANG).or(in_template)?) {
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

impl PodGroup {
    /// How many pods must run at once, or `None` if that cannot be read. The object is fetched and not watched, as
    /// most clusters lack most of these kinds, and may gain them at any time.
    pub async fn look_up_size(&self, client: &Client) -> Option<u32> {
        match tokio::time::timeout(LOOKUP_PATIENCE, self.fetch(client))
            .await
            .ok()?
        {
            Ok(object) => self.size_in(&object),
            Err(error) if status(&error) == 404 => None,
            Err(error) => {
                let error = describe(&error);
                tracing::warn!(
                    namespace = self.namespace,
                    name = self.name,
                    error,
                    "a PodGroup cannot be read"
                );
                None
            }
        }
    }

    async fn fetch(&self, client: &Client) -> kube::Result<Value> {
        let get = async |path: String| {
            let request = axum::http::Request::get(path)
                .body(Vec::new())
                .map_err(kube::Error::HttpError)?;
            client.request::<Value>(request).await
        };
        let Api {
            group,
            version,
            plural,
        } = self.api;
        let version = match version {
            Some(version) => version.to_string(),
            None => {
                // A kind in alpha or beta is not in the group's preferred version, which is v1.
                let versions = get(format!("/apis/{group}")).await?["versions"].take();
                let names = versions
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|it| it["version"].as_str());
                let mut found = "v1".to_owned();
                for name in names {
                    let kinds = get(format!("/apis/{group}/{name}")).await?["resources"].take();
                    if kinds
                        .as_array()
                        .into_iter()
                        .flatten()
                        .any(|kind| kind["name"] == *plural)
                    {
                        found = name.to_owned();
                        break;
                    }
                }
                found
            }
        };
        get(format!(
            "/apis/{group}/{version}/namespaces/{}/{plural}/{}",
            self.namespace, self.name
        ))
        .await
    }

    fn size_in(&self, object: &Value) -> Option<u32> {
        let spec = &object["spec"];
        let size = match &self.entry {
            Some(entry) => {
                let groups = spec["podGroups"].as_array()?;
                &groups.iter().find(|group| group["name"] == **entry)?["policy"]["gang"]["minCount"]
            }
            None if *self.api == NATIVE_POD_GROUP => &spec["schedulingPolicy"]["gang"]["minCount"],
            None => &spec["minMember"],
        };
        // With no minimum, its pods are scheduled one by one.
        size.as_u64().unwrap_or(1).try_into().ok()
    }
}

struct Known {
    reference: Reference,
    /// `None` until its PodGroup has been looked up.
    size: Option<Option<u32>>,
    pods: u32,
    succeeded: u32,
    is_being_looked_up: bool,
}

/// The gangs that pods refer to.
#[derive(Default)]
pub struct Gangs {
    known: FxHashMap<Uid, Known>,
    changed: BTreeSet<Uid>,
    to_look_up: BTreeSet<Uid>,
    lookups_under_way: usize,
}

impl Gangs {
    pub fn add_pod(&mut self, reference: &Reference, has_succeeded: bool) {
        let new = || Known {
            reference: reference.clone(),
            size: None,
            pods: 0,
            succeeded: 0,
            is_being_looked_up: false,
        };
        let known = self.known.entry(reference.key.clone()).or_insert_with(new);
        known.pods += 1;
        known.succeeded += u32::from(has_succeeded);
        match reference.size {
            Size::Stated(size) => known.size = Some(size.or(known.size.flatten())),
            Size::In(_) if known.size.is_none() => {
                _ = self.to_look_up.insert(reference.key.clone())
            }
            Size::In(_) => {}
        }
        self.changed.insert(reference.key.clone());
    }

    pub fn remove_pod(&mut self, reference: &Reference, has_succeeded: bool) {
        let known = self
            .known
            .get_mut(&reference.key)
            .expect("the pod was added");
        known.pods -= 1;
        known.succeeded -= u32::from(has_succeeded);
        self.changed.insert(reference.key.clone());
    }

    /// A gang that waits may be waiting on a size that has changed since.
    pub fn look_up_again(&mut self, key: &Uid) {
        if self
            .known
            .get(key)
            .is_some_and(|known| known.size != Some(Some(1)))
        {
            self.to_look_up.insert(key.clone());
        }
    }

    pub fn take_lookups(&mut self) -> Vec<(Uid, PodGroup)> {
        let mut lookups = Vec::new();
        for key in std::mem::take(&mut self.to_look_up) {
            if let Some(known) = self
                .known
                .get_mut(&key)
                .filter(|known| !known.is_being_looked_up)
                && let Size::In(group) = &known.reference.size
            {
                known.is_being_looked_up = true;
                lookups.push((key, group.clone()));
            }
        }
        self.lookups_under_way += lookups.len();
        lookups
    }

    pub fn has_lookups_under_way(&self) -> bool {
        self.lookups_under_way > 0
    }

    pub fn hear_size(&mut self, key: Uid, size: Option<u32>) {
        self.lookups_under_way -= 1;
        if let Some(known) = self.known.get_mut(&key) {
            known.is_being_looked_up = false;
            known.size = Some(size.or(known.size.flatten()));
            self.changed.insert(key);
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        for key in std::mem::take(&mut self.changed) {
            let known = &self.known[&key];
            if known.pods == 0 {
                self.known.remove(&key);
                changes.push(Change::Owner(key, None));
            } else if let Some(size) = known.size {
                let is_gang = size.is_none_or(|size| size > 1);
                let name = known.reference.name.clone();
                let gang = is_gang.then_some(Gang {
                    name,
                    size,
                    succeeded: known.succeeded,
                });
                changes.push(Change::Owner(key, Some(gang)));
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::objects::Pod;

    fn group_of(metadata: Value, spec: Value) -> Option<(Uid, PodGroup)> {
        let pod: Pod = from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
        let Reference {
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

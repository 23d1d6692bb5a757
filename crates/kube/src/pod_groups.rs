//! Reads a gang's size from the PodGroup of a gang scheduler.

use std::time::Duration;

use kube::Client;
use serde_json::Value;

use crate::errors::{describe, status_code};

/// A gang waits while its PodGroup is fetched, and does well enough without the answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a gang scheduler keeps a gang's size.
#[derive(Debug, PartialEq)]
pub struct PodGroupApi {
    pub group: &'static str,
    /// `None` for whichever the server prefers.
    version: Option<&'static str>,
    plural: &'static str,
}

const COSCHEDULING: PodGroupApi = PodGroupApi {
    group: "scheduling.x-k8s.io",
    version: Some("v1alpha1"),
    plural: "podgroups",
};
const VOLCANO: PodGroupApi = PodGroupApi {
    group: "scheduling.volcano.sh",
    version: Some("v1beta1"),
    plural: "podgroups",
};
const KAI: PodGroupApi = PodGroupApi {
    group: "scheduling.run.ai",
    version: Some("v2alpha2"),
    plural: "podgroups",
};
pub const NATIVE_POD_GROUP: PodGroupApi = PodGroupApi {
    group: "scheduling.k8s.io",
    version: None,
    plural: "podgroups",
};
pub const NATIVE_WORKLOAD: PodGroupApi = PodGroupApi {
    group: "scheduling.k8s.io",
    version: None,
    plural: "workloads",
};

/// The labels and annotations by which pods name a PodGroup.
pub const POD_GROUP_LABELS: [(&str, &PodGroupApi); 4] = [
    ("scheduling.x-k8s.io/pod-group", &COSCHEDULING),
    ("scheduling.k8s.io/group-name", &VOLCANO),
    ("scheduling.volcano.sh/group-name", &VOLCANO),
    ("pod-group-name", &KAI),
];

/// A gang scheduler's object that describes a gang.
#[derive(Clone, Debug, PartialEq)]
pub struct PodGroup {
    pub api: &'static PodGroupApi,
    pub namespace: String,
    pub name: String,
    /// Which of a Workload's groups is meant.
    pub entry: Option<String>,
}

impl PodGroup {
    /// How many pods must run at once, or `None` if that cannot be read. The object is fetched and
    /// not watched, as most clusters lack most of these kinds, and may gain them at any time.
    pub async fn look_up_size(&self, client: &Client) -> Option<u32> {
        let fetched = tokio::time::timeout(LOOKUP_TIMEOUT, self.fetch(client)).await;
        match fetched.ok()? {
            Ok(object) => self.size_in(&object),
            Err(error) if status_code(&error) == Some(404) => None,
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
        let PodGroupApi {
            group,
            version,
            plural,
        } = *self.api;
        let version = match version {
            Some(version) => version.to_owned(),
            None => discover_version(client, group, plural).await?,
        };
        let Self {
            namespace, name, ..
        } = self;
        let path = format!("/apis/{group}/{version}/namespaces/{namespace}/{plural}/{name}");
        get(client, path).await
    }

    pub fn size_in(&self, object: &Value) -> Option<u32> {
        let spec = &object["spec"];
        let size = match &self.entry {
            Some(entry) => {
                let groups = spec["podGroups"].as_array()?;
                let group = groups.iter().find(|group| group["name"] == **entry)?;
                &group["policy"]["gang"]["minCount"]
            }
            None if *self.api == NATIVE_POD_GROUP => &spec["schedulingPolicy"]["gang"]["minCount"],
            None => &spec["minMember"],
        };
        // With no minimum, its pods are scheduled one by one.
        size.as_u64().unwrap_or(1).try_into().ok()
    }
}

async fn get(client: &Client, path: String) -> kube::Result<Value> {
    let request = axum::http::Request::get(path).body(Vec::new());
    client
        .request(request.map_err(kube::Error::HttpError)?)
        .await
}

/// Finds a version of the API group that serves the kind. A kind in alpha or beta is not in the
/// group's preferred version, which is v1.
async fn discover_version(client: &Client, group: &str, plural: &str) -> kube::Result<String> {
    let api_group = get(client, format!("/apis/{group}")).await?;
    let versions = api_group["versions"].as_array().into_iter().flatten();
    for version in versions.filter_map(|entry| entry["version"].as_str()) {
        let list = get(client, format!("/apis/{group}/{version}")).await?;
        let mut kinds = list["resources"].as_array().into_iter().flatten();
        if kinds.any(|kind| kind["name"] == plural) {
            return Ok(version.to_owned());
        }
    }
    Ok("v1".to_owned())
}

//! Which nodes a pod may use: its selectors, its required affinity and its tolerations.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::{
    self as api, NodeSelector, NodeSelectorRequirement, PodSpec, Taint, Toleration,
};
use serde::Serialize;
use weir_protocol::Resources;

use crate::requests::{GPU_NAMES, offered};

pub fn fingerprint(value: &impl Serialize) -> u64 {
    let mut hasher = DefaultHasher::new();
    serde_json::to_vec(value)
        .expect("its keys are text")
        .hash(&mut hasher);
    hasher.finish()
}

/// As much of a node as matters here, so that its heartbeats change nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub allocatable: Resources,
    pub is_ready: bool,
    pub is_cordoned: bool,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
    /// The kinds that it has, by their names in Kubernetes.
    pub gpus: Vec<&'static str>,
}

impl From<api::Node> for Node {
    fn from(node: api::Node) -> Self {
        let (spec, status) = (
            node.spec.unwrap_or_default(),
            node.status.unwrap_or_default(),
        );
        let has = |name: &&str| {
            status
                .allocatable
                .as_ref()
                .and_then(|all| all.get(*name))
                .is_some_and(|count| count.0 != "0")
        };
        Self {
            name: node.metadata.name.unwrap_or_default(),
            allocatable: offered(status.allocatable.as_ref()),
            is_ready: status
                .conditions
                .iter()
                .flatten()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            is_cordoned: spec.unschedulable == Some(true),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec
                .taints
                .into_iter()
                .flatten()
                .filter(|taint| taint.effect != "PreferNoSchedule")
                .collect(),
            gpus: GPU_NAMES.into_iter().filter(has).collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Constraints {
    selector: Option<BTreeMap<String, String>>,
    affinity: Option<NodeSelector>,
    tolerations: Vec<Toleration>,
    /// The kinds that the pod asks for. [`Self::allow`] leaves them out, as a node may have its GPUs by DRA.
    pub gpus: Vec<&'static str>,
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let order = || {
        Some(
            value?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        _ => order().is_some_and(|order| order.is_lt()),
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let matches = |wanted: &Option<String>, actual: &str| {
        wanted
            .as_deref()
            .is_none_or(|wanted| wanted.is_empty() || wanted == actual)
    };
    let is_equal = toleration.value.as_deref().unwrap_or_default()
        == taint.value.as_deref().unwrap_or_default();
    // Other operators compare numbers, which is left to Kubernetes.
    let needs_equal = matches!(toleration.operator.as_deref(), None | Some("" | "Equal"));
    matches(&toleration.key, &taint.key)
        && matches(&toleration.effect, &taint.effect)
        && (is_equal || !needs_equal)
}

impl Constraints {
    pub fn none() -> Self {
        let any_taint = Toleration {
            operator: Some("Exists".into()),
            ..Toleration::default()
        };
        Self {
            selector: None,
            affinity: None,
            tolerations: vec![any_taint],
            gpus: Vec::new(),
        }
    }

    pub fn of(spec: &PodSpec, gpus: Vec<&'static str>) -> Self {
        let affinity = spec
            .affinity
            .as_ref()
            .and_then(|affinity| affinity.node_affinity.as_ref());
        let affinity = affinity.and_then(|affinity| {
            affinity
                .required_during_scheduling_ignored_during_execution
                .clone()
        });
        Self {
            selector: spec.node_selector.clone(),
            affinity,
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            gpus,
        }
    }

    pub fn allow(&self, node: &Node) -> bool {
        let is_term_met = |term: &api::NodeSelectorTerm| {
            let by_label = term
                .match_expressions
                .iter()
                .flatten()
                .map(|each| is_met(each, node.labels.get(&each.key)));
            let mut all = by_label
                .chain(
                    term.match_fields
                        .iter()
                        .flatten()
                        .map(|each| is_met(each, Some(&node.name))),
                )
                .peekable();
            all.peek().is_some() && all.all(|is_met| is_met)
        };
        self.selector
            .iter()
            .flatten()
            .all(|(key, value)| node.labels.get(key) == Some(value))
            && self
                .affinity
                .iter()
                .all(|affinity| affinity.node_selector_terms.iter().any(is_term_met))
            && node.taints.iter().all(|taint| {
                self.tolerations
                    .iter()
                    .any(|toleration| tolerates(toleration, taint))
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn selectors_affinity_and_taints_bound_where_a_pod_may_go() {
        let taints = json!([{ "key": "gpu", "value": "yes", "effect": "NoSchedule" }, { "key": "old", "effect": "PreferNoSchedule" }]);
        let node: api::Node = from_value(json!({ "metadata": { "name": "n", "labels": { "zone": "a", "rack": "7" } }, "spec": { "taints": taints } })).unwrap();
        let node = Node::from(node);
        let allows = |mut spec: Value, toleration: Value| {
            (spec["containers"], spec["tolerations"]) = (json!([]), json!([toleration]));
            Constraints::of(&from_value(spec).unwrap(), Vec::new()).allow(&node)
        };
        let any = || json!({ "operator": "Exists" });
        let requires = |terms: Value| json!({ "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } } });
        let label = |key, operator, value| json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": [value] }] });
        assert!(allows(
            json!({ "nodeSelector": { "zone": "a" } }),
            json!({ "key": "gpu", "value": "yes" })
        ));
        assert!(
            !allows(json!({}), json!({ "key": "gpu", "value": "no" }))
                && !allows(
                    json!({}),
                    json!({ "operator": "Exists", "effect": "NoExecute" })
                )
        );
        assert!(
            !allows(json!({ "nodeSelector": { "zone": "b" } }), any())
                && !allows(requires(json!([{}, label("rack", "Lt", "7")])), any())
        );
        assert!(
            allows(
                requires(json!([label("zone", "In", "b"), label("rack", "Gt", "6")])),
                any()
            ) && allows(requires(json!([label("x", "NotIn", "y")])), any())
        );
    }
}

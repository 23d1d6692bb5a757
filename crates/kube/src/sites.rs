//! Which nodes a pod may use: its selectors, its required affinity and its tolerations. Pods with
//! the same constraints share a *site*, which is the fingerprint of those constraints.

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
pub struct NodeInfo {
    pub name: String,
    pub allocatable: Resources,
    pub is_ready: bool,
    pub is_cordoned: bool,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
    /// The kinds of GPU that the node has, by their names in Kubernetes.
    pub gpus: Vec<&'static str>,
}

impl From<api::Node> for NodeInfo {
    fn from(node: api::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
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
    /// The kinds that the pod asks for. [`Self::allow`] leaves them out, as a node may have its
    /// GPUs by DRA.
    pub gpus: Vec<&'static str>,
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let order = || {
        let actual: i64 = value?.parse().ok()?;
        let bound: i64 = values.first()?.parse().ok()?;
        Some(actual.cmp(&bound))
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

/// A term with no requirements matches no node.
fn matches_term(term: &api::NodeSelectorTerm, node: &NodeInfo) -> bool {
    let on_labels = term.match_expressions.as_deref().unwrap_or_default();
    let on_fields = term.match_fields.as_deref().unwrap_or_default();
    if on_labels.is_empty() && on_fields.is_empty() {
        return false;
    }
    on_labels
        .iter()
        .all(|requirement| is_met(requirement, node.labels.get(&requirement.key)))
        && on_fields
            .iter()
            .all(|requirement| is_met(requirement, Some(&node.name)))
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

    pub fn allow(&self, node: &NodeInfo) -> bool {
        self.selector_matches(node) && self.affinity_matches(node) && self.tolerates_taints(node)
    }

    fn selector_matches(&self, node: &NodeInfo) -> bool {
        let mut wanted = self.selector.iter().flatten();
        wanted.all(|(key, value)| node.labels.get(key) == Some(value))
    }

    fn affinity_matches(&self, node: &NodeInfo) -> bool {
        let Some(affinity) = &self.affinity else {
            return true;
        };
        let mut terms = affinity.node_selector_terms.iter();
        terms.any(|term| matches_term(term, node))
    }

    fn tolerates_taints(&self, node: &NodeInfo) -> bool {
        node.taints.iter().all(|taint| {
            let mut tolerations = self.tolerations.iter();
            tolerations.any(|toleration| tolerates(toleration, taint))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn selectors_affinity_and_taints_bound_where_a_pod_may_go() {
        let node = json!({
            "metadata": { "name": "n", "labels": { "zone": "a", "rack": "7" } },
            "spec": { "taints": [
                { "key": "gpu", "value": "yes", "effect": "NoSchedule" },
                { "key": "old", "effect": "PreferNoSchedule" },
            ] },
        });
        let node = NodeInfo::from(from_value::<api::Node>(node).unwrap());
        let allows = |mut spec: Value, toleration: Value| {
            spec["containers"] = json!([]);
            spec["tolerations"] = json!([toleration]);
            Constraints::of(&from_value(spec).unwrap(), Vec::new()).allow(&node)
        };
        let any = || json!({ "operator": "Exists" });
        let in_zone = |zone| json!({ "nodeSelector": { "zone": zone } });
        let gpu = |value| json!({ "key": "gpu", "value": value });
        let requires = |terms: Value| {
            json!({ "affinity": { "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms },
            } } })
        };
        let label = |key, operator, value| {
            let requirement = json!({ "key": key, "operator": operator, "values": [value] });
            json!({ "matchExpressions": [requirement] })
        };
        assert!(allows(in_zone("a"), gpu("yes")));
        assert!(!allows(json!({}), gpu("no")));
        let other_effect = json!({ "operator": "Exists", "effect": "NoExecute" });
        assert!(!allows(json!({}), other_effect));
        assert!(!allows(in_zone("b"), any()));
        let neither = json!([{}, label("rack", "Lt", "7")]);
        assert!(!allows(requires(neither), any()));
        let the_second = json!([label("zone", "In", "b"), label("rack", "Gt", "6")]);
        assert!(allows(requires(the_second), any()));
        assert!(allows(requires(json!([label("x", "NotIn", "y")])), any()));
    }
}

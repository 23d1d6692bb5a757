//! Whether PodDisruptionBudgets allow several pods to be evicted together. The Eviction API answers
//! only for one.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use weir_manager::pods::Uid;

use crate::pod_api::Target;

/// Evicting a pod that is not ready, or is already going, takes nothing from a budget.
fn is_healthy(pod: &Pod) -> bool {
    let Some(status) = &pod.status else {
        return false;
    };
    let is_ready = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True");
    is_ready
        && status.phase.as_deref() == Some("Running")
        && pod.metadata.deletion_timestamp.is_none()
}

/// One of the victims that a budget would protect once the others had gone, if there is one.
pub async fn find_protected(client: &Client, victims: &[Target]) -> kube::Result<Option<Uid>> {
    let namespaces: BTreeSet<_> = victims.iter().map(|victim| &victim.namespace).collect();
    for namespace in namespaces {
        let budgets = Api::<PodDisruptionBudget>::namespaced(client.clone(), namespace);
        for budget in budgets.list(&ListParams::default()).await? {
            let allowed = budget.status.map_or(0, |status| status.disruptions_allowed);
            let allowed = allowed.max(0) as usize;
            if allowed >= victims.len() {
                continue;
            }
            // A budget with no selector covers no pod, and one with an empty selector covers all.
            let selector = budget
                .spec
                .and_then(|spec| Selector::try_from(spec.selector?).ok());
            let Some(selector) = selector else {
                continue;
            };
            let pods = Api::<Pod>::namespaced(client.clone(), namespace);
            let covered = pods
                .list(&ListParams::default().labels_from(&selector))
                .await?;
            let healthy: BTreeSet<_> = covered
                .iter()
                .filter(|pod| is_healthy(pod))
                .filter_map(Pod::uid)
                .collect();
            let mut counted = victims
                .iter()
                .filter(|victim| healthy.contains(&*victim.uid));
            if let Some(protected) = counted.nth(allowed) {
                return Ok(Some(protected.uid.clone()));
            }
        }
    }
    Ok(None)
}

//! Lets every gated pod through, once Weir has been removed from the cluster.

use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use weir_manager::pods::Phase;
use weir_protocol::{Code, Error};

use crate::errors::{cannot, describe, status_code};
use crate::names::NAME;
use crate::pod_api::{Target, lift_gate};
use crate::{objects, pods};

/// Pods are listed in pages as large as kubectl's, so that no one answer is huge.
const PAGE_SIZE: u32 = 500;
/// The API server takes a moment to notice that the webhook and the policy have gone.
const PROPAGATION_DELAY: Duration = Duration::from_secs(2);

/// Returns how many gates were lifted.
pub async fn lift_every_gate(client: Client) -> Result<u64, Error> {
    let webhook = Api::<MutatingWebhookConfiguration>::all(client.clone())
        .get_opt(NAME)
        .await
        .map_err(|error| cannot("look for the webhook", &error))?;
    if webhook.is_some() {
        return Err(Error::new(
            Code::Conflict,
            "Weir is still installed, and would gate more pods",
            "first run `kubectl delete -f deploy/kubernetes.yaml`",
        ));
    }
    let mut page = ListParams::default()
        .fields("spec.nodeName=")
        .limit(PAGE_SIZE);
    let mut lifted = 0;
    tokio::time::sleep(PROPAGATION_DELAY).await;
    loop {
        let list = match Api::<objects::Pod>::all(client.clone()).list(&page).await {
            // The continue token has expired, so the list starts again.
            Err(error) if status_code(&error) == Some(410) => {
                page.continue_token = None;
                continue;
            }
            list => list.map_err(|error| cannot("list the pods", &error))?,
        };
        for pod in list.items {
            let uid = pod.uid().unwrap_or_default().into();
            let (info, _) = pods::read(pod);
            if matches!(info.pod.phase, Phase::Gated { .. }) {
                let done = lift_gate(&client, &Target::new(uid, &info), &[]).await;
                done.map_err(|error| {
                    Error::new(
                        Code::Unavailable,
                        format!("cannot lift a gate: {}", describe(&error)),
                        "run this again",
                    )
                })?;
                lifted += 1;
            }
        }
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(lifted);
        }
    }
}

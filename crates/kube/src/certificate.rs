//! The webhook's serving certificate, which the replicas share through a Secret.

use axum::http::Uri;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, WebhookClientConfig,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};
use weir_manager::new_identity;
use weir_protocol::Error;

use crate::errors::{cannot, status_code};
use crate::names::NAME;

/// The entry of the Secret that has the certificate, followed by its private key.
const SECRET_KEY: &str = "identity.pem";
/// What follows this line is the private key, which must stay out of the CA bundle.
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";

/// Makes the certificate if no replica has, has the API server trust it, and returns it with its
/// key.
pub async fn reconcile(client: &Client, namespace: &str) -> Result<Vec<u8>, Error> {
    loop {
        match try_reconcile(client, namespace).await {
            // Another replica was first.
            Err(error) if status_code(&error) == Some(409) => {}
            result => return result.map_err(|error| cannot("set up the webhook", &error)),
        }
    }
}

async fn try_reconcile(client: &Client, namespace: &str) -> kube::Result<Vec<u8>> {
    let configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let params = PostParams::default();
    let mut configuration = configurations.get(NAME).await?;
    let mut secret = secrets.get(NAME).await?;

    if !secret
        .data
        .as_ref()
        .is_some_and(|data| data.contains_key(SECRET_KEY))
    {
        let webhooks = configuration.webhooks.iter().flatten();
        let hosts = webhooks.filter_map(|webhook| host_of(&webhook.client_config));
        let pem =
            new_identity(hosts.collect()).map_err(|error| kube::Error::Service(error.into()))?;
        secret.data = Some([(SECRET_KEY.into(), ByteString(pem.into()))].into());
        secret = secrets.replace(NAME, &params, &secret).await?;
    }
    let mut data = secret.data.unwrap_or_default();
    let ByteString(pem) = data.remove(SECRET_KEY).unwrap_or_default();

    let ca_bundle = String::from_utf8_lossy(&pem)
        .split_inclusive(END_OF_CERTIFICATE)
        .next()
        .map(|text| ByteString(text.into()));
    let mut has_changed = false;
    for webhook in configuration.webhooks.iter_mut().flatten() {
        if webhook.client_config.ca_bundle != ca_bundle {
            webhook.client_config.ca_bundle = ca_bundle.clone();
            has_changed = true;
        }
    }
    if has_changed {
        configurations
            .replace(NAME, &params, &configuration)
            .await?;
    }
    Ok(pem)
}

/// The name by which the API server calls a webhook.
fn host_of(config: &WebhookClientConfig) -> Option<String> {
    if let Some(service) = &config.service {
        return Some(format!("{}.{}.svc", service.name, service.namespace));
    }
    let url: Uri = config.url.as_ref()?.parse().ok()?;
    Some(url.host()?.into())
}

//! The admission webhook, which gates new pods, and the port for Prometheus. Every replica serves both.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::service::TowerToHyperService;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use weir_client::Stream;
use weir_client::serving::{accept_strangers, serve_connection};
use weir_manager::{METRICS_TYPE, Manager, new_identity, server_config};
use weir_protocol::{Code, Error};

use crate::{GATE, NAME, cannot, status};

const SECRET_KEY: &str = "identity.pem";
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";
/// Above what the API server takes as an object.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// Someone may have put the configuration back as it was shipped.
const VOUCH_EVERY: Duration = Duration::from_secs(30);

/// The manager, once this replica leads.
pub type Metrics = Arc<OnceLock<Arc<Manager>>>;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    object: Pod,
}

#[derive(Deserialize)]
struct Pod {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    scheduling_gates: Vec<Value>,
}

/// A pod that names its node cannot have a gate. The admission policy refuses it, and says why.
async fn review(Json(Review { request }): Json<Review>) -> Json<Value> {
    let (
        Spec {
            node_name,
            mut scheduling_gates,
        },
        gate,
    ) = (request.object.spec, json!({ "name": GATE }));
    let mut response = json!({ "uid": request.uid, "allowed": true });
    if node_name.is_empty() && !scheduling_gates.contains(&gate) {
        scheduling_gates.push(gate);
        let patch =
            json!([{ "op": "add", "path": "/spec/schedulingGates", "value": scheduling_gates }]);
        (response["patchType"], response["patch"]) = (
            "JSONPatch".into(),
            BASE64_STANDARD.encode(patch.to_string()).into(),
        );
    }
    Json(
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response }),
    )
}

/// Makes the certificate if no replica has, has the API server trust it, and returns it with its key.
async fn vouch(client: &Client, namespace: &str) -> Result<Vec<u8>, Error> {
    let (webhooks, secrets) = (
        Api::<MutatingWebhookConfiguration>::all(client.clone()),
        Api::<Secret>::namespaced(client.clone(), namespace),
    );
    let attempt = async || {
        let (mut configuration, mut secret) = (webhooks.get(NAME).await?, secrets.get(NAME).await?);
        let mut targets: Vec<_> = configuration
            .webhooks
            .iter_mut()
            .flatten()
            .map(|webhook| &mut webhook.client_config)
            .collect();
        if !secret.data.get_or_insert_default().contains_key(SECRET_KEY) {
            let hosts = targets.iter().filter_map(|target| match &target.service {
                Some(service) => Some(format!("{}.{}.svc", service.name, service.namespace)),
                None => Some(
                    target
                        .url
                        .as_ref()?
                        .parse::<axum::http::Uri>()
                        .ok()?
                        .host()?
                        .into(),
                ),
            });
            let pem = new_identity(hosts.collect())
                .map_err(|error| kube::Error::Service(error.into()))?;
            secret.data = Some([(SECRET_KEY.into(), ByteString(pem.into()))].into());
            secret = secrets
                .replace(NAME, &PostParams::default(), &secret)
                .await?;
        }
        let pem = secret
            .data
            .and_then(|mut data| data.remove(SECRET_KEY))
            .unwrap_or_default()
            .0;
        let public = String::from_utf8_lossy(&pem)
            .split_inclusive(END_OF_CERTIFICATE)
            .next()
            .map(|text| ByteString(text.into()));
        if targets
            .iter_mut()
            .map(|target| std::mem::replace(&mut target.ca_bundle, public.clone()))
            .filter(|old| *old != public)
            .count()
            > 0
        {
            webhooks
                .replace(NAME, &PostParams::default(), &configuration)
                .await?;
        }
        Ok::<_, kube::Error>(pem)
    };
    loop {
        match attempt().await {
            // Another replica was first.
            Err(error) if status(&error) == 409 => {}
            result => return result.map_err(|error| cannot("set up the webhook", &error)),
        }
    }
}

async fn serve<S: Stream + 'static, F: Future<Output = std::io::Result<S>> + Send + 'static>(
    listener: TcpListener,
    router: Router,
    open: impl Fn(TcpStream) -> F,
) {
    accept_strangers(listener, open, move |stream, _, share| {
        let served = serve_connection(stream, TowerToHyperService::new(router.clone()));
        async move { drop((served.await, share)) }
    })
    .await;
}

/// Returns if it cannot start, or once its certificate has been replaced.
pub async fn serve_webhook(
    client: Client,
    namespace: &str,
    listener: TcpListener,
) -> Result<(), Error> {
    let pem = loop {
        match vouch(&client, namespace).await {
            Err(error) if error.code == Code::Unavailable => {
                tracing::warn!(%error, "waiting for the API server")
            }
            result => break result?,
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    };
    let acceptor = TlsAcceptor::from(Arc::new(server_config(&pem)?));
    let router = Router::new()
        .route("/gate", post(review))
        .route("/healthz", get("ok\n"))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES));
    let server = tokio::spawn(serve(listener, router, move |stream| {
        acceptor.accept(stream)
    }));
    loop {
        tokio::time::sleep(VOUCH_EVERY).await;
        if vouch(&client, namespace).await.is_ok_and(|now| now != pem) {
            server.abort();
            return Ok(());
        }
    }
}

/// With no credentials and no TLS. A replica that does not lead has none to give.
pub async fn serve_metrics(listener: TcpListener, manager: Metrics) {
    let metrics = async move || {
        let text = async { manager.get()?.metrics().await.ok() };
        (
            [(CONTENT_TYPE, METRICS_TYPE)],
            text.await.unwrap_or("# EOF\n".into()),
        )
    };
    serve(
        listener,
        Router::new().route("/metrics", get(metrics)),
        |stream| std::future::ready(Ok(stream)),
    )
    .await;
}

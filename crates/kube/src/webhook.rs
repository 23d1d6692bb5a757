//! The mutating admission webhook, which gates new pods. Every replica serves it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use weir_manager::server_config;
use weir_protocol::{Code, Error};

use crate::certificate;
use crate::names::GATE;
use crate::server::serve;

/// This is more than the API server takes as an object.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// The certificate is checked this often, as someone may have put the webhook's configuration back
/// as it was shipped.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(30);
/// No pod is gated until the webhook is up, so an API server that is away is soon tried again.
const STARTUP_RETRY_INTERVAL: Duration = Duration::from_secs(2);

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
    let Spec {
        node_name,
        mut scheduling_gates,
    } = request.object.spec;
    let gate = json!({ "name": GATE });
    let mut response = json!({ "uid": request.uid, "allowed": true });
    if node_name.is_empty() && !scheduling_gates.contains(&gate) {
        scheduling_gates.push(gate);
        let patch =
            json!([{ "op": "add", "path": "/spec/schedulingGates", "value": scheduling_gates }]);
        response["patchType"] = "JSONPatch".into();
        response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
    }
    Json(json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": response,
    }))
}

/// Returns if it cannot start, or once its certificate has been replaced.
pub async fn serve_webhook(
    client: Client,
    namespace: &str,
    listener: TcpListener,
) -> Result<(), Error> {
    let pem = loop {
        match certificate::reconcile(&client, namespace).await {
            Err(error) if error.code == Code::Unavailable => {
                tracing::warn!(%error, "waiting for the API server")
            }
            result => break result?,
        }
        tokio::time::sleep(STARTUP_RETRY_INTERVAL).await;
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
        tokio::time::sleep(RECONCILE_INTERVAL).await;
        let current = certificate::reconcile(&client, namespace).await;
        if current.is_ok_and(|current| current != pem) {
            server.abort();
            return Ok(());
        }
    }
}

//! Kubernetes mode. It tells the manager what is in the cluster, and does to pods what the manager decides.

mod budgets;
mod devices;
mod election;
mod gangs;
mod objects;
mod orders;
mod pods;
mod requests;
mod sites;
mod watch;
mod webhook;
mod world;

use std::sync::Arc;

use kube::{Client, Config};
use tokio::sync::mpsc;
use weir_manager::Manager;
use weir_manager::pods::Order;
use weir_protocol::{Code, Error};

pub use crate::election::Election;
pub use crate::orders::lift_every_gate;
pub use crate::webhook::{Metrics, serve_metrics, serve_webhook};

pub const GATE: &str = "weir/quota";
/// A label of namespaces.
const ENABLED: &str = "weir/enabled";
/// Labels or annotations, of pods and of Jobs.
const PREEMPTIBLE: &str = "weir/preemptible";
const GANG: &str = "weir/gang";
const GANG_SIZE: &str = "weir/gang-size";
/// Of the webhook's configuration, its Secret and the Lease, as in the manifests.
const NAME: &str = "weir";

/// In a pod, by its service account, and elsewhere by the kubeconfig.
pub async fn connect() -> Result<Client, Error> {
    let hint = "run it in a pod, or set KUBECONFIG";
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::new(
            Code::NoCluster,
            format!("cannot find Kubernetes: {cause}"),
            hint,
        )
    };
    let mut config = Config::infer().await.map_err(|cause| refuse(&cause))?;
    // It would take a disruption budget's refusal for throttling. Each caller repeats what it should.
    config.default_retry = false;
    Client::try_from(config).map_err(|cause| refuse(&cause))
}

fn status(error: &kube::Error) -> u16 {
    if let kube::Error::Api(status) = error {
        status.code
    } else {
        0
    }
}

fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        status.message.clone()
    } else {
        error.to_string()
    }
}

fn cannot(action: &str, error: &kube::Error) -> Error {
    let message = format!("cannot {action}: {}", describe(error));
    match status(error) {
        401 | 403 | 404 => Error::new(
            Code::Forbidden,
            message,
            "apply deploy/kubernetes.yaml, and run as its service account",
        ),
        _ => Error::new(Code::Unavailable, message, "check the API server"),
    }
}

/// Runs for as long as the manager does.
pub async fn control(
    client: Client,
    manager: Arc<Manager>,
    orders: mpsc::UnboundedReceiver<Order>,
    election: &Election,
) -> Error {
    world::follow(client, manager, orders, election.leading()).await
}

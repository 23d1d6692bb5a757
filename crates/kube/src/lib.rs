//! Kubernetes mode: tells the manager what is in the cluster, and does to pods what the manager
//! decides.
//!
//! The `webhook` puts a scheduling gate on each new pod. On the replica that wins the `election`,
//! the `controller` feeds what it watches into a `cache`, sends the changes to the manager, and
//! gives the manager's orders to the `executor`.

mod budgets;
mod cache;
mod certificate;
mod controller;
mod devices;
mod election;
mod errors;
mod executor;
mod gang_tracker;
mod gangs;
mod metadata;
mod metrics;
mod names;
mod objects;
mod pod_api;
mod pod_groups;
mod pods;
mod requests;
mod server;
mod sites;
mod uninstall;
mod update;
mod watch;
mod webhook;

use kube::{Client, Config};
use weir_protocol::{Code, Error};

pub use crate::controller::control;
pub use crate::election::Election;
pub use crate::metrics::{Metrics, serve_metrics};
pub use crate::names::GATE;
pub use crate::uninstall::lift_every_gate;
pub use crate::webhook::serve_webhook;

/// Connects by the service account when in a pod, and elsewhere by the kubeconfig.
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
    // The library's own retries would take a disruption budget's refusal for throttling. Each
    // caller retries what it should.
    config.default_retry = false;
    Client::try_from(config).map_err(|cause| refuse(&cause))
}

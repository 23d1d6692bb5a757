//! What a daemon reports once it is up, and how the user is told.

use serde::{Deserialize, Serialize};
use weir_client::{Client, Home, write_private};
use weir_manager::Manager;
use weir_protocol::admin::Issue;
use weir_protocol::{Cluster, Error};

use crate::show;

/// This file in the home records that a manager has printed a join token unasked.
const INVITED_MARK: &str = "weir.invited";

#[derive(Serialize, Deserialize)]
pub enum Started {
    /// With a join token, if this is its first start on the network.
    Cluster(Box<Cluster>, Option<String>),
    Agent {
        is_connected: bool,
    },
    /// With why it cannot follow the leader, if it cannot.
    Standby(Option<Error>),
}

pub async fn when_ready(manager: &Manager, home: &Home) -> Result<Started, Error> {
    manager.ready().await;
    let cluster = manager.status().await?;
    let token = if cluster.addresses.is_empty() {
        None
    } else {
        first_join_token(home).await
    };
    Ok(Started::Cluster(cluster.into(), token))
}

/// A join token is as good as root, so only a cluster's first start on the network makes one
/// unasked.
async fn first_join_token(home: &Home) -> Option<String> {
    let mark = home.file(INVITED_MARK);
    if mark.exists() {
        return None;
    }
    write_private(&mark, b"").ok()?;
    let mut client = Client::new(Home {
        chosen: true,
        ..home.clone()
    });
    // The store may be older than the mark, or come from a backup or another manager.
    if !client.tokens().await.ok()?.is_empty() {
        return None;
    }
    let issue = Issue {
        join: true,
        ..Issue::default()
    };
    let issued = client.issue_token(&issue).await.ok()?;
    Some(issued.token)
}

pub fn announce(started: &Started) {
    match started {
        Started::Cluster(cluster, token) => announce_cluster(cluster, token.as_deref()),
        Started::Standby(None) => show::note("this manager is standing by"),
        Started::Standby(Some(error)) => show::note(&format!(
            "this manager is up, but cannot stand by yet: {error}"
        )),
        Started::Agent { is_connected: true } => show::note("the agent is up"),
        Started::Agent {
            is_connected: false,
        } => show::note("the agent is up, and is trying to reach the manager"),
    }
}

fn announce_cluster(cluster: &Cluster, join_token: Option<&str>) {
    let mut message = format!("the cluster in {} is up", cluster.home);
    if let Some(address) = cluster.addresses.first() {
        message += &format!(" at {address}");
    }
    if !cluster.capacity.0.is_empty() {
        message += &format!(" with {}", cluster.capacity);
    }
    if let Some(path) = &cluster.config {
        message += &format!(", configured by {path}");
    }
    show::note(&message);
    if !cluster.managers.is_empty() {
        show::note("it leads; `weir etcd key` prints the line that adds a standby");
    }
    if let Some(token) = join_token {
        show::note("for a day, this adds a machine; keep it secret, and run it there as root:");
        // The cluster is up whether or not anyone reads this.
        let _ = show::line(&format!("weir agent --join {token}"));
    } else if !cluster.addresses.is_empty() {
        show::note("`weir token join` prints the line that adds a machine");
    }
}

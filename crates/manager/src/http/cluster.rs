//! Requests about the cluster as a whole.

use axum::{Extension, Json};
use std::time::Duration;

use axum::extract::{Path, Query, State};
use tokio::time::Instant;
use weir_protocol::agent::{LONGEST_SILENCE, ToAgent, decode};
use weir_protocol::{
    Cluster, Code, Error, Group, Node, NodeGrant, NodeQuery, Selection, Stop, Stopped,
};

use super::access::Who;
use super::extract::{Checked, Input};
use super::wait::until_ended;
use super::{Answer, App};
use crate::{Phase, stopping};

/// Show the cluster
#[utoipa::path(
    get, path = "/v1/cluster", operation_id = "cluster", tag = "cluster",
    responses((status = OK, description = "Done", body = Cluster)),
)]
pub async fn status(State(manager): App, Extension(caller): Who) -> Answer<Cluster> {
    Ok(Json(manager.status_for(&caller.account).await?))
}

/// Read the configuration file again
///
/// A bad one leaves the old in force.
#[utoipa::path(
    post, path = "/v1/cluster/reload", operation_id = "reload", tag = "cluster",
    responses((status = OK, description = "Done", body = Cluster)),
)]
pub async fn reload(State(manager): App, Extension(caller): Who) -> Answer<Cluster> {
    manager.reload(caller.account.name.clone()).await?;
    Ok(Json(manager.status_for(&caller.account).await?))
}

/// List each group's demand, quota and held
#[utoipa::path(
    get, path = "/v1/groups", operation_id = "groups", tag = "cluster",
    responses((status = OK, description = "Done", body = Vec<Group>)),
)]
pub async fn groups(State(manager): App, Extension(caller): Who) -> Answer<Vec<Group>> {
    let (mut groups, config) = (
        manager
            .engine
            .call(|cluster, _| Ok(cluster.groups()))
            .await?,
        manager.config(),
    );
    let mark = move || {
        groups.iter_mut().for_each(|group| {
            group.may_submit = Some(caller.account.may_use(&group.name, &config))
        });
        Ok(groups)
    };
    Ok(Json(crate::blocking(mark).await?))
}

/// List the nodes
#[utoipa::path(
    get, path = "/v1/nodes", operation_id = "nodes", tag = "cluster",
    params(NodeQuery),
    responses((status = OK, description = "Done", body = Vec<Node>)),
)]
pub async fn nodes(
    State(manager): App,
    Checked(Query(wanted)): Checked<Query<NodeQuery>>,
) -> Answer<Vec<Node>> {
    Ok(Json(
        manager
            .engine
            .call(move |cluster, _| Ok(cluster.broker.nodes(wanted.one_of_each)))
            .await?,
    ))
}

/// List a node's grants, as its agent has them
#[utoipa::path(
    get, path = "/v1/nodes/{name}/grants", operation_id = "node_grants", tag = "cluster",
    params(("name" = String, Path)),
    responses((status = OK, description = "Done", body = Vec<NodeGrant>)),
)]
pub async fn node_grants(
    State(manager): App,
    Checked(Path(name)): Checked<Path<String>>,
) -> Answer<Vec<NodeGrant>> {
    let unreachable = format!("node {name} cannot list its grants");
    let node = manager
        .engine
        .call(move |cluster, _| cluster.broker.node_named(&name))
        .await?;
    let answer = manager
        .links
        .call(node, |call| ToAgent::List { call })
        .await;
    let grants = answer.and_then(|bytes| decode(&bytes).map_err(|cause| cause.to_string()));
    let mut grants: Vec<NodeGrant> = grants.map_err(|cause| {
        Error::new(
            Code::Unavailable,
            format!("{unreachable}: {cause}"),
            "see `weir nodes`",
        )
    })?;
    let named = manager.engine.call(|cluster, _| {
        grants.iter_mut().for_each(|grant| {
            grant.job = cluster
                .broker
                .find_grant(grant.id)
                .map(|ours| ours.row.part.job)
        });
        Ok(grants)
    });
    Ok(Json(named.await?))
}

/// Stop the cluster
#[utoipa::path(
    post, path = "/v1/cluster/stop", operation_id = "stop_cluster", tag = "cluster",
    request_body = Stop,
    responses((status = OK, description = "Done", body = Stopped)),
)]
pub async fn stop(
    State(manager): App,
    Extension(caller): Who,
    Input(stop, _): Input<Stop>,
) -> Answer<Stopped> {
    // A task of its own, so that a client that gives up does not leave the cluster half closed.
    let closing = tokio::spawn(async move {
        let close = manager.engine.call(move |cluster, _| {
            let ids = cluster.close(stop.cancel)?;
            cluster.audit(&caller.account.name, "stopped the cluster".into());
            Ok(ids)
        });
        let ids = close.await?;
        // Tasks on a node that is away end when it is back, after the next start.
        let deadline =
            Instant::now() + Duration::from_micros(manager.config().grace) + LONGEST_SILENCE;
        let cancelled_jobs = ids.len() as u64;
        let ended = until_ended(&manager, Selection::of(ids), "", Some(deadline)).await;
        let stopping = ended.as_ref().map_or(0, |left| left.unfinished_jobs);
        let queued_jobs = manager
            .engine
            .call(move |cluster, _| {
                Ok((cluster.unfinished_ids().count() as u64).saturating_sub(stopping))
            })
            .await;
        manager.phase.send_replace(Phase::Stopped(Ok(())));
        ended.and(Ok::<_, Error>(Stopped {
            cancelled_jobs,
            queued_jobs: queued_jobs?,
        }))
    });
    Ok(Json(closing.await.map_err(|_| stopping())??))
}

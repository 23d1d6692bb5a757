//! Requests about the cluster as a whole.

use axum::{Extension, Json};
use std::time::Duration;
use weir_engine::commands::StopCluster;
use weir_engine::queries::{CountUnfinished, FindNode, Groups, JobsOfGrants, Nodes};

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
use crate::Phase;
use crate::panics::to_completion;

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
    let (mut groups, config) = (manager.engine.execute(Groups).await?, manager.config());
    let mark = move || {
        groups.iter_mut().for_each(|group| {
            group.may_submit = Some(caller.account.may_use(&group.name, &config))
        });
        Ok(groups)
    };
    Ok(Json(crate::panics::blocking(mark).await?))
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
            .execute(Nodes {
                one_of_each: wanted.one_of_each,
            })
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
    let node = manager.engine.execute(FindNode(name)).await?;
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
    let ids = grants.iter().map(|grant| grant.id).collect();
    let jobs = manager.engine.execute(JobsOfGrants(ids)).await?;
    for (grant, job) in grants.iter_mut().zip(jobs) {
        grant.job = job;
    }
    Ok(Json(grants))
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
    let closing = async move {
        let by = caller.account.name.clone();
        let ids = manager
            .engine
            .execute(StopCluster {
                by,
                cancel: stop.cancel,
            })
            .await?;
        // Tasks on a node that is away end when it is back, after the next start.
        let deadline =
            Instant::now() + Duration::from_micros(manager.config().grace) + LONGEST_SILENCE;
        let cancelled_jobs = ids.len() as u64;
        let ended = until_ended(&manager, Selection::of(ids), "", Some(deadline)).await;
        let unfinished = manager.engine.execute(CountUnfinished).await;
        manager.phase.send_replace(Phase::Stopped(Ok(())));
        let still_stopping = ended?.unfinished_jobs;
        Ok(Stopped {
            cancelled_jobs,
            queued_jobs: unfinished?.saturating_sub(still_stopping),
        })
    };
    Ok(Json(to_completion(closing).await?))
}

//! Requests about the cluster as a whole.

use axum::Json;
use axum::extract::State;
use weir_api::{Cluster, Error, Group, Node, Selection, Stop, Stopped};

use super::wait::until_ended;
use super::{Answer, App, Input};
use crate::{Phase, stopping};

pub async fn status(State(manager): App) -> Answer<Cluster> {
    Ok(Json(manager.status().await?))
}

pub async fn reload(State(manager): App) -> Answer<Cluster> {
    manager.reload().await?;
    Ok(Json(manager.status().await?))
}

pub async fn groups(State(manager): App) -> Answer<Vec<Group>> {
    Ok(Json(manager.engine.call(|cluster, _| Ok(cluster.groups())).await?))
}

pub async fn nodes(State(manager): App) -> Answer<Vec<Node>> {
    Ok(Json(manager.engine.call(|cluster, _| Ok(cluster.broker.nodes())).await?))
}

pub async fn stop(State(manager): App, Input(stop): Input<Stop>) -> Answer<Stopped> {
    // A task of its own, so that a client that gives up does not leave the cluster half closed.
    let closing = tokio::spawn(async move {
        let ids = manager.engine.call(move |cluster, _| cluster.close(stop.cancel)).await?;
        let cancelled_jobs = ids.len() as u64;
        let ended = until_ended(&manager, Selection { ids, all: false }, None).await;
        let queued_jobs = manager.engine.call(|cluster, _| Ok(cluster.batch.queued())).await;
        manager.phase.send_replace(Phase::Stopped(Ok(())));
        ended.and(Ok::<_, Error>(Stopped { cancelled_jobs, queued_jobs: queued_jobs? }))
    });
    Ok(Json(closing.await.map_err(|_| stopping())??))
}

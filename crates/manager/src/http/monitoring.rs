//! What monitors ask.

use std::sync::Arc;
use std::time::Duration;
use weir_engine::queries::IsStopping;

use axum::Router;
use axum::extract::State;
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;
use weir_protocol::{Code, Error};

use super::{App, Failure};
use crate::{Manager, Phase, metrics};

const SLOWEST_TURN: Duration = Duration::from_secs(10);

/// These need no credentials, and so say nothing of the cluster.
pub fn open_routes() -> Router<Arc<Manager>> {
    liveness().route("/readyz", get(readiness))
}

pub fn liveness<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/healthz", get(async || fine()))
}

/// A stranger may not keep a connection open.
fn fine() -> impl IntoResponse {
    ([(CONNECTION, "close")], "ok\n")
}

async fn readiness(State(manager): App) -> Result<impl IntoResponse, Failure> {
    let ask = async {
        tokio::try_join!(
            manager.engine.execute(IsStopping),
            manager.engine.is_store_failing()
        )
    };
    let answer = tokio::time::timeout(SLOWEST_TURN, ask).await;
    let cause = match answer {
        _ if *manager.phase.borrow() == Phase::Starting => "it is starting",
        Ok(Ok((false, false))) => return Ok(fine()),
        Ok(Ok((true, _))) => "it is stopping",
        Ok(_) => "it cannot write its store",
        Err(_) => "its engine does not answer",
    };
    Err(Error::new(
        Code::Unavailable,
        format!("the manager is not ready: {cause}"),
        "see its log",
    )
    .into())
}

pub async fn metrics(State(manager): App) -> Result<impl IntoResponse, Failure> {
    Ok((
        [(CONTENT_TYPE, metrics::CONTENT_TYPE)],
        manager.metrics().await?,
    ))
}

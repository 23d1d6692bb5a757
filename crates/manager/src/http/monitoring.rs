//! Liveness, readiness and metrics.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;
use weir_engine::queries::IsStopping;
use weir_protocol::{Code, Error};

use super::App;
use super::error::ApiError;
use crate::{Manager, Phase, metrics};

/// No turn of the engine is this long, so one that has not answered by then is stuck.
const READINESS_TIMEOUT: Duration = Duration::from_secs(10);

/// These routes need no credentials, and so say nothing of the cluster.
pub fn open_routes() -> Router<Arc<Manager>> {
    liveness().route("/readyz", get(readiness))
}

pub fn liveness<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/healthz", get(async || healthy()))
}

/// The connection is closed, as a stranger may not keep one open.
fn healthy() -> impl IntoResponse {
    ([(CONNECTION, "close")], "ok\n")
}

async fn readiness(State(manager): App) -> Result<impl IntoResponse, ApiError> {
    let ask = async {
        tokio::try_join!(
            manager.engine.execute(IsStopping),
            manager.engine.is_store_failing()
        )
    };
    let answer = tokio::time::timeout(READINESS_TIMEOUT, ask).await;
    let cause = match answer {
        _ if *manager.phase.borrow() == Phase::Starting => "it is starting",
        Ok(Ok((is_stopping, _))) if is_stopping => "it is stopping",
        Ok(Ok((_, is_store_failing))) if !is_store_failing => return Ok(healthy()),
        Ok(_) => "it cannot write its store",
        Err(_) => "its engine does not answer",
    };
    let message = format!("the manager is not ready: {cause}");
    Err(Error::new(Code::Unavailable, message, "see its log").into())
}

pub async fn metrics(State(manager): App) -> Result<impl IntoResponse, ApiError> {
    Ok((
        [(CONTENT_TYPE, metrics::CONTENT_TYPE)],
        manager.metrics().await?,
    ))
}

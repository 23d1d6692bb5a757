//! The HTTP API. Handlers check and read here, and leave to the engine only what needs its state.

mod agent;
mod attempts;
mod cluster;
mod jobs;
mod output;
mod wait;
mod why;

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, FromRequest, FromRequestParts, Request, State};
use axum::http::{StatusCode, request::Parts};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::IncomingStream;
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use tokio::net::UnixListener;
use weir_api::units::show_size;
use weir_api::{Code, Error};

use crate::Manager;

type App = State<Arc<Manager>>;
type Answer<T> = Result<Json<T>, Failure>;

/// Room for the longest list of ids.
const MAX_SMALL_BODY_BYTES: usize = 4 << 20;

pub async fn serve(manager: Arc<Manager>, listener: UnixListener) {
    let router = Router::new()
        .route("/v1/cluster", get(cluster::status))
        .route("/v1/cluster/reload", post(cluster::reload))
        .route("/v1/cluster/stop", post(cluster::stop))
        .route("/v1/groups", get(cluster::groups))
        .route("/v1/nodes", get(cluster::nodes))
        .route("/v1/jobs", get(jobs::list).post(jobs::submit))
        .route("/v1/jobs/change", post(jobs::change))
        .route("/v1/jobs/wait", post(wait::wait))
        .route("/v1/jobs/{id}", get(jobs::show))
        .route("/v1/jobs/{id}/why", get(why::explain))
        .route("/v1/jobs/{id}/attach", post(wait::attach))
        .route("/v1/jobs/{id}/tasks", get(attempts::list))
        .route("/v1/jobs/{id}/output", get(output::read))
        .route("/v1/jobs/{id}/input", post(output::write))
        .route(weir_api::agent::PATH, get(agent::connect))
        .fallback(async || {
            Failure(Error::new(Code::NotFound, "there is no such path", "check the version of weir"))
        })
        .layer(middleware::from_fn_with_state(manager.clone(), admit))
        .with_state(manager);
    let Ok(()) = axum::serve(listener, router.into_make_service_with_connect_info::<Peer>()).await else {
        unreachable!("axum retries when accepting fails")
    };
}

/// The user at the other end of the socket, as the kernel knows them.
#[derive(Clone, Copy)]
struct Peer(Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|credentials| credentials.uid()))
    }
}

/// Tasks run as whoever started the cluster, so nobody else may use it (R9).
async fn admit(
    State(manager): App,
    ConnectInfo(peer): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Response {
    if peer.0 != Some(manager.owner.uid.as_raw()) {
        let message =
            format!("this machine belongs to a cluster that only user {} may use", manager.owner.name);
        let hint = "ask them to stop it, or set WEIR_HOME to start one that overlaps theirs";
        return Failure(Error::new(Code::Forbidden, message, hint)).into_response();
    }
    if request.uri().path() != weir_api::agent::PATH {
        manager.ready().await;
    }
    next.run(request).await
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::Invalid => StatusCode::BAD_REQUEST,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::CannotFit => StatusCode::UNPROCESSABLE_ENTITY,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::Conflict => StatusCode::CONFLICT,
            Code::NoCluster | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::System => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self.0)).into_response()
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the request is malformed: {cause}"), "correct it and send it again")
}

async fn read_body(body: Body, limit: usize) -> Result<Bytes, Error> {
    axum::body::to_bytes(body, limit).await.map_err(|_| {
        let message = format!("the request was cut short, or is larger than {}", show_size(limit as u64));
        Error::new(Code::TooLarge, message, "split it into several")
    })
}

/// A small JSON body.
struct Input<T>(T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Input<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let body = read_body(request.into_body(), MAX_SMALL_BODY_BYTES).await?;
        Ok(Self(serde_json::from_slice(&body).map_err(malformed)?))
    }
}

/// One of axum's extractors, with its rejection in the form of every other error.
struct Checked<E>(E);

impl<S: Sync, E: FromRequestParts<S, Rejection: std::fmt::Display>> FromRequestParts<S> for Checked<E> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        Ok(Self(E::from_request_parts(parts, state).await.map_err(malformed)?))
    }
}

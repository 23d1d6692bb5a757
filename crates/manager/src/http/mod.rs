//! The HTTP API. Handlers check and read here, and leave to the engine only what needs its state.

mod access;
mod admin;
mod agent;
mod attempts;
mod change;
mod cluster;
mod dashboard;
mod document;
mod events;
mod extract;
mod jobs;
mod listen;
mod monitoring;
mod output;
mod outside;
mod program_pieces;
mod purge;
mod usage;
mod wait;
mod why;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, middleware};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use weir_protocol::text::shorten;
use weir_protocol::{Code, Error};

pub use self::dashboard::Logins;
pub use self::document::openapi;
pub use self::listen::{Allowances, serve_machine, serve_network, serve_outage, serve_standby};
pub use self::program_pieces::Encodings;
use crate::Manager;

type App = State<Arc<Manager>>;
type Answer<T> = Result<Json<T>, Failure>;

/// Every public route, with its description.
fn routes() -> OpenApiRouter<Arc<Manager>> {
    OpenApiRouter::new()
        .routes(routes!(document::describe))
        .routes(routes!(cluster::status))
        .routes(routes!(cluster::reload))
        .routes(routes!(cluster::stop))
        .routes(routes!(cluster::groups))
        .routes(routes!(cluster::nodes))
        .routes(routes!(cluster::node_grants))
        .routes(routes!(usage::report))
        .routes(routes!(dashboard::login::link))
        .routes(routes!(jobs::list, jobs::submit))
        .routes(routes!(admin::change_nodes))
        .routes(routes!(admin::join))
        .routes(routes!(admin::tokens, admin::issue))
        .routes(routes!(admin::revoke))
        .routes(routes!(admin::audit))
        .routes(routes!(admin::backup))
        .routes(routes!(output::resize))
        .routes(routes!(outside::identity))
        .routes(routes!(change::change))
        .routes(routes!(change::change_tasks))
        .routes(routes!(purge::purge))
        .routes(routes!(jobs::list_briefly))
        .routes(routes!(jobs::show))
        .routes(routes!(wait::wait))
        .routes(routes!(wait::attach))
        .routes(routes!(why::explain))
        .routes(routes!(attempts::list))
        .routes(routes!(output::read))
        .routes(routes!(output::write))
        .routes(routes!(outside::open))
        .routes(routes!(outside::request))
        .routes(routes!(outside::holdings))
        .routes(routes!(events::read))
        .routes(routes!(outside::launch))
        .routes(routes!(outside::stop))
        .routes(routes!(outside::give_back))
        .routes(routes!(outside::answer_recall))
        .routes(routes!(outside::renew))
        .routes(routes!(outside::close))
}

fn router(manager: Arc<Manager>) -> axum::Router {
    let hint = "see /v1/openapi.json for the calls";
    axum::Router::from(routes())
        .route(weir_protocol::agent::PATH, get(agent::connect))
        .route("/metrics", get(monitoring::metrics))
        .fallback(async move |uri: Uri| {
            Failure(Error::new(
                Code::NotFound,
                format!("there is no path {}", shorten(uri.path(), 200)),
                hint,
            ))
        })
        .method_not_allowed_fallback(async move |method: Method| {
            Failure(Error::new(
                Code::WrongMethod,
                format!("this path does not take {method}"),
                hint,
            ))
        })
        .layer(middleware::from_fn_with_state(
            manager.clone(),
            access::admit,
        ))
        .merge(monitoring::open_routes())
        .with_state(manager)
}

pub struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

fn status(code: Code) -> StatusCode {
    match code {
        Code::Malformed => StatusCode::BAD_REQUEST,
        Code::Unauthorized => StatusCode::UNAUTHORIZED,
        Code::Forbidden | Code::NodeRemoved => StatusCode::FORBIDDEN,
        Code::NotFound | Code::NoGrant => StatusCode::NOT_FOUND,
        Code::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        Code::Conflict
        | Code::CannotFit
        | Code::Recalled
        | Code::JobEnded
        | Code::Deadlock
        | Code::KeyReused => StatusCode::CONFLICT,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
        Code::Busy | Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        Code::System => StatusCode::INTERNAL_SERVER_ERROR,
        Code::NoCluster | Code::Unavailable | Code::WrongCertificate => {
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // A stranger may not keep a connection open.
        let challenge = [
            (header::WWW_AUTHENTICATE, "Bearer"),
            (header::CONNECTION, "close"),
        ];
        let challenge = challenge
            .into_iter()
            .filter(|_| self.0.code == Code::Unauthorized)
            .collect::<Vec<_>>();
        (
            status(self.0.code),
            AppendHeaders(challenge),
            Extension(self.0.clone()),
            Json(self.0),
        )
            .into_response()
    }
}

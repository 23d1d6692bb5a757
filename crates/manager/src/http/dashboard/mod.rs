//! The dashboard: pages made here, on the API's own handlers and under its rules of access.

mod history;
mod job;
mod jobs;
mod layout;
pub mod login;
mod nodes;
mod sharing;
mod usage;
mod vessels;
mod what_if;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderValue};
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use weir_protocol::{Code, Error};

use self::layout::Frame;
pub use self::login::Logins;
use super::listen::Peer;
use super::{App, Failure, access, admin, change, output};
use crate::Manager;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self'; \
                      connect-src 'self'; form-action 'self'; base-uri 'self'; frame-ancestors 'none'";

/// Marks a request that came without TLS.
#[derive(Clone, Copy)]
pub struct Unencrypted;

/// Each session has a part of the path to itself, `/ui/SCOPE/`, which means nothing to the routes.
pub fn drop_scope(uri: &mut Uri) {
    let rest = uri
        .path_and_query()
        .and_then(|all| all.as_str().strip_prefix("/ui/")?.split_once('/'));
    if let Some(Ok(plain)) = rest.map(|(_, rest)| format!("/ui/{rest}").parse()) {
        *uri = plain;
    }
}

pub fn routes(manager: Arc<Manager>) -> Router<Arc<Manager>> {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, kind)], text))
    };
    Router::new()
        .route("/ui/", get(sharing::page))
        .route("/ui/jobs", get(jobs::page))
        .route("/ui/jobs/{id}", get(job::page))
        .route("/ui/jobs/{id}/output", get(output::read))
        .route("/ui/jobs/change", post(change::change))
        .route("/ui/nodes", get(nodes::page))
        .route("/ui/nodes/change", post(admin::change_nodes))
        .route("/ui/usage", get(usage::page))
        .route("/ui/usage.csv", get(usage::download))
        .route("/ui/what-if", get(what_if::page))
        .route("/ui/logout", post(login::leave))
        .route_layer(middleware::from_fn_with_state(manager, admit))
        .route("/", get(async || Failure(login::not_logged_in())))
        .route("/login", get(login::enter))
        .route(
            "/assets/app.css",
            asset("text/css; charset=utf-8", include_str!("assets/app.css")),
        )
        .route(
            "/assets/app.js",
            asset(
                "text/javascript; charset=utf-8",
                include_str!("assets/app.js"),
            ),
        )
        .route(
            "/assets/icon.svg",
            asset("image/svg+xml", include_str!("assets/icon.svg")),
        )
        .route_layer(middleware::from_fn(guard))
}

/// A link from another site may be followed, as no page changes anything. Nothing else from there is answered.
fn check_site(parts: &Parts) -> Result<(), Error> {
    let text = |name| {
        parts
            .headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let is_own_origin = match text("origin") {
        Some(origin) => origin
            .split_once("://")
            .is_some_and(|(_, host)| Some(host) == text("host")),
        None => parts.method == Method::GET,
    };
    let is_own_site = matches!(text("sec-fetch-site"), None | Some("same-origin" | "none"));
    let is_link =
        text("sec-fetch-dest") == Some("document") && !parts.uri.path().ends_with("/output");
    let refusal = || {
        Error::new(
            Code::Forbidden,
            "the request came from another site",
            "use the dashboard itself",
        )
    };
    (is_own_origin && (is_own_site || is_link))
        .then_some(())
        .ok_or_else(refusal)
}

/// Also turns an error into a page, if a page was wanted.
async fn guard(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let wants_page = parts
        .headers
        .get(header::ACCEPT)
        .is_some_and(|accept| accept.as_bytes().starts_with(b"text/html"));
    let mut response = match check_site(&parts) {
        Ok(()) => next.run(Request::from_parts(parts, body)).await,
        Err(refusal) => Failure(refusal).into_response(),
    };
    if let Some(error) = response.extensions().get::<Error>().filter(|_| wants_page) {
        response = (
            response.status(),
            layout::failure(error, response.extensions().get()),
        )
            .into_response();
    }
    let is_stranger = response.extensions().get::<Frame>().is_none();
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let headers = headers
        .into_iter()
        .chain(is_stranger.then_some((header::CONNECTION, "close")));
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn admit(
    State(manager): App,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let (mut parts, body) = request.into_parts();
    let (scope, proof) = manager
        .logins
        .session(&parts.headers)
        .ok_or_else(login::not_logged_in)?;
    let caller = Arc::new(proof.renew(&manager, &peer).await?);
    let frame = Frame {
        scope,
        user: caller.account.name.clone(),
        is_admin: caller.account.is_admin,
        has_pods: manager.has_pods,
    };
    access::check_mode(&manager, &parts)?;
    parts.extensions.insert(frame.clone());
    let mut response = match access::let_in(&manager, &peer, &caller, &mut parts).await {
        Ok(()) => next.run(Request::from_parts(parts, body)).await,
        Err(refusal) => Failure(refusal).into_response(),
    };
    response.extensions_mut().insert(frame);
    Ok(response)
}

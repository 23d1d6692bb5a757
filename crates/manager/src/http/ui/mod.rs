//! Serves the dashboard, under the API's own rules of access. `weir_dashboard` renders the pages.

mod guard;
pub mod login;
mod pages;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use weir_dashboard::{Viewer, assets};

use super::connection::Connection;
use super::error::ApiError;
use super::{App, access, admin, change, output};
use crate::Manager;

pub fn routes(manager: Arc<Manager>) -> Router<Arc<Manager>> {
    let mut router = Router::new()
        .route("/ui/", get(pages::sharing))
        .route("/ui/jobs", get(pages::jobs))
        .route("/ui/jobs/{id}", get(pages::job))
        .route("/ui/jobs/{id}/output", get(output::read))
        .route("/ui/jobs/change", post(change::change))
        .route("/ui/nodes", get(pages::nodes))
        .route("/ui/nodes/change", post(admin::change_nodes))
        .route("/ui/usage", get(pages::usage))
        .route("/ui/usage.csv", get(pages::usage_csv))
        .route("/ui/what-if", get(pages::what_if))
        .route("/ui/logout", post(login::log_out))
        .route_layer(middleware::from_fn_with_state(manager, require_session))
        .route("/", get(async || ApiError(login::not_logged_in())))
        .route("/login", get(login::log_in));
    for asset in assets::ALL {
        let response = ([(CONTENT_TYPE, asset.content_type)], asset.text);
        router = router.route(asset.path, get(async move || response));
    }
    router.route_layer(middleware::from_fn(guard::guard))
}

/// Each session has a path to itself, `/ui/SCOPE/`. The routes know it as `/ui/`.
pub fn drop_scope(uri: &mut Uri) {
    if let Some(path) = uri.path_and_query()
        && let Some(scoped) = path.as_str().strip_prefix("/ui/")
        && let Some((_scope, rest)) = scoped.split_once('/')
        && let Ok(plain) = format!("/ui/{rest}").parse()
    {
        *uri = plain;
    }
}

async fn require_session(
    State(manager): App,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let session = manager.logins.session(&parts.headers);
    let session = session.ok_or_else(login::not_logged_in)?;
    let caller = Arc::new(
        session
            .credentials
            .check_again(&manager, &connection)
            .await?,
    );
    let viewer = Viewer {
        scope: session.scope,
        user: caller.account.name.clone(),
        is_admin: caller.account.is_admin,
        has_pods: manager.has_pods,
    };
    access::check_mode(&manager, &parts)?;
    parts.extensions.insert(viewer.clone());
    let mut response = match access::admit_user(&manager, &connection, &caller, &mut parts).await {
        Ok(()) => next.run(Request::from_parts(parts, body)).await,
        Err(refusal) => ApiError(refusal).into_response(),
    };
    // The guard needs the viewer to make a page of an error.
    response.extensions_mut().insert(viewer);
    Ok(response)
}

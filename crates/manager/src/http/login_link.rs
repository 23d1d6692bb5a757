//! The call behind `weir ui`.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use tokio::net::TcpListener;
use weir_protocol::{Code, DashboardLink, Error, LinkWanted};

use super::caller::Authenticated;
use super::error::JsonResult;
use super::extract::JsonBody;
use super::ui::login::LINK_LIFETIME;
use super::{App, listen};
use crate::Manager;

/// The dashboard has the same port each time, unless that is taken, so that a tunnel to it can be
/// set up ahead.
const USUAL_LOOPBACK_PORT: u16 = 7478;

/// Make a link that logs a browser in to the dashboard, once
#[utoipa::path(
    post, path = "/v1/dashboard/links", operation_id = "dashboard_link", tag = "cluster",
    request_body = LinkWanted,
    responses((status = OK, description = "Done", body = DashboardLink)),
)]
pub async fn create(
    State(manager): App,
    Extension(caller): Authenticated,
    JsonBody(wanted, _): JsonBody<LinkWanted>,
) -> JsonResult<DashboardLink> {
    let mut fingerprint = None;
    let site = if wanted.network || caller.address.is_some() {
        let Some(network) = &manager.network else {
            let message = "this cluster is not on the network";
            let hint = "leave out --network, or start it with `weir up --listen 0.0.0.0`";
            return Err(Error::new(Code::Conflict, message, hint).into());
        };
        fingerprint = network.fingerprint();
        format!("https://{}", network.reach.addresses()[0])
    } else {
        // No port is open until somebody wants one.
        let opening = manager
            .loopback_port
            .get_or_try_init(|| open_loopback(&manager));
        let port = opening
            .await
            .map_err(|cause| Error::system("listen on 127.0.0.1", cause))?;
        format!("http://127.0.0.1:{port}")
    };
    let code = manager.logins.issue_code(caller.credentials.clone());
    Ok(Json(DashboardLink {
        url: format!("{site}/login?code={code}"),
        valid_for: LINK_LIFETIME.as_secs_f64(),
        fingerprint,
    }))
}

async fn open_loopback(manager: &Arc<Manager>) -> std::io::Result<u16> {
    let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, USUAL_LOOPBACK_PORT)).await {
        Ok(listener) => listener,
        Err(_) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
    };
    let port = listener.local_addr()?.port();
    tokio::spawn(listen::serve_loopback(manager.clone(), listener));
    Ok(port)
}

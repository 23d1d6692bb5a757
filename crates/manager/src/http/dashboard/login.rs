//! One-time links, and the sessions that they open. Both end with the manager: whoever has its port next gains nothing
//! from a tab that was left open.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect};
use axum::{Extension, Json};
use cookie::{Cookie, SameSite};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::OnceCell;
use weir_client::{digest, new_secret};
use weir_protocol::grants::Done;
use weir_protocol::{Code, DashboardLink, Error, LinkWanted};

use super::Unencrypted;
use crate::Manager;
use crate::http::access::{Proof, Who};
use crate::http::extract::{Checked, Input};
use crate::http::{Answer, App, Failure, listen};

const COOKIE: &str = "weir";
const USUAL_LOOPBACK_PORT: u16 = 7478;
const LINK_LASTS: Duration = Duration::from_secs(600);
const SESSION_LASTS: Duration = Duration::from_secs(7 * 86_400);
const MOST_OF_A_USER: usize = 64;
const SCOPE_DIGITS: usize = 16;

/// By the digests of their secrets, each with its end.
#[derive(Default)]
struct Passes(Mutex<HashMap<String, (Proof, Instant)>>);

impl Passes {
    fn valid(&self) -> MutexGuard<'_, HashMap<String, (Proof, Instant)>> {
        let (mut all, now) = (self.0.lock().expect("no holder panics"), Instant::now());
        all.retain(|_, (_, ends)| *ends > now);
        all
    }

    /// Returns its secret.
    fn issue(&self, proof: Proof, lasts: Duration) -> String {
        let (mut all, secret) = (self.valid(), new_secret());
        let own = all
            .iter()
            .filter(|(_, (other, _))| other.name == proof.name);
        let oldest = own
            .clone()
            .min_by_key(|(_, (_, ends))| *ends)
            .filter(|_| own.count() >= MOST_OF_A_USER);
        oldest
            .map(|(digest, _)| digest.clone())
            .map(|digest| all.remove(&digest));
        all.insert(digest(&secret), (proof, Instant::now() + lasts));
        secret
    }
}

#[derive(Default)]
pub struct Logins {
    links: Passes,
    sessions: Passes,
    loopback_port: OnceCell<u16>,
}

fn digests(headers: &HeaderMap) -> impl Iterator<Item = String> {
    let cookies = headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| Cookie::split_parse(line.to_str().unwrap_or_default()));
    cookies
        .flatten()
        .filter(|cookie| cookie.name() == COOKIE)
        .map(|cookie| digest(cookie.value()))
}

/// A browser sends a cookie to every port of its host, where other users may listen. So it is tied to a path that they
/// cannot know.
fn scope(digest: &str) -> String {
    format!("/ui/{}/", &digest[..SCOPE_DIGITS])
}

impl Logins {
    /// With its scope.
    pub fn session(&self, headers: &HeaderMap) -> Option<(String, Proof)> {
        let sessions = self.sessions.valid();
        digests(headers).find_map(|digest| Some((scope(&digest), sessions.get(&digest)?.0.clone())))
    }
}

pub fn not_logged_in() -> Error {
    let hint = "run `weir ui` for a link; a login lasts a week, or until the manager restarts";
    Error::new(Code::Unauthorized, "you are not logged in", hint)
}

/// No port is open until somebody wants one.
async fn open_loopback(manager: &Arc<Manager>) -> std::io::Result<u16> {
    let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, USUAL_LOOPBACK_PORT)).await {
        Ok(listener) => listener,
        Err(_) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
    };
    let port = listener.local_addr()?.port();
    tokio::spawn(listen::serve_loopback(manager.clone(), listener));
    Ok(port)
}

/// Make a link that logs a browser in to the dashboard, once
#[utoipa::path(
    post, path = "/v1/dashboard/links", operation_id = "dashboard_link", tag = "cluster",
    request_body = LinkWanted,
    responses((status = OK, description = "Done", body = DashboardLink)),
)]
pub async fn link(
    State(manager): App,
    Extension(caller): Who,
    Input(wanted, _): Input<LinkWanted>,
) -> Answer<DashboardLink> {
    let (site, fingerprint) = if wanted.network || caller.address.is_some() {
        let hint = "leave out --network, or start it with `weir up --listen 0.0.0.0`";
        let network = manager.network.as_ref().ok_or_else(|| {
            Error::new(Code::Conflict, "this cluster is not on the network", hint)
        })?;
        (
            format!("https://{}", network.reach.addresses()[0]),
            network.fingerprint(),
        )
    } else {
        let port = manager
            .logins
            .loopback_port
            .get_or_try_init(|| open_loopback(&manager))
            .await;
        (
            format!(
                "http://127.0.0.1:{}",
                port.map_err(|cause| Error::system("listen on 127.0.0.1", cause))?
            ),
            None,
        )
    };
    let code = manager.logins.links.issue(caller.proof.clone(), LINK_LASTS);
    Ok(Json(DashboardLink {
        url: format!("{site}/login?code={code}"),
        valid_for: LINK_LASTS.as_secs_f64(),
        fingerprint,
    }))
}

#[derive(Deserialize)]
pub struct Link {
    code: String,
}

pub async fn enter(
    State(manager): App,
    unencrypted: Option<Extension<Unencrypted>>,
    Checked(Query(link)): Checked<Query<Link>>,
) -> Result<impl IntoResponse, Failure> {
    let spent = || {
        Error::new(
            Code::Unauthorized,
            "this link has been used, or has expired",
            "run `weir ui` for another",
        )
    };
    let (proof, _) = manager
        .logins
        .links
        .valid()
        .remove(&digest(link.code))
        .ok_or_else(spent)?;
    tracing::info!(user = proof.name, "a browser logged in");
    let secret = manager.logins.sessions.issue(proof, SESSION_LASTS);
    let scope = scope(&digest(&secret));
    let cookie = Cookie::build((COOKIE, secret))
        .path(&scope)
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(unencrypted.is_none());
    let cookie = cookie.max_age(SESSION_LASTS.try_into().expect("it is short"));
    Ok((
        [(header::SET_COOKIE, cookie.to_string())],
        Redirect::to(&scope),
    ))
}

pub async fn leave(State(manager): App, headers: HeaderMap) -> Json<Done> {
    digests(&headers).for_each(|digest| _ = manager.logins.sessions.valid().remove(&digest));
    Json(Done {})
}

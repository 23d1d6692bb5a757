//! One-time links, and the sessions that they open. Both end with the manager, so whoever has its
//! port next gains nothing from a tab that was left open.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect};
use axum::{Extension, Json};
use cookie::{Cookie, SameSite};
use serde::Deserialize;
use weir_client::{digest, new_secret};
use weir_protocol::grants::Done;
use weir_protocol::{Code, Error};

use crate::http::App;
use crate::http::caller::Credentials;
use crate::http::error::ApiError;
use crate::http::extract::Checked;

const COOKIE_NAME: &str = "weir";
/// Long enough to carry a link to a browser, and short enough that one left on a screen is useless.
pub const LINK_LIFETIME: Duration = Duration::from_secs(600);
/// The hint of [`not_logged_in`] promises a week.
const SESSION_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
/// Bounds the memory that one user's links, or sessions, take (R10). The oldest makes way.
const MAX_SECRETS_OF_A_USER: usize = 64;
/// 64 bits of the session's digest are too many to guess.
const SCOPE_DIGITS: usize = 16;

/// Marks a request that came without TLS.
#[derive(Clone, Copy)]
pub struct Unencrypted;

#[derive(Default)]
pub struct Logins {
    links: Secrets,
    sessions: Secrets,
}

pub struct Session {
    pub scope: String,
    pub credentials: Credentials,
}

impl Logins {
    /// Returns the code for a new link.
    pub fn issue_code(&self, credentials: Credentials) -> String {
        self.links.issue(credentials, LINK_LIFETIME)
    }

    /// The session that a request's cookies name.
    pub fn session(&self, headers: &HeaderMap) -> Option<Session> {
        let sessions = self.sessions.unexpired();
        cookie_digests(headers).find_map(|digest| {
            let credentials = sessions.get(&digest)?.credentials.clone();
            let scope = scope(&digest);
            Some(Session { scope, credentials })
        })
    }
}

/// Secrets that stand for users for a while. Only their digests are kept.
#[derive(Default)]
struct Secrets(Mutex<HashMap<String, Entry>>);

struct Entry {
    credentials: Credentials,
    expires_at: Instant,
}

impl Secrets {
    fn unexpired(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        let mut entries = self.0.lock().expect("no holder panics");
        let now = Instant::now();
        entries.retain(|_, entry| entry.expires_at > now);
        entries
    }

    fn issue(&self, credentials: Credentials, lifetime: Duration) -> String {
        let mut entries = self.unexpired();
        let own = entries
            .iter()
            .filter(|(_, entry)| entry.credentials.user == credentials.user);
        if own.clone().count() >= MAX_SECRETS_OF_A_USER
            && let Some((oldest, _)) = own.min_by_key(|(_, entry)| entry.expires_at)
        {
            let oldest = oldest.clone();
            entries.remove(&oldest);
        }
        let secret = new_secret();
        let entry = Entry {
            credentials,
            expires_at: Instant::now() + lifetime,
        };
        entries.insert(digest(&secret), entry);
        secret
    }

    fn remove(&self, digest: &str) -> Option<Credentials> {
        self.unexpired()
            .remove(digest)
            .map(|entry| entry.credentials)
    }
}

fn cookie_digests(headers: &HeaderMap) -> impl Iterator<Item = String> {
    headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| Cookie::split_parse(line.to_str().unwrap_or_default()))
        .flatten()
        .filter(|cookie| cookie.name() == COOKIE_NAME)
        .map(|cookie| digest(cookie.value()))
}

/// A browser sends a cookie to every port of its host, where other users may listen. So the cookie
/// is tied to a path that they cannot know.
fn scope(digest: &str) -> String {
    format!("/ui/{}/", &digest[..SCOPE_DIGITS])
}

pub fn not_logged_in() -> Error {
    let hint = "run `weir ui` for a link; a login lasts a week, or until the manager restarts";
    Error::new(Code::Unauthorized, "you are not logged in", hint)
}

#[derive(Deserialize)]
pub struct Link {
    code: String,
}

pub async fn log_in(
    State(manager): App,
    unencrypted: Option<Extension<Unencrypted>>,
    Checked(Query(link)): Checked<Query<Link>>,
) -> Result<impl IntoResponse, ApiError> {
    let Some(credentials) = manager.logins.links.remove(&digest(link.code)) else {
        let message = "this link has been used, or has expired";
        return Err(Error::new(Code::Unauthorized, message, "run `weir ui` for another").into());
    };
    tracing::info!(user = credentials.user, "a browser logged in");
    let secret = manager.logins.sessions.issue(credentials, SESSION_LIFETIME);
    let scope = scope(&digest(&secret));
    let cookie = Cookie::build((COOKIE_NAME, secret))
        .path(&scope)
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(unencrypted.is_none())
        .max_age(SESSION_LIFETIME.try_into().expect("a week is in range"));
    let headers = [(header::SET_COOKIE, cookie.to_string())];
    Ok((headers, Redirect::to(&scope)))
}

pub async fn log_out(State(manager): App, headers: HeaderMap) -> Json<Done> {
    for digest in cookie_digests(&headers) {
        manager.logins.sessions.remove(&digest);
    }
    Json(Done {})
}

//! Finds out who is calling, from a token or from the kernel.

use std::net::IpAddr;

use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use weir_client::users::{self, NODE_HEADER, USER_HEADER, Vouched};
use weir_client::{Remote, digest};
use weir_engine::TASK_TOKEN_PREFIX;
use weir_engine::queries::{CheckToken, FindTask};
use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::TOKEN_VARIABLE;
use weir_protocol::{Code, Error};

use super::caller::{Caller, Credentials};
use super::connection::{Connection, Origin};
use crate::Manager;

/// A machine that calls for itself: by a join token, by its own token, or as the agent beside the
/// manager.
#[derive(Clone)]
pub struct Machine {
    /// The digest of the token's secret, and the token. The agent beside the manager has none.
    pub token: Option<(String, Token)>,
    pub address: Option<IpAddr>,
}

pub async fn machine(
    manager: &Manager,
    connection: &Connection,
    parts: &Parts,
    is_joining: bool,
) -> Result<Machine, Error> {
    let speaks_for_a_user = parts.headers.contains_key(USER_HEADER);
    let node_secret = parts.headers.get(NODE_HEADER);
    let token = match (bearer_secret(parts), node_secret, connection.origin) {
        (Some(secret), ..) if is_joining => {
            Some(check_token(manager, secret.as_bytes(), TokenKind::Join).await?)
        }
        _ if is_joining => return Err(no_credentials()),
        (None, Some(secret), _) if !speaks_for_a_user => {
            Some(check_token(manager, secret.as_bytes(), TokenKind::Node).await?)
        }
        (None, None, Origin::Machine(uid)) if uid == manager.owner.uid => None,
        (_, None, Origin::Network(_)) => return Err(no_credentials()),
        _ => {
            let message = "this call is only for agents";
            return Err(Error::new(
                Code::Forbidden,
                message,
                "run `weir agent --join TOKEN`",
            ));
        }
    };
    Ok(Machine {
        token,
        address: connection.address(),
    })
}

pub async fn user(
    manager: &Manager,
    connection: &Connection,
    parts: &Parts,
) -> Result<Caller, Error> {
    let node_secret = parts.headers.get(NODE_HEADER);
    let credentials = match (bearer_secret(parts), node_secret, connection.origin) {
        (Some(token), ..) if token.starts_with(TASK_TOKEN_PREFIX) => {
            return task(manager, connection, token).await;
        }
        (Some(secret), ..) => by_own_token(manager, secret.as_bytes()).await?,
        (None, Some(secret), _) => vouched_for_by_node(manager, secret.as_bytes(), parts).await?,
        (None, None, Origin::Machine(uid)) if uid == manager.owner.uid => {
            Credentials::of_local_user(manager.owner.name.clone())
        }
        (None, None, Origin::Machine(uid)) => {
            Credentials::of_local_user(users::look_up_name(uid).await?)
        }
        (None, None, Origin::Network(_)) => return Err(no_credentials()),
    };
    let path = parts.uri.path();
    // The list of groups says which of them the caller may use, and an administrator may use any.
    let lists_groups = path == "/v1/groups" && !credentials.is_admin_by_name(manager);
    let checks_membership = lists_groups || users::chooses_a_group(&parts.method, path);
    credentials
        .into_caller(manager, connection, checks_membership)
        .await
}

async fn by_own_token(manager: &Manager, secret: &[u8]) -> Result<Credentials, Error> {
    let (digest, token) = check_token(manager, secret, TokenKind::User).await?;
    Ok(Credentials {
        user: token.user.ok_or_else(no_credentials)?,
        unix_groups: None,
        token: Some((TokenKind::User, digest)),
    })
}

/// An agent relays the requests of its machine's users, and says who they are.
async fn vouched_for_by_node(
    manager: &Manager,
    secret: &[u8],
    parts: &Parts,
) -> Result<Credentials, Error> {
    let (digest, token) = check_token(manager, secret, TokenKind::Node).await?;
    let header = parts.headers.get(USER_HEADER).ok_or_else(no_credentials)?;
    let user = Vouched::from_header(header.as_bytes()).ok_or_else(no_credentials)?;
    let unix_groups = match token.user {
        None => Some(user.unix_groups),
        // A node that is trusted with only one user is not trusted with that user's groups.
        Some(only) if only == user.name => None,
        Some(only) => {
            let message = format!("this node vouches only for user {only}");
            return Err(Error::new(Code::Forbidden, message, "use `weir login`"));
        }
    };
    Ok(Credentials {
        user: user.name,
        unix_groups,
        token: Some((TokenKind::Node, digest)),
    })
}

/// A task acts as its user, but never as an administrator.
async fn task(manager: &Manager, connection: &Connection, token: String) -> Result<Caller, Error> {
    let Some(task) = manager.engine.execute(FindTask(token)).await? else {
        let message = "the token is not that of a task that runs in this cluster";
        let hint =
            format!("a token lasts as long as its task; outside that, unset {TOKEN_VARIABLE}");
        return Err(Error::new(Code::Unauthorized, message, hint));
    };
    let credentials = Credentials {
        user: task.user,
        unix_groups: Some(Vec::new()),
        token: None,
    };
    let mut caller = credentials.into_caller(manager, connection, false).await?;
    caller.account.is_admin = false;
    caller.task = Some((task.job, task.grant));
    Ok(caller)
}

/// The secret in `Authorization`, whether it comes alone or in a whole token. It is empty if the
/// scheme is not `Bearer`.
fn bearer_secret(parts: &Parts) -> Option<String> {
    let header = String::from_utf8_lossy(parts.headers.get(AUTHORIZATION)?.as_bytes());
    let token = match header.split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim(),
        _ => "",
    };
    Some(Remote::from_token(token).map_or(token.into(), |remote| remote.secret))
}

/// Returns the digest of the secret, and its token.
async fn check_token(
    manager: &Manager,
    secret: &[u8],
    kind: TokenKind,
) -> Result<(String, Token), Error> {
    let digest = digest(secret);
    let query = CheckToken {
        digest: digest.clone(),
        kind,
    };
    let token = manager.engine.execute(query).await?;
    Ok((digest, token))
}

fn no_credentials() -> Error {
    let hint = "run `weir login`, or send one as `Authorization: Bearer`";
    Error::new(Code::Unauthorized, "the request has no token", hint)
}

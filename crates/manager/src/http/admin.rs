//! Nodes, tokens, the record of administrators' actions, and backups.

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use futures_util::StreamExt;
use tokio_util::io::ReaderStream;
use weir_client::{digest, new_secret};
use weir_engine::commands::{Audit, ChangeNodes, Enroll, IssueToken, RevokeToken};
use weir_engine::queries::ValidTokens;
use weir_protocol::admin::*;
use weir_protocol::limits::MAX_NAMED_NODES;
use weir_protocol::text::check_length;
use weir_protocol::units::{self, duration_from_seconds, seconds};
use weir_protocol::{Code, Error, Node};

use super::App;
use super::authenticate::Machine;
use super::caller::Authenticated;
use super::error::{ApiError, JsonResult};
use super::extract::{Checked, JsonBody, write_once};
use crate::intake::check_count;

const SECONDS_IN_A_DAY: f64 = 86_400.0;
/// A join token is needed only while nodes are being set up.
const JOIN_TOKEN_SECONDS: f64 = SECONDS_IN_A_DAY;
/// A user's token is in daily use, so it lasts much longer.
const USER_TOKEN_SECONDS: f64 = 90.0 * SECONDS_IN_A_DAY;
/// Each read of a file is handed to another thread, so a backup is read in large pieces.
const BACKUP_PIECE_BYTES: usize = 1 << 20;

/// Names go into host lists and paths, so they have only letters, digits and `punctuation`.
fn check_name(what: &str, name: &str, punctuation: &str) -> Result<(), Error> {
    check_length(what, name)?;
    let starts_well = name.starts_with(|c: char| c.is_alphanumeric() || c == '_');
    let is_allowed = |c: char| c.is_alphanumeric() || punctuation.contains(c);
    if !starts_well || !name.chars().all(is_allowed) {
        return Err(Error::invalid(
            format!("`{name}` is not a {what}"),
            format!("use letters, digits and `{punctuation}`"),
        ));
    }
    Ok(())
}

fn check_user(name: &Option<String>) -> Result<(), Error> {
    match name {
        Some(name) => check_name("user name", name, "-_.@$\\"),
        None => Ok(()),
    }
}

/// Drain, resume or remove nodes
#[utoipa::path(
    post, path = "/v1/nodes/change", operation_id = "change_nodes", tag = "administration",
    request_body = NodeChange,
    responses((status = OK, description = "Done", body = Vec<Node>)),
)]
pub async fn change_nodes(
    State(manager): App,
    Extension(caller): Authenticated,
    JsonBody(change, key): JsonBody<NodeChange>,
) -> JsonResult<Vec<Node>> {
    check_count(change.nodes.len(), "nodes", MAX_NAMED_NODES)?;
    if let Some(reason) = &change.reason {
        check_length("reason", reason)?;
    }
    let by = caller.account.name.clone();
    write_once(&manager, key, ChangeNodes { by, change }).await
}

/// Exchange a join token for a node's own credentials
///
/// The join token goes in `Authorization`. A repeat gets the same answer.
#[utoipa::path(
    post, path = "/v1/nodes/join", operation_id = "join", tag = "administration",
    request_body = Join,
    responses((status = OK, description = "Done", body = Joined)),
)]
pub async fn join(
    State(manager): App,
    Extension(machine): Extension<Machine>,
    JsonBody(join, _): JsonBody<Join>,
) -> JsonResult<Joined> {
    let (_, invitation) = machine.token.expect("joining takes a token");
    check_name("node name", &join.name, "-_.")?;
    check_user(&join.only_user)?;
    let is_hex_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    if join.digest.len() != 64 || !join.digest.bytes().all(is_hex_digit) {
        let hint = "write it as 64 hexadecimal digits";
        return Err(Error::invalid("the digest is not a SHA-256", hint).into());
    }
    let command = Enroll {
        join,
        invitation,
        address: machine.address,
    };
    write_once(&manager, None, command).await
}

/// List the valid tokens
#[utoipa::path(
    get, path = "/v1/tokens", operation_id = "tokens", tag = "administration",
    responses((status = OK, description = "Done", body = Vec<Token>)),
)]
pub async fn tokens(State(manager): App) -> JsonResult<Vec<Token>> {
    Ok(Json(manager.engine.execute(ValidTokens).await?))
}

/// Issue a token
///
/// Its secret is not stored, so a repeat issues another.
#[utoipa::path(
    post, path = "/v1/tokens", operation_id = "issue_token", tag = "administration",
    request_body = Issue,
    responses((status = OK, description = "Done", body = Issued)),
)]
pub async fn issue(
    State(manager): App,
    Extension(caller): Authenticated,
    JsonBody(wanted, _): JsonBody<Issue>,
) -> JsonResult<Issued> {
    check_user(&wanted.user)?;
    let (kind, default_seconds) = if wanted.join {
        (TokenKind::Join, JOIN_TOKEN_SECONDS)
    } else {
        (TokenKind::User, USER_TOKEN_SECONDS)
    };
    let valid_for = duration_from_seconds(wanted.valid_for.unwrap_or(default_seconds))?;
    if !wanted.join && wanted.user.is_none() {
        return Err(Error::invalid("the token is for nobody", "name a user, or set `join`").into());
    }
    let Some(network) = &manager.network else {
        let message = "this cluster is not on the network, so a token would be of no use";
        let hint = "start it with `weir manager`, or `weir up --listen 0.0.0.0`";
        return Err(Error::new(Code::Conflict, message, hint).into());
    };
    let now = units::now();
    let token = Token {
        id: String::new(),
        kind,
        user: wanted.user,
        node: None,
        issued_by: caller.account.name.clone(),
        issued_at: seconds(now),
        expires_at: Some(seconds(now + valid_for)),
    };
    let secret = new_secret();
    let digest = digest(&secret);
    let mut remote = network.remote(secret);
    let managers = manager.managers.borrow().concat();
    if !managers.is_empty() {
        remote.addresses = managers;
        remote.failover = true;
    }
    let about = manager.engine.execute(IssueToken { digest, token }).await?;
    Ok(Json(Issued {
        about,
        token: remote.to_token(),
    }))
}

/// Revoke a token
///
/// If it is a node's, the node is cut off at once.
#[utoipa::path(
    post, path = "/v1/tokens/{token}/revoke", operation_id = "revoke_token", tag = "administration",
    params(("token" = String, Path, description = "Its id")),
    request_body = weir_protocol::grants::Done,
    responses((status = OK, description = "Done", body = Token)),
)]
pub async fn revoke(
    State(manager): App,
    Extension(caller): Authenticated,
    Checked(Path(id)): Checked<Path<String>>,
    JsonBody(_, key): JsonBody<weir_protocol::grants::Done>,
) -> JsonResult<Token> {
    let by = caller.account.name.clone();
    write_once(&manager, key, RevokeToken { by, id }).await
}

/// List administrators' actions, oldest first
#[utoipa::path(
    get, path = "/v1/cluster/audit", operation_id = "audit", tag = "administration",
    params(AuditQuery),
    responses((status = OK, description = "Done", body = Vec<AuditEntry>)),
)]
pub async fn audit(
    State(manager): App,
    Checked(Query(wanted)): Checked<Query<AuditQuery>>,
) -> JsonResult<Vec<AuditEntry>> {
    Ok(Json(
        manager.readers.audit(wanted.after.unwrap_or(0)).await?,
    ))
}

/// Get a copy of the store, as of one moment
#[utoipa::path(
    get, path = "/v1/cluster/backup", operation_id = "backup", tag = "administration",
    responses((
        status = OK, description = "An SQLite file", content_type = "application/octet-stream",
    )),
)]
pub async fn backup(
    State(manager): App,
    Extension(caller): Authenticated,
) -> Result<impl IntoResponse, ApiError> {
    let cannot = |cause| Error::file("copy the store in", &manager.home, cause);
    let draft = tempfile::Builder::new()
        .prefix("backup-")
        .tempfile_in(&manager.home)
        .map_err(cannot)?;
    let under_way = manager.backups_under_way.clone();
    manager.readers.copy_to(draft.path().into()).await?;
    let audit = Audit {
        by: caller.account.name.clone(),
        actions: vec!["took a backup".into()],
    };
    manager.engine.tell(audit).await;
    let file = draft.into_file();
    let length = file.metadata().map_err(cannot)?.len();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file), BACKUP_PIECE_BYTES);
    // The backup counts as under way until its stream is dropped.
    let pieces = pieces.inspect(move |_| {
        let _kept = &under_way;
    });
    Ok((headers, Body::from_stream(pieces)))
}

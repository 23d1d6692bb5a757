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

use super::access::{Machine, Who};
use super::extract::{Checked, Input, write_once};
use super::{Answer, App, Failure};
use crate::intake::check_count;

const DAY: f64 = 86_400.0;

/// Names go into host lists and paths.
fn check_name(what: &str, name: &str, extra: &str) -> Result<(), Error> {
    check_length(what, name)?;
    if !name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        || !name
            .chars()
            .all(|c| c.is_alphanumeric() || extra.contains(c))
    {
        return Err(Error::invalid(
            format!("`{name}` is not a {what}"),
            format!("use letters, digits and `{extra}`"),
        ));
    }
    Ok(())
}

fn check_user(name: &Option<String>) -> Result<(), Error> {
    name.iter()
        .try_for_each(|name| check_name("user name", name, "-_.@$\\"))
}

/// Drain, resume or remove nodes
#[utoipa::path(
    post, path = "/v1/nodes/change", operation_id = "change_nodes", tag = "administration",
    request_body = NodeChange,
    responses((status = OK, description = "Done", body = Vec<Node>)),
)]
pub async fn change_nodes(
    State(manager): App,
    Extension(caller): Who,
    Input(change, key): Input<NodeChange>,
) -> Answer<Vec<Node>> {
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
    Input(join, _): Input<Join>,
) -> Answer<Joined> {
    let (_, invitation) = machine.token.expect("joining takes a token");
    check_name("node name", &join.name, "-_.")?;
    check_user(&join.only_user)?;
    if join.digest.len() != 64
        || !join
            .digest
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    {
        return Err(Error::invalid(
            "the digest is not a SHA-256",
            "write it as 64 hexadecimal digits",
        )
        .into());
    }
    write_once(
        &manager,
        None,
        Enroll {
            join,
            invitation,
            address: machine.address,
        },
    )
    .await
}

/// List the valid tokens
#[utoipa::path(
    get, path = "/v1/tokens", operation_id = "tokens", tag = "administration",
    responses((status = OK, description = "Done", body = Vec<Token>)),
)]
pub async fn tokens(State(manager): App) -> Answer<Vec<Token>> {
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
    Extension(caller): Who,
    Input(
        Issue {
            join,
            user,
            valid_for,
        },
        _,
    ): Input<Issue>,
) -> Answer<Issued> {
    check_user(&user)?;
    let valid_for =
        duration_from_seconds(valid_for.unwrap_or(if join { DAY } else { 90.0 * DAY }))?;
    if !join && user.is_none() {
        return Err(Error::invalid("the token is for nobody", "name a user, or set `join`").into());
    }
    let Some(network) = &manager.network else {
        let hint = "start it with `weir manager`, or `weir up --listen 0.0.0.0`";
        return Err(Error::new(
            Code::Conflict,
            "this cluster is not on the network, so a token would be of no use",
            hint,
        )
        .into());
    };
    let (secret, now, issued_by) = (new_secret(), units::now(), caller.account.name.clone());
    let (digest, kind) = (
        digest(&secret),
        if join {
            TokenKind::Join
        } else {
            TokenKind::User
        },
    );
    let token = Token {
        id: String::new(),
        kind,
        user,
        node: None,
        issued_by,
        issued_at: seconds(now),
        expires_at: Some(seconds(now + valid_for)),
    };
    let about = manager.engine.execute(IssueToken { digest, token });
    let (mut remote, managers) = (network.remote(secret), manager.managers.borrow().concat());
    if !managers.is_empty() {
        (remote.addresses, remote.failover) = (managers, true);
    }
    Ok(Json(Issued {
        about: about.await?,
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
    Extension(caller): Who,
    Checked(Path(id)): Checked<Path<String>>,
    Input(_, key): Input<weir_protocol::grants::Done>,
) -> Answer<Token> {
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
) -> Answer<Vec<AuditEntry>> {
    Ok(Json(
        manager.readers.audit(wanted.after.unwrap_or(0)).await?,
    ))
}

/// Get a copy of the store, as of one moment
#[utoipa::path(
    get, path = "/v1/cluster/backup", operation_id = "backup", tag = "administration",
    responses((status = OK, description = "An SQLite file", content_type = "application/octet-stream")),
)]
pub async fn backup(
    State(manager): App,
    Extension(caller): Who,
) -> Result<impl IntoResponse, Failure> {
    let cannot = |cause| Error::file("copy the store in", &manager.home, cause);
    let draft = tempfile::Builder::new()
        .prefix("backup-")
        .tempfile_in(&manager.home)
        .map_err(cannot)?;
    let under_way = manager.copies.clone();
    manager.readers.copy_to(draft.path().into()).await?;
    manager
        .engine
        .tell(Audit {
            by: caller.account.name.clone(),
            actions: vec!["took a backup".into()],
        })
        .await;
    let file = draft.into_file();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (
            header::CONTENT_LENGTH,
            file.metadata().map_err(cannot)?.len().to_string(),
        ),
    ];
    let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 1 << 20);
    Ok((
        headers,
        Body::from_stream(pieces.inspect(move |_| {
            let _held = &under_way;
        })),
    ))
}

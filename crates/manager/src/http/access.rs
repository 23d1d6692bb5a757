//! Who is calling, and what they may reach (R9).

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use weir_engine::TASK_TOKEN_PREFIX;
use weir_engine::commands::{Actor, not_yours};
use weir_engine::queries::{CheckToken, FindTask};

use axum::Extension;
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State};
use axum::http::Method;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use weir_client::serving::{RequestKind, Share};
use weir_client::users::{self, NODE_HEADER, USER_HEADER, Vouched};
use weir_client::{Remote, digest};
use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::{self, GrantId, TOKEN_VARIABLE};
use weir_protocol::limits::MAX_IDS;
use weir_protocol::{Code, Error, JobId, Reason, ReasonCode, Selection};

use super::listen::{Origin, Peer};
use super::{App, Failure};
use crate::Manager;
use crate::groups::Account;
use weir_records::JobSpec;

pub const JOIN_PATH: &str = "/v1/nodes/join";

/// Who may make a call.
#[derive(Clone, Copy, PartialEq)]
enum Audience {
    /// Also a task, with its token. Calls that have ids in their bodies check them.
    Anyone,
    Users,
    /// For these three, a task counts only if the job is its own or one that its job opened.
    JobViewers,
    JobOwnerAndAdmins,
    JobOwner,
    Admins,
}

fn audience(route: &str) -> Audience {
    match route
        .strip_prefix("/v1/")
        .or(route.strip_prefix("/ui/"))
        .unwrap_or(route)
    {
        // A path that does not exist, so that the caller is told so, or the dashboard's first page.
        "" => Audience::Anyone,
        "usage" | "usage.csv" | "dashboard/links" | "logout" | "/metrics" => Audience::Users,
        "openapi.json" | "cluster" | "groups" | "nodes" | "jobs/open" | "jobs/change"
        | "jobs/wait" => Audience::Anyone,
        "jobs" | "jobs/brief" | "jobs/purge" | "nodes/{name}/grants" => Audience::Users,
        "jobs/{id}" | "jobs/{id}/why" | "jobs/{id}/tasks" | "jobs/{id}/grants" => {
            Audience::JobViewers
        }
        "jobs/{id}/output" | "jobs/{id}/tasks/change" => Audience::JobOwnerAndAdmins,
        route if route.starts_with("jobs/{id}/") => Audience::JobOwner,
        _ => Audience::Admins,
    }
}

/// How a user was known, so that a browser's session can last no longer than that.
#[derive(Clone)]
pub struct Proof {
    pub name: String,
    unix_groups: Option<Vec<String>>,
    /// With the digest of its secret.
    token: Option<(TokenKind, String)>,
}

pub struct Caller {
    pub account: Account,
    pub proof: Proof,
    /// Set if it has only a task's token.
    pub task: Option<(JobId, GrantId)>,
    pub address: Option<IpAddr>,
    /// What the request has taken of its user's allowances.
    pub shares: Mutex<Vec<Share<String>>>,
}

pub type Who = Extension<Arc<Caller>>;

/// A machine that calls for itself: by a join token, by its own, or as the agent beside the manager.
#[derive(Clone)]
pub struct Machine {
    /// With the digest of its secret.
    pub token: Option<(String, Token)>,
    pub address: Option<IpAddr>,
}

impl Caller {
    pub fn actor(&self) -> Actor {
        Actor {
            user: self.account.name.clone(),
            is_admin: self.account.is_admin,
        }
    }

    pub fn may_read(&self, spec: &JobSpec) -> bool {
        self.account.is_admin || spec.user == self.account.name
    }

    /// Some reasons quote the command, its paths or its job manager.
    pub fn censor(&self, spec: &JobSpec, reason: Option<Reason>) -> Option<Reason> {
        reason.map(|reason| match reason.code {
            ReasonCode::Fault | ReasonCode::JobManager if !self.may_read(spec) => {
                Reason::new(reason.code, "its owner can see why")
            }
            _ => reason,
        })
    }

    async fn check_job(
        &self,
        manager: &Manager,
        id: JobId,
        audience: Audience,
    ) -> Result<(), Error> {
        if self.task.is_none()
            && (audience == Audience::JobViewers
                || (self.account.is_admin && audience != Audience::JobOwner))
        {
            return Ok(());
        }
        let spec = manager.readers.job(id).await.map(|(_, spec, _)| spec);
        if let Some((own, _)) = self.task {
            return (id == own || spec.is_ok_and(|spec| spec.kind.parent() == Some(own)))
                .then_some(())
                .ok_or_else(|| beyond(own));
        }
        let owner = spec?.user;
        (owner == self.account.name)
            .then_some(())
            .ok_or_else(|| not_yours(id, &owner))
    }

    /// That it is sound, and that a task names only its own jobs. The engine checks whose they are.
    pub async fn check_selection(&self, manager: &Manager, jobs: &Selection) -> Result<(), Error> {
        if jobs.ids.len() > MAX_IDS {
            let message = format!("{} job ids are too many for one request", jobs.ids.len());
            return Err(Error::new(
                Code::TooLarge,
                message,
                format!("name at most {MAX_IDS}, or use --all"),
            ));
        }
        let names_a_user = jobs.owner(&self.account.name).is_some();
        if (names_a_user && !jobs.ids.is_empty()) || (jobs.all && jobs.user.is_some()) {
            return Err(Error::invalid(
                "the request has more than one of `ids`, `all` and `user`",
                "choose one",
            ));
        }
        if let Some((own, _)) = self.task.filter(|_| names_a_user) {
            return Err(beyond(own));
        }
        for &id in &jobs.ids {
            self.check_job(manager, id, Audience::JobViewers).await?;
        }
        Ok(())
    }
}

pub fn beyond(own: JobId) -> Error {
    let message = format!(
        "these credentials are only for job {own}, and the jobs that it opens in its group"
    );
    Error::new(
        Code::Forbidden,
        message,
        "do this from outside the job manager",
    )
}

pub async fn admit(
    State(manager): App,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let (mut parts, body) = request.into_parts();
    let (founder, founder_name) = &manager.founder;
    if matches!(peer.origin, Origin::Machine(uid) if !founder.is_root() && !uid.is_root() && uid != *founder)
    {
        let message =
            format!("this machine belongs to a cluster that only user {founder_name} may use");
        let hint = "ask them to stop it, or set WEIR_HOME to start one that overlaps theirs";
        return Err(Error::new(Code::Forbidden, message, hint).into());
    }
    let route = parts
        .extensions
        .get::<MatchedPath>()
        .map_or("", MatchedPath::as_str)
        .to_owned();
    check_mode(&manager, &parts)?;
    let _caller = if route == agent::PATH || (route == JOIN_PATH && parts.method == Method::POST) {
        let machine = identify_machine(&manager, &peer, &parts, route == JOIN_PATH).await?;
        peer.admit_node();
        parts.extensions.insert(machine);
        None
    } else {
        manager.ready().await;
        let caller = Arc::new(identify(&manager, &peer, &parts).await?);
        let_in(&manager, &peer, &caller, &mut parts).await?;
        Some(caller)
    };
    // Checked even where a repeat does no harm, so that a bad one does not work only by luck.
    super::extract::key_in(&parts)?;
    Ok(next.run(Request::from_parts(parts, body)).await)
}

/// In Kubernetes mode, jobs and nodes are Kubernetes' to change.
pub fn check_mode(manager: &Manager, parts: &Parts) -> Result<(), Error> {
    let route = parts
        .extensions
        .get::<MatchedPath>()
        .map_or("", MatchedPath::as_str);
    let changes = parts.method != Method::GET
        && !route.ends_with("/wait")
        && ["/jobs", "/nodes", "/stop"]
            .iter()
            .any(|part| route.contains(part));
    if manager.has_pods && (changes || route == agent::PATH || route.ends_with("/output")) {
        return Err(Error::new(
            Code::Conflict,
            "this cluster's jobs are pods, and its nodes are those of Kubernetes",
            "use kubectl for this",
        ));
    }
    Ok(())
}

/// Checks that a user who is known may make this request.
pub async fn let_in(
    manager: &Manager,
    peer: &Peer,
    caller: &Arc<Caller>,
    parts: &mut Parts,
) -> Result<(), Error> {
    peer.admit_user(&caller.account, RequestKind::of(parts.uri.path()))?;
    authorize(
        manager,
        caller,
        audience(
            parts
                .extensions
                .get::<MatchedPath>()
                .map_or("", MatchedPath::as_str),
        ),
        parts,
    )
    .await?;
    parts.extensions.insert(caller.clone());
    Ok(())
}

/// The secret, whether it comes alone or in a whole token.
fn bearer(parts: &Parts) -> Option<String> {
    let header = String::from_utf8_lossy(parts.headers.get(AUTHORIZATION)?.as_bytes()).into_owned();
    let token = header
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = token.map_or("", |(_, token)| token.trim());
    Some(Remote::from_token(token).map_or(token.into(), |remote| remote.secret))
}

async fn check_token(
    manager: &Manager,
    secret: &[u8],
    kind: TokenKind,
) -> Result<(String, Token), Error> {
    let digest = digest(secret);
    let token = manager
        .engine
        .execute(CheckToken {
            digest: digest.clone(),
            kind,
        })
        .await?;
    Ok((digest, token))
}

fn no_credentials() -> Error {
    Error::new(
        Code::Unauthorized,
        "the request has no token",
        "run `weir login`, or send one as `Authorization: Bearer`",
    )
}

async fn identify_machine(
    manager: &Manager,
    peer: &Peer,
    parts: &Parts,
    is_joining: bool,
) -> Result<Machine, Error> {
    let has = |name| parts.headers.contains_key(name);
    let token = match (bearer(parts), parts.headers.get(NODE_HEADER), peer.origin) {
        (Some(secret), ..) if is_joining => {
            Some(check_token(manager, secret.as_bytes(), TokenKind::Join).await?)
        }
        _ if is_joining => return Err(no_credentials()),
        (None, Some(secret), _) if !has(USER_HEADER) => {
            Some(check_token(manager, secret.as_bytes(), TokenKind::Node).await?)
        }
        (None, None, Origin::Machine(uid)) if uid == manager.founder.0 => None,
        (_, None, Origin::Network(_)) => return Err(no_credentials()),
        _ => {
            return Err(Error::new(
                Code::Forbidden,
                "this call is only for agents",
                "run `weir agent --join TOKEN`",
            ));
        }
    };
    Ok(Machine {
        token,
        address: peer.address(),
    })
}

async fn identify(manager: &Arc<Manager>, peer: &Peer, parts: &Parts) -> Result<Caller, Error> {
    let mut token = None;
    let (name, unix_groups) = match (bearer(parts), parts.headers.get(NODE_HEADER), peer.origin) {
        (Some(token), ..) if token.starts_with(TASK_TOKEN_PREFIX) => {
            let (task, name) = identify_task(manager, token).await?;
            let mut caller = Proof {
                name,
                unix_groups: Some(Vec::new()),
                token: None,
            }
            .caller(manager, peer, false)
            .await?;
            (caller.account.is_admin, caller.task) = (false, Some(task));
            return Ok(caller);
        }
        (Some(secret), ..) => {
            let (digest, own) = check_token(manager, secret.as_bytes(), TokenKind::User).await?;
            token = Some((TokenKind::User, digest));
            (own.user, None)
        }
        (None, Some(secret), _) => {
            let (digest, node) = check_token(manager, secret.as_bytes(), TokenKind::Node).await?;
            token = Some((TokenKind::Node, digest));
            let user = parts
                .headers
                .get(USER_HEADER)
                .and_then(|user| Vouched::from_header(user.as_bytes()));
            let user = user.ok_or_else(no_credentials)?;
            match node.user {
                None => (Some(user.name), Some(user.unix_groups)),
                // It is not trusted with its user's groups either.
                Some(only) if only == user.name => (Some(only), None),
                Some(only) => {
                    return Err(Error::new(
                        Code::Forbidden,
                        format!("this node vouches only for user {only}"),
                        "use `weir login`",
                    ));
                }
            }
        }
        (None, None, Origin::Machine(uid)) if uid == manager.founder.0 => {
            (Some(manager.founder.1.clone()), None)
        }
        (None, None, Origin::Machine(uid)) => (Some(users::look_up_name(uid).await?), None),
        (None, None, Origin::Network(_)) => (None, None),
    };
    let proof = Proof {
        name: name.ok_or_else(no_credentials)?,
        unix_groups,
        token,
    };
    let path = parts.uri.path();
    // The list of groups says which of them the caller may use, and an administrator may use any.
    let lists_groups = path == "/v1/groups" && !proof.is_admin_by_name(manager);
    proof
        .caller(
            manager,
            peer,
            lists_groups || users::chooses_a_group(&parts.method, path),
        )
        .await
}

impl Proof {
    fn is_admin_by_name(&self, manager: &Manager) -> bool {
        Account::new(
            self.name.clone(),
            Vec::new(),
            &manager.founder.1,
            &manager.config(),
        )
        .is_admin
    }

    /// Unix groups are looked up only where they matter, so that the rest goes on while the directory is down.
    async fn caller(
        self,
        manager: &Manager,
        peer: &Peer,
        checks_membership: bool,
    ) -> Result<Caller, Error> {
        let config = manager.config();
        let may_be_admin_by_group =
            config.is_admin(&self.name, |_| true) && !self.is_admin_by_name(manager);
        let needs_groups =
            may_be_admin_by_group || (checks_membership && config.names_unix_groups());
        let unix_groups = match &self.unix_groups {
            Some(vouched) => vouched.clone(),
            None if needs_groups => users::look_up_groups(&self.name).await?,
            None => Vec::new(),
        };
        let account = Account::new(self.name.clone(), unix_groups, &manager.founder.1, &config);
        Ok(Caller {
            account,
            proof: self,
            task: None,
            address: peer.address(),
            shares: Mutex::default(),
        })
    }

    /// The same user at a later time, if their token is still good.
    pub async fn renew(self, manager: &Manager, peer: &Peer) -> Result<Caller, Error> {
        if let Some((kind, digest)) = self.token.clone() {
            manager.engine.execute(CheckToken { digest, kind }).await?;
        }
        self.caller(manager, peer, false).await
    }
}

async fn identify_task(
    manager: &Manager,
    token: String,
) -> Result<((JobId, GrantId), String), Error> {
    let task = manager.engine.execute(FindTask(token)).await?;
    task.map(|task| ((task.job, task.grant), task.user))
        .ok_or_else(|| {
            let hint =
                format!("a token lasts as long as its task; outside that, unset {TOKEN_VARIABLE}");
            Error::new(
                Code::Unauthorized,
                "the token is not that of a task that runs in this cluster",
                hint,
            )
        })
}

async fn authorize(
    manager: &Manager,
    caller: &Caller,
    audience: Audience,
    parts: &mut Parts,
) -> Result<(), Error> {
    match (audience, caller.task) {
        (Audience::Anyone, _) | (Audience::Users, None) => Ok(()),
        (Audience::Users | Audience::Admins, Some((own, _))) => Err(beyond(own)),
        (Audience::Admins, None) if caller.account.is_admin => Ok(()),
        (Audience::Admins, None) => {
            let message = format!(
                "only an administrator may do this, and user {} is not one",
                caller.account.name
            );
            Err(Error::new(
                Code::Forbidden,
                message,
                format!("ask {}", manager.founder.1),
            ))
        }
        _ => {
            let values = RawPathParams::from_request_parts(parts, &()).await.ok();
            let id = values
                .as_ref()
                .and_then(|values| values.iter().next())
                .map_or("", |(_, id)| id);
            let id = id
                .parse()
                .map_err(|_| super::extract::malformed(format!("`{id}` is not a job id")))?;
            caller.check_job(manager, id, audience).await
        }
    }
}

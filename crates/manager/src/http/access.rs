//! Who is calling, and what they may reach (R9).

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, FromRequestParts, MatchedPath, RawPathParams, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use axum::serve::IncomingStream;
use tokio::net::UnixListener;
use weir_api::agent::{GrantId, TOKEN_VARIABLE};
use weir_api::{Code, Error, JobId, Selection};

use super::{App, Failure};
use crate::Manager;

/// What a task's token reaches besides the paths of its own jobs. Those with ids in their bodies check them.
const OPEN_TO_TASKS: [&str; 7] = [
    "/v1/openapi.json",
    "/v1/cluster",
    "/v1/groups",
    "/v1/nodes",
    "/v1/jobs/open",
    "/v1/jobs/change",
    "/v1/jobs/wait",
];

/// The user at the other end of the socket, as the kernel knows them.
#[derive(Clone, Copy)]
pub struct Peer(Option<u32>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|credentials| credentials.uid()))
    }
}

#[derive(Clone, Copy)]
pub enum Caller {
    Owner,
    /// It may reach its own job, and those that its job's tasks opened.
    Task(JobId, GrantId),
}

impl Caller {
    pub async fn check_job(self, manager: &Manager, id: JobId) -> Result<(), Error> {
        let Self::Task(own, _) = self else { return Ok(()) };
        let is_own =
            id == own || manager.readers.job(id).await.is_ok_and(|(_, facts, _)| facts.parent == Some(own));
        is_own.then_some(()).ok_or_else(|| beyond(own))
    }

    pub async fn check_jobs(self, manager: &Manager, jobs: &Selection) -> Result<(), Error> {
        if let (Self::Task(own, _), true) = (self, jobs.all) {
            return Err(beyond(own));
        }
        for &id in &jobs.ids {
            self.check_job(manager, id).await?;
        }
        Ok(())
    }
}

pub fn beyond(own: JobId) -> Error {
    let message =
        format!("these credentials are only for job {own}, and the jobs that it opens in its group");
    Error::new(Code::Forbidden, message, "do this from outside the job manager")
}

/// Tasks run as whoever started the cluster, so nobody else may use it.
pub async fn admit(
    State(manager): App,
    ConnectInfo(peer): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    if peer.0 != Some(manager.owner.uid.as_raw()) {
        let message =
            format!("this machine belongs to a cluster that only user {} may use", manager.owner.name);
        let hint = "ask them to stop it, or set WEIR_HOME to start one that overlaps theirs";
        return Err(Error::new(Code::Forbidden, message, hint).into());
    }
    if request.uri().path() != weir_api::agent::PATH {
        manager.ready().await;
    }
    let (mut parts, body) = request.into_parts();
    let caller = identify(&manager, &parts).await?;
    authorize(&manager, caller, &mut parts).await?;
    parts.extensions.insert(caller);
    // Checked even where a repeat does no harm, so that a bad one does not work only by luck.
    super::extract::key_in(&parts)?;
    Ok(next.run(Request::from_parts(parts, body)).await)
}

async fn identify(manager: &Manager, parts: &Parts) -> Result<Caller, Error> {
    let Some(header) = parts.headers.get(AUTHORIZATION) else { return Ok(Caller::Owner) };
    let words = header.to_str().ok().and_then(|header| header.split_once(' '));
    let token = words
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim().to_owned());
    let task =
        manager.engine.call(move |cluster, _| Ok(token.and_then(|token| cluster.broker.task_with(&token))));
    task.await?.map(|(job, grant)| Caller::Task(job, grant)).ok_or_else(|| {
        let hint = format!("a token lasts as long as its task; outside that, unset {TOKEN_VARIABLE}");
        Error::new(Code::Unauthorized, "the token is not that of a task that runs in this cluster", hint)
    })
}

async fn authorize(manager: &Manager, caller: Caller, parts: &mut Parts) -> Result<(), Error> {
    let Caller::Task(own, _) = caller else { return Ok(()) };
    let route = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    if OPEN_TO_TASKS.contains(&route.as_str()) {
        return Ok(());
    }
    let values = RawPathParams::from_request_parts(parts, &())
        .await
        .ok()
        .filter(|_| route.starts_with("/v1/jobs/{id}"));
    let id = values.and_then(|values| values.iter().next()?.1.parse().ok());
    caller.check_job(manager, id.ok_or_else(|| beyond(own))?).await
}

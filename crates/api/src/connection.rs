//! HTTP/1.1 over the cluster's Unix socket, where the kernel tells each side who the other is.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use nix::unistd::{Uid, User};
use tokio::net::UnixStream;

use crate::agent::TOKEN_VARIABLE;
use crate::{Code, Error, Home, MACHINE_SOCKET, short_path};

pub const KEY_HEADER: &str = "idempotency-key";
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(100);
const SPEAK_AFTER: u32 = 20;

/// Finds the cluster and opens connections to it.
#[derive(Clone, Debug)]
pub struct Connector(pub Home);

impl Connector {
    pub async fn connect(&self) -> Result<UnixStream, Error> {
        let home = &self.0;
        let absent =
            |cause: &io::Error| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        let own = async { UnixStream::connect(short_path(&File::open(&home.path)?, Home::SOCKET)).await };
        let stream = match own.await {
            Err(cause) if absent(&cause) && !home.chosen => UnixStream::connect(MACHINE_SOCKET).await,
            result => result,
        };
        let stream = stream.map_err(|cause| match cause.kind() {
            _ if absent(&cause) => {
                let message = format!("no cluster is running in {}", home.path.display());
                Error::new(Code::NoCluster, message, "start one with `weir up --detach`")
            }
            ErrorKind::WouldBlock => lost(cause),
            _ => Error::file("reach the cluster in", &home.path, cause),
        })?;
        // Anyone can listen on a socket, and a submission carries the user's environment.
        let owner = Uid::from_raw(stream.peer_cred().map_err(lost)?.uid());
        if owner != Uid::effective() && !owner.is_root() {
            let name = User::from_uid(owner).ok().flatten().map_or(owner.to_string(), |user| user.name);
            let message =
                format!("this machine belongs to a cluster that runs only the tasks of user {name}");
            let hint = "ask them to stop it, or set WEIR_HOME to start one that overlaps theirs";
            return Err(Error::new(Code::Forbidden, message, hint));
        }
        Ok(stream)
    }
}

fn lost(cause: impl std::fmt::Display) -> Error {
    let message = format!("the connection to the cluster broke: {cause}");
    Error::new(Code::Unavailable, message, "check `weir jobs` before you repeat a submission")
}

pub fn garbled(cause: impl std::fmt::Display) -> Error {
    let hint = "restart the cluster with this version of weir";
    Error::new(Code::System, format!("the cluster's answer makes no sense: {cause}"), hint)
}

/// Makes a write safe to repeat: the cluster acts on a key once, and answers as it did the first time.
#[derive(Clone, Debug)]
pub struct Key(pub String);

impl Key {
    pub fn fresh() -> Self {
        Self(uuid::Uuid::new_v4().to_string())
    }
}

/// Keeps one connection, and opens another after that breaks.
#[derive(Debug)]
pub struct Connection {
    pub connector: Connector,
    token: Option<String>,
    open: Option<SendRequest<Full<Bytes>>>,
}

impl Connection {
    pub fn new(home: Home) -> Self {
        let token = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty());
        Self { connector: Connector(home), token, open: None }
    }

    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        key: Option<&Key>,
        body: Bytes,
    ) -> Result<Response<Bytes>, Error> {
        let mut request = Request::builder().method(method).uri(path).header("host", "weir");
        let token = self.token.as_ref().map(|token| ("authorization", format!("Bearer {token}")));
        for (name, value) in token.into_iter().chain(key.map(|key| (KEY_HEADER, key.0.clone()))) {
            request = request.header(name, value);
        }
        let request = request.body(Full::new(body)).map_err(|cause| {
            Error::invalid(
                format!("the request cannot be sent: {cause}"),
                format!("check {TOKEN_VARIABLE} and the key"),
            )
        })?;
        let mut connection = match self.open.take() {
            Some(connection) if !connection.is_closed() => connection,
            _ => {
                let stream = TokioIo::new(self.connector.connect().await?);
                let (connection, driver) = http1::handshake(stream).await.map_err(lost)?;
                tokio::spawn(driver);
                connection
            }
        };
        connection.ready().await.map_err(lost)?;
        let (head, body) = connection.send_request(request).await.map_err(lost)?.into_parts();
        let body = body.collect().await.map_err(lost)?.to_bytes();
        self.open = Some(connection);
        if !head.status.is_success() {
            return Err(serde_json::from_slice(&body).unwrap_or_else(|_| garbled(head.status)));
        }
        Ok(Response::from_parts(head, body))
    }
}

/// Repeats a request that is safe to repeat for as long as a restart of the cluster may take. `on_delay` hears
/// of an outage that has lasted a while.
pub async fn patiently<T>(
    mut request: impl AsyncFnMut() -> Result<T, Error>,
    on_delay: impl Fn(&Error),
) -> Result<T, Error> {
    let mut failures = 0;
    let mut since = Instant::now();
    loop {
        let began = Instant::now();
        let error = match request().await {
            Err(error) if matches!(error.code, Code::NoCluster | Code::Unavailable) => error,
            result => return result,
        };
        // A request that stayed open for a while had reached the cluster, so this is a new outage.
        if failures == 0 || began.elapsed() > Duration::from_secs(1) {
            (failures, since) = (0, Instant::now());
        }
        failures += 1;
        if since.elapsed() > PATIENCE {
            return Err(error);
        } else if failures == SPEAK_AFTER {
            on_delay(&error);
        }
        tokio::time::sleep(PAUSE).await;
    }
}

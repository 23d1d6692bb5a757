//! HTTP/1.1 over a Unix socket, where the kernel tells each side who the other is, or else over
//! TLS.

mod patience;
mod silence;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::unistd::Uid;
use tokio::net::UnixStream;

use self::patience::pause_when_busy;
pub use self::patience::{Patience, patiently, with_patience};
use self::silence::Watchdog;
pub use self::silence::report_silence_with;
use crate::failure::{garbled, lost};
use crate::serving::RequestKind;
use crate::{Home, Key, MACHINE_SOCKET, Reached, Remote, Route, Stream, short_path, users};
use weir_protocol::agent::TOKEN_VARIABLE;
use weir_protocol::limits::SLOWEST_HEAD;
use weir_protocol::{Code, Error};

/// Carries a request's [`Key`].
pub const KEY_HEADER: &str = "idempotency-key";
/// Every answer of a manager says here which additions to the API it has. The first release sent no
/// such header.
pub const REVISION_HEADER: &str = "weir-revision";
/// Revision 1 added `wraps` and `no_requeue` to a submission, and `announce_start` to `attach`.
pub const REVISION: u32 = 1;
/// A brief request that is refused as `busy` is sent this many times, as it may only have met a
/// passing burst.
const TRIES_WHEN_BUSY: u32 = 4;

/// Finds the cluster and opens connections to it.
#[derive(Clone, Debug)]
pub enum Connector {
    /// The manager or the agent in a home, or else its login, or else the cluster that this machine
    /// belongs to.
    Home(Home),
    Remote(Arc<Route>),
}

impl Connector {
    pub fn remote(remote: Remote) -> Self {
        Self::Remote(Route::new(remote, None))
    }

    /// Opens a connection. Across the network it also returns which manager it reached, as there
    /// the kernel cannot say who the caller is, and that route's secret must.
    pub async fn connect(&self) -> Result<(Box<dyn Stream>, Option<Reached>), Error> {
        self.dial()
            .await
            .map(|dialled| (dialled.stream, dialled.reached))
    }

    async fn dial(&self) -> Result<Dialled, Error> {
        let route = match self {
            Self::Remote(route) => route.clone(),
            Self::Home(home) => match find(home).await? {
                Found::Socket(stream) => {
                    let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
                    return Ok(Dialled {
                        stream: Box::new(stream),
                        reached: None,
                        pid,
                    });
                }
                Found::Login(remote) => Route::new(remote, Some(home.login())),
            },
        };
        let (stream, reached) = route.connect().await?;
        Ok(Dialled {
            stream,
            reached: Some(reached),
            pid: None,
        })
    }
}

struct Dialled {
    stream: Box<dyn Stream>,
    reached: Option<Reached>,
    /// The process at the other end, if that is on this machine.
    pid: Option<i32>,
}

/// The way to a home's cluster.
enum Found {
    Socket(UnixStream),
    Login(Remote),
}

async fn find(home: &Home) -> Result<Found, Error> {
    // Other users may pass through a home, but not list it.
    let folder = File::options()
        .read(true)
        .custom_flags(nix::libc::O_PATH)
        .open(&home.path);
    let sockets = match &folder {
        Ok(folder) => vec![
            short_path(folder, Home::SOCKET),
            short_path(folder, Home::AGENT_SOCKET),
        ],
        Err(cause) if cause.kind() == ErrorKind::NotFound || !home.chosen => Vec::new(),
        Err(cause) => return Err(Error::file("reach the cluster in", &home.path, cause)),
    };
    for socket in &sockets {
        if let Some(stream) = checked(UnixStream::connect(socket).await, home)? {
            return Ok(Found::Socket(stream));
        }
    }
    // This machine's folder in a shared home need not exist for the login to count.
    let login = home.login();
    let may_have_login = !sockets.is_empty() || login.exists();
    if may_have_login && let Some(remote) = Remote::load(&login)? {
        return Ok(Found::Login(remote));
    }
    if !home.chosen
        && let Some(stream) = checked(UnixStream::connect(MACHINE_SOCKET).await, home)?
    {
        return Ok(Found::Socket(stream));
    }
    Err(home.explain_absence())
}

/// Whether a manager or an agent listens in the home, or it has a login.
pub async fn leads_to_a_cluster(home: &Home) -> bool {
    find(home).await.is_ok()
}

/// Checks who listens on a socket. Returns `None` if nothing does.
fn checked(connected: io::Result<UnixStream>, home: &Home) -> Result<Option<UnixStream>, Error> {
    let stream = match connected {
        Ok(stream) => stream,
        Err(cause)
            if matches!(
                cause.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            ) =>
        {
            return Ok(None);
        }
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Err(lost(cause)),
        Err(cause) => return Err(Error::file("reach the cluster in", &home.path, cause)),
    };
    // Anyone can listen on a socket, and a submission carries the user's environment.
    let owner = Uid::from_raw(stream.peer_cred().map_err(lost)?.uid());
    if owner != Uid::effective() && !owner.is_root() {
        let message = format!(
            "this machine belongs to a cluster that runs only the tasks of user {}",
            users::name_of(owner)
        );
        let hint = "ask them to stop it, or set WEIR_HOME to start one that overlaps theirs";
        return Err(Error::new(Code::Forbidden, message, hint));
    }
    Ok(Some(stream))
}

/// Keeps one connection, and opens another after that breaks.
#[derive(Debug)]
pub struct Connection {
    connector: Connector,
    open: Option<OpenConnection>,
    /// The revision of the manager that answered last.
    pub revision: u32,
    /// Presented in place of any other token.
    pub own_token: Option<String>,
}

#[derive(Debug)]
struct OpenConnection {
    sender: SendRequest<Full<Bytes>>,
    reached: Option<Reached>,
    pid: Option<i32>,
    last_used: Instant,
}

impl OpenConnection {
    async fn new(connector: &Connector) -> Result<Self, Error> {
        let Dialled {
            stream,
            reached,
            pid,
        } = connector.dial().await?;
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(lost)?;
        tokio::spawn(driver);
        Ok(Self {
            sender,
            reached,
            pid,
            last_used: Instant::now(),
        })
    }

    /// The manager hangs up on an idle connection, and must not be doing so just as a request is
    /// sent.
    fn is_usable(&self) -> bool {
        !self.sender.is_closed() && self.last_used.elapsed() < SLOWEST_HEAD / 2
    }
}

/// Waits for the parts of one answer, unless its manager falls silent or stops leading.
#[derive(Debug)]
pub struct PendingResponse {
    connector: Connector,
    reached: Option<Reached>,
    watchdog: Watchdog,
}

impl PendingResponse {
    pub async fn wait_for<T>(
        &self,
        part: impl Future<Output = hyper::Result<T>>,
    ) -> Result<T, Error> {
        let part = Reached::unless_replaced(self.reached.as_ref(), part);
        self.watchdog
            .unless_silent(&self.connector, part)
            .await??
            .map_err(lost)
    }

    pub async fn whole(&self, body: Incoming) -> Result<Bytes, Error> {
        Ok(self.wait_for(body.collect()).await?.to_bytes())
    }
}

impl Connection {
    pub fn new(connector: Connector) -> Self {
        Self {
            connector,
            open: None,
            revision: 0,
            own_token: None,
        }
    }

    /// Another connection to the same cluster, which is opened when it is first used.
    pub fn another(&self) -> Self {
        Self {
            connector: self.connector.clone(),
            open: None,
            revision: self.revision,
            own_token: self.own_token.clone(),
        }
    }

    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        key: Option<&Key>,
        body: Bytes,
    ) -> Result<Response<Bytes>, Error> {
        let (response, pending) = self.begin(method, path, key, body).await?;
        let (head, body) = response.into_parts();
        Ok(Response::from_parts(head, pending.whole(body).await?))
    }

    /// Returns once the answer's head has come.
    pub async fn begin(
        &mut self,
        method: Method,
        path: &str,
        key: Option<&Key>,
        body: Bytes,
    ) -> Result<(Response<Incoming>, PendingResponse), Error> {
        let mut tries_left = if RequestKind::of(path) == RequestKind::Brief {
            TRIES_WHEN_BUSY
        } else {
            1
        };
        loop {
            tries_left -= 1;
            match self
                .begin_once(method.clone(), path, key, body.clone())
                .await
            {
                Err(error) if error.code == Code::Busy && tries_left > 0 => pause_when_busy().await,
                result => return result,
            }
        }
    }

    /// The token to present: for a home that of the environment, and otherwise that of the route.
    fn token(&self, reached: Option<&Reached>) -> Option<String> {
        if self.own_token.is_some() {
            return self.own_token.clone();
        }
        if matches!(self.connector, Connector::Home(_))
            && let Ok(token) = std::env::var(TOKEN_VARIABLE)
            && !token.is_empty()
        {
            return Some(token);
        }
        Some(reached?.route.remote().secret)
    }

    async fn begin_once(
        &mut self,
        method: Method,
        path: &str,
        key: Option<&Key>,
        body: Bytes,
    ) -> Result<(Response<Incoming>, PendingResponse), Error> {
        let mut open = match self.open.take() {
            Some(open) if open.is_usable() => open,
            _ => OpenConnection::new(&self.connector).await?,
        };
        let reached = open.reached.clone();
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header("host", "weir");
        if let Some(token) = self.token(reached.as_ref()) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(key) = key {
            request = request.header(KEY_HEADER, &key.0);
        }
        let request = request.body(Full::new(body)).map_err(|cause| {
            Error::invalid(
                format!("the request cannot be sent: {cause}"),
                format!("check {TOKEN_VARIABLE} and the key"),
            )
        })?;
        let pending = PendingResponse {
            connector: self.connector.clone(),
            reached,
            watchdog: Watchdog::new(path, open.pid),
        };
        pending.wait_for(open.sender.ready()).await?;
        let response = pending.wait_for(open.sender.send_request(request)).await?;
        if let Some(reached) = &pending.reached {
            reached.route.learn_from(response.headers());
        }
        let status = response.status();
        // These two statuses may come from an agent on the way, which does not know the manager's
        // revision.
        let may_be_from_relay = matches!(
            status,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        );
        if !may_be_from_relay {
            let revision = response.headers().get(REVISION_HEADER);
            self.revision = revision
                .and_then(|number| number.to_str().ok()?.parse().ok())
                .unwrap_or(0);
        }
        open.last_used = Instant::now();
        self.open = Some(open);
        if !status.is_success() {
            let body = pending.whole(response.into_body()).await?;
            return Err(serde_json::from_slice(&body).unwrap_or_else(|_| garbled(status)));
        }
        Ok((response, pending))
    }
}

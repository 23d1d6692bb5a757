//! HTTP/1.1 over a Unix socket, where the kernel tells each side who the other is, or else over TLS.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use nix::unistd::Uid;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use crate::agent::TOKEN_VARIABLE;
use crate::limits::SLOWEST_HEAD;
use crate::{Code, Error, Home, MACHINE_SOCKET, Reached, Remote, Route, short_path, users};

pub const KEY_HEADER: &str = "idempotency-key";
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(100);
const SPEAK_AFTER: Duration = Duration::from_secs(2);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Finds the cluster and opens connections to it.
#[derive(Clone, Debug)]
pub enum Connector {
    /// The manager or the agent in a home, or else its login, or else the cluster that this machine belongs to.
    Home(Home),
    Remote(Arc<Route>),
}

impl Connector {
    pub fn remote(remote: Remote) -> Self {
        Self::Remote(Route::new(remote, None))
    }

    /// Across the network, it also says whom it reached. There the kernel cannot say who we are, and a secret must.
    pub async fn connect(&self) -> Result<(Box<dyn Stream>, Option<Reached>), Error> {
        let route = match self {
            Self::Remote(route) => route.clone(),
            Self::Home(home) => match find(home).await? {
                Ok(stream) => return Ok((Box::new(stream), None)),
                Err(remote) => Route::new(remote, Some(home.file(Home::LOGIN))),
            },
        };
        route.connect().await.map(|(stream, reached)| (stream, Some(reached)))
    }
}

async fn find(home: &Home) -> Result<Result<UnixStream, Remote>, Error> {
    // Other users may pass through a home, but not list it.
    let folder = File::options().read(true).custom_flags(nix::libc::O_PATH).open(&home.path);
    let sockets = match &folder {
        Ok(folder) => vec![short_path(folder, Home::SOCKET), short_path(folder, Home::AGENT_SOCKET)],
        Err(cause) if cause.kind() == ErrorKind::NotFound || !home.chosen => Vec::new(),
        Err(cause) => return Err(Error::file("reach the cluster in", &home.path, cause)),
    };
    for socket in &sockets {
        if let Some(stream) = checked(UnixStream::connect(socket).await, home)? {
            return Ok(Ok(stream));
        }
    }
    if let Some(remote) =
        (!sockets.is_empty()).then(|| Remote::load(&home.file(Home::LOGIN))).transpose()?.flatten()
    {
        return Ok(Err(remote));
    } else if !home.chosen
        && let Some(stream) = checked(UnixStream::connect(MACHINE_SOCKET).await, home)?
    {
        return Ok(Ok(stream));
    }
    Err(absent(home, home.daemon()))
}

pub fn absent(home: &Home, daemon: Option<&str>) -> Error {
    let (message, hint) = match daemon {
        None => (
            format!("no cluster is running in {}", home.path.display()),
            "start one with `weir up --detach`".into(),
        ),
        Some(daemon) => (
            format!("this machine belongs to a cluster, but its {daemon} is not running"),
            format!("start it with `weir {daemon} --detach`"),
        ),
    };
    Error::new(Code::NoCluster, message, hint)
}

/// `None` if nothing listens there.
fn checked(connected: io::Result<UnixStream>, home: &Home) -> Result<Option<UnixStream>, Error> {
    let stream = match connected {
        Ok(stream) => stream,
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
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

pub fn lost(cause: impl std::fmt::Display) -> Error {
    let message = format!("the connection to the cluster broke: {cause}");
    Error::new(Code::Unavailable, message, "check `weir jobs` before you repeat a submission")
}

pub fn garbled(cause: impl std::fmt::Display) -> Error {
    let hint = "use the same version of weir as the manager does";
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
    /// With whom it reached, and when it was last used.
    open: Option<(SendRequest<Full<Bytes>>, Option<Reached>, Instant)>,
}

impl Connection {
    pub fn new(connector: Connector) -> Self {
        Self { connector, open: None }
    }

    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        key: Option<&Key>,
        body: Bytes,
    ) -> Result<Response<Bytes>, Error> {
        let (head, body) = self.begin(method, path, key, body).await?.into_parts();
        Ok(Response::from_parts(head, Reached::unless_replaced(self.reached().as_ref(), whole(body)).await??))
    }

    pub fn reached(&self) -> Option<Reached> {
        self.open.as_ref()?.1.clone()
    }

    /// Returns once the answer's head has come.
    pub async fn begin(
        &mut self,
        method: Method,
        path: &str,
        key: Option<&Key>,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        let (mut connection, reached) = match self.open.take() {
            // The manager hangs up on an idle one, and must not be doing so just as we send.
            Some((open, reached, used)) if !open.is_closed() && used.elapsed() < SLOWEST_HEAD / 2 => {
                (open, reached)
            }
            _ => {
                let (stream, reached) = self.connector.connect().await?;
                let (connection, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(lost)?;
                tokio::spawn(driver);
                (connection, reached)
            }
        };
        let given = std::env::var(TOKEN_VARIABLE)
            .ok()
            .filter(|token| !token.is_empty() && matches!(self.connector, Connector::Home(_)));
        let token = given
            .or_else(|| Some(reached.as_ref()?.route.remote().secret))
            .map(|token| ("authorization", format!("Bearer {token}")));
        let mut request = Request::builder().method(method).uri(path).header("host", "weir");
        for (name, value) in token.into_iter().chain(key.map(|key| (KEY_HEADER, key.0.clone()))) {
            request = request.header(name, value);
        }
        let request = request.body(Full::new(body)).map_err(|cause| {
            Error::invalid(
                format!("the request cannot be sent: {cause}"),
                format!("check {TOKEN_VARIABLE} and the key"),
            )
        })?;
        connection.ready().await.map_err(lost)?;
        let response = Reached::unless_replaced(reached.as_ref(), connection.send_request(request))
            .await?
            .map_err(lost)?;
        reached.iter().for_each(|reached| reached.route.learn_from(response.headers()));
        self.open = Some((connection, reached, Instant::now()));
        let status = response.status();
        if !status.is_success() {
            let body = whole(response.into_body()).await?;
            return Err(serde_json::from_slice(&body).unwrap_or_else(|_| garbled(status)));
        }
        Ok(response)
    }
}

/// Repeats a request that is safe to repeat for as long as a restart of the cluster may take. `on_delay` hears
/// of an outage that has lasted a while.
pub async fn patiently<T>(
    mut request: impl AsyncFnMut() -> Result<T, Error>,
    on_delay: impl Fn(&Error),
) -> Result<T, Error> {
    let (mut outage, mut is_in_doubt) = (None::<(Instant, bool)>, false);
    loop {
        let began = Instant::now();
        let error = match request().await {
            Err(error) if matches!(error.code, Code::NoCluster | Code::Unavailable | Code::Busy) => error,
            result => return result,
        };
        // A request that stayed open for a while had reached the cluster, so this is a new outage.
        if error.broke_off() && began.elapsed() > Duration::from_secs(1) {
            outage = None;
        }
        is_in_doubt |= error.broke_off();
        let (since, has_spoken) =
            outage.get_or_insert((if error.broke_off() { Instant::now() } else { began }, false));
        if since.elapsed() > PATIENCE {
            return Err(error.in_doubt(is_in_doubt));
        } else if since.elapsed() > SPEAK_AFTER && !std::mem::replace(has_spoken, true) {
            on_delay(&error);
        }
        tokio::time::sleep(PAUSE).await;
    }
}

pub async fn whole(body: Incoming) -> Result<Bytes, Error> {
    Ok(body.collect().await.map_err(lost)?.to_bytes())
}

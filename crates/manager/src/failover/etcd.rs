//! A client of etcd. It keeps to one member, and moves to the next when that fails.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use prost::Message;
use tonic::Status;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic_prost::ProstCodec;
use weir_protocol::{Code, Error, text};

use super::messages::{
    AuthenticateRequest, AuthenticateResponse, Compare, Request, RequestOp, TxnRequest, TxnResponse,
};

const HOW_TO_MAKE_ROOM: &str = "have etcd's administrator run `etcdctl compact`, \
    `etcdctl defrag --cluster` and `etcdctl alarm disarm`; running tasks go on meanwhile, \
    and the cluster then resumes by itself";
/// No certificate, key or password is this long, so a larger file was named by mistake.
const MAX_FILE_BYTES: usize = 1 << 20;
/// An ordinary call gets this long, which is well within a manager's lease. Calls that move or drop
/// much data get a multiple of it.
pub const TIMEOUT: Duration = Duration::from_secs(1);
/// A member that does not answer a ping within this has its connection made afresh.
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a call failed, for the callers that treat some causes apart. It becomes an [`Error`] for the
/// user.
pub enum EtcdError {
    /// etcd has reached its quota, and takes no writes until its administrator makes room.
    Full,
    Other(Error),
}

impl EtcdError {
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Full)
    }

    pub fn code(&self) -> Code {
        match self {
            Self::Full => Code::Unavailable,
            Self::Other(error) => error.code,
        }
    }
}

impl From<Error> for EtcdError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<EtcdError> for Error {
    fn from(error: EtcdError) -> Self {
        match error {
            EtcdError::Full => {
                let message = "etcd is full, and takes no writes";
                Error::new(Code::Unavailable, message, HOW_TO_MAKE_ROOM)
            }
            EtcdError::Other(error) => error,
        }
    }
}

/// Where etcd is, and how a manager gets in.
#[derive(Clone, Debug)]
pub struct Access {
    pub urls: Vec<String>,
    /// All the cluster's keys begin with this.
    pub prefix: String,
    pub authority: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A user, and the file that has their password.
    pub user: Option<(String, PathBuf)>,
}

pub struct Etcd {
    members: Vec<(String, Channel)>,
    /// Counts the moves from one member to the next, and so says which is in use.
    current: AtomicUsize,
    user: Option<(String, PathBuf)>,
    session: Mutex<Session>,
}

#[derive(Clone)]
enum Session {
    /// The user has yet to authenticate.
    Unopened,
    /// There is no user, or etcd's authentication is off.
    Anonymous,
    Token(AsciiMetadataValue),
}

fn read_password(file: &Path) -> Result<String, Error> {
    Ok(text::read_file(file, MAX_FILE_BYTES)?
        .trim_end_matches(['\r', '\n'])
        .into())
}

/// Whether etcd refused a call for who made it. Its codes do not say so alone, and its own client
/// goes by the words too.
fn is_refusal_of_user(status: &Status) -> bool {
    let causes = [
        "user name is empty",
        "authentication failed",
        "revision of auth store is old",
        "revision in header is old",
    ];
    matches!(
        status.code(),
        tonic::Code::Unauthenticated | tonic::Code::PermissionDenied
    ) || causes.iter().any(|cause| status.message().contains(cause))
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}

fn endpoint(url: &str, access: &Access) -> Result<Endpoint, Error> {
    let read = |path: &Path| text::read_file(path, MAX_FILE_BYTES);
    let refuse = |cause: &str| {
        Error::invalid(
            format!("cannot use etcd at `{url}`: {cause}"),
            "give URLs such as https://etcd1:2379, and certificates in PEM",
        )
    };
    let endpoint =
        Endpoint::from_shared(url.to_owned()).map_err(|cause| refuse(&root_cause(&cause)))?;
    let endpoint = endpoint
        .connect_timeout(PING_TIMEOUT)
        .http2_keep_alive_interval(PING_TIMEOUT * 2)
        .keep_alive_timeout(PING_TIMEOUT);
    match endpoint.uri().scheme_str() {
        Some("https") => {}
        Some("http") if access.authority.is_none() && access.identity.is_none() => {
            return Ok(endpoint);
        }
        Some("http") => return Err(refuse("certificates need https")),
        _ => return Err(refuse("it begins with neither http:// nor https://")),
    }
    let mut tls = match &access.authority {
        Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((certificate, key)) = &access.identity {
        tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
    }
    endpoint
        .tls_config(tls)
        .map_err(|cause| refuse(&root_cause(&cause)))
}

impl Etcd {
    /// The client dials only when it is first used.
    pub fn new(access: &Access) -> Result<Self, Error> {
        let members = access
            .urls
            .iter()
            .map(|url| Ok((url.clone(), endpoint(url, access)?.connect_lazy())));
        if let Some((_, file)) = &access.user {
            read_password(file)?;
        }
        let session = if access.user.is_some() {
            Session::Unopened
        } else {
            Session::Anonymous
        };
        Ok(Self {
            members: members.collect::<Result<_, Error>>()?,
            current: 0.into(),
            user: access.user.clone(),
            session: session.into(),
        })
    }

    /// Makes one try. A call that fails may have been done all the same. Reading a revision that
    /// has been compacted fails with `NotFound`.
    pub async fn call<Q: Message + Clone + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        body: Q,
        timeout: Duration,
    ) -> Result<A, EtcdError> {
        let current = self.current.load(Relaxed);
        let (url, channel) = &self.members[current % self.members.len()];
        let sending = self.send_as_user(channel, path, body);
        let status = match tokio::time::timeout(timeout, sending).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => status,
            Err(_) => Status::deadline_exceeded("it does not answer"),
        };
        if status.message().contains("database space exceeded") {
            return Err(EtcdError::Full);
        }
        let cause = std::error::Error::source(&status).map_or(status.message().into(), root_cause);
        let message = format!("etcd at {url} failed: {cause}");
        if status
            .message()
            .contains("required revision has been compacted")
        {
            return Err(Error::new(Code::NotFound, message, "ask for a later revision").into());
        }
        if is_refusal_of_user(&status) {
            let hint = "check --etcd-user and its password, \
                and that its role may read and write the prefix";
            return Err(Error::new(Code::Forbidden, message, hint).into());
        }
        // Of several calls that fail on one member, only the first moves to the next.
        let _ = self
            .current
            .compare_exchange(current, current + 1, Relaxed, Relaxed);
        let hint = "check that etcd has a quorum, and the --etcd options";
        Err(Error::new(Code::Unavailable, message, hint).into())
    }

    /// If etcd refuses the session, this opens another and repeats the call. So neither a token's
    /// expiry nor turning authentication on or off fails a call. That is safe, as a call that etcd
    /// has refused has done nothing.
    async fn send_as_user<Q: Message + Clone + 'static, A: Message + Default + 'static>(
        &self,
        channel: &Channel,
        path: &'static str,
        body: Q,
    ) -> Result<A, Status> {
        let session = self.session.lock().expect("no holder panics").clone();
        let Some((user, password_file)) = &self.user else {
            return send(channel, path, body, &session).await;
        };
        if !matches!(session, Session::Unopened) {
            match send(channel, path, body.clone(), &session).await {
                Err(status) if is_refusal_of_user(&status) => {}
                answer => return answer,
            }
        }
        let session = authenticate(channel, user, password_file).await?;
        *self.session.lock().expect("no holder panics") = session.clone();
        send(channel, path, body, &session).await
    }

    /// Makes the requests as one, if all the conditions hold.
    pub async fn transact(
        &self,
        conditions: Vec<Compare>,
        requests: Vec<Request>,
        timeout: Duration,
    ) -> Result<TxnResponse, EtcdError> {
        let operation = |request| RequestOp {
            request: Some(request),
        };
        let transaction = TxnRequest {
            compare: conditions,
            success: requests.into_iter().map(operation).collect(),
        };
        self.call("/etcdserverpb.KV/Txn", transaction, timeout)
            .await
    }
}

/// The file is read each time, so that the password can be changed with no restart.
async fn authenticate(
    channel: &Channel,
    user: &str,
    password_file: &Path,
) -> Result<Session, Status> {
    let file = password_file.to_owned();
    let password = tokio::task::spawn_blocking(move || read_password(&file)).await;
    let password = password.map_err(|cause| Status::from_error(cause.into()))?;
    let password = password.map_err(|error| Status::unauthenticated(error.message))?;
    let body = AuthenticateRequest {
        user: user.into(),
        password,
    };
    let path = "/etcdserverpb.Auth/Authenticate";
    match send(channel, path, body, &Session::Anonymous).await {
        Ok(AuthenticateResponse { token }) => {
            Ok(token.parse().map_or(Session::Anonymous, Session::Token))
        }
        Err(status) if status.message().contains("authentication is not enabled") => {
            Ok(Session::Anonymous)
        }
        Err(status) => Err(status),
    }
}

async fn send<Q: Message + 'static, A: Message + Default + 'static>(
    channel: &Channel,
    path: &'static str,
    body: Q,
    session: &Session,
) -> Result<A, Status> {
    let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
    let mut request = tonic::Request::new(body);
    // With this, a member that has no quorum says so at once.
    request
        .metadata_mut()
        .insert("hasleader", AsciiMetadataValue::from_static("true"));
    if let Session::Token(token) = session {
        request.metadata_mut().insert("token", token.clone());
    }
    grpc.ready()
        .await
        .map_err(|cause| Status::from_error(cause.into()))?;
    let path = axum::http::uri::PathAndQuery::from_static(path);
    let response = grpc.unary(request, path, ProstCodec::default()).await?;
    Ok(response.into_inner())
}

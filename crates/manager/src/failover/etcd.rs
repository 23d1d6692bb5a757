//! A client of etcd. It keeps to one member, and moves to the next when that fails.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};
use tonic_prost::ProstCodec;
use weir_protocol::{Code, Error, text};

use super::messages::{Authenticated, Compare, Operation, Outcome, Password, Transaction, Verb};

const FULL: &str = "etcd is full";
const HOW_TO_MAKE_ROOM: &str = "have etcd's administrator run `etcdctl compact`, `etcdctl defrag --cluster` and \
    `etcdctl alarm disarm`; running tasks go on meanwhile, and the cluster then resumes by itself";
const MAX_FILE_BYTES: usize = 1 << 20;
/// A member that does not answer a ping within this has its connection made afresh.
const SILENCE: Duration = Duration::from_secs(5);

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

/// Whether etcd refused a call for who made it. Its codes do not say so alone, and its own client goes by the words too.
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

pub fn is_full(error: &Error) -> bool {
    error.message.starts_with(FULL)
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
        .connect_timeout(SILENCE)
        .http2_keep_alive_interval(SILENCE * 2)
        .keep_alive_timeout(SILENCE);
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
    /// It dials only when it is first used.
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

    /// One try. If it fails, it may have been done all the same. A revision that has been compacted is `NotFound`.
    pub async fn call<Q: Message + Clone + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: Q,
        patience: Duration,
    ) -> Result<A, Error> {
        let turn = self.current.load(Relaxed);
        let (url, channel) = &self.members[turn % self.members.len()];
        let status = match tokio::time::timeout(
            patience,
            self.send_as_user(channel, path, question),
        )
        .await
        {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => status,
            Err(_) => Status::deadline_exceeded("it does not answer"),
        };
        let cause = std::error::Error::source(&status).map_or(status.message().into(), root_cause);
        let message = format!("etcd at {url} failed: {cause}");
        Err(if status.message().contains("database space exceeded") {
            Error::new(
                Code::Unavailable,
                format!("{FULL}, and takes no writes"),
                HOW_TO_MAKE_ROOM,
            )
        } else if status
            .message()
            .contains("required revision has been compacted")
        {
            Error::new(Code::NotFound, message, "ask for a later revision")
        } else if is_refusal_of_user(&status) {
            let hint = "check --etcd-user and its password, and that its role may read and write the prefix";
            Error::new(Code::Forbidden, message, hint)
        } else {
            let _ = self
                .current
                .compare_exchange(turn, turn + 1, Relaxed, Relaxed);
            Error::new(
                Code::Unavailable,
                message,
                "check that etcd has a quorum, and the --etcd options",
            )
        })
    }

    /// If etcd refuses the session, this opens another and repeats the call. So neither a token's expiry nor turning
    /// authentication on or off fails a call. That is safe, as a call that etcd has refused has done nothing.
    async fn send_as_user<Q: Message + Clone + 'static, A: Message + Default + 'static>(
        &self,
        channel: &Channel,
        path: &'static str,
        question: Q,
    ) -> Result<A, Status> {
        let session = self.session.lock().expect("no holder panics").clone();
        let Some((user, password_file)) = &self.user else {
            return send(channel, path, question, &session).await;
        };
        if !matches!(session, Session::Unopened) {
            match send(channel, path, question.clone(), &session).await {
                Err(status) if is_refusal_of_user(&status) => {}
                answer => return answer,
            }
        }
        let session = authenticate(channel, user, password_file).await?;
        *self.session.lock().expect("no holder panics") = session.clone();
        send(channel, path, question, &session).await
    }

    pub async fn transact(
        &self,
        compare: Vec<Compare>,
        verbs: Vec<Verb>,
        patience: Duration,
    ) -> Result<Outcome, Error> {
        let success = verbs
            .into_iter()
            .map(|verb| Operation { verb: Some(verb) })
            .collect();
        self.call(
            "/etcdserverpb.KV/Txn",
            Transaction { compare, success },
            patience,
        )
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
    let question = Password {
        user: user.into(),
        password,
    };
    match send(
        channel,
        "/etcdserverpb.Auth/Authenticate",
        question,
        &Session::Anonymous,
    )
    .await
    {
        Ok(Authenticated { token }) => Ok(token.parse().map_or(Session::Anonymous, Session::Token)),
        Err(status) if status.message().contains("authentication is not enabled") => {
            Ok(Session::Anonymous)
        }
        Err(status) => Err(status),
    }
}

async fn send<Q: Message + 'static, A: Message + Default + 'static>(
    channel: &Channel,
    path: &'static str,
    question: Q,
    session: &Session,
) -> Result<A, Status> {
    let (mut grpc, mut request) = (
        Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX),
        Request::new(question),
    );
    // A member without a quorum then says so at once.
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
    Ok(grpc
        .unary(request, path, ProstCodec::default())
        .await?
        .into_inner())
}

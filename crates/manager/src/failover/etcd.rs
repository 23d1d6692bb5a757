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
use weir_api::{Code, Error, text};

use super::messages::{Authenticated, Compare, Operation, Outcome, Password, Transaction, Verb};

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
    password: Option<Password>,
    token: Mutex<Option<AsciiMetadataValue>>,
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

fn endpoint(url: &str, access: &Access) -> Result<Endpoint, Error> {
    let read = |path: &Path| text::read_file(path, MAX_FILE_BYTES);
    let refuse = |cause: &str| {
        Error::invalid(
            format!("cannot use etcd at `{url}`: {cause}"),
            "give URLs such as https://etcd1:2379, and certificates in PEM",
        )
    };
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|cause| refuse(&root_cause(&cause)))?;
    let endpoint =
        endpoint.connect_timeout(SILENCE).http2_keep_alive_interval(SILENCE * 2).keep_alive_timeout(SILENCE);
    match endpoint.uri().scheme_str() {
        Some("https") => {}
        Some("http") if access.authority.is_none() && access.identity.is_none() => return Ok(endpoint),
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
    endpoint.tls_config(tls).map_err(|cause| refuse(&root_cause(&cause)))
}

impl Etcd {
    /// It dials only when it is first used.
    pub fn new(access: &Access) -> Result<Self, Error> {
        let members = access.urls.iter().map(|url| Ok((url.clone(), endpoint(url, access)?.connect_lazy())));
        let password = access.user.as_ref().map(|(user, file)| {
            let password = text::read_file(file, MAX_FILE_BYTES)?.trim_end_matches(['\r', '\n']).into();
            Ok::<_, Error>(Password { user: user.clone(), password })
        });
        Ok(Self {
            members: members.collect::<Result<_, Error>>()?,
            current: 0.into(),
            password: password.transpose()?,
            token: None.into(),
        })
    }

    /// One try. If it fails, it may have been done all the same.
    pub async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: Q,
        patience: Duration,
    ) -> Result<A, Error> {
        let turn = self.current.load(Relaxed);
        let (url, channel) = &self.members[turn % self.members.len()];
        let ask = async { send(channel, path, question, self.token(channel).await?).await };
        let status = match tokio::time::timeout(patience, ask).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => status,
            Err(_) => Status::deadline_exceeded("it does not answer"),
        };
        let cause = std::error::Error::source(&status).map_or(status.message().into(), root_cause);
        let (code, hint) = match status.code() {
            tonic::Code::Unauthenticated | tonic::Code::InvalidArgument | tonic::Code::PermissionDenied => {
                *self.token.lock().expect("no holder panics") = None;
                (
                    Code::Forbidden,
                    "check --etcd-user and its password, and that its role may read and write the prefix",
                )
            }
            _ => {
                let _ = self.current.compare_exchange(turn, turn + 1, Relaxed, Relaxed);
                (Code::Unavailable, "check that etcd has a quorum and free space, and the --etcd options")
            }
        };
        Err(Error::new(code, format!("etcd at {url} failed: {cause}"), hint))
    }

    async fn token(&self, channel: &Channel) -> Result<Option<AsciiMetadataValue>, Status> {
        let known = self.token.lock().expect("no holder panics").clone();
        let Some(password) = self.password.clone().filter(|_| known.is_none()) else { return Ok(known) };
        let Authenticated { token } =
            send(channel, "/etcdserverpb.Auth/Authenticate", password, None).await?;
        *self.token.lock().expect("no holder panics") = token.parse().ok();
        Ok(token.parse().ok())
    }

    pub async fn transact(
        &self,
        compare: Vec<Compare>,
        verbs: Vec<Verb>,
        patience: Duration,
    ) -> Result<Outcome, Error> {
        let success = verbs.into_iter().map(|verb| Operation { verb: Some(verb) }).collect();
        self.call("/etcdserverpb.KV/Txn", Transaction { compare, success }, patience).await
    }
}

async fn send<Q: Message + 'static, A: Message + Default + 'static>(
    channel: &Channel,
    path: &'static str,
    question: Q,
    token: Option<AsciiMetadataValue>,
) -> Result<A, Status> {
    let (mut grpc, mut request) =
        (Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX), Request::new(question));
    // A member without a quorum then says so at once.
    request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
    token.map(|token| request.metadata_mut().insert("token", token));
    grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
    let path = axum::http::uri::PathAndQuery::from_static(path);
    Ok(grpc.unary(request, path, ProstCodec::default()).await?.into_inner())
}

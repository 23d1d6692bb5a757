//! A cluster across the network: where it is, how to know it, and the secret that lets a client in.
//! As one word, this is what users see as a token.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use nix::sys::socket::{setsockopt, sockopt};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::digest;
use crate::failure::{NO_LEADER, UNREACHABLE};
use weir_protocol::{Code, Error};

/// Asking for this name gets the certificate that the manager made for itself.
pub const BUILT_IN_NAME: &str = "weir-manager.invalid";
/// Begins every token, and names the version of its format.
const PREFIX: &str = "weir1.";
/// Shorter than a client waits before it reports a silent cluster, so that a relay can say why
/// first.
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
/// The pause between dials is random, so that clients which were refused together do not come back
/// together.
const REDIAL_PAUSE_MILLISECONDS: std::ops::Range<u64> = 150..450;
/// How long an address has to itself before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
/// A standby breaks off a handshake that asks for this protocol, so the first to finish is the
/// leader's.
const LEADER_PROTOCOL: &[u8] = b"weir-leader";
/// A field of a token that cannot be an address, and says that the cluster has failover.
const FAILOVER_MARK: &str = "+";
/// With failover the head start is shorter, as any of the addresses may be the leader's.
const FAILOVER_HEAD_START: Duration = Duration::from_millis(50);
/// With failover an address is dialled for this long, as its manager may be about to take over.
const LONGEST_TAKEOVER: Duration = Duration::from_secs(6);

#[expect(
    deprecated,
    reason = "the post-quantum provider is a much larger C build"
)]
pub fn tls_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    /// Each address is a host and a port.
    pub addresses: Vec<String>,
    pub name: String,
    /// The digest of the manager's certificate, or of one that vouches for it.
    pub pin: String,
    pub secret: String,
    /// That certificate in base 64, once it has been seen, for clients that cannot pin.
    #[serde(default)]
    pub certificate: String,
    /// The addresses are those of several managers, of which one leads.
    #[serde(default)]
    pub failover: bool,
    /// The term of the latest leader that a node has served.
    #[serde(default)]
    pub term: u64,
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.addresses.fmt(formatter)
    }
}

impl Remote {
    pub fn to_token(&self) -> String {
        let fields = [&self.secret, &self.pin, &self.name]
            .into_iter()
            .chain(&self.addresses)
            .map(String::as_str)
            .chain(self.failover.then_some(FAILOVER_MARK));
        // The last space shows that the token is whole.
        let text: String = fields.map(|field| format!("{field} ")).collect();
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(text))
    }

    /// Reads a token, which a terminal or a mail may have wrapped.
    pub fn from_token(token: &str) -> Result<Self, Error> {
        Self::decode_token(token).ok_or_else(|| {
            Error::invalid(
                "this is not a whole token",
                format!("copy all of it, from `{PREFIX}` on"),
            )
        })
    }

    fn decode_token(token: &str) -> Option<Self> {
        let token: String = token
            .trim_start_matches('\u{feff}')
            .split_whitespace()
            .collect();
        let bytes = BASE64_URL_SAFE_NO_PAD
            .decode(token.strip_prefix(PREFIX)?)
            .ok()?;
        let text = String::from_utf8(bytes).ok()?;
        let mut fields = text.strip_suffix(' ')?.split(' ').map(String::from);
        let secret = fields.next()?;
        let pin = fields.next()?;
        let name = fields.next()?;
        let (marks, addresses): (Vec<_>, _) = fields.partition(|field| field == FAILOVER_MARK);
        if addresses.is_empty() {
            return None;
        }
        Some(Self {
            secret,
            pin,
            name,
            addresses,
            failover: !marks.is_empty(),
            ..Self::default()
        })
    }

    /// Returns `None` if there is no such file.
    pub fn load(path: &Path) -> Result<Option<Self>, Error> {
        match std::fs::read(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            read => read
                .and_then(|json| Ok(serde_json::from_slice(&json)?))
                .map_err(|cause| Error::file("read", path, cause)),
        }
    }

    pub fn save(&self, path: &Path) -> Result<(), Error> {
        crate::write_private(path, &serde_json::to_vec(self).expect("it is plain text"))
    }

    /// Connects to the manager, and also returns the address that answered.
    pub(crate) async fn connect(&self) -> Result<(TlsStream<TcpStream>, String), Error> {
        let (index, stream, _) = self.race().await?;
        Ok((stream, self.addresses[index].clone()))
    }

    /// Finds the manager, puts the address that answered first, and notes the certificate.
    pub async fn meet(&mut self) -> Result<(), Error> {
        let (index, _, certificate) = self.race().await?;
        self.addresses[..=index].rotate_right(1);
        self.certificate = BASE64_STANDARD.encode(certificate);
        Ok(())
    }

    /// Dials every address, each a little after the one before. Returns the index of the first to
    /// answer, with its stream and its certificate.
    async fn race(&self) -> Result<(usize, TlsStream<TcpStream>, Vec<u8>), Error> {
        use futures_util::stream::{FuturesUnordered, StreamExt};
        let head_start = if self.failover {
            FAILOVER_HEAD_START
        } else {
            HEAD_START
        };
        let mut attempts: FuturesUnordered<_> = self
            .addresses
            .iter()
            .enumerate()
            .map(async |(index, address)| {
                if index > 0 {
                    tokio::time::sleep(head_start * index as u32).await;
                }
                (index, address, self.keep_dialling(address).await)
            })
            .collect();
        let mut causes = Vec::new();
        let mut impostor = None;
        let mut has_standby = false;
        while let Some((index, address, dialled)) = attempts.next().await {
            match dialled {
                Ok((stream, certificate)) => return Ok((index, stream, certificate)),
                Err(cause) => match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(fault)) => {
                        impostor = Some(format!("{address} ({fault})"))
                    }
                    Some(rustls::Error::AlertReceived(
                        rustls::AlertDescription::NoApplicationProtocol,
                    )) => {
                        has_standby = true;
                        causes.push(format!("{address} is standing by"));
                    }
                    _ => causes.push(format!("{address}: {cause}")),
                },
            }
        }
        Err(match impostor {
            _ if has_standby => no_leader(&causes.join("; ")),
            Some(who) => Error::new(
                Code::WrongCertificate,
                format!("the certificate at {who} is not the one that the token names"),
                "if the manager was replaced, get a new token from it",
            ),
            None => Error::new(
                Code::Unavailable,
                format!("{UNREACHABLE} at {}", causes.join(", or at ")),
                "check that it runs, and that its port is open",
            ),
        })
    }

    /// Dials one address again and again. With failover that goes on for as long as a takeover may
    /// last. Otherwise it goes on only while the manager hangs up on the handshake, as it does when
    /// too many connections come from one address at once.
    async fn keep_dialling(
        &self,
        address: &str,
    ) -> std::io::Result<(TlsStream<TcpStream>, Vec<u8>)> {
        let limit = if self.failover {
            LONGEST_TAKEOVER
        } else {
            DIAL_TIMEOUT
        };
        let deadline = Instant::now() + limit;
        let mut refusal = None;
        loop {
            match timeout_at(deadline, self.dial(address)).await {
                Ok(Err(cause))
                    if (self.failover || is_hang_up(&cause)) && Instant::now() < deadline =>
                {
                    refusal = Some(cause)
                }
                Ok(dialled) => return dialled.map_err(|cause| refusal.unwrap_or(cause)),
                Err(_) => {
                    let silence = std::io::Error::new(
                        ErrorKind::TimedOut,
                        "it does not answer, and may be stopped",
                    );
                    return Err(refusal.unwrap_or(silence));
                }
            }
            let pause = fastrand::u64(REDIAL_PAUSE_MILLISECONDS);
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }

    pub(crate) async fn dial(
        &self,
        address: &str,
    ) -> std::io::Result<(TlsStream<TcpStream>, Vec<u8>)> {
        let verifier = Arc::new(Pinned {
            pin: self.pin.clone(),
            provider: tls_provider(),
            seen: OnceLock::new(),
        });
        let config = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions();
        let mut config = config
            .map_err(std::io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_no_client_auth();
        if self.failover {
            config.alpn_protocols.push(LEADER_PROTOCOL.into());
        }
        let name = ServerName::try_from(self.name.clone()).map_err(std::io::Error::other)?;
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        keep_alive(&stream)?;
        let stream = TlsConnector::from(Arc::new(config))
            .connect(name, stream)
            .await?;
        Ok((stream, verifier.seen.get().cloned().unwrap_or_default()))
    }
}

/// A machine that loses power closes nothing, so a request would wait on it for ever. Once it is
/// back, it answers the next probe with a reset. That is soon enough for a `weir run` to attach
/// again within its lease, and a partition breaks nothing for about twenty minutes.
fn keep_alive(stream: &TcpStream) -> nix::Result<()> {
    const PROBE_EVERY_SECONDS: u32 = 10;
    const MOST_PROBES: u32 = 120;
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &PROBE_EVERY_SECONDS)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &PROBE_EVERY_SECONDS)?;
    setsockopt(stream, sockopt::TcpKeepCount, &MOST_PROBES)
}

fn is_hang_up(cause: &std::io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

fn no_leader(detail: &str) -> Error {
    let hint = "check that etcd has a quorum, and that the managers reach it; running tasks go on meanwhile";
    Error::new(Code::Unavailable, format!("{NO_LEADER} ({detail})"), hint)
}

/// Trusts one certificate: as the server's own, or else as the only authority.
#[derive(Debug)]
struct Pinned {
    pin: String,
    provider: Arc<CryptoProvider>,
    seen: OnceLock<Vec<u8>>,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        others: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let pinned = [own]
            .into_iter()
            .chain(others)
            .find(|certificate| digest(certificate) == self.pin);
        let pinned = pinned.ok_or(CertificateError::UnknownIssuer)?;
        self.seen.get_or_init(|| pinned.to_vec());
        if pinned == own {
            return Ok(ServerCertVerified::assertion());
        }
        let mut roots = RootCertStore::empty();
        roots.add(pinned.clone().into_owned())?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone())
                .build();
        verifier
            .map_err(|_| CertificateError::UnknownIssuer)?
            .verify_server_cert(own, others, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}

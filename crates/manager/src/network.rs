//! The manager's side of TLS: its certificates, and what a token must say for a client to find and
//! know it.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use rustls::ServerConfig;
use rustls::client::verify_server_name;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;
use weir_client::{BUILT_IN_NAME, Remote, digest, tls_provider};
use weir_protocol::Error;
use weir_store::Store;

/// How the manager is reached over the network.
#[derive(Clone, Debug)]
pub struct Reach {
    pub bound: SocketAddr,
    /// The manager's names and addresses, as others know them.
    pub hosts: Vec<String>,
    /// An administrator's own certificate chain, and its key.
    pub own: Option<(PathBuf, PathBuf)>,
}

impl Reach {
    pub fn addresses(&self) -> Vec<String> {
        let port = self.bound.port();
        let address = |host: &String| {
            host.parse().map_or(format!("{host}:{port}"), |ip: IpAddr| {
                SocketAddr::new(ip, port).to_string()
            })
        };
        self.hosts.iter().map(address).collect()
    }
}

#[derive(Debug)]
pub struct Network {
    pub reach: Reach,
    built_in: Arc<CertifiedKey>,
    own: RwLock<Option<Arc<CertifiedKey>>>,
}

/// A certificate that signs itself, followed by its key, in PEM.
pub fn new_identity(names: Vec<String>) -> Result<String, Error> {
    let make = || {
        // With the library's own choice, P-384, a handshake takes several times as long.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new(names)?.self_signed(&key)?;
        Ok(certificate.pem() + &key.serialize_pem())
    };
    make().map_err(|cause: rcgen::Error| Error::system("make a certificate", cause))
}

fn certified_key(
    chain: &[u8],
    key: &[u8],
) -> Result<Arc<CertifiedKey>, Box<dyn std::error::Error>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|cause| format!("no private key in PEM ({cause})"))?;
    Ok(CertifiedKey::from_der(chain, key, &tls_provider())?.into())
}

fn is_for_host(certificate: &CertificateDer, host: &str) -> bool {
    match (
        ParsedCertificate::try_from(certificate),
        ServerName::try_from(host),
    ) {
        (Ok(certificate), Ok(name)) => verify_server_name(&certificate, &name).is_ok(),
        _ => false,
    }
}

fn tls_config(certificates: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    let config =
        ServerConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions();
    config
        .expect("the provider has them")
        .with_no_client_auth()
        .with_cert_resolver(certificates)
}

/// The configuration of a server that always shows the same certificate, which has its key after it
/// in `pem`.
pub fn server_config(pem: &[u8]) -> Result<ServerConfig, Error> {
    let certified =
        certified_key(pem, pem).map_err(|cause| Error::system("read the certificate", cause))?;
    Ok(tls_config(Arc::new(rustls::sign::SingleCertAndKey::from(
        certified,
    ))))
}

impl Network {
    pub fn new(reach: Reach, store: &Store, home: &Path) -> Result<Self, Error> {
        let pem = store.identity(|| {
            let mut names = vec![BUILT_IN_NAME.into()];
            names.extend(reach.hosts.iter().cloned());
            new_identity(names)
        })?;
        let built_in = certified_key(pem.as_bytes(), pem.as_bytes())
            .map_err(|cause| Error::system("read the certificate", cause))?;
        let public = pem
            .split_inclusive("-----END CERTIFICATE-----\n")
            .next()
            .unwrap_or_default();
        weir_client::write_private(&home.join("weir.crt"), public.as_bytes())?;
        let network = Self {
            reach,
            built_in,
            own: RwLock::new(None),
        };
        network.reload()?;
        Ok(network)
    }

    /// Reads the administrator's certificate again, as after a renewal.
    pub fn reload(&self) -> Result<(), Error> {
        let Some((chain, key)) = &self.reach.own else {
            return Ok(());
        };
        let read = |path| std::fs::read(path).map_err(|cause| Error::file("read", path, cause));
        let own = certified_key(&read(chain)?, &read(key)?).map_err(|cause| {
            let message = format!(
                "cannot use {} with {}: {cause}",
                chain.display(),
                key.display()
            );
            Error::invalid(
                message,
                "give a certificate chain and its unencrypted key, both in PEM",
            )
        })?;
        let host = &self.reach.hosts[0];
        if own.cert.len() > 1 && !is_for_host(&own.cert[0], host) {
            let message = format!("{} is not a certificate for {host}", chain.display());
            return Err(Error::invalid(
                message,
                "give one of its names with --advertise",
            ));
        }
        *self.own.write().expect("no holder panics") = Some(own);
        Ok(())
    }

    fn own(&self) -> Option<Arc<CertifiedKey>> {
        self.own.read().expect("no holder panics").clone()
    }

    pub fn acceptor(self: Arc<Self>) -> TlsAcceptor {
        self.acceptor_for(Vec::new())
    }

    /// A standby names its protocol, and so turns away the clients that ask for the leader's.
    pub fn standby_acceptor(self: Arc<Self>) -> TlsAcceptor {
        self.acceptor_for(vec![b"http/1.1".into()])
    }

    fn acceptor_for(self: Arc<Self>, protocols: Vec<Vec<u8>>) -> TlsAcceptor {
        let mut config = tls_config(self);
        config.alpn_protocols = protocols;
        // No client resumes a session, so tickets would be wasted.
        config.send_tls13_tickets = 0;
        Arc::new(config).into()
    }

    /// How another manager knows this one, whatever certificate of their own they have.
    pub fn built_in_pin(&self) -> String {
        digest(&self.built_in.cert[0])
    }

    /// The fingerprint of the certificate that browsers are shown, unless that is an
    /// administrator's.
    pub fn fingerprint(&self) -> Option<String> {
        self.own().is_none().then(|| self.built_in_pin())
    }

    /// What a token tells its client. The last certificate of the chain is pinned, so that the
    /// first can be renewed by the same authority.
    pub fn remote(&self, secret: String) -> Remote {
        let (name, certified) = match self.own() {
            Some(own) => (self.reach.hosts[0].as_str(), own),
            None => (BUILT_IN_NAME, self.built_in.clone()),
        };
        let pin = digest(certified.cert.last().expect("a chain is not empty"));
        Remote {
            addresses: self.reach.addresses(),
            name: name.into(),
            pin,
            secret,
            ..Remote::default()
        }
    }
}

impl ResolvesServerCert for Network {
    /// Nodes that joined before an administrator brought a certificate go on asking for the old
    /// one.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        match self.own() {
            Some(own) if hello.server_name() != Some(BUILT_IN_NAME) => Some(own),
            _ => Some(self.built_in.clone()),
        }
    }
}

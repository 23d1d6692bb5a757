//! Takes connections from this machine and from the network, and bounds what each caller may have of the manager.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use axum::{Extension, Router};
use hyper::service::{Service, service_fn};
use hyper_util::service::TowerToHyperService;
use nix::unistd::Uid;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use weir_api::Stream;
use weir_api::limits::*;
use weir_api::serving::{PAUSE_AFTER_FAILED_ACCEPT, Share, Tally, accept_users, serve_connection};

use super::dashboard;
use crate::Manager;

/// What each user has in use.
pub struct Allowances {
    pub connections: Arc<Tally<String>>,
    pub streams: Arc<Tally<String>>,
    pub body_bytes: Arc<Tally<String>>,
}

impl Default for Allowances {
    fn default() -> Self {
        Self {
            connections: Tally::new(MAX_CONNECTIONS_OF_A_USER, usize::MAX),
            streams: Tally::new(MAX_STREAMS, usize::MAX),
            body_bytes: Tally::new(MAX_BODIES_OF_A_USER_BYTES, MAX_BODIES_BYTES),
        }
    }
}

/// The other end of a connection.
pub enum Peer {
    /// As the kernel knows them.
    Machine(Uid),
    Network(IpAddr, Mutex<Standing>),
}

#[expect(dead_code, reason = "shares are held, not read")]
pub enum Standing {
    Stranger(Share<IpAddr>),
    Known(Option<Share<String>>),
}

impl Peer {
    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Machine(_) => None,
            Self::Network(address, _) => Some(*address),
        }
    }
}

async fn serve(stream: impl Stream + 'static, router: Router, peer: Peer) {
    let (router, peer) = (TowerToHyperService::new(router), Arc::new(peer));
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer.clone());
        dashboard::drop_scope(request.uri_mut());
        router.call(request)
    });
    serve_connection(stream, service).await;
}

pub async fn serve_machine(manager: Arc<Manager>, listener: UnixListener) {
    let router = super::router(manager);
    accept_users(listener, move |stream, uid| serve(stream, router.clone(), Peer::Machine(uid.into()))).await;
}

pub async fn serve_network(manager: Arc<Manager>, listener: TcpListener) {
    let acceptor = manager.network.clone().expect("the manager was started with an address").acceptor();
    let router = super::router(manager.clone()).merge(dashboard::routes(manager.clone()).with_state(manager));
    accept_strangers(listener, router, move |stream| acceptor.accept(stream)).await;
}

/// The dashboard alone, with no TLS, for a browser on this machine.
pub async fn serve_loopback(manager: Arc<Manager>, listener: TcpListener) {
    let router =
        dashboard::routes(manager.clone()).merge(super::monitoring::open_routes()).with_state(manager);
    accept_strangers(listener, router.layer(Extension(dashboard::Unencrypted)), |stream| {
        std::future::ready(Ok(stream))
    })
    .await;
}

async fn accept_strangers<S: Stream + 'static, F: Future<Output = std::io::Result<S>> + Send + 'static>(
    listener: TcpListener,
    router: Router,
    shake_hands: impl Fn(TcpStream) -> F,
) {
    let strangers = Tally::new(MAX_STRANGERS_FROM_AN_ADDRESS, MAX_STRANGERS);
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        let address = from.ip().to_canonical();
        let Some(share) = strangers.take(address, 1).filter(|_| stream.set_nodelay(true).is_ok()) else {
            continue;
        };
        let (handshake, router) = (tokio::time::timeout(SLOWEST_HEAD, shake_hands(stream)), router.clone());
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = handshake.await {
                serve(stream, router, Peer::Network(address, Standing::Stranger(share).into())).await;
            }
        });
    }
}

//! Takes connections from this machine and from the network, and bounds what each caller may have of the manager.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use axum::http::header::{CONNECTION, HeaderValue};
use axum::middleware::map_response;
use axum::response::Response;
use axum::{Extension, Router};
use futures_util::TryFutureExt;
use hyper::service::{Service, service_fn};
use hyper_util::service::TowerToHyperService;
use nix::unistd::Uid;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::watch;
use weir_api::limits::*;
use weir_api::serving::{Share, Tally, accept_users, serve_connection};
use weir_api::{Code, Error, MANAGERS_HEADER, Stream};

use super::dashboard;
use crate::Manager;
use crate::network::Network;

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
    let acceptor = manager.network.clone().expect("the manager was started with an address").acceptor(false);
    let managers = manager.managers.clone();
    let router = super::router(manager.clone()).merge(dashboard::routes(manager.clone()).with_state(manager));
    accept_strangers(listener, naming_managers(router, managers), move |stream| acceptor.accept(stream))
        .await;
}

fn naming_managers(router: Router, managers: watch::Receiver<Vec<Vec<String>>>) -> Router {
    router.layer(map_response(move |mut response: Response| {
        let list = managers.borrow().concat().join(",");
        if let Some(list) = list.parse::<HeaderValue>().ok().filter(|list| !list.is_empty()) {
            response.headers_mut().insert(MANAGERS_HEADER, list);
        }
        std::future::ready(response)
    }))
}

/// Says that it lives, and who leads. It calls `on_knock` for each caller that it turns away.
pub async fn serve_standby(
    network: Arc<Network>,
    listener: TcpListener,
    managers: watch::Receiver<Vec<Vec<String>>>,
    on_knock: impl Fn() + Clone + Send + 'static,
) {
    let refusal = Error::new(
        Code::Unavailable,
        "this manager is a standby",
        format!("ask the leader, which is first in `{MANAGERS_HEADER}`"),
    );
    let refuse = async move || ([(CONNECTION, "close")], super::Failure(refusal));
    let (router, acceptor) = (super::monitoring::liveness().fallback(refuse), network.acceptor(true));
    let is_knock = |cause: &std::io::Error| {
        cause.get_ref().and_then(|inner| inner.downcast_ref()) == Some(&rustls::Error::NoApplicationProtocol)
    };
    accept_strangers(listener, naming_managers(router, managers), move |stream| {
        let on_knock = on_knock.clone();
        acceptor.accept(stream).inspect_err(move |cause| _ = is_knock(cause).then(on_knock))
    })
    .await;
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
    let serve = move |stream, address, share| {
        serve(stream, router.clone(), Peer::Network(address, Standing::Stranger(share).into()))
    };
    weir_api::serving::accept_strangers(listener, shake_hands, serve).await;
}

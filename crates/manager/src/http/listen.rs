//! Takes connections from this machine and from the network, and bounds what each caller may have of the manager.

use std::convert::Infallible;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use axum::http::header::{CONNECTION, HeaderValue};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use futures_util::TryFutureExt;
use hyper::service::{Service, service_fn};
use hyper_util::service::TowerToHyperService;
use nix::unistd::Uid;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::watch;
use weir_client::serving::{
    self, Admission, RequestKind, Share, Tally, accept_users, serve_connection,
};
use weir_client::{MANAGERS_HEADER, REVISION, REVISION_HEADER, Stream};
use weir_protocol::limits::*;
use weir_protocol::{Code, Error, JobId};

use super::dashboard;
use crate::Manager;
use crate::groups::Account;
use crate::network::Network;
use crate::panics::contain_async;

/// What each user has in use.
pub struct Allowances {
    pub body_bytes: Arc<Tally<String>>,
    /// The requests that wait for each opened job's events.
    pub event_streams: Arc<Tally<JobId>>,
}

impl Default for Allowances {
    fn default() -> Self {
        Self {
            body_bytes: Tally::new(MAX_BODIES_OF_A_USER_BYTES, MAX_BODIES_BYTES),
            event_streams: Tally::new(MAX_EVENT_STREAMS, usize::MAX),
        }
    }
}

/// The other end of a connection.
pub struct Peer {
    pub origin: Origin,
    standing: Mutex<Standing>,
}

#[derive(Clone, Copy)]
pub enum Origin {
    /// A user of this machine, as the kernel knows them.
    Machine(Uid),
    Network(IpAddr),
}

/// What a connection counts against.
enum Standing {
    /// Its address, as it has made no valid request yet.
    Stranger {
        _share: Share<IpAddr>,
        socket: RawFd,
    },
    User(Admission),
    /// Nothing, as a node must always get in.
    Node,
}

impl Peer {
    pub fn address(&self) -> Option<IpAddr> {
        match self.origin {
            Origin::Machine(_) => None,
            Origin::Network(address) => Some(address),
        }
    }

    pub fn admit_node(&self) {
        let mut standing = self.standing.lock().expect("no holder panics");
        if matches!(*standing, Standing::Stranger { .. }) {
            *standing = Standing::Node;
        }
    }

    /// Counts the connection and its request against a user who has been identified.
    pub fn admit_user(&self, account: &Account, kind: RequestKind) -> Result<(), Error> {
        let mut standing = self.standing.lock().expect("no holder panics");
        if let Standing::Stranger { socket, .. } = *standing {
            let admission = Admission::new(
                account.name.clone(),
                account.is_admin,
                socket,
                serving::Service::Direct,
            )?;
            *standing = Standing::User(admission);
        }
        match &mut *standing {
            Standing::User(admission) => admission.begin_request(kind),
            Standing::Stranger { .. } | Standing::Node => Ok(()),
        }
    }
}

async fn serve(stream: impl Stream + 'static, router: Router, origin: Origin, standing: Standing) {
    let router = TowerToHyperService::new(router);
    let peer = Arc::new(Peer {
        origin,
        standing: standing.into(),
    });
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer.clone());
        dashboard::drop_scope(request.uri_mut());
        let response = contain_async(router.call(request));
        async {
            Ok::<_, Infallible>(add_common_headers(match response.await {
                Ok(Ok(response)) => response,
                Err(panic) => super::Failure(panic).into_response(),
            }))
        }
    });
    // A body that is streamed is made here, after its handler has returned. If that panics, all that
    // can be done is to close the connection.
    let _ = contain_async(serve_connection(stream, service)).await;
}

fn add_common_headers(mut response: Response) -> Response {
    response
        .headers_mut()
        .insert(REVISION_HEADER, REVISION.into());
    // A connection that is refused as busy must not go on counting against its user.
    let is_busy = response
        .extensions()
        .get::<Error>()
        .is_some_and(|error| error.code == Code::Busy);
    if is_busy {
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub async fn serve_machine(manager: Arc<Manager>, listener: UnixListener) {
    let router = super::router(manager);
    accept_users(
        listener,
        serving::Service::Direct,
        move |stream, uid, admission| {
            serve(
                stream,
                router.clone(),
                Origin::Machine(uid),
                Standing::User(admission),
            )
        },
    )
    .await;
}

pub async fn serve_network(manager: Arc<Manager>, listener: TcpListener) {
    let acceptor = manager
        .network
        .clone()
        .expect("the manager was started with an address")
        .acceptor(false);
    let managers = manager.managers.clone();
    let router = super::router(manager.clone())
        .merge(dashboard::routes(manager.clone()).with_state(manager));
    accept_strangers(listener, naming_managers(router, managers), move |stream| {
        acceptor.accept(stream)
    })
    .await;
}

fn naming_managers(router: Router, managers: watch::Receiver<Vec<Vec<String>>>) -> Router {
    router.layer(map_response(move |mut response: Response| {
        let list = managers.borrow().concat().join(",");
        if let Some(list) = list
            .parse::<HeaderValue>()
            .ok()
            .filter(|list| !list.is_empty())
        {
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
    let (router, acceptor) = (
        super::monitoring::liveness().fallback(refuse),
        network.acceptor(true),
    );
    let is_knock = |cause: &std::io::Error| {
        cause.get_ref().and_then(|inner| inner.downcast_ref())
            == Some(&rustls::Error::NoApplicationProtocol)
    };
    accept_strangers(listener, naming_managers(router, managers), move |stream| {
        let on_knock = on_knock.clone();
        acceptor
            .accept(stream)
            .inspect_err(move |cause| _ = is_knock(cause).then(on_knock))
    })
    .await;
}

/// For a manager that knows why nobody can lead. It takes the connections that are meant for the leader, so that every
/// client, however old, is told the cause.
pub async fn serve_outage(network: Arc<Network>, listener: TcpListener, cause: Error) {
    let refuse = async move || ([(CONNECTION, "close")], super::Failure(cause));
    let router = super::monitoring::liveness().fallback(refuse);
    let acceptor = network.acceptor(false);
    accept_strangers(listener, router, move |stream| acceptor.accept(stream)).await;
}

/// The dashboard alone, with no TLS, for a browser on this machine.
pub async fn serve_loopback(manager: Arc<Manager>, listener: TcpListener) {
    let router = dashboard::routes(manager.clone())
        .merge(super::monitoring::open_routes())
        .with_state(manager);
    accept_strangers(
        listener,
        router.layer(Extension(dashboard::Unencrypted)),
        |stream| std::future::ready(Ok(stream)),
    )
    .await;
}

async fn accept_strangers<
    S: Stream + 'static,
    F: Future<Output = std::io::Result<S>> + Send + 'static,
>(
    listener: TcpListener,
    router: Router,
    shake_hands: impl Fn(TcpStream) -> F,
) {
    let shake_hands = move |stream: TcpStream| {
        let socket = stream.as_raw_fd();
        shake_hands(stream).map_ok(move |stream| (stream, socket))
    };
    let serve = move |(stream, socket), address, share| {
        serve(
            stream,
            router.clone(),
            Origin::Network(address),
            Standing::Stranger {
                _share: share,
                socket,
            },
        )
    };
    serving::accept_strangers(listener, shake_hands, serve).await;
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn a_handler_that_panics_fails_its_request_and_the_next_is_served() {
        async fn panics() {
            panic!("a planted fault")
        }
        let router = Router::new()
            .route("/panics", get(panics))
            .route("/works", get(async || "fine"));
        let (mut client, server) = UnixStream::pair().unwrap();
        tokio::spawn(serve(
            server,
            router,
            Origin::Machine(Uid::effective()),
            Standing::Node,
        ));

        let requests =
            "GET /panics HTTP/1.1\r\n\r\nGET /works HTTP/1.1\r\nconnection: close\r\n\r\n";
        client.write_all(requests.as_bytes()).await.unwrap();
        let mut answers = String::new();
        client.read_to_string(&mut answers).await.unwrap();

        assert!(answers.starts_with("HTTP/1.1 500"), "{answers}");
        assert!(answers.contains("a fault in Weir"), "{answers}");
        assert!(answers.ends_with("fine"), "{answers}");
    }
}

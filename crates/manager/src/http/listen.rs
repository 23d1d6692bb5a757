//! Takes connections from this machine and from the network.

use std::convert::Infallible;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use axum::http::header::{CONNECTION, HeaderValue};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use futures_util::TryFutureExt;
use hyper::service::{Service, service_fn};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::watch;
use weir_client::serving::{self, accept_users, serve_connection};
use weir_client::{MANAGERS_HEADER, REVISION, REVISION_HEADER, Stream};
use weir_protocol::{Code, Error};

use super::connection::{Connection, CountsAgainst, Origin};
use super::error::ApiError;
use super::{monitoring, ui};
use crate::Manager;
use crate::network::Network;
use crate::panics::contain_async;

async fn serve(stream: impl Stream + 'static, router: Router, connection: Connection) {
    let router = TowerToHyperService::new(router);
    let connection = Arc::new(connection);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(connection.clone());
        ui::drop_scope(request.uri_mut());
        let handling = contain_async(router.call(request));
        async {
            let response = match handling.await {
                Ok(Ok(response)) => response,
                Err(panic) => ApiError(panic).into_response(),
            };
            Ok::<_, Infallible>(add_common_headers(response))
        }
    });
    // A body that is streamed is made here, after its handler has returned. If that panics, all
    // that can be done is to close the connection.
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
    let serve_user = move |stream, uid, admission| {
        let connection = Connection::new(Origin::Machine(uid), CountsAgainst::User(admission));
        serve(stream, router.clone(), connection)
    };
    accept_users(listener, serving::Service::Direct, serve_user).await;
}

pub async fn serve_network(manager: Arc<Manager>, listener: TcpListener) {
    let network = manager.network.clone();
    let acceptor = network
        .expect("the manager was started with an address")
        .acceptor();
    let dashboard = ui::routes(manager.clone()).with_state(manager.clone());
    let router = super::router(manager.clone()).merge(dashboard);
    let router = with_managers_header(router, manager.managers.clone());
    accept_strangers(listener, router, move |stream| acceptor.accept(stream)).await;
}

/// With failover, each response lists the managers, so that clients know where else to try.
fn with_managers_header(router: Router, managers: watch::Receiver<Vec<Vec<String>>>) -> Router {
    router.layer(map_response(move |mut response: Response| {
        let list = managers.borrow().concat().join(",");
        if !list.is_empty()
            && let Ok(list) = list.parse::<HeaderValue>()
        {
            response.headers_mut().insert(MANAGERS_HEADER, list);
        }
        std::future::ready(response)
    }))
}

/// Answers `/healthz`, and refuses all else.
fn refusing_router(refusal: Error) -> Router {
    let refuse = async move || ([(CONNECTION, "close")], ApiError(refusal));
    monitoring::liveness().fallback(refuse)
}

/// A standby's server only says that it lives, and who leads. It calls `on_turned_away` for each
/// caller that wanted the leader.
pub async fn serve_standby(
    network: Arc<Network>,
    listener: TcpListener,
    managers: watch::Receiver<Vec<Vec<String>>>,
    on_turned_away: impl Fn() + Clone + Send + 'static,
) {
    let hint = format!("ask the leader, which is first in `{MANAGERS_HEADER}`");
    let refusal = Error::new(Code::Unavailable, "this manager is a standby", hint);
    let router = with_managers_header(refusing_router(refusal), managers);
    let acceptor = network.standby_acceptor();
    let handshake = move |stream| {
        let on_turned_away = on_turned_away.clone();
        acceptor.accept(stream).inspect_err(move |cause| {
            if wanted_the_leader(cause) {
                on_turned_away();
            }
        })
    };
    accept_strangers(listener, router, handshake).await;
}

/// Whether a handshake failed because the caller asked for the protocol that only a leader takes.
fn wanted_the_leader(cause: &std::io::Error) -> bool {
    let tls_error = cause.get_ref().and_then(|inner| inner.downcast_ref());
    tls_error == Some(&rustls::Error::NoApplicationProtocol)
}

/// The server of a manager that knows why nobody can lead. It takes the connections that are meant
/// for the leader, so that every client, however old, is told the cause.
pub async fn serve_outage(network: Arc<Network>, listener: TcpListener, cause: Error) {
    let router = refusing_router(cause);
    let acceptor = network.acceptor();
    accept_strangers(listener, router, move |stream| acceptor.accept(stream)).await;
}

/// Serves the dashboard alone, with no TLS, for a browser on this machine.
pub async fn serve_loopback(manager: Arc<Manager>, listener: TcpListener) {
    let router = ui::routes(manager.clone())
        .merge(monitoring::open_routes())
        .with_state(manager)
        .layer(Extension(ui::login::Unencrypted));
    accept_strangers(listener, router, |stream| std::future::ready(Ok(stream))).await;
}

async fn accept_strangers<S, F>(
    listener: TcpListener,
    router: Router,
    handshake: impl Fn(TcpStream) -> F,
) where
    S: Stream + 'static,
    F: Future<Output = std::io::Result<S>> + Send + 'static,
{
    let handshake = move |stream: TcpStream| {
        let socket = stream.as_raw_fd();
        handshake(stream).map_ok(move |stream| (stream, socket))
    };
    let serve_stranger = move |(stream, socket), address, share| {
        let counts_against = CountsAgainst::Address {
            _share: share,
            socket,
        };
        let connection = Connection::new(Origin::Network(address), counts_against);
        serve(stream, router.clone(), connection)
    };
    serving::accept_strangers(listener, handshake, serve_stranger).await;
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use nix::unistd::Uid;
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
        let connection = Connection::new(Origin::Machine(Uid::effective()), CountsAgainst::Nothing);
        tokio::spawn(serve(server, router, connection));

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

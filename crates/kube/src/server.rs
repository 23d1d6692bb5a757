//! Serves HTTP to callers that have no credentials.

use axum::Router;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use weir_client::Stream;
use weir_client::serving::{accept_strangers, serve_connection};

/// `open` makes the handshake on each connection, if there is one to make.
pub async fn serve<S: Stream + 'static, F: Future<Output = std::io::Result<S>> + Send + 'static>(
    listener: TcpListener,
    router: Router,
    open: impl Fn(TcpStream) -> F,
) {
    accept_strangers(listener, open, move |stream, _, share| {
        let served = serve_connection(stream, TowerToHyperService::new(router.clone()));
        async move {
            let _ = served.await;
            // The connection counts against its address until now.
            drop(share);
        }
    })
    .await;
}

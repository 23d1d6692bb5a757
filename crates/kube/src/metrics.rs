//! The port for Prometheus, which every replica serves.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;
use weir_manager::{METRICS_TYPE, Manager};

use crate::server::serve;

/// The manager, once this replica leads.
pub type Metrics = Arc<OnceLock<Arc<Manager>>>;

/// Serves with no credentials and no TLS. A replica that does not lead has no metrics to give.
pub async fn serve_metrics(listener: TcpListener, manager: Metrics) {
    let metrics = async move || {
        let text = match manager.get() {
            Some(manager) => manager.metrics().await.ok(),
            None => None,
        };
        let text = text.unwrap_or("# EOF\n".into());
        ([(CONTENT_TYPE, METRICS_TYPE)], text)
    };
    let router = Router::new().route("/metrics", get(metrics));
    serve(listener, router, |stream| std::future::ready(Ok(stream))).await;
}

//! What every daemon's process has: a runtime, signals, and a high limit on open files.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use weir_manager::Manager;
use weir_protocol::Error;

/// Time for the last answers to reach their clients, once the manager has stopped.
pub const DRAIN_DELAY: Duration = Duration::from_millis(50);
/// A daemon may share its machine with tasks, so it does not start a thread for every core.
const MAX_WORKER_THREADS: usize = 8;

pub fn new_runtime() -> Result<tokio::runtime::Runtime, Error> {
    // One core is the engine's.
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
    let workers = (cores - 1).clamp(1, MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build();
    runtime.map_err(|cause| Error::system("start", cause))
}

/// Returns SIGHUP, SIGINT and SIGTERM, in that order.
pub fn catch_signals() -> Result<[Signal; 3], Error> {
    let catch = |kind| signal(kind).map_err(|cause| Error::system("catch signals", cause));
    Ok([
        catch(SignalKind::hangup())?,
        catch(SignalKind::interrupt())?,
        catch(SignalKind::terminate())?,
    ])
}

/// Reads the configuration again, as SIGHUP asks.
pub async fn reload(manager: Option<&Arc<Manager>>) {
    let Some(manager) = manager else { return };
    match manager.reload("(SIGHUP)".into()).await {
        Ok(()) => tracing::info!("reloaded the configuration"),
        Err(error) => tracing::error!(%error, "the configuration was not reloaded"),
    }
}

pub fn raise_open_files() -> Result<(), Error> {
    weir_agent::raise_open_files()
        .map_err(|cause| Error::system("raise the limit on open files", cause))?;
    Ok(())
}

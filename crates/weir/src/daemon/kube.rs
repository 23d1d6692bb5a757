//! The controller of Kubernetes mode: a webhook on every replica, and a manager on the one that
//! leads.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use weir_client::{Home, digest};
use weir_kube::{Election, Metrics};
use weir_manager::{Manager, Settings};
use weir_protocol::Error;

use super::options::Role;
use super::runtime::{catch_signals, new_runtime, raise_open_files, reload};
use super::{files, lock, log};

#[derive(clap::Args)]
pub struct Options {
    /// Groups and policy, in which a namespace is a user [default: weir.toml in the home, if it is
    /// there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the API server reaches the webhook
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "0.0.0.0:8443")]
    webhook: SocketAddr,
    /// Also serve /metrics here, to anyone
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<SocketAddr>,
    /// Where its Lease and its Secret are
    #[arg(long, default_value = "weir-system")]
    namespace: String,
}

pub fn serve(home: &Home, options: &Options) -> Result<(), Error> {
    log::start()?;
    raise_open_files()?;
    files::prepare(home)?;
    let _lock = lock::acquire(Role::Manager, home)?;
    let runtime = new_runtime()?;
    weir_manager::load_config(&home.path, options.config.as_deref())?;
    files::write_pid(Role::Manager, home)?;
    let must_restart = runtime.block_on(run(home, options));
    runtime.shutdown_background();
    if must_restart? {
        let program =
            std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
        let arguments = std::env::args_os().skip(1);
        let cause = std::process::Command::new(program).args(arguments).exec();
        return Err(Error::system("start again", cause));
    }
    Ok(())
}

async fn bind(address: SocketAddr) -> Result<TcpListener, Error> {
    TcpListener::bind(address)
        .await
        .map_err(|cause| Error::system(&format!("listen on {address}"), cause))
}

/// Returns whether the process must restart, as it must when its certificate is replaced or another
/// replica has led.
async fn run(home: &Home, options: &Options) -> Result<bool, Error> {
    let [mut hangup, mut interrupt, mut terminate] = catch_signals()?;
    let client = weir_kube::connect().await?;
    let host = nix::unistd::gethostname().unwrap_or_default();
    let identity = format!(
        "{}_{:.8}",
        host.to_string_lossy(),
        digest(home.path.as_os_str().as_encoded_bytes())
    );
    let election = Election::new(client.clone(), &options.namespace, identity);
    let leader = Metrics::default();
    if let Some(address) = options.metrics {
        let listener = bind(address).await?;
        tokio::spawn(weir_kube::serve_metrics(listener, leader.clone()));
    }
    let lead = async {
        let _ = election.leading().wait_for(|&leads| leads).await;
        let (orders, inbox) = mpsc::unbounded_channel();
        let settings = Settings {
            config: options.config.clone(),
            has_own_node: false,
            reach: None,
            orders: Some(orders),
        };
        let manager = Manager::start(&home.path, settings)?;
        manager.serve(files::listen(home, Home::SOCKET)?);
        tracing::info!("this replica leads");
        let manager = leader.get_or_init(|| manager);
        let control = weir_kube::control(client.clone(), manager.clone(), inbox, &election);
        tokio::select! {
            error = control => Err(error),
            stopped = manager.stopped() => stopped,
        }
    };
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload(leader.get()).await;
        }
    };
    let listener = bind(options.webhook).await?;
    let webhook = weir_kube::serve_webhook(client.clone(), &options.namespace, listener);
    let must_restart = tokio::select! {
        replaced = webhook => replaced.map(|()| true),
        () = election.run() => Ok(true),
        ended = lead => ended.map(|()| false),
        () = reloads => Ok(false),
        _ = interrupt.recv() => Ok(false),
        _ = terminate.recv() => Ok(false),
    };
    election.resign().await;
    if let Some(manager) = leader.get() {
        manager.finish().await;
    }
    must_restart
}

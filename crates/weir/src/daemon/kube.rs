//! The controller of Kubernetes mode: a webhook on every replica, and a manager on the one that leads.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use weir_client::{Home, digest};
use weir_kube::{Election, Metrics};
use weir_manager::{Manager, Settings};
use weir_protocol::Error;

use super::{Role, catch_signals, files, log, new_runtime, reload};

#[derive(clap::Args)]
pub struct Options {
    /// Groups and policy, in which a namespace is a user [default: weir.toml in the home, if it is there]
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
    weir_agent::raise_open_files()
        .map_err(|cause| Error::system("raise the limit on open files", cause))?;
    files::prepare(home)?;
    let (_lock, runtime) = (files::lock(Role::Manager, home)?, new_runtime()?);
    weir_manager::load_config(&home.path, options.config.as_deref())?;
    files::write_pid(Role::Manager, home)?;
    let again = runtime.block_on(run(home, options));
    runtime.shutdown_background();
    if again? {
        let program =
            std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
        return Err(Error::system(
            "start again",
            std::process::Command::new(program)
                .args(std::env::args_os().skip(1))
                .exec(),
        ));
    }
    Ok(())
}

async fn bind(address: SocketAddr) -> Result<TcpListener, Error> {
    TcpListener::bind(address)
        .await
        .map_err(|cause| Error::system(&format!("listen on {address}"), cause))
}

/// Says whether to begin afresh.
async fn run(home: &Home, options: &Options) -> Result<bool, Error> {
    let ([mut hangup, mut interrupt, mut terminate], client) =
        (catch_signals()?, weir_kube::connect().await?);
    let host = nix::unistd::gethostname().unwrap_or_default();
    let identity = format!(
        "{}_{:.8}",
        host.to_string_lossy(),
        digest(home.path.as_os_str().as_encoded_bytes())
    );
    let (election, leader) = (
        Election::new(client.clone(), &options.namespace, identity),
        Metrics::default(),
    );
    if let Some(address) = options.metrics {
        tokio::spawn(weir_kube::serve_metrics(
            bind(address).await?,
            leader.clone(),
        ));
    }
    let lead = async {
        let _ = election.leading().wait_for(|&leads| leads).await;
        let (orders, inbox) = mpsc::unbounded_channel();
        let manager = Manager::start(
            &home.path,
            Settings {
                config: options.config.clone(),
                has_own_node: false,
                reach: None,
                orders: Some(orders),
            },
        )?;
        manager.serve(files::listen(home, Home::SOCKET)?);
        tracing::info!("this replica leads");
        let manager = leader.get_or_init(|| manager);
        tokio::select! {
            error = weir_kube::control(client.clone(), manager.clone(), inbox, &election) => Err(error),
            stopped = manager.stopped() => stopped,
        }
    };
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload(leader.get()).await;
        }
    };
    let again = tokio::select! {
        replaced = weir_kube::serve_webhook(client.clone(), &options.namespace, bind(options.webhook).await?) => replaced.map(|()| true),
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
    again
}

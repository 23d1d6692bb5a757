//! The long-running processes: a manager, an agent, or both in one.

mod failover;
pub mod files;
#[cfg(feature = "kube")]
pub mod kube;
mod log;
mod network;
mod options;
mod start;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use weir_agent::Agent;
use weir_api::admin::Issue;
use weir_api::{Client, Code, Connector, Error, Home, MACHINE_SOCKET, Remote, Route, write_private};
use weir_manager::{Manager, Settings};

pub use self::options::{EtcdOptions, ManagerOptions, Options, Role};
pub use self::start::{Start, Started, start_private};

/// The folder of an agent that has joined a manager, and its credentials there.
pub const AGENT_FOLDER: &str = "agent";
pub const CREDENTIALS: &str = "agent/credentials.json";
/// Tells other users that this machine belongs to a cluster, also while its daemon is away. The systemd units make it,
/// and so does a manager or agent in root's usual home, until `weir down`.
pub const MEMBER_MARK: &str = "/run/weir";
/// An agent whose manager is away counts as started after this long.
const WELCOME_WAIT: Duration = Duration::from_secs(5);

fn new_runtime() -> Result<tokio::runtime::Runtime, Error> {
    // One core is the engine's.
    let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    runtime.map_err(|cause| Error::system("start", cause))
}

/// Runs until it is told to stop.
fn serve(role: Role, home: &Home, options: &Options, on_ready: impl FnOnce(&Started)) -> Result<(), Error> {
    log::start()?;
    // Jobs are stored under this name, so the daemon must not start if the directory cannot give it.
    weir_api::users::own_name()?;
    files::prepare(home)?;
    let _lock = files::lock(role, home)?;
    let runtime = new_runtime()?;
    let result = match options.etcd.access() {
        Some(access) => failover::run(&runtime, home, options, &access, on_ready),
        None => runtime.block_on(run(role, home, options, on_ready)),
    };
    runtime.shutdown_background();
    for ending in ["sock", "pid"] {
        // Only the lock says whether it runs, so a file left over does no harm.
        let _ = std::fs::remove_file(role.file(home, ending));
    }
    result
}

/// Two clusters on one machine would hand out the same GPUs, so a second starts only if `WEIR_HOME` asks.
async fn claim_machine(
    role: Role,
    home: &Home,
    remote: Option<&Remote>,
) -> Result<Option<UnixListener>, Error> {
    // Other users would not talk to it, so it leaves them to an agent.
    if role == Role::Manager && !nix::unistd::geteuid().is_root() {
        return Ok(None);
    }
    match UnixListener::bind(MACHINE_SOCKET) {
        Err(cause) if cause.kind() == io::ErrorKind::AddrInUse && !home.chosen && role != Role::Manager => {
            let theirs = Client::new(Home { path: "/proc/self/none".into(), chosen: false }).cluster().await;
            let is_ours = |remote: &Remote| {
                theirs.as_ref().is_ok_and(|theirs| {
                    theirs.addresses.iter().any(|address| remote.addresses.contains(address))
                })
            };
            let hint = "use that one, stop it, or set WEIR_HOME to start one that overlaps it";
            remote.is_some_and(is_ours).then_some(None).ok_or_else(|| {
                let whose = theirs
                    .as_ref()
                    .err()
                    .filter(|error| error.code == Code::Forbidden)
                    .map(|error| error.message.clone());
                Error::new(
                    Code::Conflict,
                    whose.unwrap_or("this machine already belongs to a cluster".into()),
                    hint,
                )
            })
        }
        claimed => Ok(claimed.ok()),
    }
}

fn start_manager(role: Role, home: &Home, options: &ManagerOptions) -> Result<Arc<Manager>, Error> {
    weir_agent::raise_open_files().map_err(|cause| Error::system("raise the limit on open files", cause))?;
    let is_networked = role == Role::Manager
        || options.listen.is_some()
        || options.cert.is_some()
        || !options.advertise.is_empty();
    let (listener, reach) = is_networked.then(|| network::listen(home, options)).transpose()?.unzip();
    let manager = Manager::start(
        &home.path,
        Settings { config: options.config.clone(), has_own_node: role == Role::Both, reach, orders: None },
    )?;
    listener.into_iter().for_each(|listener| manager.serve_network(listener));
    Ok(manager)
}

pub fn credentials(home: &Home) -> Result<Remote, Error> {
    Remote::load(&home.file(CREDENTIALS))?.ok_or_else(|| {
        let message = format!("the agent in {} has not joined a cluster", home.path.display());
        Error::invalid(message, "run the line that `weir token join` prints on the manager")
    })
}

fn catch_signals() -> Result<[Signal; 3], Error> {
    let catch = |kind| signal(kind).map_err(|cause| Error::system("catch signals", cause));
    Ok([catch(SignalKind::hangup())?, catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?])
}

/// Marks the home as this daemon's, and opens its socket.
fn settle_in(role: Role, home: &Home, options: &Options) -> Result<UnixListener, Error> {
    files::write_pid(role, home)?;
    // Neither is worth failing for.
    if role == Role::Both {
        [Role::Manager, Role::Agent]
            .iter()
            .for_each(|other| _ = std::fs::remove_file(other.options_file(home)));
    } else if !home.chosen {
        let _ = std::fs::create_dir(MEMBER_MARK);
    }
    write_private(&role.options_file(home), &options.to_json()?)?;
    files::listen(home, if role == Role::Agent { Home::AGENT_SOCKET } else { Home::SOCKET })
}

async fn describe(manager: &Manager, home: &Home) -> Result<Started, Error> {
    manager.ready().await;
    let (cluster, issue) = (manager.status().await?, Issue { join: true, ..Issue::default() });
    let mut client = Client::new(Home { chosen: true, ..home.clone() });
    let issued = if cluster.addresses.is_empty() { None } else { client.issue_token(&issue).await.ok() };
    Ok(Started::Cluster(cluster.into(), issued.map(|issued| issued.token)))
}

async fn run(
    role: Role,
    home: &Home,
    options: &Options,
    on_ready: impl FnOnce(&Started),
) -> Result<(), Error> {
    let [mut hangup, mut interrupt, mut terminate] = catch_signals()?;
    let remote = (role == Role::Agent).then(|| credentials(home)).transpose()?;
    let machine = claim_machine(role, home, remote.as_ref()).await?;
    let route = remote.map(|remote| Route::new(remote, Some(home.file(CREDENTIALS))));
    let folder = home.file(if role == Role::Agent { AGENT_FOLDER } else { "node" });
    let agent = (role != Role::Manager)
        .then(|| Agent::new(&folder, options.offers.resources()?, options.offers.labels()?))
        .transpose()?;
    let manager = (role != Role::Agent).then(|| start_manager(role, home, &options.manager)).transpose()?;
    let socket = settle_in(role, home, options)?;
    for listener in [socket].into_iter().chain(machine) {
        match (&manager, &route) {
            (Some(manager), _) => manager.serve(listener),
            (None, route) => drop(tokio::spawn(weir_agent::relay::serve(
                listener,
                route.clone().expect("an agent has one"),
            ))),
        }
    }

    let own = Home { chosen: true, ..home.clone() };
    let (connector, welcomed) =
        (route.map_or(Connector::Home(own), Connector::Remote), Arc::new(Notify::new()));
    let on_welcome = welcomed.clone();
    let mut agent =
        tokio::spawn(async move { Some(agent?.run(&connector, || on_welcome.notify_one()).await) });
    let ready = async {
        let Some(manager) = &manager else {
            return Ok(Started::Agent {
                is_connected: tokio::time::timeout(WELCOME_WAIT, welcomed.notified()).await.is_ok(),
            });
        };
        describe(manager, home).await
    };
    let (mut ready, mut on_ready) = (std::pin::pin!(ready), Some(on_ready));
    loop {
        tokio::select! {
                    started = &mut ready, if on_ready.is_some() => on_ready.take().expect("it is checked")(&started?),
                    _ = hangup.recv() => reload(manager.as_ref()).await,
                    _ = interrupt.recv() => break,
                    _ = terminate.recv() => break,
                    ended = &mut agent, if role != Role::Manager => {
                        return ended.map_err(|cause| Error::system("run the agent", cause))?.transpose().map(drop);
                    }
                    Some(stopped) = async { Some(manager.as_ref()?.stopped().await) } => {
        manager.as_ref().expect("it is what stopped").finish().await;
                        // Time for the last answers to reach their clients.
                        tokio::time::sleep(Duration::from_millis(50)).await;
                        return stopped;
                    }
                }
    }
    if let Some(manager) = &manager {
        manager.finish().await;
    }
    tracing::info!("stopping; running tasks go on, and the next `weir {}` finds them", role.command());
    Ok(())
}

async fn reload(manager: Option<&Arc<Manager>>) {
    let Some(manager) = manager else { return };
    match manager.reload("(SIGHUP)".into()).await {
        Ok(()) => tracing::info!("reloaded the configuration"),
        Err(error) => tracing::error!(%error, "the configuration was not reloaded"),
    }
}

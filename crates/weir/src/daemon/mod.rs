//! The long-running processes: a manager, an agent, or both in one.

mod failover;
pub mod files;
#[cfg(feature = "kube")]
pub mod kube;
pub mod lock;
mod log;
mod machine;
mod network;
mod options;
mod start;
mod stopped;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use weir_agent::Agent;
use weir_client::{Client, Connector, Home, Remote, Route, write_private};
use weir_manager::{Manager, Settings};
use weir_protocol::Error;
use weir_protocol::admin::Issue;

pub use self::machine::unmark_as_member;
use self::machine::{claim_machine, claim_machine_later, mark_as_member};
pub use self::options::{EtcdOptions, ManagerOptions, Options, Role};
pub use self::start::{Start, Started, start_private};
pub use self::stopped::StoppedCluster;

/// The folder of an agent that has joined a manager, and its credentials there.
pub const AGENT_FOLDER: &str = "agent";
pub const CREDENTIALS: &str = "agent/credentials.json";
/// The folder of the agent in a cluster of one machine.
const NODE_FOLDER: &str = "node";
/// It is there once a manager has printed a join token by itself.
const INVITED_MARK: &str = "weir.invited";
/// Time for the last answers to reach their clients, once the manager has stopped.
const LAST_ANSWERS: Duration = Duration::from_millis(50);
/// An agent whose manager is away counts as started after this long.
const WELCOME_WAIT: Duration = Duration::from_secs(5);

fn new_runtime() -> Result<tokio::runtime::Runtime, Error> {
    // One core is the engine's.
    let workers =
        std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build();
    runtime.map_err(|cause| Error::system("start", cause))
}

/// Runs until it is told to stop.
fn serve(
    role: Role,
    home: &Home,
    options: &Options,
    on_ready: impl FnOnce(&Started),
) -> Result<(), Error> {
    log::start()?;
    // Jobs are stored under this name, so the daemon must not start if the directory cannot give it.
    weir_client::users::own_name()?;
    files::prepare(home)?;
    let lock = files::lock(role, home)?;
    lock.exit_when_claimed_by_another();
    let runtime = new_runtime()?;
    let result = match options.etcd.access() {
        Some(access) => failover::run(&runtime, home, options, &access, on_ready),
        None => runtime.block_on(run(role, home, options, on_ready)),
    };
    runtime.shutdown_background();
    if lock.is_held() {
        for ending in ["sock", "pid"] {
            // Only the lock says whether it runs, so a file left over does no harm.
            let _ = std::fs::remove_file(role.file(home, ending));
        }
    }
    result
}

fn start_manager(role: Role, home: &Home, options: &ManagerOptions) -> Result<Arc<Manager>, Error> {
    weir_agent::raise_open_files()
        .map_err(|cause| Error::system("raise the limit on open files", cause))?;
    let is_networked = role == Role::Manager || options.wants_network();
    let (listener, reach) = is_networked
        .then(|| network::listen(home, options))
        .transpose()?
        .unzip();
    let manager = Manager::start(
        &home.path,
        Settings {
            config: options.config.clone(),
            has_own_node: role == Role::Both,
            reach,
            orders: None,
        },
    )?;
    listener
        .into_iter()
        .for_each(|listener| manager.serve_network(listener));
    Ok(manager)
}

pub fn credentials(home: &Home) -> Result<Remote, Error> {
    Remote::load(&home.file(CREDENTIALS))?.ok_or_else(|| {
        let message = format!(
            "the agent in {} has not joined a cluster",
            home.path.display()
        );
        Error::invalid(
            message,
            "run the line that `weir token join` prints on the manager",
        )
    })
}

fn catch_signals() -> Result<[Signal; 3], Error> {
    let catch = |kind| signal(kind).map_err(|cause| Error::system("catch signals", cause));
    Ok([
        catch(SignalKind::hangup())?,
        catch(SignalKind::interrupt())?,
        catch(SignalKind::terminate())?,
    ])
}

/// Marks the home as this daemon's, and opens its socket.
fn settle_in(role: Role, home: &Home, options: &Options) -> Result<UnixListener, Error> {
    files::write_pid(role, home)?;
    if role == Role::Both {
        unmark_as_member(home);
        for other in [Role::Manager, Role::Agent] {
            let _ = std::fs::remove_file(other.options_file(home));
        }
    } else if !home.chosen {
        mark_as_member(role, home);
    }
    write_private(&role.options_file(home), &options.to_json()?)?;
    files::listen(home, role.socket())
}

async fn describe(manager: &Manager, home: &Home) -> Result<Started, Error> {
    manager.ready().await;
    let cluster = manager.status().await?;
    let token = if cluster.addresses.is_empty() {
        None
    } else {
        first_join_token(home).await
    };
    Ok(Started::Cluster(cluster.into(), token))
}

/// A join token is as good as root, so only a cluster's first start on the network makes one unasked.
async fn first_join_token(home: &Home) -> Option<String> {
    let mark = home.file(INVITED_MARK);
    if mark.exists() {
        return None;
    }
    write_private(&mark, b"").ok()?;
    let mut client = Client::new(Home {
        chosen: true,
        ..home.clone()
    });
    // The store may be older than the mark, or come from a backup or another manager.
    if !client.tokens().await.ok()?.is_empty() {
        return None;
    }
    let issued = client
        .issue_token(&Issue {
            join: true,
            ..Issue::default()
        })
        .await
        .ok()?;
    Some(issued.token)
}

async fn run(
    role: Role,
    home: &Home,
    options: &Options,
    on_ready: impl FnOnce(&Started),
) -> Result<(), Error> {
    let [mut hangup, mut interrupt, mut terminate] = catch_signals()?;
    let remote = (role == Role::Agent)
        .then(|| credentials(home))
        .transpose()?;
    let machine = claim_machine(role, home, remote.as_ref()).await?;
    let route = remote.map(|remote| Route::new(remote, Some(home.file(CREDENTIALS))));
    let folder = home.file(if role == Role::Agent {
        AGENT_FOLDER
    } else {
        NODE_FOLDER
    });
    let agent = (role != Role::Manager)
        .then(|| {
            Agent::new(
                &folder,
                options.offers.resources()?,
                options.offers.labels()?,
            )
        })
        .transpose()?;
    let manager = (role != Role::Agent)
        .then(|| start_manager(role, home, &options.manager))
        .transpose()?;
    let serve_users = |listener| match (&manager, &route) {
        (Some(manager), _) => manager.serve(listener),
        (None, route) => {
            tokio::spawn(weir_agent::relay::serve(
                listener,
                route.clone().expect("an agent has one"),
            ));
        }
    };
    serve_users(settle_in(role, home, options)?);
    // A trial cluster must not catch the machine's users while their real daemon restarts.
    let is_trial = role == Role::Both && !options.manager.wants_network();
    let mut wants_machine = machine.is_none() && !is_trial;
    machine.into_iter().for_each(serve_users);

    let own = Home {
        chosen: true,
        ..home.clone()
    };
    let connector = route
        .clone()
        .map_or(Connector::Home(own), Connector::Remote);
    let welcomed = Arc::new(Notify::new());
    let on_welcome = welcomed.clone();
    let mut agent =
        tokio::spawn(async move { Some(agent?.run(&connector, || on_welcome.notify_one()).await) });
    let mut ready = std::pin::pin!(async {
        let Some(manager) = &manager else {
            return Ok(Started::Agent {
                is_connected: tokio::time::timeout(WELCOME_WAIT, welcomed.notified())
                    .await
                    .is_ok(),
            });
        };
        describe(manager, home).await
    });
    let mut on_ready = Some(on_ready);
    loop {
        tokio::select! {
            started = &mut ready, if on_ready.is_some() => on_ready.take().expect("it is checked")(&started?),
            listener = claim_machine_later(home), if wants_machine => {
                wants_machine = false;
                serve_users(listener);
            }
            _ = hangup.recv() => reload(manager.as_ref()).await,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            ended = &mut agent, if role != Role::Manager => {
                return ended.map_err(|cause| Error::system("run the agent", cause))?.transpose().map(drop);
            }
            Some(stopped) = async { Some(manager.as_ref()?.stopped().await) } => {
                manager.as_ref().expect("it is what stopped").finish().await;
                tokio::time::sleep(LAST_ANSWERS).await;
                return stopped;
            }
        }
    }
    if let Some(manager) = &manager {
        manager.finish().await;
    }
    if role != Role::Manager {
        // A supervisor talks to one agent at a time.
        agent.abort();
        let _ = agent.await;
        let stopped = weir_agent::stop_tasks_at_shutdown(&folder).await;
        stopped.map_err(|cause| Error::system("stop the tasks", cause))?;
    }
    tracing::info!(
        "stopping; running tasks go on, and the next `weir {}` finds them",
        role.command()
    );
    Ok(())
}

async fn reload(manager: Option<&Arc<Manager>>) {
    let Some(manager) = manager else { return };
    match manager.reload("(SIGHUP)".into()).await {
        Ok(()) => tracing::info!("reloaded the configuration"),
        Err(error) => tracing::error!(%error, "the configuration was not reloaded"),
    }
}

//! A cluster on one machine: a manager and an agent in one process, which talk as they would between two.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use weir_agent::Agent;
use weir_api::{Cluster, Code, Connector, Error, Home, MACHINE_SOCKET, short_path};
use weir_manager::Manager;

use crate::job_options::ResourceOptions;

const PID_FILE: &str = "weir.pid";
const LOG_FILE: &str = "weir.log";
const OPTIONS_FILE: &str = "up.json";

#[derive(clap::Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Groups and policy [default: weir.toml in the cluster's home, if it is there]
    #[arg(long, value_name = "FILE", value_parser = clap::builder::TypedValueParser::try_map(clap::builder::PathBufValueParser::new(), std::path::absolute))]
    config: Option<PathBuf>,
    #[command(flatten, next_help_heading = "What this node offers (detected, unless declared)")]
    offers: ResourceOptions,
}

impl Options {
    /// A cluster that is started with no options comes back as it was last started, so that its queue keeps its rules.
    pub fn last_used(home: &Home) -> Self {
        fs::read(home.file(OPTIONS_FILE))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    fn to_json(&self) -> Result<Vec<u8>, Error> {
        serde_json::to_vec(self)
            .map_err(|cause| Error::invalid(cause.to_string(), "rename the configuration file"))
    }
}

fn prepare(home: &Home) -> Result<(), Error> {
    let created =
        DirBuilder::new().recursive(true).mode(0o700).create(&home.path).and_then(|()| home.path.metadata());
    if created.map_err(|cause| Error::file("create the cluster's home", &home.path, cause))?.uid()
        != nix::unistd::geteuid().as_raw()
    {
        let message = format!("{} belongs to another user", home.path.display());
        return Err(Error::new(Code::Forbidden, message, "set WEIR_HOME to a folder of your own"));
    }
    Ok(())
}

fn open_private(home: &Home, name: &str) -> Result<File, Error> {
    let path = home.file(name);
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(&path)
        .map_err(|cause| Error::file("open", path, cause))
}

/// Starts the cluster as a process of its own, and returns when it is ready.
pub fn detach(home: &Home, options: &Options) -> Result<Cluster, Error> {
    prepare(home)?;
    let (log, options) = (open_private(home, LOG_FILE)?, options.to_json()?);
    let start = || {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .args(["up", "--background"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        child.stdin.take().expect("it is piped").write_all(&options)?;
        BufReader::new(child.stdout.take().expect("it is piped")).lines().next().transpose()
    };
    let report = start().map_err(|cause| Error::system("start the cluster", cause))?;
    report.and_then(|report| serde_json::from_str(&report).ok()).unwrap_or_else(|| {
        let hint = format!("see {}", home.file(LOG_FILE).display());
        Err(Error::new(Code::System, "the cluster stopped as it started", hint))
    })
}

/// The other end of [`detach`]: options come on standard input, and the first news goes to standard output.
pub fn background(home: &Home) -> Result<(), Error> {
    let leave = || {
        weir_agent::close_inherited_files()?;
        nix::unistd::setsid()?;
        std::env::set_current_dir("/")?;
        io::Result::Ok(serde_json::from_reader(io::stdin())?)
    };
    let options = leave().map_err(|cause| Error::system("detach", cause))?;
    // After the first report nobody is reading.
    let report = |result: Result<&Cluster, &Error>| drop(crate::show::json(&result));
    serve(home, &options, |cluster| report(Ok(cluster))).inspect_err(|error| report(Err(error)))
}

/// Runs the cluster until it is told to stop.
pub fn serve(home: &Home, options: &Options, on_ready: impl FnOnce(&Cluster)) -> Result<(), Error> {
    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false).init();
    prepare(home)?;
    let _lock = lock(home)?;
    // One core is the engine's.
    let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let runtime = runtime.map_err(|cause| Error::system("start the cluster", cause))?;
    let result = runtime.block_on(run(home, options, on_ready));
    runtime.shutdown_background();
    for name in [Home::SOCKET, PID_FILE] {
        // Only the lock says whether a cluster runs, so a file left over does no harm.
        let _ = fs::remove_file(home.file(name));
    }
    result
}

fn lock(home: &Home) -> Result<File, Error> {
    let file = open_private(home, "weir.lock")?;
    // A cluster that was just killed takes a moment to let go.
    for _ in 0..25 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(cause)) => return Err(Error::file("lock", &home.path, cause)),
        }
    }
    let pid =
        fs::read_to_string(home.file(PID_FILE)).map_or(String::new(), |pid| format!(" (pid {})", pid.trim()));
    let message = format!("a cluster is already running in {}{pid}", home.path.display());
    Err(Error::new(
        Code::Conflict,
        message,
        "use it, stop it with `weir down`, or set WEIR_HOME to another folder",
    ))
}

/// Two clusters on one machine would hand out the same GPUs, so a second starts only if `WEIR_HOME` asks.
fn claim_machine(home: &Home) -> Result<Option<UnixListener>, Error> {
    match UnixListener::bind(MACHINE_SOCKET) {
        Err(cause) if cause.kind() == io::ErrorKind::AddrInUse && !home.chosen => {
            let hint = "use that one, or set WEIR_HOME to start one that overlaps it";
            Err(Error::new(Code::Conflict, "this machine already belongs to a cluster", hint))
        }
        claimed => Ok(claimed.ok()),
    }
}

fn listen(home: &Home) -> io::Result<UnixListener> {
    let folder = File::open(&home.path)?;
    let path = short_path(&folder, Home::SOCKET);
    // A crash leaves the socket behind. If it cannot be removed, binding says so.
    let _ = fs::remove_file(&path);
    UnixListener::bind(path)
}

async fn run(home: &Home, options: &Options, on_ready: impl FnOnce(&Cluster)) -> Result<(), Error> {
    let catch = |kind| signal(kind).map_err(|cause| Error::system("catch signals", cause));
    let (mut hangup, mut interrupt, mut terminate) =
        (catch(SignalKind::hangup())?, catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
    let machine = claim_machine(home)?;
    let agent = Agent::new(&home.file("node"), options.offers.resources()?, options.offers.labels()?)?;
    let manager = Manager::start(&home.path, options.config.clone())?;
    for (name, contents) in
        [(PID_FILE, format!("{}\n", std::process::id()).into()), (OPTIONS_FILE, options.to_json()?)]
    {
        fs::write(home.file(name), contents).map_err(|cause| Error::file("write", home.file(name), cause))?;
    }
    manager.serve(listen(home).map_err(|cause| Error::file("listen in", &home.path, cause))?);
    machine.into_iter().for_each(|listener| manager.serve(listener));

    let connector = Connector(Home { chosen: true, ..home.clone() });
    let mut agent = tokio::spawn(async move { agent.run(&connector).await });
    let mut on_ready = Some(on_ready);
    loop {
        tokio::select! {
            () = manager.ready(), if on_ready.is_some() => {
                let cluster = manager.status().await?;
                on_ready.take().into_iter().for_each(|on_ready| on_ready(&cluster));
            }
            _ = hangup.recv() => reload(&manager).await,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            Ok(Err(refusal)) = &mut agent => return Err(refusal),
            stopped = manager.stopped() => {
                // Time for the last answers to reach their clients.
                tokio::time::sleep(Duration::from_millis(50)).await;
                return stopped;
            }
        }
    }
    tracing::info!("stopping; running tasks go on, and the next `weir up` finds them");
    Ok(())
}

async fn reload(manager: &Arc<Manager>) {
    match manager.reload().await {
        Ok(()) => tracing::info!("reloaded the configuration"),
        Err(error) => tracing::error!("{error}"),
    }
}

//! The agent holds a node's grants and runs tasks in them.
//!
//! It keeps no state of its own. Each grant has a supervisor, a small process that starts the
//! tasks, outlives the agent and keeps a journal. On every connection the agent reads those
//! journals and tells the manager.

mod cgroups;
mod detect;
mod folder;
mod gpus;
mod grants;
mod health;
mod journal;
mod lease;
mod link;
mod memory_guard;
mod oom_score;
mod process_tree;
pub mod relay;
mod session;
mod shutdown;
mod slot;
pub mod supervisor;
mod supervisor_processes;
mod systemd;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use weir_client::{Connector, Remote, users};
use weir_protocol::units::GPU;
use weir_protocol::{Code, Error, Labels, Resources};

use crate::cgroups::Cgroups;
use crate::folder::Folder;
pub use crate::folder::{log_path, read_log};
use crate::gpus::Gpus;
use crate::lease::Lease;
use crate::memory_guard::MemoryGuard;
pub use crate::session::dial;
pub use crate::shutdown::stop_tasks_at_shutdown;

/// Abandoned cgroups cost only a little of the kernel's memory, so there is no hurry.
const SWEEP_EVERY: Duration = Duration::from_secs(600);

/// What stays the same from one connection to the next.
#[derive(Debug)]
pub struct Agent {
    folder: Folder,
    name: String,
    incarnation: String,
    /// Without the GPUs, which come and go.
    resources: Resources,
    gpus: Arc<Gpus>,
    cgroups: Cgroups,
    _memory_guard: MemoryGuard,
    lease: Lease,
    /// Our own user, unless that is root.
    only_user: Option<String>,
    labels: Labels,
    /// The limit that tasks get. The agent raises its own, as it has a socket for each grant.
    open_files: u64,
}

impl Agent {
    /// The node offers what it detects, except where `declared` says otherwise.
    pub fn new(folder: &Path, mut declared: Resources, labels: Labels) -> Result<Self, Error> {
        process_tree::check_kernel()?;
        let count = declared.whole_gpus()?;
        let gpus = Gpus::detect(declared.0.remove(GPU).map(|_| count))?.into();
        oom_score::protect_daemon();
        let cgroups = Cgroups::prepare(folder, supervisor::can_spawn_into_cgroups);
        cgroups::sweep::remove_abandoned(cgroups.base());
        let resources = detect::complete(declared, cgroups.base());
        if let Err(cause) = systemd::keep_shared_memory_at_logout() {
            tracing::warn!(error = %cause, "a logout may delete tasks' shared memory; set RemoveIPC=no in logind.conf");
        }
        let uid = nix::unistd::geteuid();
        let only_user = (!uid.is_root()).then(|| users::name_of(uid));
        let prepare = || {
            let memory_guard = MemoryGuard::start(folder, cgroups.base(), &resources)?;
            let folder = Folder::open(folder)?;
            let (open_files, lease) = (raise_open_files()?, Lease::open(&folder.lease())?);
            let (name, incarnation) = (folder.node_name()?, folder.incarnation()?);
            Ok(Self {
                folder,
                name,
                incarnation,
                resources,
                gpus,
                cgroups,
                _memory_guard: memory_guard,
                lease,
                only_user,
                labels,
                open_files,
            })
        };
        prepare().map_err(|cause: std::io::Error| Error::file("prepare", folder, cause))
    }

    pub async fn kill_tasks(&self) -> Result<(), Error> {
        session::kill_tasks(self)
            .await
            .map_err(|cause| Error::system("stop the tasks", cause))
    }

    /// Serves the manager, dialling again whenever the connection breaks. Returns only if it is
    /// refused.
    pub async fn run(
        &self,
        manager: &Connector,
        on_welcome: impl Fn(),
    ) -> Result<Infallible, Error> {
        tokio::select! {
            refused = self.serve(manager, on_welcome) => refused,
            never = self.sweep_cgroups() => match never {},
        }
    }

    async fn sweep_cgroups(&self) -> Infallible {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            let base = self.cgroups.base().clone();
            tokio::task::spawn_blocking(move || cgroups::sweep::remove_abandoned(&base));
        }
    }

    async fn serve(&self, manager: &Connector, on_welcome: impl Fn()) -> Result<Infallible, Error> {
        let (mut last_cause, mut broken) = (None, None);
        loop {
            let dial = async {
                loop {
                    if let Some(cause) = broken.take() {
                        // An outage is told once, and not at every try.
                        if last_cause.as_ref() != Some(&cause) {
                            tracing::warn!(error = %last_cause.insert(cause), "lost the manager");
                        }
                        // With failover, dialling has its own jitter, and every moment counts.
                        let is_urgent =
                            matches!(manager, Connector::Remote(route) if route.remote().failover);
                        tokio::time::sleep(pause_before_dialling() / if is_urgent { 5 } else { 1 })
                            .await;
                    }
                    match session::dial(manager).await {
                        Err(session::End::Broken(cause)) => broken = Some(cause),
                        dialled => break dialled,
                    }
                }
            };
            let dialled = tokio::select! {
                dialled = dial => dialled,
                never = session::watch_supervisors(self) => match never {},
            };
            let Err(end) = async { session::run(self, dialled?, &on_welcome).await }.await;
            match end {
                session::End::Refused(error) if error.code == Code::NodeRemoved => {
                    return self.kill_tasks().await.and(Err(error));
                }
                session::End::Refused(error) => return Err(error),
                session::End::Broken(cause) => broken = Some(cause),
            }
        }
    }
}

/// Jitter keeps a large cluster from coming back all at once.
pub fn pause_before_dialling() -> Duration {
    Duration::from_millis(fastrand::u64(200..1000))
}

/// Lets this process open as many files as it may, and returns the limit that it had.
pub fn raise_open_files() -> std::io::Result<u64> {
    let (usual, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    Ok(usual)
}

/// Records the name under which the node with this folder has joined a cluster.
pub fn set_name(folder: &Path, name: &str) -> Result<(), Error> {
    weir_client::write_private(&folder.join("name"), name.as_bytes())
}

/// Closes the files that this process inherited, so that it and its children do not hold its
/// starter's pipes and locks open. It must be called before anything opens a file.
pub fn close_inherited_files() -> std::io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    let files: Vec<i32> = entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    // One of them was the listing's own, and is closed already.
    files
        .into_iter()
        .filter(|&file| file > 2)
        .for_each(|file| _ = nix::unistd::close(file));
    Ok(())
}

/// Whether the manager takes these as a node's credentials.
pub async fn is_accepted(credentials: Remote) -> Result<bool, Error> {
    match session::dial(&Connector::remote(credentials)).await {
        Ok(_) => Ok(true),
        Err(session::End::Refused(error))
            if matches!(error.code, Code::Unauthorized | Code::NodeRemoved) =>
        {
            Ok(false)
        }
        Err(session::End::Refused(error)) => Err(error),
        Err(session::End::Broken(cause)) => Err(Error::new(Code::Unavailable, cause, "try again")),
    }
}

/// Whether the node with this folder has no supervisor alive.
pub fn is_at_rest(folder: &Path) -> bool {
    let is_alive = |folder: &Folder, slot| {
        std::os::unix::net::UnixStream::connect(folder.socket(slot)).is_ok()
    };
    Folder::open(folder).is_ok_and(|folder| {
        folder
            .slots()
            .is_ok_and(|slots| !slots.into_iter().any(|slot| is_alive(&folder, slot)))
    })
}

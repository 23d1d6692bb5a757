//! The agent holds a node's grants and runs tasks in them.
//!
//! It keeps no state of its own. Each grant has a supervisor, a small process that starts the tasks, outlives
//! the agent and keeps a journal. On every connection the agent reads those journals and tells the manager.

mod detect;
mod folder;
mod grants;
mod journal;
mod link;
mod process_tree;
mod session;
mod slot;
pub mod supervisor;

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use weir_api::{Connector, Error, Labels, Resources};

use crate::folder::Folder;

/// What stays the same from one connection to the next.
#[derive(Debug)]
pub struct Agent {
    folder: Folder,
    name: String,
    incarnation: String,
    resources: Resources,
    gpus: Vec<String>,
    labels: Labels,
    /// The limit that tasks get. The agent raises its own, as it has a socket for each grant.
    open_files: u64,
}

impl Agent {
    /// The node offers what it detects, except where `declared` says otherwise.
    pub fn new(folder: &Path, declared: Resources, labels: Labels) -> Result<Self, Error> {
        process_tree::check_kernel()?;
        let resources = detect::complete(declared);
        let gpus = detect::gpu_names(resources.whole_gpus()?)?;
        let prepare = || {
            let folder = Folder::open(folder)?;
            let (open_files, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
            setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
            let (name, incarnation) = (folder.node_name()?, folder.incarnation()?);
            Ok(Self { folder, name, incarnation, resources, gpus, labels, open_files })
        };
        prepare().map_err(|cause: std::io::Error| Error::file("prepare", folder, cause))
    }

    /// Serves the manager, dialling again whenever the connection breaks. Returns only if it is refused.
    pub async fn run(&self, manager: &Connector) -> Result<Infallible, Error> {
        loop {
            match session::run(self, manager).await {
                session::End::Refused(error) => return Err(error),
                session::End::Broken(cause) => tracing::warn!("lost the manager: {cause}"),
            }
            // Jitter keeps a large cluster from coming back all at once.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(200..1000))).await;
        }
    }
}

/// Closes the files that this process inherited, so that it and its children do not hold its starter's pipes
/// and locks open. It must be called before anything opens a file.
pub fn close_inherited_files() -> std::io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    let files: Vec<i32> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    // One of them was the listing's own, and is closed already.
    files.into_iter().filter(|&file| file > 2).for_each(|file| _ = nix::unistd::close(file));
    Ok(())
}

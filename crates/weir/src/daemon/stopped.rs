//! Shows the jobs of a private cluster that is not running.
//!
//! Starting the cluster would run its queue, which a listing must not do. So the command runs a
//! manager of its own, with no node, on a copy of the store. The home is only read, and the real
//! cluster can start at any moment.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::SystemTime;

use tempfile::TempDir;
use weir_client::{Connector, Home};
use weir_manager::{Manager, Settings};
use weir_protocol::agent::LogId;
use weir_protocol::{Code, Error};

use super::files::{self, NODE_FOLDER};
use super::options::{Options, Role};
use super::process;

/// The write-ahead log has the latest commits after a crash.
const STORE_FILES: [&str; 2] = ["weir.db", "weir.db-wal"];
/// A larger store takes longer to copy than the cluster does to start, and might fill /tmp.
const LARGEST_COPY_BYTES: u64 = 1 << 30;

/// The copy is deleted when this is dropped.
pub struct StoppedCluster {
    copy: TempDir,
}

impl StoppedCluster {
    /// `None` unless the home has a private cluster that is stopped, and the user has no other.
    pub async fn open(home: &Home) -> Result<Option<Self>, Error> {
        if !home.has_private_history() {
            return Ok(None);
        }
        let is_absent = Connector::Home(home.clone())
            .connect()
            .await
            .is_err_and(|error| error.code == Code::NoCluster);
        let is_starting = || process::find(Role::Both, home).is_some();
        if !is_absent || home.bar_to_private_cluster().is_some() || is_starting() {
            return Ok(None);
        }
        // The command then fails as any other does, and says how to start the cluster.
        let Ok(copy) = copy_store(home) else {
            return Ok(None);
        };
        let stopped = Self { copy };

        let usual_config = Some(home.file("weir.toml")).filter(|path| path.exists());
        let config = Options::last_used(Role::Both, home)
            .manager
            .config
            .or(usual_config);
        let settings = Settings {
            config,
            has_own_node: false,
            reach: None,
            orders: None,
        };
        let manager = Manager::start(stopped.copy.path(), settings)?;
        let node = home.file(NODE_FOLDER);
        let name = fs::read_to_string(node.join("name")).unwrap_or_default();
        let read = move |log: LogId, offset| {
            weir_agent::read_log(&weir_agent::log_path(&node.join("logs"), log), offset)
        };
        Manager::read_output_without_agent(name, Box::new(read));
        manager.serve(files::listen(&stopped.home(), Home::SOCKET)?);
        Ok(Some(stopped))
    }

    pub fn home(&self) -> Home {
        Home {
            path: self.copy.path().into(),
            chosen: true,
        }
    }
}

fn copy_store(home: &Home) -> io::Result<TempDir> {
    let before = sizes_and_times(&home.path);
    if before.iter().map(|(size, _)| size).sum::<u64>() > LARGEST_COPY_BYTES {
        return Err(ErrorKind::FileTooLarge.into());
    }
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let copy = tempfile::Builder::new()
        .prefix("weir-")
        .permissions(private)
        .tempdir()?;
    for name in STORE_FILES
        .into_iter()
        .filter(|name| home.file(name).exists())
    {
        fs::copy(home.file(name), copy.path().join(name))?;
    }
    // A cluster that started meanwhile may have left the copy torn.
    if sizes_and_times(&home.path) == before {
        Ok(copy)
    } else {
        Err(ErrorKind::ResourceBusy.into())
    }
}

fn sizes_and_times(home: &Path) -> Vec<(u64, Option<SystemTime>)> {
    let files = STORE_FILES
        .iter()
        .filter_map(|name| home.join(name).metadata().ok());
    files
        .map(|metadata| (metadata.len(), metadata.modified().ok()))
        .collect()
}

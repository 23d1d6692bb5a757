//! Where a cluster keeps its state, and where clients find it.

mod absence;
mod machine;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub use self::absence::{MEMBER_LINK, MEMBER_MARK};
pub use self::machine::Machine;
pub(crate) use self::machine::host_name;
use weir_protocol::{Code, Error};

/// The abstract socket by which a cluster claims this machine. The kernel frees it when the cluster
/// stops.
pub const MACHINE_SOCKET: &str = "\0weir/machine";
/// Where the usual home belongs to one machine, this folder in it has a home for each of the
/// others.
const OTHER_MACHINES: &str = "machines";

/// A kind of daemon. A home has room for one of each, and a cluster of one machine counts as a
/// manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Manager,
    Agent,
}

impl Daemon {
    const ALL: [Self; 2] = [Self::Manager, Self::Agent];

    /// The daemon's file in the home with this ending.
    pub fn file(self, home: &Home, ending: &str) -> PathBuf {
        let stem = match self {
            Self::Manager => "weir",
            Self::Agent => "agent",
        };
        home.file(&format!("{stem}.{ending}"))
    }

    /// The file that names the daemon's [`Machine`] while it runs, and after a crash.
    pub fn claim(self, home: &Home) -> PathBuf {
        self.file(home, "machine")
    }
}

/// A daemon on another machine that has this home, or had it when it crashed.
pub struct Elsewhere {
    host: String,
    home: PathBuf,
    /// The files that say so.
    evidence: Vec<PathBuf>,
}

impl Elsewhere {
    pub fn error(&self) -> Error {
        let Self {
            host,
            home,
            evidence,
        } = self;
        let evidence: Vec<_> = evidence
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        Error::new(
            Code::Conflict,
            format!(
                "{} is in use by another machine, {host}, and a home serves one machine at a time",
                home.display()
            ),
            format!(
                "use the cluster on {host}, or set WEIR_HOME to another folder; only if weir no longer runs there, run `rm -f {}`",
                evidence.join(" ")
            ),
        )
    }
}

#[derive(Clone, Debug)]
pub struct Home {
    pub path: PathBuf,
    /// `WEIR_HOME` names this home, so no other cluster will do.
    pub chosen: bool,
}

impl Home {
    /// The file on which a manager listens.
    pub const SOCKET: &str = "weir.sock";
    /// The file on which an agent listens, to relay requests to its manager.
    pub const AGENT_SOCKET: &str = "agent.sock";
    /// The file that names the [`Machine`] that the usual home belongs to.
    pub const OWNER: &str = "machine";

    pub fn from_env() -> Result<Self, Error> {
        let variable = |name| {
            std::env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        if let Some(path) = variable("WEIR_HOME") {
            let path =
                std::path::absolute(&path).map_err(|cause| Error::file("find", &path, cause))?;
            return Ok(Self { path, chosen: true });
        }
        let state = variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
        let state = state
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .ok_or_else(|| {
                Error::invalid(
                    "you have no home folder to keep the cluster's state in",
                    "set WEIR_HOME to a folder",
                )
            })?;
        let usual = Self {
            path: state.join("weir"),
            chosen: false,
        };
        Ok(usual.of_this_machine())
    }

    /// The usual home is often on NFS. The first machine to use it keeps it, and each other gets a
    /// folder in it.
    fn of_this_machine(self) -> Self {
        let own = Self {
            path: self.file(OTHER_MACHINES).join(machine::folder_name()),
            chosen: false,
        };
        if own.path.exists() || self.other_owner().is_some() {
            own
        } else {
            self
        }
    }

    /// The name of the other machine that this home belongs to, if one does.
    fn other_owner(&self) -> Option<String> {
        match Machine::load(&self.file(Self::OWNER)) {
            Some(owner) if owner.is_this() => None,
            Some(owner) if owner.shares(&self.path) => Some(owner.host),
            _ => Daemon::ALL
                .into_iter()
                .find_map(|daemon| self.elsewhere(daemon))
                .map(|elsewhere| elsewhere.host),
        }
    }

    /// The usual home, if this is one machine's folder in it.
    fn shared_folder(&self) -> Option<Self> {
        let machines = self
            .path
            .parent()
            .filter(|parent| !self.chosen && parent.ends_with(OTHER_MACHINES))?;
        Some(Self {
            path: machines.parent()?.into(),
            chosen: false,
        })
    }

    /// The daemon of this kind that has the home from another machine, if there is one.
    pub fn elsewhere(&self, daemon: Daemon) -> Option<Elsewhere> {
        let found = |host, evidence| Elsewhere {
            host,
            home: self.path.clone(),
            evidence,
        };
        let pid_file = daemon.file(self, "pid");
        if let Some(claimant) = Machine::load(&daemon.claim(self)) {
            let is_locked = || {
                File::open(daemon.file(self, "lock"))
                    .is_ok_and(|lock| lock.try_lock_shared().is_err())
            };
            let is_elsewhere = !claimant.is_this() && (claimant.shares(&self.path) || is_locked());
            return is_elsewhere.then(|| found(claimant.host, vec![daemon.claim(self), pid_file]));
        }
        // The first release made no claim. But it left a pid until it stopped, and named its node
        // after its host.
        if daemon == Daemon::Agent || !pid_file.exists() || !machine::is_on_network(&self.path) {
            return None;
        }
        let host = std::fs::read_to_string(self.file("node/name")).ok()?;
        (host != host_name()).then(|| found(host, vec![pid_file]))
    }

    /// A login is good on every machine that shares the home.
    pub fn login(&self) -> PathBuf {
        self.shared_folder()
            .as_ref()
            .unwrap_or(self)
            .file("login.json")
    }

    /// Which half of a larger cluster has run here, if one has.
    pub fn daemon(&self) -> Option<&'static str> {
        ["manager", "agent"]
            .into_iter()
            .find(|daemon| self.file(&format!("{daemon}.json")).exists())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }
}

/// A path to `name` in an open folder that fits a socket address, which holds only 108 bytes.
pub fn short_path(folder: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name)
}

/// Replaces a file with one that only its owner can read, whole or not at all.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let draft = path.with_added_extension("new");
    let write = || {
        let _ = std::fs::remove_file(&draft);
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        std::fs::rename(&draft, path)?;
        path.parent()
            .map_or(io::Result::Ok(()), |folder| File::open(folder)?.sync_all())
    };
    // A file that is right already is left alone, so that a cluster still starts when its disk is
    // full.
    if std::fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    write().map_err(|cause| Error::file("write", path, cause))
}

//! Where a cluster keeps its state, and where clients find it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::Error;

/// The abstract socket by which a cluster claims this machine. The kernel frees it when the cluster stops.
pub const MACHINE_SOCKET: &str = "\0weir/machine";

#[derive(Clone, Debug)]
pub struct Home {
    pub path: PathBuf,
    /// `WEIR_HOME` names it, so no other cluster will do.
    pub chosen: bool,
}

impl Home {
    pub const SOCKET: &str = "weir.sock";
    pub const AGENT_SOCKET: &str = "agent.sock";
    pub const LOGIN: &str = "login.json";

    pub fn from_env() -> Result<Self, Error> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        if let Some(path) = variable("WEIR_HOME") {
            let path = std::path::absolute(&path).map_err(|cause| Error::file("find", &path, cause))?;
            return Ok(Self { path, chosen: true });
        }
        let state = variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))).ok_or_else(|| {
            Error::invalid(
                "you have no home folder to keep the cluster's state in",
                "set WEIR_HOME to a folder",
            )
        })?;
        Ok(Self { path: state.join("weir"), chosen: false })
    }

    /// Which half of a larger cluster has run here, if one has.
    pub fn daemon(&self) -> Option<&'static str> {
        ["manager", "agent"].into_iter().find(|daemon| self.file(&format!("{daemon}.json")).exists())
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
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(contents).and_then(|()| file.sync_all())?;
        std::fs::rename(&draft, path)?;
        path.parent().map_or(io::Result::Ok(()), |folder| File::open(folder)?.sync_all())
    };
    // So a cluster still starts when its disk is full.
    if std::fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    write().map_err(|cause| Error::file("write", path, cause))
}

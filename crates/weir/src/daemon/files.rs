//! A daemon's home: its folder, its pid and its sockets.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::unistd::geteuid;
use tokio::net::UnixListener;
use weir_client::{Home, short_path, write_private};
use weir_protocol::{Code, Error};

use super::machine::{mark_as_member, unmark_as_member};
use super::options::{Options, Role};

/// The folder of an agent that has joined a manager.
pub const AGENT_FOLDER: &str = "agent";
/// How that agent reaches its manager, and proves who it is.
pub const CREDENTIALS: &str = "agent/credentials.json";
/// The folder of the agent in a cluster of one machine.
pub const NODE_FOLDER: &str = "node";

/// Creates the home if it is missing, and checks that it is this user's.
pub fn prepare(home: &Home) -> Result<(), Error> {
    let metadata = create_if_missing(&home.path)
        .map_err(|cause| Error::file("create the cluster's home", &home.path, cause))?;
    if metadata.uid() != geteuid().as_raw() {
        let message = format!("{} belongs to another user", home.path.display());
        let hint = "set WEIR_HOME to a folder of your own";
        return Err(Error::new(Code::Forbidden, message, hint));
    }
    Ok(())
}

fn create_if_missing(home: &Path) -> io::Result<fs::Metadata> {
    if !home.exists() {
        if let Some(parent) = home.parent() {
            DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(parent)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(home)?;
        // Other users reach a root cluster's socket through its home. Every other file there is
        // private.
        let mode = if geteuid().is_root() { 0o711 } else { 0o700 };
        fs::set_permissions(home, Permissions::from_mode(mode))?;
    }
    home.metadata()
}

pub fn open_private(path: &Path) -> Result<File, Error> {
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .map_err(|cause| Error::file("open", path, cause))
}

/// Overwrites the file in place, so that a daemon that crashed on a full disk can start again.
pub fn write_pid(role: Role, home: &Home) -> Result<(), Error> {
    let path = role.file(home, "pid");
    let line = format!("{}\n", std::process::id());
    let write = || {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o644)
            .open(&path)?;
        file.write_all(line.as_bytes())?;
        file.set_len(line.len() as u64)
    };
    write().map_err(|cause| Error::file("write", &path, cause))
}

/// The socket is open to all, as the kernel says who each caller is.
pub fn listen(home: &Home, name: &str) -> Result<UnixListener, Error> {
    let bind = || {
        let folder = File::open(&home.path)?;
        let path = short_path(&folder, name);
        // A crash leaves the socket behind. If it cannot be removed, binding says so.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        io::Result::Ok(listener)
    };
    bind().map_err(|cause| Error::file("listen in", &home.path, cause))
}

/// Marks the home as this daemon's, and opens its socket.
pub fn occupy(role: Role, home: &Home, options: &Options) -> Result<UnixListener, Error> {
    write_pid(role, home)?;
    if role == Role::Both {
        unmark_as_member(home);
        for other in [Role::Manager, Role::Agent] {
            let _ = std::fs::remove_file(other.options_file(home));
        }
    } else if !home.chosen {
        mark_as_member(role, home);
    }
    write_private(&role.options_file(home), &options.to_json()?)?;
    listen(home, role.socket())
}

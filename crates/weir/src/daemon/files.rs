//! A daemon's home: its folder, its pid and its sockets.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::unistd::geteuid;
use tokio::net::UnixListener;
use weir_client::{Home, short_path};
use weir_protocol::{Code, Error};

use super::Role;
pub use super::lock::lock;

pub fn prepare(home: &Home) -> Result<(), Error> {
    // Other users reach a root cluster's socket through its home. Every other file there is private.
    let create = || {
        if !home.path.exists() {
            home.path
                .parent()
                .map(|parent| DirBuilder::new().recursive(true).mode(0o755).create(parent))
                .transpose()?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&home.path)?;
            fs::set_permissions(
                &home.path,
                Permissions::from_mode(if geteuid().is_root() { 0o711 } else { 0o700 }),
            )?;
        }
        home.path.metadata()
    };
    if create()
        .map_err(|cause| Error::file("create the cluster's home", &home.path, cause))?
        .uid()
        != geteuid().as_raw()
    {
        let message = format!("{} belongs to another user", home.path.display());
        return Err(Error::new(
            Code::Forbidden,
            message,
            "set WEIR_HOME to a folder of your own",
        ));
    }
    Ok(())
}

pub fn open_private(path: &Path) -> Result<File, Error> {
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .map_err(|cause| Error::file("open", path, cause))
}

/// In place, so that a daemon that crashed on a full disk can start again.
pub fn write_pid(role: Role, home: &Home) -> Result<(), Error> {
    let (path, line) = (role.file(home, "pid"), format!("{}\n", std::process::id()));
    let write = || {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o644)
            .open(&path)?;
        io::Write::write_all(&mut file, line.as_bytes())
            .and_then(|()| file.set_len(line.len() as u64))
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
        fs::set_permissions(&path, Permissions::from_mode(0o666)).map(|()| listener)
    };
    bind().map_err(|cause| Error::file("listen in", &home.path, cause))
}

//! A daemon's log, on standard error.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use tracing::Level;
use weir_protocol::Error;

use super::files::open_private;

/// A log file of this size becomes the one older copy that is kept. That size holds months of
/// ordinary events.
const ROTATE_AT_BYTES: i64 = 16 << 20;

/// The file that standard error is, in a daemon that is detached. The log of any other daemon is
/// left to whoever started it.
static OWN_FILE: OnceLock<Mutex<PathBuf>> = OnceLock::new();

pub fn keep_bounded(path: PathBuf) {
    OWN_FILE.get_or_init(|| path.into());
}

/// Where the next event goes.
fn writer() -> io::Stderr {
    if let Some(path) = OWN_FILE.get() {
        let path = path.lock().expect("no holder panics");
        let is_full =
            nix::sys::stat::fstat(io::stderr()).is_ok_and(|stat| stat.st_size >= ROTATE_AT_BYTES);
        if is_full {
            let rotated = rotate(&path);
            if rotated.is_err() {
                // With no room for a new file, it is better to lose the old lines than to fill the
                // disk.
                let _ = nix::unistd::ftruncate(io::stderr(), 0);
            }
        }
    }
    io::stderr()
}

fn rotate(path: &Path) -> Result<(), Error> {
    std::fs::rename(path, path.with_added_extension("1"))
        .map_err(|cause| Error::file("move", path, cause))?;
    nix::unistd::dup2_stderr(open_private(path)?).map_err(|cause| Error::file("open", path, cause))
}

pub fn start() -> Result<(), Error> {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .filter(|value| !value.is_empty())
            .map(|value| value.to_lowercase())
    };
    let refuse = |name, choices| {
        Error::invalid(
            format!("{name} is not one of its choices"),
            format!("use {choices}"),
        )
    };
    let level = setting("WEIR_LOG").map_or(Ok(Level::INFO), |level| level.parse());
    let level = level.map_err(|_| refuse("WEIR_LOG", "error, warn, info or debug"))?;
    let log = tracing_subscriber::fmt()
        .with_writer(writer)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    match setting("WEIR_LOG_FORMAT").as_deref() {
        None | Some("text") => log.init(),
        Some("json") => log.json().flatten_event(true).init(),
        Some(_) => return Err(refuse("WEIR_LOG_FORMAT", "text or json")),
    }
    Ok(())
}

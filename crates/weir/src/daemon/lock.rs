//! Keeps a second daemon out of a home.
//!
//! On one machine, `flock` does that. Between machines it may not (NFS with `nolock`), so the
//! holder also makes a claim: a file with its machine's name, which only one can create. A crash
//! leaves the claim behind. The same machine then takes it up again, and another must be told that
//! the first has gone.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use weir_client::{Home, Machine};
use weir_protocol::{Code, Error};

use super::files::open_private;
use super::options::Role;
use super::process::{self, is_same_file, listening_pid, recorded_pid};

/// A daemon that was just killed takes a moment to let go, so the lock is tried for half a second.
const LOCK_TRIES: u32 = 25;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How often a daemon checks that its claim has not been given to another machine.
const CLAIM_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The home is this process's until this is dropped.
pub struct Lock {
    file: File,
    role: Role,
    home: Home,
}

pub fn acquire(role: Role, home: &Home) -> Result<Lock, Error> {
    if let Some(elsewhere) = home.elsewhere(role.daemon()) {
        return Err(elsewhere.error());
    }
    let file = open_private(&role.file(home, "lock"))?;
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            // Somebody may have deleted the file that a running daemon has locked.
            Ok(()) if listening_pid(role, home).is_some() => {}
            Ok(()) => {
                claim(role, home)?;
                return Ok(Lock {
                    file,
                    role,
                    home: home.clone(),
                });
            }
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(cause)) => {
                let message = format!("cannot lock {}: {cause}", home.path.display());
                let hint =
                    "its file system may have no locks; set WEIR_HOME to a folder on a local disk";
                return Err(Error::new(Code::System, message, hint));
            }
        }
        std::thread::sleep(LOCK_RETRY_INTERVAL);
    }
    Err(already_running(role, home))
}

fn already_running(role: Role, home: &Home) -> Error {
    let what = if role == Role::Agent {
        "an agent"
    } else {
        "a cluster"
    };
    let place = match process::find(role, home) {
        Some(process) => format!(" (pid {})", process.pid),
        None if recorded_pid(role, home).is_some() => {
            ", perhaps on another machine or in a container".into()
        }
        None => String::new(),
    };
    Error::new(
        Code::Conflict,
        format!(
            "{what} is already running in {}{place}",
            home.path.display()
        ),
        "use it, stop it with `weir down`, or set WEIR_HOME to another folder",
    )
}

fn claim(role: Role, home: &Home) -> Result<(), Error> {
    // The usual home stays its first machine's for good, so that each machine always sees the same
    // jobs.
    if !home.chosen {
        write_claim(&home.file(Home::OWNER), home)?;
    }
    write_claim(&role.daemon().claim(home), home)
}

/// Leaves this machine's name in the file, or fails if that of another which shares the home is
/// there.
fn write_claim(path: &Path, home: &Home) -> Result<(), Error> {
    let taken = || {
        let host = Machine::load(path).map_or("another machine".into(), |other| other.host);
        let message = format!("{} is already in use by {host}", home.path.display());
        Error::new(
            Code::Conflict,
            message,
            format!(
                "try again; if that machine has gone, remove {}",
                path.display()
            ),
        )
    };
    let this = Machine::this(&home.path);
    match Machine::load(path) {
        Some(named) if named.shares(&home.path) => {
            return if named.is_this() {
                Ok(())
            } else {
                Err(taken())
            };
        }
        // On a local disk, the lock has shown that the claim is left over.
        Some(_) => drop(fs::remove_file(path)),
        None if !this.has_home_on_network && path.exists() => drop(fs::remove_file(path)),
        None => {}
    }
    let create = || {
        let mut draft = tempfile::NamedTempFile::new_in(&home.path)?;
        draft.write_all(&serde_json::to_vec(&this)?)?;
        if this.has_home_on_network {
            draft.as_file().sync_all()?;
        }
        draft
            .persist_noclobber(path)
            .map(drop)
            .map_err(io::Error::from)
    };
    match create() {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Err(taken()),
        Err(cause) if this.has_home_on_network => Err(Error::file("write", path, cause)),
        // On a local disk the lock is enough, and a daemon must start even if that disk is full.
        Err(_) | Ok(()) => Ok(()),
    }
}

impl Lock {
    /// False if the home has been deleted, or given to another machine. Its files are then somebody
    /// else's.
    pub fn is_held(&self) -> bool {
        let at_path = self.role.file(&self.home, "lock").metadata();
        let (Ok(at_path), Ok(locked)) = (at_path, self.file.metadata()) else {
            return false;
        };
        is_same_file(&at_path, &locked) && other_claimant(self.role, &self.home).is_none()
    }

    /// Ends the process if somebody removes its claim and starts a daemon on another machine. An
    /// orderly stop would write to a store that is no longer this machine's.
    pub fn exit_when_claimed_by_another(&self) {
        let role = self.role;
        let home = self.home.clone();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(CLAIM_CHECK_INTERVAL);
                if let Some(other) = other_claimant(role, &home) {
                    tracing::error!(
                        host = other.host,
                        "stopping, as another machine has taken over this home"
                    );
                    std::process::exit(1);
                }
            }
        });
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.is_held() {
            let _ = fs::remove_file(self.role.daemon().claim(&self.home));
        }
    }
}

fn other_claimant(role: Role, home: &Home) -> Option<Machine> {
    Machine::load(&role.daemon().claim(home))
        .filter(|named| !named.is_this() && named.shares(&home.path))
}

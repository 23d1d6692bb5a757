//! Keeps a second daemon out of a home, and finds the one that is in it.
//!
//! On one machine, `flock` does that. Between machines it may not (NFS with `nolock`), so the holder also makes a
//! claim: a file with its machine's name, which only one can create. A crash leaves the claim behind. The same machine
//! then takes it up again, and another must be told that the first has gone.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use weir_client::{Home, Machine, short_path};
use weir_protocol::{Code, Error};

use super::Role;
use super::files::open_private;

/// A daemon that was just killed takes a moment to let go: this many tries, this far apart.
const TRIES: u32 = 25;
const PAUSE: Duration = Duration::from_millis(20);
/// How often a daemon checks that its claim has not been given to another machine.
const CLAIM_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The home is this process's until this is dropped.
pub struct Lock {
    file: File,
    role: Role,
    home: Home,
}

pub fn lock(role: Role, home: &Home) -> Result<Lock, Error> {
    if let Some(elsewhere) = home.elsewhere(role.daemon()) {
        return Err(elsewhere.error());
    }
    let file = open_private(&role.file(home, "lock"))?;
    for _ in 0..TRIES {
        match file.try_lock() {
            // Somebody may have deleted the file that a running daemon has locked.
            Ok(()) if listening_pid(role, home).is_some() => {}
            Ok(()) => {
                return claim(role, home).map(|()| Lock {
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
        std::thread::sleep(PAUSE);
    }
    Err(already_running(role, home))
}

/// The process on this machine that has the daemon's socket.
fn listening_pid(role: Role, home: &Home) -> Option<i32> {
    let folder = File::options()
        .read(true)
        .custom_flags(nix::libc::O_PATH)
        .open(&home.path)
        .ok()?;
    let stream = UnixStream::connect(short_path(&folder, role.socket())).ok()?;
    Some(getsockopt(&stream, PeerCredentials).ok()?.pid())
}

fn already_running(role: Role, home: &Home) -> Error {
    let what = if role == Role::Agent {
        "an agent"
    } else {
        "a cluster"
    };
    let place = match running(role, home) {
        Some(process) => format!(" (pid {})", process.pid),
        None if pid_in(role, home).is_some() => {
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
    // The usual home stays its first machine's for good, so that each machine always sees the same jobs.
    if !home.chosen {
        put_name(&home.file(Home::OWNER), home)?;
    }
    put_name(&role.daemon().claim(home), home)
}

/// Leaves this machine's name in the file, or fails if that of another which shares the home is there.
fn put_name(path: &Path, home: &Home) -> Result<(), Error> {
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
        // On a local disk, the lock has shown that it is left over.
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
    /// It is not, if the home has been deleted, or given to another machine. Its files are then somebody else's.
    pub fn is_held(&self) -> bool {
        let at_path = self.role.file(&self.home, "lock").metadata();
        let is_same_file =
            at_path.and_then(|at_path| Ok(is_same(&at_path, &self.file.metadata()?)));
        is_same_file.unwrap_or(false) && other_claimant(self.role, &self.home).is_none()
    }

    /// Ends the process if somebody removes its claim and starts a daemon on another machine. An orderly stop would
    /// write to a store that is no longer this machine's.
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

fn is_same(one: &fs::Metadata, other: &fs::Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

fn pid_in(role: Role, home: &Home) -> Option<i32> {
    fs::read_to_string(role.file(home, "pid"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// Only links with the lock's name are followed, as any other could lead to a mount that hangs.
fn has_lock_open(pid: i32, role: Role, home: &Home) -> io::Result<bool> {
    let path = role.file(home, "lock");
    let lock = path.metadata()?;
    for open in fs::read_dir(format!("/proc/{pid}/fd"))?.flatten() {
        let has_its_name =
            fs::read_link(open.path()).is_ok_and(|target| target.file_name() == path.file_name());
        if has_its_name
            && open
                .path()
                .metadata()
                .is_ok_and(|file| is_same(&file, &lock))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A daemon on this machine. The handle stays its own, even if another process is given its pid.
pub struct Process {
    pub pid: i32,
    pub handle: OwnedFd,
}

impl Process {
    pub fn may_be_signalled(&self) -> bool {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid), None).is_ok()
    }
}

/// The pid file may be left from a crash, or be another machine's. So the process that it names must also have the
/// lock open or, as another user's files cannot be seen, be the one that listens on the socket. That proof also
/// finds a daemon that has another host name, as in a container.
pub fn running(role: Role, home: &Home) -> Option<Process> {
    let pid = pid_in(role, home)?;
    let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let is_the_daemon =
        has_lock_open(pid, role, home).unwrap_or(false) || listening_pid(role, home) == Some(pid);
    is_the_daemon.then_some(Process { pid, handle })
}

//! Finds the daemon that runs in a home on this machine.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use weir_client::{Home, short_path};

use super::options::Role;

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

/// The pid file may be left from a crash, or be another machine's. So the process that it names
/// must also have the lock open or, as another user's files cannot be seen, be the one that listens
/// on the socket. That proof also finds a daemon that has another host name, as in a container.
pub fn find(role: Role, home: &Home) -> Option<Process> {
    let pid = recorded_pid(role, home)?;
    let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let is_the_daemon =
        has_lock_open(pid, role, home).unwrap_or(false) || listening_pid(role, home) == Some(pid);
    is_the_daemon.then_some(Process { pid, handle })
}

/// The process on this machine that has the daemon's socket.
pub fn listening_pid(role: Role, home: &Home) -> Option<i32> {
    let folder = File::options()
        .read(true)
        .custom_flags(nix::libc::O_PATH)
        .open(&home.path)
        .ok()?;
    let stream = UnixStream::connect(short_path(&folder, role.socket())).ok()?;
    Some(getsockopt(&stream, PeerCredentials).ok()?.pid())
}

pub fn is_same_file(one: &fs::Metadata, other: &fs::Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

pub fn recorded_pid(role: Role, home: &Home) -> Option<i32> {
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
        let has_same_name =
            fs::read_link(open.path()).is_ok_and(|target| target.file_name() == path.file_name());
        if has_same_name
            && open
                .path()
                .metadata()
                .is_ok_and(|file| is_same_file(&file, &lock))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

//! Makes a daemon the one that this machine's users find, and keeps them from starting private
//! clusters beside it.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use nix::unistd::geteuid;
use tokio::net::UnixListener;
use weir_client::{Client, Home, MACHINE_SOCKET, MEMBER_LINK, MEMBER_MARK, Remote};
use weir_protocol::{Code, Error};

use super::options::Role;

/// Users are told that no cluster is running for up to this long after the machine has come free.
const CLAIM_INTERVAL: Duration = Duration::from_millis(500);
/// The home that the systemd units name.
const UNITS_HOME: &str = "/var/lib/weir";

/// Two clusters on one machine would hand out the same GPUs, so a second starts only if `WEIR_HOME`
/// asks.
pub async fn claim_machine(
    role: Role,
    home: &Home,
    remote: Option<&Remote>,
) -> Result<Option<UnixListener>, Error> {
    // Other users would not talk to a manager that is not root's, so it leaves them to an agent.
    if role == Role::Manager && !geteuid().is_root() {
        return Ok(None);
    }
    match UnixListener::bind(MACHINE_SOCKET) {
        Ok(listener) => return Ok(Some(listener)),
        Err(cause)
            if cause.kind() != ErrorKind::AddrInUse || home.chosen || role == Role::Manager =>
        {
            return Ok(None);
        }
        Err(_) => {}
    }
    // No daemon can be in this home, so the client asks at the machine's socket.
    let no_home = Home {
        path: "/proc/self/none".into(),
        chosen: false,
    };
    let theirs = Client::new(no_home).cluster().await;
    let message = match (theirs, remote) {
        // The daemon that has the machine is this agent's own manager.
        (Ok(theirs), Some(ours))
            if theirs
                .addresses
                .iter()
                .any(|address| ours.addresses.contains(address)) =>
        {
            return Ok(None);
        }
        (Err(error), _) if error.code == Code::Forbidden => error.message,
        _ => "this machine already belongs to a cluster".into(),
    };
    Err(Error::new(
        Code::Conflict,
        message,
        "use that one, stop it, or set WEIR_HOME to start one that overlaps it",
    ))
}

/// Waits for a machine that was taken to come free. Only root's daemon goes on trying, as other
/// users talk to no other.
pub async fn claim_machine_later(home: &Home) -> UnixListener {
    static HAS_WARNED: std::sync::Once = std::sync::Once::new();
    if !geteuid().is_root() {
        return std::future::pending().await;
    }
    HAS_WARNED.call_once(|| {
        tracing::warn!(
            "another daemon answers this machine's users; this one will once that has stopped"
        );
    });
    loop {
        // A daemon in a home of its own must not catch the users of a member machine while their
        // real one restarts.
        let is_members_home = !home.chosen || home.path == Path::new(UNITS_HOME);
        let may_claim = is_members_home || !Path::new(MEMBER_MARK).exists();
        if may_claim && let Ok(listener) = UnixListener::bind(MACHINE_SOCKET) {
            tracing::info!("this daemon now answers this machine's users");
            return listener;
        }
        tokio::time::sleep(CLAIM_INTERVAL).await;
    }
}

/// Marks the machine as a member of a cluster. Only root can, and errors are not worth failing for.
pub fn mark_as_member(role: Role, home: &Home) {
    let _ = std::fs::create_dir(MEMBER_MARK);
    let _ = std::fs::remove_file(MEMBER_LINK);
    let _ = std::os::unix::fs::symlink(role.options_file(home), MEMBER_LINK);
}

/// Takes away the marks that this home's daemon made, and says whether there were any.
pub fn unmark_as_member(home: &Home) -> bool {
    let is_linked =
        std::fs::read_link(MEMBER_LINK).is_ok_and(|options| options.parent() == Some(&home.path));
    let mut had_marks = false;
    if is_linked {
        had_marks |= std::fs::remove_file(MEMBER_LINK).is_ok();
    }
    if is_linked || (!home.chosen && home.daemon().is_some()) {
        had_marks |= std::fs::remove_dir(MEMBER_MARK).is_ok();
    }
    had_marks
}

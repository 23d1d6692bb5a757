//! Says why no cluster answers, and what to do about it.

use std::io::ErrorKind;
use std::path::Path;

use super::{Daemon, Home};
use weir_protocol::{Code, Error};

/// Tells other users that this machine belongs to a cluster, also while its daemon is away. The
/// systemd units make it, and so does a manager or agent in root's usual home, until `weir down`.
pub const MEMBER_MARK: &str = "/run/weir";
/// A mark for root's usual home that outlasts a reboot. The mark is a link to the daemon's options
/// in that home.
pub const MEMBER_LINK: &str = "/var/lib/weir-daemon";

/// The daemon by which this machine belongs to a cluster, if it does.
fn machines_daemon() -> Option<&'static str> {
    if let Ok(options) = std::fs::read_link(MEMBER_LINK) {
        // Users may be unable to look into root's home, so only a home that is known to have gone
        // does not count.
        let has_gone = options
            .metadata()
            .is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
        if !has_gone {
            return Some(if options.ends_with("manager.json") {
                "manager"
            } else {
                "agent"
            });
        }
    }
    Path::new(MEMBER_MARK).exists().then_some("agent")
}

impl Home {
    /// Why a private cluster must not be started here, if there is a reason.
    pub fn bar_to_private_cluster(&self) -> Option<Error> {
        if let Some(elsewhere) = Daemon::ALL
            .into_iter()
            .find_map(|daemon| self.elsewhere(daemon))
        {
            return Some(Error {
                code: Code::NoCluster,
                ..elsewhere.error()
            });
        }
        let daemon = self
            .daemon()
            .or_else(|| if self.chosen { None } else { machines_daemon() })?;
        Some(Error::new(
            Code::NoCluster,
            format!("this machine belongs to a cluster, but its {daemon} is not running"),
            format!("start it with `weir {daemon} --detach`"),
        ))
    }

    /// Whether a cluster of one machine has run here, and left its jobs.
    pub fn has_private_history(&self) -> bool {
        self.file("up.json").exists() && self.file("weir.db").exists()
    }

    /// For a client that has found nothing to connect to.
    pub fn explain_absence(&self) -> Error {
        if let Some(error) = self.bar_to_private_cluster() {
            return error;
        }
        let mut message = format!("no cluster is running in {}", self.path.display());
        let mut hint = "start one with `weir up --detach`".to_owned();
        if self.has_private_history() {
            message += ", but its jobs and their output are kept there";
            hint = "`weir up --detach` starts it again as it was, and runs what is still queued"
                .into();
        } else if let Some(host) = self.shared_folder().and_then(|shared| shared.other_owner()) {
            message +=
                &format!(", which is this machine's own part of a home that {host} used first");
            hint = format!(
                "your jobs on {host} are seen from there; for a cluster here, run `weir up --detach`"
            );
        }
        Error::new(Code::NoCluster, message, hint)
    }
}

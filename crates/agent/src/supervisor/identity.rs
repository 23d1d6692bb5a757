//! Whom a task runs as (R9). The supervisor keeps its real id, so that the task cannot signal it.

use std::ffi::CString;
use std::io;

use nix::unistd::{Gid, Uid, User, getgrouplist, setegid, seteuid, setgroups};

/// `None` stands for the agent's own user, when it is not root.
#[derive(Clone, Copy)]
pub struct Identity(pub Option<(Uid, Gid)>);

impl Identity {
    /// Takes on the user's groups, for tasks to inherit. `only_user` is the agent's own, if it is not root.
    pub fn assume(name: &str, only_user: Option<&str>, node: &str) -> Result<Self, String> {
        match only_user {
            Some(own) if own == name => return Ok(Self(None)),
            Some(own) => {
                return Err(format!("{node} runs only the tasks of user {own}; start its agent as root"));
            }
            None => {}
        }
        let unknown =
            |cause: String| format!("user {name} is unknown on {node}{cause}; add the account there");
        let user = User::from_name(name).map_err(|cause| unknown(format!(" ({cause})")))?;
        let User { uid, gid, name, .. } = user.ok_or_else(|| unknown(String::new()))?;
        let groups =
            getgrouplist(&CString::new(name).unwrap_or_default(), gid).and_then(|groups| setgroups(&groups));
        match groups {
            // Root in a user namespace may not set its groups, and has no others to shed.
            Err(_) if uid.is_root() => Ok(Self(None)),
            Err(cause) => Err(format!("cannot take on the user's groups on {node}: {cause}")),
            Ok(()) => Ok(Self(Some((uid, gid)))),
        }
    }

    /// Does something with only the user's rights.
    pub fn act<T>(self, work: impl FnOnce() -> T) -> io::Result<T> {
        let Some((uid, gid)) = self.0.filter(|(uid, _)| !uid.is_root()) else { return Ok(work()) };
        // Whatever `fs.suid_dumpable` says, the user must not reach our memory by way of /proc/self.
        let result = setegid(gid)
            .and_then(|()| seteuid(uid))
            .and_then(|()| nix::sys::prctl::set_dumpable(false))
            .map(|()| work());
        seteuid(Uid::current())
            .and_then(|()| setegid(Gid::current()))
            .expect("the real ids can always be resumed");
        Ok(result?)
    }
}

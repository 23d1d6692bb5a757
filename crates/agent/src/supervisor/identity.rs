//! Whom a task runs as (R9). The supervisor keeps its own ids, so that the task cannot signal it.

use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, User};
use weir_client::users::group_ids;

use super::spawn::set_thread_groups;

/// A grant may run short tasks for days. They share one answer from the directory for this long, so
/// that they do not flood it, and a change to the user's groups still applies at once as people see
/// it.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// The ids that a task takes on, or `None` if the supervisor's own are right.
pub type Ids = Option<(Uid, Gid)>;

/// Why a task cannot run as its user, in words that name the node.
pub enum NoIdentity {
    Refused(String),
    /// The directory has failed, so nothing is known of the user.
    Outage(String),
}

/// The user of one grant's tasks.
pub struct Identity {
    name: String,
    /// The agent's own user, if that is not root.
    only_user: Option<String>,
    node: String,
    last_answer: Mutex<Option<Answer>>,
}

struct Answer {
    ids: Ids,
    at: Instant,
    /// Only this thread has the user's groups.
    thread: ThreadId,
}

impl Identity {
    pub fn new(name: String, only_user: Option<String>, node: String) -> Self {
        Self {
            name,
            only_user,
            node,
            last_answer: Mutex::new(None),
        }
    }

    /// Gives the calling thread the user's groups, and returns the ids. This waits for the
    /// directory, however long that takes.
    pub fn assume(&self) -> Result<Ids, NoIdentity> {
        match &self.only_user {
            Some(own) if *own == self.name => return Ok(None),
            Some(own) => {
                return Err(NoIdentity::Refused(format!(
                    "the agent on {} runs only the tasks of user {own}; start it as root",
                    self.node
                )));
            }
            None => {}
        }
        let mut last_answer = self
            .last_answer
            .lock()
            .expect("a panic ends the supervisor");
        let thread = thread::current().id();
        if let Some(answer) = &*last_answer
            && answer.thread == thread
            && answer.at.elapsed() < FRESH_FOR
        {
            return Ok(answer.ids);
        }
        let ids = self.look_up()?;
        *last_answer = Some(Answer {
            ids,
            at: Instant::now(),
            thread,
        });
        Ok(ids)
    }

    fn look_up(&self) -> Result<Ids, NoIdentity> {
        let Self { name, node, .. } = self;
        let outage = |what: &str, cause: Errno| {
            let remedy = "check the node's directory service, such as LDAP";
            NoIdentity::Outage(format!(
                "cannot look up {what} {name} on {node}: {}; {remedy}",
                cause.desc()
            ))
        };
        // The library reports `errno`, which a module that fails may leave as it was.
        Errno::clear();
        let Some(user) = User::from_name(name).map_err(|cause| outage("user", cause))? else {
            return Err(NoIdentity::Refused(format!(
                "user {name} is unknown on {node}; add the account there"
            )));
        };
        let groups = group_ids(&user).map_err(|cause| outage("the groups of", cause))?;
        match set_thread_groups(&groups) {
            // Root in a user namespace may not set its groups, and has no others to shed.
            Err(_) if user.uid.is_root() => Ok(None),
            Err(cause) => Err(NoIdentity::Refused(format!(
                "cannot take on the user's groups on {node}: {cause}"
            ))),
            Ok(()) if user.uid.is_root() && user.gid == Gid::current() => Ok(None),
            Ok(()) => Ok(Some((user.uid, user.gid))),
        }
    }
}

//! Makes a task's process. That takes looking up its user, and waiting for the process to become
//! its program, and either may hang for ever. `threads.rs` keeps the supervisor going meanwhile.

use std::io;
use std::os::unix::fs::fchown;
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;

use super::child::Process;
use super::identity::{Identity, NoIdentity};
use super::progress::{Progress, Stage};
use super::spawn::Spawner;
use crate::oom_score::OomScore;

/// Why no process was made.
pub enum NoProcess {
    User(NoIdentity),
    System(Errno),
}

/// It is set once a start is over. `Ok` means that the process has become its program or has ended.
pub type Completion = Arc<OnceLock<Result<(), NoProcess>>>;

pub struct StartRequest {
    pub identity: Arc<Identity>,
    pub process: Process,
    pub completion: Completion,
}

pub struct Starter {
    spawner: Spawner,
    oom_score: Arc<OomScore>,
}

impl Starter {
    /// The caller must have blocked every signal, and have no other thread.
    pub fn new(oom_score: Arc<OomScore>) -> io::Result<Self> {
        Ok(Self {
            spawner: Spawner::new()?,
            oom_score,
        })
    }

    pub fn progress(&self) -> &'static Progress {
        self.spawner.progress
    }

    /// Sets the request's completion, and says whether a process was made.
    pub fn start(&mut self, request: StartRequest) -> bool {
        let result = self.make_process(&request.identity, &request.process);
        request.completion.get_or_init(|| result).is_ok()
    }

    fn make_process(&mut self, identity: &Identity, process: &Process) -> Result<(), NoProcess> {
        let ids = identity.assume().map_err(NoProcess::User)?;
        self.spawner.progress.enter(Stage::Prepare);
        if let Some((uid, _)) = ids {
            for stream in process.streams.iter().flatten() {
                // Only a pipe's owner can open it again, as /dev/stdout. The task can do without
                // that.
                let _ = fchown(stream, Some(uid.as_raw()), None);
            }
        }
        self.oom_score
            .take_on_a_tasks(process.setting.reserves_memory);
        self.spawner.spawn(process, ids).map_err(NoProcess::System)
    }
}

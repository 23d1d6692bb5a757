//! The thread that starts a supervisor's tasks.
//!
//! Looking up a user, and waiting for a new process to become its program, may hang for ever. So this thread does both,
//! and the main thread stays free to apply limits and orders. The main thread is not woken for a start that succeeds.

use std::io;
use std::os::unix::fs::fchown;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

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

/// It is set once the thread has done with a start. `Ok` means that the process has become its program or has ended.
pub type Completion = Arc<OnceLock<Result<(), NoProcess>>>;

struct Request {
    identity: Arc<Identity>,
    process: Process,
    completion: Completion,
}

pub struct Starter {
    requests: Sender<Request>,
    pub progress: &'static Progress,
}

impl Starter {
    /// The caller must have blocked every signal, and have no other thread.
    pub fn new() -> io::Result<Self> {
        let mut spawner = Spawner::new()?;
        let oom_score = OomScore::new()?;
        let progress = spawner.progress;
        let (requests, queue) = channel::<Request>();
        std::thread::Builder::new().spawn(move || {
            for request in queue {
                let result = start(&mut spawner, &oom_score, &request);
                let has_failed = result.is_err();
                request.completion.get_or_init(|| result);
                if has_failed {
                    // No child will end, so the main thread is woken as if one had.
                    let _ = kill(Pid::this(), Signal::SIGCHLD);
                }
            }
        })?;
        Ok(Self { requests, progress })
    }

    /// Returns at once. The process first tries its candidate `found`, where the one before it found the program.
    pub fn start(&self, identity: Arc<Identity>, process: Process, found: Option<usize>) -> Completion {
        self.progress.reset(found);
        let completion = Completion::default();
        let request = Request { identity, process, completion: completion.clone() };
        self.requests.send(request).expect("the thread lives as long as the supervisor");
        completion
    }
}

fn start(spawner: &mut Spawner, oom_score: &OomScore, request: &Request) -> Result<(), NoProcess> {
    let Request { identity, process, .. } = request;
    let ids = identity.assume().map_err(NoProcess::User)?;
    spawner.progress.enter(Stage::Prepare);
    if let Some((uid, _)) = ids {
        for stream in process.streams.iter().flatten() {
            // Only a pipe's owner can open it again, as /dev/stdout. The task can do without that.
            let _ = fchown(stream, Some(uid.as_raw()), None);
        }
    }
    oom_score.lend(process.setting.reserves_memory, || spawner.spawn(process, ids)).map_err(NoProcess::System)
}

//! How far a task's start has got. The new process writes that to shared memory, so telling costs
//! no system call.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};

use nix::errno::Errno;
use nix::unistd::Pid;

/// The step that a start is at, or at which it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    LookUpUser,
    /// The steps that touch no file of the user's. If one of them fails, the node is at fault.
    Prepare,
    Folder,
    Output,
    TemporaryFolders,
    Search,
    /// The search failed, though the task's folder has a file of that name.
    OnlyInFolder,
    Execute,
}

/// Every stage, for reading one back from its number.
const STAGES: [Stage; 8] = [
    Stage::LookUpUser,
    Stage::Prepare,
    Stage::Folder,
    Stage::Output,
    Stage::TemporaryFolders,
    Stage::Search,
    Stage::OnlyInFolder,
    Stage::Execute,
];

/// The progress of a supervisor's current task. All zeroes are a valid value, and 0 in a field
/// stands for none.
pub struct Progress {
    pid: AtomicI32,
    stage: AtomicU8,
    errno: AtomicI32,
    /// The index of the program among its candidates, counted from 1.
    found: AtomicUsize,
    is_cancelled: AtomicBool,
}

impl Progress {
    /// Prepares for the next start, which tries the candidate `found` first. The last start's
    /// process must have gone.
    pub fn reset(&self, found: Option<usize>) {
        self.pid.store(0, SeqCst);
        self.enter(Stage::LookUpUser);
        self.errno.store(0, SeqCst);
        self.set_found(found);
        self.is_cancelled.store(false, SeqCst);
    }

    /// Where the kernel is to write the new process's id, which it does before the process runs.
    pub fn pid_address(&self) -> *mut i32 {
        self.pid.as_ptr()
    }

    pub fn pid(&self) -> Option<Pid> {
        let pid = self.pid.load(SeqCst);
        (pid != 0).then(|| Pid::from_raw(pid))
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.store(stage as u8, SeqCst);
    }

    pub fn stage(&self) -> Stage {
        let number = self.stage.load(SeqCst);
        STAGES
            .into_iter()
            .find(|&stage| stage as u8 == number)
            .unwrap_or(Stage::Prepare)
    }

    pub fn fail(&self, cause: Errno) {
        self.errno.store(cause as i32, SeqCst);
    }

    pub fn failure(&self) -> Option<Errno> {
        let errno = self.errno.load(SeqCst);
        (errno != 0).then(|| Errno::from_raw(errno))
    }

    pub fn set_found(&self, index: Option<usize>) {
        self.found.store(index.map_or(0, |index| index + 1), SeqCst);
    }

    pub fn found(&self) -> Option<usize> {
        self.found.load(SeqCst).checked_sub(1)
    }

    /// A process that is made after this exits at once. One that was made before it can be found
    /// and signalled.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(SeqCst)
    }
}

//! The `oom_score_adj` that the daemon, the supervisors and new tasks have.
//!
//! When memory runs out, the kernel kills the process with the highest score. That is the process's
//! memory in thousandths of all that there is, plus its adjustment. `memory_guard` refines the
//! adjustments of running tasks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicI32, Ordering};

/// Where this process's adjustment is read and set.
const OWN_FILE: &str = "/proc/self/oom_score_adj";
/// The adjustment that systemd gives D-Bus. At -1000, even a daemon that was itself the cause could
/// not be killed.
const DAEMON: i32 = -900;
/// Tasks stay this far above the daemon, also where it has no right to lower itself.
const ABOVE_DAEMON: i32 = 50;
/// The adjustment of a task that reserves no memory, which leaves room for `HIGHEST` to stand out.
pub const UNRESERVED: i32 = 900;
/// The most that the kernel takes.
pub const HIGHEST: i32 = 1000;

/// Makes this process, and the supervisors that it starts, the last that the kernel kills. Only
/// root may.
pub fn protect_daemon() {
    if own().is_ok_and(|own| own > DAEMON) {
        let _ = fs::write(OWN_FILE, DAEMON.to_string());
    }
}

pub fn own() -> io::Result<i32> {
    fs::read_to_string(OWN_FILE)?
        .trim()
        .parse()
        .map_err(io::Error::other)
}

/// The lowest adjustment that a task gets, which is that of one that reserves its memory.
pub fn lowest_for_tasks(daemon: i32) -> i32 {
    (daemon.max(0) + ABOVE_DAEMON).min(HIGHEST)
}

/// A supervisor's own adjustment.
pub struct OomScore {
    file: File,
    own: i32,
    current: AtomicI32,
}

impl OomScore {
    pub fn new() -> io::Result<Self> {
        let own = own()?;
        Ok(Self {
            file: File::options().write(true).open(OWN_FILE)?,
            own,
            current: own.into(),
        })
    }

    /// Takes on a task's adjustment, so that the next child inherits it. That costs far less than
    /// having each child open its own file in /proc. Between quick tasks it is kept, as the
    /// supervisor then spends its time on starts anyway.
    pub fn set_for_next_task(&self, reserves_memory: bool) {
        let lowest = lowest_for_tasks(self.own);
        self.set(if reserves_memory {
            lowest
        } else {
            UNRESERVED.max(lowest)
        });
    }

    pub fn restore(&self) {
        self.set(self.own);
    }

    fn set(&self, adjustment: i32) {
        let previous = self.current.swap(adjustment, Ordering::SeqCst);
        if previous != adjustment {
            // Some sandboxes forbid this write, which is no reason to run nothing.
            let _ = self.file.write_at(adjustment.to_string().as_bytes(), 0);
        }
    }
}

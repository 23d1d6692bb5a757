//! Tells the supervisor whether the user's program has started. Until a wrapper has said, its task
//! counts as starting, and the supervisor kills it if that takes too long, as on a hung mount.

use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, RawFd};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use weir_protocol::agent::START_FAILURE_VARIABLE;
use weir_protocol::text::shorten;

use super::env_var;
use crate::error::SlurmError;

/// The exit code that a shell gives for a program that it cannot run, and the supervisor for its
/// own failures to start one.
pub const CANNOT_START: u8 = 126;
/// The supervisor reads 4 KiB, and a character may take four bytes.
const LONGEST_CAUSE: usize = 1000;

/// The pipe to the supervisor. Dropping it unwritten says that the program has started.
pub struct StartReport(Option<File>);

impl StartReport {
    /// A wrapper calls this once, before it opens any file.
    pub fn take() -> Self {
        let number = env_var::<RawFd>(START_FAILURE_VARIABLE)
            .filter(|&number| number > nix::libc::STDERR_FILENO);
        // SAFETY: the supervisor opened the descriptor for this process, in which nothing else owns
        // it.
        #[allow(unsafe_code)]
        let pipe = number.map(|number| unsafe { File::from_raw_fd(number) });
        if let Some(pipe) = &pipe {
            // This fails only for a descriptor that is not open, which no child could inherit
            // either.
            let _ = fcntl(pipe, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
        }
        Self(pipe)
    }

    /// Reports that the program cannot start. The manager then tries the task on other nodes, and
    /// gives this cause if it starts on none.
    pub fn fail(self, error: &SlurmError) {
        if let Some(mut pipe) = self.0 {
            // If the supervisor has gone, there is nobody to tell.
            let _ = pipe.write_all(shorten(&error.cause(), LONGEST_CAUSE).as_bytes());
        }
    }
}

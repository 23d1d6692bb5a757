//! A task's start, from the request until its program runs, and the wording of what went wrong with
//! it.

use std::ffi::CString;
use std::io::{self, ErrorKind, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use weir_protocol::agent::{Outcome, Program};
use weir_protocol::text::shorten;
use weir_protocol::units::show_duration;

use super::grant_cgroup::GrantCgroup;
use super::identity::NoIdentity;
use super::progress::{Progress, Stage};
use super::starter::{Completion, NoProcess};

/// The exit code that a shell gives for a program that it cannot run.
pub const CANNOT_RUN: i32 = 126;
/// The exit code that a shell gives for a program that it cannot find.
const NOT_FOUND: i32 = 127;
/// A shell gives this plus the signal's number for a program that a signal killed.
const SIGNAL_EXIT_BASE: i32 = 128;
/// A wrapper's cause is a line or two. More than this is dropped, as the manager stores it.
const MAX_CAUSE_BYTES: usize = 4 << 10;
/// A program's name is cut to this in a message, as an argument may be far too long to show.
const MAX_NAME_CHARS: usize = 200;

/// Why a task's program never began.
#[derive(Debug)]
pub enum Failure {
    /// No task can start here. This one goes back untouched, and the node is set aside.
    Node(String),
    /// This task cannot start here, though it may on another node. The cause names the node.
    UnfitNode { code: i32, cause: String },
    /// This task cannot start here, because a directory or file server has failed. It is worth
    /// trying again later.
    Outage(String),
    /// This task would fail in the same way on any node.
    Task { code: i32, cause: String },
    /// The task was stopped first.
    Cancelled,
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Node(format!("cannot start a process: {cause}"))
    }
}

/// What a grant's starts have in common.
pub struct Context {
    pub program: Arc<Program>,
    pub node: String,
    pub is_step: bool,
}

/// The pipe on which one of Weir's own wrappers says why it cannot start the user's program.
pub struct WrapperPipe {
    /// `None` once the wrapper has closed its end.
    reader: Option<PipeReader>,
    cause: Vec<u8>,
}

impl WrapperPipe {
    /// The pipe must not block.
    pub fn new(reader: PipeReader) -> Self {
        Self {
            reader: Some(reader),
            cause: Vec::new(),
        }
    }

    fn read(&mut self) {
        let Some(reader) = &mut self.reader else {
            return;
        };
        let mut buffer = [0; MAX_CAUSE_BYTES];
        match reader.read(&mut buffer) {
            Ok(length @ 1..) => {
                self.cause.extend(&buffer[..length]);
                self.cause.truncate(MAX_CAUSE_BYTES);
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            _ => self.reader = None,
        }
    }
}

pub struct Start {
    pub context: Arc<Context>,
    pub progress: &'static Progress,
    pub completion: Completion,
    pub wrapper: Option<WrapperPipe>,
    pub program_name: CString,
    pub output_path: Option<CString>,
    pub grant_cgroup: Arc<GrantCgroup>,
}

impl Start {
    /// Whether the user's program has yet to begin.
    pub fn is_pending(&self) -> bool {
        self.completion.get().is_none() || self.pipe().is_some()
    }

    /// Whether the user's program has begun, unless its process was killed first.
    pub fn has_succeeded(&self) -> bool {
        let has_cause = self
            .wrapper
            .as_ref()
            .is_some_and(|wrapper| !wrapper.cause.is_empty());
        !self.is_pending()
            && !self.made_no_process()
            && self.progress.failure().is_none()
            && !has_cause
    }

    /// Whether the start has failed with no process made, so that there is none to wait for.
    pub fn made_no_process(&self) -> bool {
        self.completion.get().is_some_and(Result::is_err)
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.wrapper.as_ref()?.reader.as_ref().map(AsFd::as_fd)
    }

    pub fn read_pipe(&mut self) {
        if let Some(wrapper) = &mut self.wrapper {
            wrapper.read();
        }
    }

    /// Why the program never began, if it did not. `outcome` is how the first process ended.
    pub fn failure(&mut self, outcome: Option<&Outcome>) -> Option<Failure> {
        match self.completion.get() {
            Some(Err(NoProcess::User(NoIdentity::Refused(cause)))) => {
                return Some(Failure::UnfitNode {
                    code: CANNOT_RUN,
                    cause: cause.clone(),
                });
            }
            Some(Err(NoProcess::User(NoIdentity::Outage(cause)))) => {
                return Some(Failure::Outage(cause.clone()));
            }
            // Stopping a task closes its cgroup to new processes, which is no fault of the node.
            Some(Err(NoProcess::System(_))) if self.progress.is_cancelled() => {
                return Some(Failure::Cancelled);
            }
            Some(Err(NoProcess::System(cause))) => {
                return Some(self.explain(Stage::Prepare, *cause));
            }
            _ => {}
        }
        if let Some(cause) = self.progress.failure() {
            return Some(self.explain(self.progress.stage(), cause));
        }
        self.read_pipe();
        let wrapper = self
            .wrapper
            .as_ref()
            .filter(|wrapper| !wrapper.cause.is_empty())?;
        let code = match outcome {
            Some(&Outcome::Exited(code @ 1..)) => code,
            Some(&Outcome::Signalled(signal)) => SIGNAL_EXIT_BASE + signal,
            _ => CANNOT_RUN,
        };
        let cause = String::from_utf8_lossy(&wrapper.cause);
        Some(Failure::UnfitNode {
            code,
            cause: format!("cannot start on {}: {}", self.context.node, cause.trim()),
        })
    }

    /// The cause for a start that is given up, after it has been pending for `waited`.
    pub fn explain_hang(&self, waited: Duration) -> String {
        let stage = self.progress.stage();
        let step = match self.completion.get() {
            Some(_) => "open the job's folder, files or program".into(),
            None => self.describe(stage),
        };
        let suspect = match stage {
            Stage::LookUpUser => "directory service, such as LDAP",
            _ => "mounts, and their servers",
        };
        // The manager compares causes between nodes, so the time is rounded.
        let waited = show_duration(Duration::from_secs(waited.as_secs()));
        let node = &self.context.node;
        format!(
            "cannot {step} on {node}: there was no answer in {waited}; check the node's {suspect}"
        )
    }

    /// What a stage does, to follow "cannot".
    fn describe(&self, stage: Stage) -> String {
        let program = &self.context.program;
        match stage {
            Stage::LookUpUser => format!("look up user {}", program.user),
            Stage::Prepare => "start a process".into(),
            Stage::Folder => format!("enter the folder {}", program.run.folder.lossy()),
            Stage::Output => {
                let path = self.output_path.as_deref().unwrap_or_default();
                format!("write the output to {}", path.to_string_lossy())
            }
            Stage::TemporaryFolders => "reach the folder of TMPDIR or XDG_RUNTIME_DIR".into(),
            Stage::Search | Stage::OnlyInFolder | Stage::Execute => {
                format!(
                    "run `{}`",
                    shorten(&self.program_name.to_string_lossy(), MAX_NAME_CHARS)
                )
            }
        }
    }

    /// Words an error at a stage, and decides whether the task or the node is at fault.
    fn explain(&self, stage: Stage, errno: Errno) -> Failure {
        let say = |cause: &str, remedy: &str| {
            format!(
                "cannot {} on {}: {cause}; {remedy}",
                self.describe(stage),
                self.context.node
            )
        };
        let unfit = |code, cause: &str, remedy| Failure::UnfitNode {
            code,
            cause: say(cause, remedy),
        };
        let own_fault = |cause: &str, remedy| Failure::Task {
            code: CANNOT_RUN,
            cause: say(cause, remedy),
        };
        let has_space = self.program_name.as_bytes().contains(&b' ');
        match (stage, errno) {
            (Stage::Prepare, Errno::ECANCELED) => Failure::Cancelled,
            (_, Errno::ENOMEM) if self.grant_cgroup.memory_limit() > 0 || self.context.is_step => {
                own_fault("it is out of memory", "raise --mem")
            }
            (Stage::Prepare, Errno::EAGAIN) if self.grant_cgroup.user_is_short_of_processes() => {
                unfit(
                    CANNOT_RUN,
                    "its user's tasks have all the processes that one user may have there",
                    "end some, or use fewer threads",
                )
            }
            (Stage::Prepare, Errno::EAGAIN) if self.context.is_step => own_fault(
                "its job has as many processes as it may",
                "start fewer at once",
            ),
            (Stage::LookUpUser | Stage::Prepare | Stage::TemporaryFolders, _) => {
                io::Error::from(errno).into()
            }
            (
                _,
                Errno::EIO | Errno::ESTALE | Errno::ENOTCONN | Errno::ETIMEDOUT | Errno::EHOSTDOWN,
            ) => {
                let remedy = match stage {
                    Stage::Search => "check the node's mounts, for every folder in PATH",
                    _ => "check the node's mounts",
                };
                Failure::Outage(say(errno.desc(), remedy))
            }
            (Stage::Folder, _) => unfit(
                CANNOT_RUN,
                errno.desc(),
                "create it there, or name another with --chdir",
            ),
            (Stage::Output, _) => unfit(
                CANNOT_RUN,
                errno.desc(),
                "create its folder, or change --output",
            ),
            (Stage::OnlyInFolder, _) => {
                unfit(NOT_FOUND, "it is not in PATH", "put ./ before its name")
            }
            (Stage::Execute, Errno::ENOENT) => unfit(
                NOT_FOUND,
                "its interpreter is missing",
                "check its #! line, and that it has Unix line endings",
            ),
            (_, Errno::ENOENT) if has_space => unfit(
                NOT_FOUND,
                "no such program",
                "to run a shell line, use sh -c '...'",
            ),
            (_, Errno::ENOENT) => unfit(
                NOT_FOUND,
                "no such program",
                "check its name and PATH, or give its full path",
            ),
            (_, Errno::EACCES) => unfit(
                CANNOT_RUN,
                "permission denied",
                "check that it is a program, and run chmod +x on it",
            ),
            (_, Errno::E2BIG) => own_fault(
                errno.desc(),
                "shorten its command or environment, or raise `ulimit -s`",
            ),
            _ => unfit(
                CANNOT_RUN,
                errno.desc(),
                "check that it runs there outside Weir",
            ),
        }
    }
}

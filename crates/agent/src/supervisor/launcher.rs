//! Starts a program's tasks. What they have in common is prepared once for the grant.

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use weir_api::agent::{Gang, LogId, Program, TASK_TOKEN_VARIABLE, TOKEN_VARIABLE, TaskSpec};
use weir_api::text::{OsText, shorten};
use weir_api::{LINE_PLACEHOLDER, PatternValues, expand_pattern};

use crate::folder::log_path;
use crate::link::Binding;

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";
/// A submitter that is itself a task has these, and they must not pass for this task's.
const TASK_VARIABLES: [&str; 5] = ["WEIR_TASK", "WEIR_ATTEMPT", "WEIR_LINE", "WEIR_GANG_SIZE", "WEIR_NODES"];
const RANK_VARIABLES: [&str; 2] = ["RANK", "PET_NODE_RANK"];

/// Why a task could not start, with the exit code that a shell would give.
#[derive(Debug)]
pub struct Fault {
    pub code: i32,
    pub cause: String,
}

impl Fault {
    fn new(code: i32, cause: String) -> Self {
        Self { code, cause }
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::new(126, format!("the node cannot start a process: {cause}; check its limits with `ulimit -a`"))
    }
}

impl From<Errno> for Fault {
    fn from(cause: Errno) -> Self {
        io::Error::from(cause).into()
    }
}

pub struct Launcher {
    pub program: Arc<Program>,
    node: String,
    logs: PathBuf,
    environment: Vec<CString>,
    /// The variables that only Weir sets.
    reserved: Vec<&'static str>,
    null: Rc<File>,
    /// The last name looked up in `PATH`, and where it was found.
    found: Option<(Vec<u8>, PathBuf)>,
}

/// The manager refuses text with a NUL, so none is cut short here.
fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}

fn is_one_of(names: &[&str], entry: &OsText) -> bool {
    names.iter().any(|name| entry.variable() == name.as_bytes())
}

/// torch.distributed reads the plain names, and torchrun its options from those with `PET_`. To both, each
/// task is a machine of its own, as it sees only its own GPUs.
fn gang_variables(gang: &Gang, gpus: usize) -> Vec<(&'static str, String)> {
    let named = [
        (&["WEIR_GANG_SIZE", "WORLD_SIZE", "PET_NNODES"][..], gang.size.to_string()),
        (&["WEIR_NODES"], gang.nodes.join(",")),
        (&["MASTER_ADDR", "PET_MASTER_ADDR"], gang.address.clone()),
        (&["MASTER_PORT", "PET_MASTER_PORT"], gang.port.to_string()),
        (&["LOCAL_RANK"], "0".into()),
        (&["LOCAL_WORLD_SIZE"], "1".into()),
        (&["PET_NPROC_PER_NODE"], gpus.max(1).to_string()),
    ];
    named.iter().flat_map(|(names, value)| names.iter().map(|&name| (name, value.clone()))).collect()
}

impl Launcher {
    pub fn new(program: Arc<Program>, binding: &Binding, null: Rc<File>) -> Self {
        let mut added = vec![
            ("WEIR_JOB", program.job.to_string()),
            ("WEIR_NODE", binding.node.clone()),
            ("CUDA_VISIBLE_DEVICES", binding.gpus.join(",")),
            (TASK_TOKEN_VARIABLE, binding.token.clone()),
        ];
        added.extend(program.is_job_manager.then(|| (TOKEN_VARIABLE, binding.token.clone())));
        added.extend(program.gang.iter().flat_map(|gang| gang_variables(gang, binding.gpus.len())));
        let ranks = RANK_VARIABLES.into_iter().filter(|_| program.gang.is_some());
        let reserved: Vec<_> =
            added.iter().map(|&(name, _)| name).chain(TASK_VARIABLES).chain(ranks).collect();

        let inherited = program
            .environment
            .iter()
            .filter(|entry| !is_one_of(&reserved, entry))
            .map(|entry| c_string(&*entry.0));
        umask(Mode::from_bits_truncate(program.umask.unwrap_or(0o022)));
        let environment =
            inherited.chain(added.iter().map(|(name, value)| c_string(format!("{name}={value}")))).collect();
        Self {
            environment,
            reserved,
            node: binding.node.clone(),
            logs: binding.logs.as_os_str().into(),
            found: None,
            null,
            program,
        }
    }

    pub fn log_path(&self, spec: &TaskSpec) -> PathBuf {
        log_path(&self.logs, LogId { job: self.program.job, index: spec.index, attempt: spec.attempt })
    }

    /// The task inherits the supervisor's folder, and relative paths start from it.
    pub fn enter_folder(&self) -> Result<(), Fault> {
        let (folder, node) = (&self.program.folder, &self.node);
        std::env::set_current_dir(folder.as_os_str()).map_err(|cause| {
            let remedy = "create it there, or name another with --chdir";
            Fault::new(
                126,
                format!("cannot enter the folder {} on {node}: {cause}; {remedy}", folder.lossy()),
            )
        })
    }

    /// A file is emptied only if it is this task's alone, and this is the first attempt.
    pub fn open_output(&self, pattern: &OsText, spec: &TaskSpec) -> Result<File, Fault> {
        let values = PatternValues {
            job: self.program.job,
            task: spec.index,
            attempt: spec.attempt,
            node: &self.node,
        };
        let (path, for_one_task) =
            expand_pattern(pattern, &values).map_err(|error| Fault::new(126, error.to_string()))?;
        let fresh = spec.attempt == 1 && (for_one_task || !self.program.many_tasks);
        // A FIFO with no reader must fail, not hang the supervisor.
        let mut options = File::options();
        options.create(true).write(true).truncate(fresh).custom_flags(OFlag::O_NONBLOCK.bits());
        let file = options.open(path.as_os_str()).map_err(|cause| {
            let remedy = "create its folder, or change --output";
            Fault::new(
                126,
                format!("cannot write the output to {} on {}: {cause}; {remedy}", path.lossy(), self.node),
            )
        })?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        Ok(file)
    }

    /// Spawns the task in a process group of its own, with every signal as a fresh process has it.
    pub fn spawn(&mut self, spec: &TaskSpec, streams: [Option<BorrowedFd>; 3]) -> Result<Pid, Fault> {
        let with_line = |argument: &OsText| match &spec.line {
            Some(line) if argument.0 == LINE_PLACEHOLDER.as_bytes() => c_string(line.as_str()),
            _ => c_string(&*argument.0),
        };
        let (command, extra) = spec
            .own
            .as_ref()
            .map_or((&self.program.command, &[][..]), |own| (&own.command, &own.environment));
        let mut arguments: Vec<_> = command.iter().map(with_line).collect();
        let name = arguments.first().cloned().unwrap_or_default();
        let path = self.find(name.as_bytes(), extra).ok_or_else(|| self.explain(&name, Errno::ENOENT))?;

        let numbers = [format!("WEIR_TASK={}", spec.index), format!("WEIR_ATTEMPT={}", spec.attempt)];
        let line = spec.line.as_ref().map(|line| format!("WEIR_LINE={line}"));
        let ranks = RANK_VARIABLES
            .iter()
            .filter(|_| self.program.gang.is_some())
            .map(|name| format!("{name}={}", spec.index));
        let extra: Vec<_> = extra.iter().filter(|entry| !is_one_of(&self.reserved, entry)).collect();
        let own = numbers.into_iter().chain(line).chain(ranks).map(c_string);
        let own: Vec<_> = own.chain(extra.iter().map(|entry| c_string(&*entry.0))).collect();
        let replaced: HashSet<_> = extra.iter().map(|entry| entry.variable()).collect();
        let is_kept = |entry: &&CString| {
            replaced.is_empty()
                || entry
                    .as_bytes()
                    .split(|&byte| byte == b'=')
                    .next()
                    .is_none_or(|name| !replaced.contains(name))
        };
        let environment: Vec<&CStr> =
            self.environment.iter().filter(is_kept).chain(&own).map(CString::as_c_str).collect();

        let mut actions = PosixSpawnFileActions::init()?;
        for (number, stream) in (0..).zip(streams) {
            actions.add_dup2(stream.unwrap_or(self.null.as_fd()).as_raw_fd(), number)?;
        }
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigdefault(&SigSet::all())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETPGROUP
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK,
        )?;
        let mut spawned = posix_spawn(&path, &actions, &attributes, &arguments, &environment);
        // As in a shell, a file with no `#!` line is a shell script.
        if spawned == Err(Errno::ENOEXEC) {
            arguments.splice(..1, [c"/bin/sh".into(), c_string(path.as_os_str().as_bytes())]);
            spawned = posix_spawn("/bin/sh", &actions, &attributes, &arguments, &environment);
        }
        spawned.map_err(|cause| self.explain(&name, cause))
    }

    fn find(&mut self, name: &[u8], extra: &[OsText]) -> Option<PathBuf> {
        if name.contains(&b'/') {
            return Some(OsStr::from_bytes(name).into());
        }
        let search_in = |entries: &[OsText]| {
            let search = entries.iter().find_map(|entry| entry.0.strip_prefix(b"PATH="));
            let search = OsStr::from_bytes(search.unwrap_or(DEFAULT_PATH));
            which::which_in(OsStr::from_bytes(name), Some(search), self.program.folder.as_os_str()).ok()
        };
        if extra.iter().any(|entry| entry.variable() == b"PATH") {
            return search_in(extra);
        } else if self.found.as_ref().is_none_or(|(known, _)| known != name) {
            self.found = search_in(&self.program.environment).map(|path| (name.to_vec(), path));
        }
        self.found.as_ref().map(|(_, path)| path.clone())
    }

    fn explain(&self, name: &CStr, cause: Errno) -> Fault {
        let exists = Path::new(OsStr::from_bytes(name.to_bytes())).is_file();
        let name = name.to_string_lossy();
        let (code, cause, remedy) = match cause {
            Errno::ENOENT if exists && !name.contains('/') => {
                (127, "it is not in PATH", "put ./ before its name")
            }
            Errno::ENOENT if exists => {
                (127, "its interpreter is missing", "check its #! line, and that it has Unix line endings")
            }
            Errno::ENOENT if name.contains(' ') => {
                (127, "no such program", "to run a shell line, use sh -c '...'")
            }
            Errno::ENOENT => (127, "no such program", "check its name and PATH, or give its full path"),
            Errno::EACCES => (126, "permission denied", "check that it is a program, and run chmod +x on it"),
            other => (126, other.desc(), "check that it runs there outside Weir"),
        };
        Fault::new(code, format!("cannot run `{}` on {}: {cause}; {remedy}", shorten(&name, 200), self.node))
    }
}

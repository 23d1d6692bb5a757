//! Starts a program's tasks. What they have in common is prepared once for the grant.

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use weir_api::agent::{Gang, LogId, Program, TASK_TOKEN_VARIABLE, TOKEN_VARIABLE, TaskSpec};
use weir_api::text::{OsText, shorten};
use weir_api::{LINE_PLACEHOLDER, PatternValues, expand_pattern};

use super::identity::Identity;
use super::limits::Enclosure;
use super::spawn::{Failure, Process, Spawner};
use crate::folder::log_path;
use crate::link::Binding;

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";
/// A submitter that is itself a task has these, and they must not pass for this task's.
const TASK_VARIABLES: [&str; 5] = ["WEIR_TASK", "WEIR_ATTEMPT", "WEIR_LINE", "WEIR_GANG_SIZE", "WEIR_NODES"];
const RANK_VARIABLES: [&str; 2] = ["RANK", "PET_NODE_RANK"];

/// Why a task could not start, with the exit code that a shell would give.
#[derive(Debug)]
pub struct Fault {
    /// `None` if the node is at fault, and the task should go elsewhere.
    pub code: Option<i32>,
    pub cause: String,
}

impl Fault {
    fn new(code: i32, cause: String) -> Self {
        Self { code: Some(code), cause }
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self { code: None, cause: format!("cannot start a process: {cause}") }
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
    reserved: Vec<String>,
    /// Or why the job's tasks cannot run here.
    identity: Result<Identity, String>,
    pub max_output: u64,
    is_step: bool,
    null: Rc<File>,
    /// The last name looked up in `PATH`, and where it was found.
    found: Option<(Vec<u8>, PathBuf)>,
}

/// The manager refuses text with a NUL, so none is cut short here.
fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}

fn entries(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    block.split(|&byte| byte == 0).filter(|entry| !entry.is_empty())
}

fn is_one_of(names: &[String], entry: &[u8]) -> bool {
    names.iter().any(|name| entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"=")))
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
    let all = named.iter().flat_map(|(names, value)| names.iter().map(|&name| (name, value.clone())));
    all.filter(|(name, _)| !gang.is_led || name.starts_with("WEIR_")).collect()
}

fn has_ranks(program: &Program) -> bool {
    program.gang.as_ref().is_some_and(|gang| !gang.is_led)
}

impl Launcher {
    pub fn new(program: Arc<Program>, binding: &Binding, null: Rc<File>) -> Self {
        let mut added = vec![
            ("WEIR_JOB", program.job.to_string()),
            ("WEIR_NODE", binding.node.clone()),
            (TASK_TOKEN_VARIABLE, binding.token.clone()),
        ];
        added.extend(binding.gpu_variables.iter().map(|(name, value)| (name.as_str(), value.clone())));
        added.extend(program.is_job_manager.then(|| (TOKEN_VARIABLE, binding.token.clone())));
        added.extend(program.gang.iter().flat_map(|gang| gang_variables(gang, binding.gpus.len())));
        let ranks = RANK_VARIABLES.into_iter().filter(|_| has_ranks(&program));
        let reserved: Vec<_> = added
            .iter()
            .map(|&(name, _)| name)
            .chain(TASK_VARIABLES)
            .chain(ranks)
            .map(String::from)
            .collect();

        let inherited =
            entries(&program.environment).filter(|entry| !is_one_of(&reserved, entry)).map(c_string);
        umask(Mode::from_bits_truncate(program.umask.unwrap_or(0o022)));
        let environment =
            inherited.chain(added.iter().map(|(name, value)| c_string(format!("{name}={value}")))).collect();
        Self {
            environment,
            reserved,
            node: binding.node.clone(),
            logs: binding.logs.as_os_str().into(),
            identity: Identity::assume(&program.user, binding.only_user.as_deref(), &binding.node),
            max_output: binding.max_output,
            is_step: binding.host.is_some(),
            found: None,
            null,
            program,
        }
    }

    pub fn identity(&self) -> Result<Identity, Fault> {
        self.identity.clone().map_err(|cause| Fault::new(126, cause))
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
        options
            .create(true)
            .write(true)
            .truncate(fresh)
            .custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits());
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
    pub fn spawn(
        &mut self,
        spec: &TaskSpec,
        streams: [Option<BorrowedFd>; 3],
        spawner: &mut Spawner,
        enclosure: &Enclosure,
        may_start: impl Fn() -> Result<(), Fault>,
    ) -> Result<Pid, Fault> {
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
        let identity = self.identity()?;
        let path = identity
            .act(|| self.find(name.as_bytes(), extra).ok_or_else(|| self.explain(&name, Errno::ENOENT)))??;
        let path = c_string(path.as_os_str().as_bytes());

        let numbers = [format!("WEIR_TASK={}", spec.index), format!("WEIR_ATTEMPT={}", spec.attempt)];
        let line = spec.line.as_ref().map(|line| format!("WEIR_LINE={line}"));
        let ranks = RANK_VARIABLES
            .iter()
            .filter(|_| has_ranks(&self.program))
            .map(|name| format!("{name}={}", spec.index));
        let extra: Vec<_> = extra.iter().filter(|entry| !is_one_of(&self.reserved, &entry.0)).collect();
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

        may_start()?;
        let (cgroup_v2, cgroups_v1) = enclosure.open()?;
        let mut spawn = |path: &CStr, arguments: &[CString]| {
            spawner.spawn(&Process {
                path,
                arguments: &arguments.iter().map(CString::as_c_str).collect::<Vec<_>>(),
                environment: &environment,
                streams: streams.map(|stream| stream.unwrap_or(self.null.as_fd())),
                has_terminal: self.program.terminal.is_some(),
                ids: identity.0,
                dies_with_us: spec.fenced,
                cgroup_v2,
                cgroups_v1,
            })
        };
        let mut spawned = spawn(&path, &arguments);
        // As in a shell, a file with no `#!` line is a shell script.
        if matches!(spawned, Err(Failure::Exec(Errno::ENOEXEC))) {
            arguments.splice(..1, [c"/bin/sh".into(), path]);
            spawned = spawn(c"/bin/sh", &arguments);
        }
        match spawned {
            Ok(pid) => Ok(pid),
            Err(Failure::Exec(cause)) => Err(identity.act(|| self.explain(&name, cause))?),
            // The task's own limit is too low for any process, which no other node would mend.
            Err(Failure::Prepare(Errno::ENOMEM)) if enclosure.memory_limit() > 0 => {
                Err(self.explain(&name, Errno::ENOMEM))
            }
            // A step has met the limits of the task that it runs beside.
            Err(Failure::Prepare(cause @ (Errno::ENOMEM | Errno::EAGAIN))) if self.is_step => {
                Err(self.explain(&name, cause))
            }
            Err(Failure::Prepare(cause)) => Err(cause.into()),
        }
    }

    fn find(&mut self, name: &[u8], extra: &[OsText]) -> Option<PathBuf> {
        if name.contains(&b'/') {
            return Some(OsStr::from_bytes(name).into());
        }
        let search_in = |search: Option<&[u8]>| {
            let search = OsStr::from_bytes(search.unwrap_or(DEFAULT_PATH));
            // The search itself goes by the real user, which is root.
            let mut found =
                which::which_in_all(OsStr::from_bytes(name), Some(search), self.program.folder.as_os_str())
                    .ok()?;
            found.find(|path| nix::unistd::eaccess(path, nix::unistd::AccessFlags::X_OK).is_ok())
        };
        if let own @ Some(_) = extra.iter().find_map(|entry| entry.0.strip_prefix(b"PATH=")) {
            return search_in(own);
        } else if self.found.as_ref().is_none_or(|(known, _)| known != name) {
            let search = entries(&self.program.environment).find_map(|entry| entry.strip_prefix(b"PATH="));
            self.found = search_in(search).map(|path| (name.to_vec(), path));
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
            Errno::ENOMEM => (126, "it is out of memory", "raise --mem"),
            other => (126, other.desc(), "check that it runs there outside Weir"),
        };
        Fault::new(code, format!("cannot run `{}` on {}: {cause}; {remedy}", shorten(&name, 200), self.node))
    }
}

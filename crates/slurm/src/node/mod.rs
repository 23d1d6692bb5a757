//! What runs on a job's nodes, between Weir's supervisor and the user's program.

pub mod batch;
pub mod step;

use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::str::FromStr;

use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::fault::Fault;
use crate::job::allocation::{Variables, set};
use crate::job::plan::Files;
use crate::values::patterns::{self, Values};

/// The supervisor that starts it is this program too, wherever the node has it.
pub const PROGRAM: &str = "/proc/self/exe";
/// What it is to do comes in variables that start so, which other users cannot read, as they could its arguments.
pub const ORDERS: &str = "WEIR_SLURM";

fn orders<T: DeserializeOwned>() -> Result<T, Fault> {
    serde_json::from_str(&variable::<String>(ORDERS).unwrap_or_default())
        .map_err(|cause| Fault::error(format!("cannot read {ORDERS}: {cause}")))
}

pub fn variable<T: FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// The variables that say where a process is.
fn place(node: &str, node_number: u32, ranks: std::ops::Range<u32>, rank: u32) -> Variables {
    let gpus = variable::<String>("CUDA_VISIBLE_DEVICES").filter(|gpus| !gpus.is_empty());
    vec![
        ("SLURMD_NODENAME", set(node)),
        ("SLURM_NODEID", set(node_number)),
        ("SLURM_PROCID", set(rank)),
        ("SLURM_LOCALID", set(rank - ranks.start)),
        ("SLURM_GTIDS", set(ranks.map(|rank| rank.to_string()).collect::<Vec<_>>().join(","))),
        ("SLURM_TASK_PID", set(std::process::id())),
        ("SLURM_GPUS_ON_NODE", gpus.as_ref().and_then(|gpus| set(gpus.split(',').count()))),
        ("SLURM_JOB_GPUS", gpus),
        ("TMPDIR", variable("TMPDIR").or(set("/tmp"))),
    ]
}

pub fn apply(command: &mut Command, variables: Variables) {
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(ORDERS.as_bytes()))
    {
        command.env_remove(name);
    }
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// Goes to a folder, or as Slurm does, to /tmp. Returns what is then to be said.
fn enter(folder: &str) -> Option<String> {
    let cause = std::env::set_current_dir(folder).err()?;
    let _ = std::env::set_current_dir("/tmp");
    Some(format!("couldn't chdir to `{folder}': {}: going to /tmp instead", describe(&cause)))
}

/// As `strerror` has it.
pub fn describe(cause: &io::Error) -> String {
    cause.raw_os_error().map_or(cause.to_string(), |number| nix::errno::Errno::from_raw(number).desc().into())
}

/// Several processes may write to one file, so it is always appended to.
pub fn open_output(path: &std::path::Path, is_emptied: bool) -> Result<File, Fault> {
    let file = File::options().create(true).append(true).open(path);
    let emptied = |file: File| {
        if is_emptied && file.metadata()?.is_file() { file.set_len(0).map(|()| file) } else { Ok(file) }
    };
    file.and_then(emptied).map_err(|cause| {
        Fault::error(format!("Could not open stdout file {}: {}", path.display(), describe(&cause)))
    })
}

/// Input, output and error, each if it has a file. Relative paths start in `folder`.
fn open_files(
    files: &Files,
    folder: &str,
    values: Values,
    is_emptied: impl Fn(&str) -> bool,
) -> Result<[Option<File>; 3], Fault> {
    let path = |pattern: &String| std::path::Path::new(folder).join(patterns::expand(pattern, values));
    let open = |pattern: &String| open_output(&path(pattern), !files.append && is_emptied(pattern));
    let input = files.input.as_ref().map(path).map(|path| {
        File::open(&path).map_err(|cause| {
            Fault::error(format!("Could not open stdin file {}: {}", path.display(), describe(&cause)))
        })
    });
    Ok([
        input.transpose()?,
        files.output.as_ref().map(open).transpose()?,
        files.error.as_ref().or(files.output.as_ref()).map(open).transpose()?,
    ])
}

/// Catches the signals that would end us before our children. They go to those as well, so ours need no passing on.
struct Watch(SignalsInfo<WithRawSiginfo>);

impl Watch {
    fn new() -> Result<Self, Fault> {
        let caught = Signal::iterator()
            .map(|signal| signal as i32)
            .filter(|number| !signal_hook::consts::FORBIDDEN.contains(number));
        SignalsInfo::new(caught)
            .map(Self)
            .map_err(|cause| Fault::error(format!("cannot catch signals: {cause}")))
    }

    /// Waits for them all. A signal that was for us alone is meant for them.
    fn wait(
        &mut self,
        children: &mut [Child],
        stop_at_failure: bool,
        mut on_terminate: impl FnMut(),
    ) -> Vec<ExitStatus> {
        let mut statuses = vec![None; children.len()];
        let signal_all = |children: &[Child], statuses: &[Option<ExitStatus>], signal: Option<Signal>| {
            let running = children.iter().zip(statuses).filter(|(_, status)| status.is_none());
            running.for_each(|(child, _)| _ = kill(Pid::from_raw(child.id() as i32), signal));
        };
        while statuses.contains(&None) {
            for info in self.0.wait() {
                if info.si_code == libc::SI_QUEUE {
                    signal_all(children, &statuses, Signal::try_from(info.si_signo).ok());
                } else if info.si_signo == libc::SIGTERM {
                    on_terminate();
                }
            }
            for (child, status) in children.iter_mut().zip(&mut statuses) {
                *status = child.try_wait().ok().flatten();
            }
            if stop_at_failure && statuses.iter().flatten().any(|status| !status.success()) {
                signal_all(children, &statuses, Some(Signal::SIGKILL));
            }
        }
        self.0
            .pending()
            .filter(|info| info.si_signo == libc::SIGTERM && info.si_code != libc::SI_QUEUE)
            .for_each(|_| on_terminate());
        statuses.into_iter().flatten().collect()
    }
}

/// As a shell would give it.
pub fn code_of(status: ExitStatus) -> u8 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8
}

/// Ends as a child did, so that the job's record is the child's.
fn end_like(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal() {
        // The child's core is the one to keep.
        let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    code_of(status)
}

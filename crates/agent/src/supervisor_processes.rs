//! Finds the supervisors that run on this machine, whichever agent started them.

use std::path::PathBuf;

use procfs::process::{FDTarget, Process, all_processes};

/// The program name under which the `weir` binary acts as a supervisor.
pub const NAME: &str = "weir-supervisor";

pub fn all() -> impl Iterator<Item = Process> {
    let processes = all_processes().into_iter().flatten().flatten();
    processes.filter(|process| process.stat().is_ok_and(|stat| stat.comm == NAME))
}

/// The paths of the files that a process has open. One that has exited has none.
pub fn open_paths(process: &Process) -> Vec<PathBuf> {
    let files = process.fd().into_iter().flatten().flatten();
    files
        .filter_map(|file| match file.target {
            FDTarget::Path(path) => Some(path),
            _ => None,
        })
        .collect()
}

//! Slurm's commands, as clients of the public API. They follow Slurm 22.05; `docs/slurm.md` says what differs.
//!
//! A batch job is a job whose command is [`node::batch`], an array is an array, and an allocation of several nodes
//! is a led gang. A step is a job within that one for each of its nodes, whose command is [`node::step`].

mod commands;
mod fault;
#[cfg(test)]
mod fuzz;
mod getopt;
mod import;
mod job;
mod node;
mod report;
mod shown;
mod values;

use std::ffi::OsString;
use std::path::Path;

use weir_client::{Client, Home};
use weir_protocol::{Code, Error};

use crate::commands::*;
use crate::fault::Fault;
pub use crate::import::import;
pub use crate::shown::{LogFile, log_files, show_as_submitted};

const NAMES: [&str; 10] = [
    "sbatch", "srun", "salloc", "squeue", "scancel", "sacct", "sinfo", "scontrol", "sshare",
    "sacctmgr",
];
/// The release whose formats these are. Clients choose their options by it.
const VERSION: &str = "22.05.8";
const CLUSTER: &str = "weir";

/// Runs the command that this program was called as, if that is one of Slurm's or a part of a Slurm job.
pub fn run_by_name() -> Option<u8> {
    let mut arguments = std::env::args_os();
    let called = arguments.next()?;
    let (name, arguments) = (
        Path::new(&called).file_name()?.to_str()?,
        arguments.collect::<Vec<_>>(),
    );
    let (name, outcome) = match arguments
        .first()
        .and_then(|first| first.to_str())
        .filter(|_| called == node::PROGRAM)
    {
        Some(node::batch::WORD) => ("slurmstepd", node::batch::run(&arguments[1..])),
        Some(node::step::WORD) => ("slurmstepd", node::step::run(&arguments[1..])),
        _ => (
            name,
            NAMES.contains(&name).then(|| {
                weir_console::block_on(run(name, arguments))
                    .unwrap_or_else(|error| Err(error.into()))
            })?,
        ),
    };
    Some(outcome.unwrap_or_else(|fault| fault.report(name)))
}

async fn run(name: &str, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let client = connect()?;
    let usual_code = |fault: Fault| fault.with_code_from("SLURM_EXIT_ERROR");
    match name {
        "sbatch" => sbatch::run(client, arguments).await.map_err(usual_code),
        "srun" => srun::run(client, arguments).await.map_err(usual_code),
        "salloc" => salloc::run(client, arguments).await.map_err(usual_code),
        "squeue" => squeue::run(client, arguments).await,
        "scancel" => scancel::run(client, arguments).await,
        "sacct" => sacct::run(client, arguments).await,
        "sinfo" => sinfo::run(client, arguments).await,
        "scontrol" => scontrol::run(client, arguments).await,
        "sshare" => accounts::sshare(client, arguments).await,
        _ => accounts::sacctmgr(client, arguments).await,
    }
}

/// A task has its submitter's `WEIR_HOME`, which on another node may lead nowhere.
fn connect() -> Result<Client, Error> {
    let home = Home::from_env()?;
    Ok(Client::new(Home {
        chosen: home.chosen && std::env::var_os("WEIR_JOB").is_none(),
        ..home
    }))
}

/// Links each name in a folder to this program. Another program of that name is left alone.
pub fn install(folder: &Path) -> Result<(), Error> {
    let program =
        std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
    std::fs::create_dir_all(folder).map_err(|cause| Error::file("create", folder, cause))?;
    let links = NAMES.map(|name| folder.join(name));
    let is_ours = |link: &Path| {
        link.read_link()
            .is_ok_and(|target| target.file_name() == program.file_name())
    };
    if let Some(other) = links
        .iter()
        .find(|link| link.symlink_metadata().is_ok() && !is_ours(link))
    {
        let message = format!("{} is there already, and is not Weir's", other.display());
        return Err(Error::new(
            Code::Conflict,
            message,
            "choose another folder, and put it earlier in PATH",
        ));
    }
    links.iter().try_for_each(|link| {
        let cleared = if is_ours(link) {
            std::fs::remove_file(link)
        } else {
            Ok(())
        };
        cleared
            .and_then(|()| std::os::unix::fs::symlink(&program, link))
            .map_err(|cause| Error::file("create", link, cause))
    })
}

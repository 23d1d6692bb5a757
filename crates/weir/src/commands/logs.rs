use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IsTerminal, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use weir_client::Client;
use weir_console::failure::{Failure, Outcome};
use weir_console::output::{Destination, copy_output};
use weir_console::patiently;
use weir_protocol::output::Kind;
use weir_protocol::text::printable;
use weir_protocol::{Code, Error, Job, JobId, OutputQuery};
use weir_slurm::LogFile;

use crate::selection::job_id;

/// How often `--follow` looks at the files of a job of sbatch's. On NFS nothing tells of a write by
/// another machine.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Print a job's output: both streams, task after task
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir logs 7
  weir logs -f 7
  weir logs 7 --task 42 --stderr")]
pub struct Logs {
    #[arg(value_parser = job_id)]
    id: JobId,
    /// Keep printing until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Only this task of an array
    #[arg(long, short, value_name = "INDEX")]
    task: Option<u32>,
    /// Only standard output
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Only standard error
    #[arg(long)]
    stderr: bool,
}

impl Logs {
    pub async fn run(self, mut client: Client) -> Outcome {
        // This call fails at once if there is no cluster, which following would wait for.
        let job = client.job(self.id).await?;
        let only = if self.stdout {
            Some(Kind::Stdout)
        } else if self.stderr {
            Some(Kind::Stderr)
        } else {
            None
        };
        if let Some(files) = weir_slurm::log_files(&mut client, &job, self.task, only).await? {
            return self.print_files(client, job, files, only).await;
        }
        let wanted = OutputQuery {
            task: self.task,
            follow: self.follow,
        };
        copy_output(&mut client, self.id, &wanted, Destination::Stdout { only }).await?;
        Ok(0)
    }

    /// A script of sbatch's writes to files of its own, which are read as the caller, on this
    /// machine.
    async fn print_files(
        &self,
        mut client: Client,
        mut job: Job,
        mut files: Vec<LogFile>,
        only: Option<Kind>,
    ) -> Outcome {
        let mut printed = HashMap::<PathBuf, u64>::new();
        loop {
            let is_last_look = !self.follow || job.state.has_ended();
            let mut first_failure = None;
            for file in &files {
                match open(&file.path) {
                    Ok(opened) => {
                        let printed = printed.entry(file.path.clone()).or_default();
                        print_rest(opened, file, files.len() > 1, printed)?;
                    }
                    Err(cause) => {
                        first_failure.get_or_insert_with(|| unreadable(&job, file, &cause));
                    }
                }
            }
            if is_last_look {
                return first_failure.map_or(Ok(0), |error| Err(error.into()));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            job = patiently(async || client.job(self.id).await).await?;
            let list_files =
                async || weir_slurm::log_files(&mut client, &job, self.task, only).await;
            files = patiently(list_files).await?.unwrap_or_default();
        }
    }
}

/// The job's owner chose the path, so it may be a FIFO or a device, which must not hang the
/// command.
fn open(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY)
        .open(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Prints what comes after the bytes that have been `printed`, and adds to their count.
fn print_rest(
    mut opened: File,
    file: &LogFile,
    is_one_of_many: bool,
    printed: &mut u64,
) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    if opened.metadata()?.len() <= *printed {
        return Ok(());
    }
    if is_one_of_many && out.is_terminal() {
        writeln!(out, "==> {} <==", printable(&file.path.to_string_lossy()))?;
    }
    opened.seek(SeekFrom::Start(*printed))?;
    *printed += io::copy(&mut opened, &mut out)?;
    Ok(out.flush()?)
}

fn unreadable(job: &Job, file: &LogFile, cause: &io::Error) -> Error {
    let message = format!(
        "cannot read the output of job {} in {}: {cause}",
        job.id,
        file.path.display()
    );
    let hint = match &file.start_failure {
        Some(failure) => format!("its script never started: {failure}"),
        None => format!(
            "its script wrote that on {}; look there if the folder is not shared",
            file.node
        ),
    };
    Error::new(Code::NotFound, message, hint)
}

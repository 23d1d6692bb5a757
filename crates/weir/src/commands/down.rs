use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use weir_api::text::count;
use weir_api::{Client, Stop};

use crate::failure::Outcome;
use crate::show;

/// Stop the cluster. Waiting jobs stay queued for the next start
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir wait --all; weir down
  weir down --cancel")]
pub struct Down {
    /// Cancel the jobs that are running, instead of refusing
    #[arg(long)]
    cancel: bool,
}

impl Down {
    pub async fn run(self, mut client: Client) -> Outcome {
        let pid = Pid::from_raw(client.cluster().await?.pid as i32);
        let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let stopped = client.stop(&Stop { cancel: self.cancel }).await?;
        // The home is free for the next `weir up` only once the process has gone.
        if let Some(process) = process {
            let _ = poll(&mut [PollFd::new(process.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
        let jobs = [(stopped.cancelled_jobs, "cancelled"), (stopped.queued_jobs, "left in the queue")];
        let jobs = jobs
            .iter()
            .filter(|(number, _)| *number > 0)
            .map(|(n, fate)| format!("; {} {fate}", count(*n, "job")));
        show::note(&format!("the cluster is down{}", jobs.collect::<String>()));
        Ok(0)
    }
}

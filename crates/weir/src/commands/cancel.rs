use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::text::count;
use weir_protocol::{Action, Change, WaitFor};

use crate::selection::ChosenJobs;
use crate::show;

/// Most tasks end at once, and then the next command should find their jobs cancelled.
const LINGER_SECONDS: f64 = 2.0;

/// Cancel jobs. Running tasks get SIGTERM, and SIGKILL after the grace period
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir cancel 7 8
  weir cancel --all --now
  weir cancel --user ben      as an administrator")]
pub struct Cancel {
    #[command(flatten)]
    jobs: ChosenJobs,
    /// Send SIGKILL at once
    #[arg(long)]
    now: bool,
}

impl Cancel {
    pub async fn run(self, mut client: Client) -> Outcome {
        let action = if self.now {
            Action::Kill
        } else {
            Action::Cancel
        };
        let change = Change {
            jobs: self.jobs.selection(),
            action,
        };
        let changed = client.change(&change).await?;
        for id in &changed.already_ended {
            show::note(&format!("job {id} had already ended"));
        }
        self.jobs.note_if_none(changed.changed);
        let linger = WaitFor {
            jobs: self.jobs.selection(),
            timeout: Some(LINGER_SECONDS),
            show: false,
        };
        // The jobs are cancelled, even if this wait is refused, as it is for a user who has too
        // many.
        let Ok(waited) = client.wait(&linger).await else {
            return Ok(0);
        };
        if waited.running_tasks > 0 {
            let tasks = count(waited.running_tasks, "task");
            let until = if self.now {
                "; `weir jobs` says if a node is down"
            } else {
                ", until the grace period ends; --now kills at once"
            };
            show::note(&format!("{tasks} still stopping{until}"));
        }
        Ok(0)
    }
}

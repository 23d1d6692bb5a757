use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::text::count;
use weir_protocol::{Code, Error};

use crate::selection::ChosenJobs;
use crate::show;

/// Delete the output and records of jobs that have ended. What they used still counts in `weir
/// usage`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir purge 7 8
  weir purge --all --output-only
  weir cancel --user ben --now && weir purge --user ben      as an administrator")]
pub struct Purge {
    #[command(flatten)]
    jobs: ChosenJobs,
    /// Delete their output, and keep their records
    #[arg(long)]
    output_only: bool,
}

impl Purge {
    pub async fn run(self, mut client: Client) -> Outcome {
        let purge = weir_protocol::Purge {
            jobs: self.jobs.selection(),
            output_only: self.output_only,
        };
        let purged = client.purge(&purge).await?;
        let what = if self.output_only {
            "the output of "
        } else {
            ""
        };
        show::note(&format!("purged {what}{}", count(purged.jobs, "job")));
        if purged.unfinished == 0 {
            return Ok(0);
        }
        let left = format!("left {} alone", count(purged.unfinished, "unfinished job"));
        if purge.jobs.ids.is_empty() {
            show::note(&left);
            return Ok(0);
        }
        let hint = "only a job that has ended is purged, so cancel it first";
        Err(Error::new(Code::Conflict, left, hint).into())
    }
}

use std::io::{self, IsTerminal};
use std::time::Instant;

use indicatif::{ProgressBar, ProgressStyle};
use weir_client::Client;
use weir_console::failure::Outcome;
use weir_console::patiently;
use weir_protocol::{Error, Selection, WaitFor, Waited};

use crate::selection::ChosenJobs;
use crate::show::{self, Format};

/// On a terminal the wait is renewed this often, so that the progress bar keeps moving.
const REDRAW_SECONDS: f64 = 0.2;

/// Wait for jobs to end. Exits 0 only if all succeeded
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir wait 7 8
  weir wait --all && echo done      an earlier failure counts, until you have been told of it \
      and submit more")]
pub struct Wait {
    #[command(flatten)]
    jobs: ChosenJobs,
    #[command(flatten)]
    format: Format,
}

impl Wait {
    pub async fn run(self, mut client: Client) -> Outcome {
        let waited = until_ended(&mut client, self.jobs.selection()).await?;
        if self.format.json {
            show::json(&serde_json::json!({
                "unsuccessful": waited.unsuccessful,
                "examples": waited.examples,
            }))?;
        }
        for job in waited.examples.iter().rev() {
            let reason = job
                .reason
                .as_ref()
                .map_or(String::new(), |reason| format!(": {}", reason.message));
            let tasks = if job.tasks.total > 1 {
                format!(" ({})", weir_protocol::describe::tasks(&job.tasks))
            } else {
                String::new()
            };
            show::note(&format!(
                "job {} {}{tasks}{reason}",
                job.id,
                job.state.name()
            ));
        }
        let more = waited.unsuccessful - waited.examples.len() as u64;
        if more > 0 {
            show::note(&format!(
                "and {more} more; see `weir jobs --state failed` and `--state cancelled`"
            ));
        }
        Ok(u8::from(waited.unsuccessful > 0))
    }
}

async fn until_ended(client: &mut Client, jobs: Selection) -> Result<Waited, Error> {
    let began = Instant::now();
    let mut wait = WaitFor {
        jobs,
        timeout: Some(0.0),
        show: false,
    };
    let mut waited = client.wait_and_report(&wait, began).await?;
    wait.timeout = io::stderr().is_terminal().then_some(REDRAW_SECONDS);
    let style =
        ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} tasks, {msg}, {elapsed}");
    let bar =
        ProgressBar::new(waited.unfinished_tasks).with_style(style.expect("the template is valid"));
    let bar = bar.with_finish(indicatif::ProgressFinish::AndClear);
    while waited.unfinished_jobs > 0 {
        // With --all, jobs may be added while we wait.
        let total = bar
            .length()
            .unwrap_or(0)
            .max(bar.position() + waited.unfinished_tasks);
        bar.set_length(total);
        bar.set_position(total - waited.unfinished_tasks);
        bar.set_message(format!("{} running", waited.running_tasks));
        waited = patiently(async || client.wait_and_report(&wait, began).await).await?;
    }
    Ok(waited)
}

use weir_api::output::Kind;
use weir_api::{Client, JobId, OutputQuery};
use weir_console::failure::Outcome;
use weir_console::output::{Destination, copy_output};

/// Print a job's output: both streams, task after task
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir logs 7
  weir logs -f 7
  weir logs 7 --task 42 --stderr")]
pub struct Logs {
    #[arg(value_parser = crate::job_options::job_id)]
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
        // Fails at once if there is no cluster, which following would wait for.
        client.job(self.id).await?;
        let only = self.stdout.then_some(Kind::Stdout).or(self.stderr.then_some(Kind::Stderr));
        let wanted = OutputQuery { task: self.task, follow: self.follow };
        copy_output(&mut client, self.id, &wanted, Destination::Stdout { only }).await?;
        Ok(0)
    }
}

use weir_api::text::shorten;
use weir_api::{Client, Error, Job, JobFilter, State};

use crate::failure::Outcome;
use crate::show::{self, Format};

const RECENT: usize = 20;

/// List jobs: all that have not ended, and the 20 newest that have
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir jobs
  weir jobs --state failed --group vision
  weir jobs --json | jq '.[] | select(.state == \"failed\") | .id'")]
pub struct Jobs {
    /// The whole history, as --json and --state always give
    #[arg(long, short)]
    all: bool,
    /// waiting, running, succeeded, failed or cancelled
    #[arg(long, value_parser = |text: &str| serde_json::from_value::<State>(text.to_lowercase().into()))]
    state: Option<State>,
    /// Only this group and those below it
    #[arg(long, short)]
    group: Option<String>,
    #[arg(long, short)]
    user: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Jobs {
    pub async fn run(self, mut client: Client) -> Outcome {
        let filter =
            JobFilter { state: self.state, group: self.group, user: self.user, ..JobFilter::default() };
        let everything = self.all || self.format.json || self.state.is_some();
        let mut jobs =
            fetch(&mut client, JobFilter { ended: (!everything).then_some(false), ..filter.clone() }).await?;
        let mut has_older = false;
        if !everything {
            let recent =
                client.jobs(&JobFilter { ended: Some(true), limit: Some(RECENT + 1), ..filter }).await?;
            has_older = recent.len() > RECENT;
            // In front, so that a job that ended between the two requests is shown as ended.
            jobs.splice(..0, recent.into_iter().take(RECENT));
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);

        if self.format.json {
            show::json(&jobs)?;
        } else if jobs.is_empty() {
            show::note("no jobs");
        } else {
            show::table(
                Some(["ID", "NAME", "USER", "GROUP", "STATE", "TASKS", "TIME", "REASON"]),
                jobs.into_iter().map(row),
            )?;
        }
        if has_older {
            show::note("older jobs are not shown; use --all");
        }
        Ok(0)
    }
}

async fn fetch(client: &mut Client, mut filter: JobFilter) -> Result<Vec<Job>, Error> {
    let mut jobs = Vec::new();
    loop {
        let page = client.jobs(&filter).await?;
        let is_last = page.is_empty();
        filter.before = page.last().map(|job| job.id);
        jobs.extend(page);
        if is_last {
            return Ok(jobs);
        }
    }
}

fn row(job: Job) -> [String; 8] {
    let tasks = job.tasks;
    let running = if tasks.running > 0 && tasks.total > 1 {
        format!(", {} running", tasks.running)
    } else {
        String::new()
    };
    [
        job.id.to_string(),
        shorten(&job.name, 30).into(),
        job.user,
        job.group,
        job.state.name().into(),
        format!("{}/{}{running}", tasks.succeeded + tasks.failed, tasks.total),
        show::elapsed(job.started_at.unwrap_or(job.submitted_at), job.ended_at),
        job.reason.map_or(String::new(), |reason| shorten(&reason.message, 70).into()),
    ]
}

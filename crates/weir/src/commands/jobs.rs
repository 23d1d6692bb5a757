use weir_api::text::shorten;
use weir_api::{Brief, Client, Error, JobFilter, JobId, State};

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
        if self.format.json {
            show::json(&fetch(filter, async |filter| client.jobs(filter).await, |job| job.id).await?)?;
            return Ok(0);
        }
        let everything = self.all || self.state.is_some();
        let wanted = JobFilter { ended: (!everything).then_some(false), ..filter.clone() };
        let mut jobs = fetch(wanted, async |filter| client.briefs(filter).await, |job| job.id).await?;
        let mut has_older = false;
        if !everything {
            let recent =
                client.briefs(&JobFilter { ended: Some(true), limit: Some(RECENT + 1), ..filter }).await?;
            has_older = recent.len() > RECENT;
            // In front, so that a job that ended between the two requests is shown as ended.
            jobs.splice(..0, recent.into_iter().take(RECENT));
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);

        if jobs.is_empty() {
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

/// Every page, oldest first.
async fn fetch<T>(
    mut filter: JobFilter,
    mut read: impl AsyncFnMut(&JobFilter) -> Result<Vec<T>, Error>,
    id: fn(&T) -> JobId,
) -> Result<Vec<T>, Error> {
    let mut jobs = read(&filter).await?;
    while filter.before != jobs.last().map(id) {
        filter.before = jobs.last().map(id);
        jobs.extend(read(&filter).await?);
    }
    jobs.reverse();
    Ok(jobs)
}

fn row(job: Brief) -> [String; 8] {
    let running =
        if job.running > 0 && job.tasks > 1 { format!(", {} running", job.running) } else { String::new() };
    [
        job.id.to_string(),
        shorten(&job.name, 30).into(),
        job.user,
        job.group,
        job.state.name().into(),
        format!("{}/{}{running}", job.done, job.tasks),
        show::elapsed(job.since, job.ended_at),
        job.reason.map_or(String::new(), |reason| shorten(&reason.message, 70).into()),
    ]
}

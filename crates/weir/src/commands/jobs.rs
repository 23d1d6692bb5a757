use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::text::shorten;
use weir_protocol::{Brief, JobFilter, State};

use crate::show::{self, Format};

/// How many ended jobs are listed by default, as the help says.
const RECENT: usize = 20;
/// Names and reasons are shortened, so that one long one does not widen the whole table.
const MAX_NAME_CHARS: usize = 30;
const MAX_REASON_CHARS: usize = 70;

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
    #[arg(long, value_parser = parse_state)]
    state: Option<State>,
    /// Only this group and those below it
    #[arg(long, short)]
    group: Option<String>,
    #[arg(long, short)]
    user: Option<String>,
    /// Only jobs with this in their names
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
}

fn parse_state(text: &str) -> serde_json::Result<State> {
    serde_json::from_value(text.to_lowercase().into())
}

impl Jobs {
    pub async fn run(self, mut client: Client) -> Outcome {
        let filter = JobFilter {
            state: self.state,
            group: self.group,
            user: self.user,
            search: self.search,
            ..JobFilter::default()
        };
        if self.format.json {
            let mut jobs = client.jobs(&filter).await?;
            jobs.reverse();
            show::json(&jobs)?;
            return Ok(0);
        }
        let with_id = |job: Brief| (job.id, row(job));
        let mut jobs;
        let mut has_older = false;
        if self.all || self.state.is_some() {
            jobs = client.briefs(&filter, with_id).await?;
        } else {
            let unfinished = JobFilter {
                ended: Some(false),
                ..filter.clone()
            };
            jobs = client.briefs(&unfinished, with_id).await?;
            // One more than is shown tells whether there are older ones.
            let ended = JobFilter {
                ended: Some(true),
                limit: Some(RECENT + 1),
                ..filter
            };
            let recent = client.briefs(&ended, with_id).await?;
            has_older = recent.len() > RECENT;
            jobs.extend(recent.into_iter().take(RECENT));
        }
        // A job that ended between the two requests is shown as ended.
        jobs.reverse();
        jobs.sort_by_key(|&(id, _)| id);
        jobs.dedup_by_key(|&mut (id, _)| id);

        if jobs.is_empty() {
            show::note("no jobs");
        } else {
            let header = [
                "ID", "NAME", "USER", "GROUP", "STATE", "TASKS", "TIME", "REASON",
            ];
            show::table(Some(header), jobs.into_iter().map(|(_, row)| row))?;
        }
        if has_older {
            show::note("older jobs are not shown; use --all");
        }
        Ok(0)
    }
}

fn cut(text: String, chars: usize) -> String {
    if text.len() > chars {
        shorten(&text, chars).into()
    } else {
        text
    }
}

fn row(job: Brief) -> [String; 8] {
    let progress = weir_protocol::describe::progress(&job);
    [
        job.id.to_string(),
        cut(job.name, MAX_NAME_CHARS),
        job.user,
        job.group,
        job.state.name().into(),
        progress,
        show::elapsed(job.since, job.ended_at),
        job.reason.map_or(String::new(), |reason| {
            cut(reason.message, MAX_REASON_CHARS)
        }),
    ]
}

use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::text::shorten;
use weir_protocol::{Brief, JobFilter, State};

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
    /// Only jobs with this in their names
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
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
            show::json(
                &client
                    .jobs(&filter)
                    .await?
                    .into_iter()
                    .rev()
                    .collect::<Vec<_>>(),
            )?;
            return Ok(0);
        }
        let (everything, view) = (self.all || self.state.is_some(), |job: Brief| {
            (job.id, row(job))
        });
        let mut jobs = client
            .briefs(
                &JobFilter {
                    ended: (!everything).then_some(false),
                    ..filter.clone()
                },
                view,
            )
            .await?;
        let mut has_older = false;
        if !everything {
            let recent = client
                .briefs(
                    &JobFilter {
                        ended: Some(true),
                        limit: Some(RECENT + 1),
                        ..filter
                    },
                    view,
                )
                .await?;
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
            show::table(
                Some([
                    "ID", "NAME", "USER", "GROUP", "STATE", "TASKS", "TIME", "REASON",
                ]),
                jobs.into_iter().map(|(_, row)| row),
            )?;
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
        cut(job.name, 30),
        job.user,
        job.group,
        job.state.name().into(),
        progress,
        show::elapsed(job.since, job.ended_at),
        job.reason
            .map_or(String::new(), |reason| cut(reason.message, 70)),
    ]
}

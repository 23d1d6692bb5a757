use weir_api::grants::Requested;
use weir_api::units::show_size;
use weir_api::{Client, Cursor, JobId, Output, Task, TaskCounts};
use weir_config::words::show_labels;
use weir_console::failure::Outcome;

use crate::show::{self, Format};

/// Show one job
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir job 7
  weir job 7 --tasks | grep failed
  weir job 7 --json | jq .state")]
pub struct Job {
    #[arg(value_parser = crate::job_options::job_id)]
    id: JobId,
    /// List each attempt at each task instead
    #[arg(long)]
    tasks: bool,
    #[command(flatten)]
    format: Format,
}

impl Job {
    pub async fn run(self, mut client: Client) -> Outcome {
        if self.tasks {
            return self.list_tasks(client).await;
        }
        let job = client.job(self.id).await?;
        if self.format.json {
            show::json(&job)?;
            return Ok(0);
        }
        let requests = if job.opened { client.holdings(self.id).await?.requests } else { Vec::new() };
        let facts = facts(job).filter_map(|(name, value)| Some([name.into(), value?]));
        show::table(None, facts.chain(requests.into_iter().map(request)))?;
        Ok(0)
    }

    async fn list_tasks(&self, mut client: Client) -> Outcome {
        let (mut tasks, mut next) = (Vec::new(), Some(Cursor::default()));
        while let Some(cursor) = next {
            let page = client.tasks(self.id, cursor).await?;
            tasks.extend(page.tasks);
            next = page.next;
        }
        let row = |task: Task| {
            let reason = task.reason.map_or(String::new(), |reason| reason.message);
            let time = show::elapsed(task.started_at, task.ended_at);
            [
                task.task.to_string(),
                task.attempt.to_string(),
                task.node,
                task.state.name().into(),
                time,
                reason,
            ]
        };
        match self.format.json {
            true => show::json(&tasks)?,
            false => show::table(
                Some(["TASK", "ATTEMPT", "NODE", "STATE", "TIME", "REASON"]),
                tasks.into_iter().map(row),
            )?,
        }
        Ok(0)
    }
}

fn request(Requested { name, request, held, waiting }: Requested) -> [String; 2] {
    ["request".into(), format!("{name}: {held} held and {waiting} waiting, each of {}", request.resources)]
}

/// "3 running, 7 succeeded".
pub fn tasks(counts: &TaskCounts) -> String {
    let TaskCounts { waiting, running, succeeded, failed, cancelled, .. } = *counts;
    let named = [
        (waiting, "waiting"),
        (running, "running"),
        (succeeded, "succeeded"),
        (failed, "failed"),
        (cancelled, "cancelled"),
    ];
    let present =
        named.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}"));
    present.collect::<Vec<_>>().join(", ")
}

fn facts(job: weir_api::Job) -> impl Iterator<Item = (&'static str, Option<String>)> {
    let some = |text: String| Some(text).filter(|text| !text.is_empty() && text != "0");
    let output = match &job.output {
        Output::Kept if job.usage.output_cut => format!("weir logs {} (cut at `max_output`)", job.id),
        Output::Kept => format!("weir logs {}", job.id),
        Output::None => "none".into(),
        Output::File(pattern) => pattern.lossy().into(),
    };
    [
        ("job", Some(format!("{} ({})", job.id, job.name))),
        ("state", Some(job.state.name().into())),
        ("reason", job.reason.map(|reason| reason.message)),
        ("exit code", job.exit_code.map(|code| code.to_string())),
        ("tasks", (job.tasks.total > u64::from(!job.opened)).then(|| tasks(&job.tasks))),
        ("gang", job.gang.map(|size| size.to_string())),
        ("array", job.array.map(String::from)),
        ("group", Some(job.group)),
        ("user", Some(job.user)),
        (
            "managed by",
            job.opened.then(|| job.parent.map_or("an outside job manager".into(), |id| format!("job {id}"))),
        ),
        ("command", some(show::command(&job.command))),
        ("folder", some(job.folder.lossy().into())),
        ("each task", (!job.opened).then(|| job.resources.to_string())),
        ("labels", some(show_labels(&job.labels))),
        ("time limit", job.time_limit.map(show::span)),
        ("after", some(job.after.iter().map(JobId::to_string).collect::<Vec<_>>().join(", "))),
        ("priority", some(job.priority.to_string())),
        ("retries", some(job.retries.to_string())),
        ("preemptible", job.preemptible.then(|| "yes".into())),
        ("cpu time", (job.usage.cpu_seconds > 0.0).then(|| show::span(job.usage.cpu_seconds))),
        ("peak memory", (job.usage.peak_memory > 0).then(|| show_size(job.usage.peak_memory))),
        ("output", Some(output).filter(|_| !job.folder.0.is_empty())),
        ("submitted", Some(show::instant(job.submitted_at))),
        ("started", job.started_at.map(show::instant)),
        ("ended", job.ended_at.map(show::instant)),
    ]
    .into_iter()
}

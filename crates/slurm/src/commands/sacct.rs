//! sacct: lists jobs and their steps, with those that have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use weir_client::Client;
use weir_protocol::{Array, Error, Job, JobFilter, JobId};

use crate::error::SlurmError;
use crate::getopt::{Options, Syntax};
use crate::report::columns::Columns;
use crate::report::filter::Filter;
use crate::report::print_line;
use crate::report::records::{self, Row};
use crate::report::sacct_fields::{COLUMNS, Line, UNITS};
use crate::values::{ids, time};

const SYNTAX: Syntax = Syntax {
    command: "sacct",
    used: &[
        "A/accounts= X/allocations a/allusers b/brief delimiter= D/duplicates E/endtime=
        o/format= fields= e/helpformat j/jobs= l/long name= N/nodelist= noconvert n/noheader
        p/parsable P/parsable2 r/partition= S/starttime= s/state= u/uid= units= user=",
    ],
    ignored: &["L/allclusters M/clusters= cluster= federation local v/verbose"],
    refused: &[
        "x/associations= B/batch-script c/completion C/constraints= env-vars f/file= F/flags=
        g/gid= group= json I/ncpus= i/nnodes= q/qos= R/reason= K/timelimit-max= k/timelimit-min=
        T/truncate W/wckeys= yaml",
    ],
    stops_at_operand: false,
};
/// Slurm's columns, by default and with `--brief`.
const DEFAULT_FORMAT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF_FORMAT: &str = "JobID,State,ExitCode";
/// The columns of `--long`.
const LONG_FORMAT: &str = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,\
                           ExitCode,ReqMem,ReqTRES,AllocTRES";
/// Nodes' clocks may differ from the manager's by about this many seconds.
const CLOCK_SKEW: f64 = 0.5;

/// A job to show, with the jobs that stand for its steps.
struct Listed {
    job: Job,
    steps: Vec<Job>,
    /// The tasks of an array, and the step, that `--jobs` names.
    only_tasks: Option<Array>,
    only_step: Option<String>,
}

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, SlurmError> {
    let options = SYNTAX.parse(arguments)?;
    if options.has("helpformat") {
        for column in COLUMNS {
            print_line(column.name)?;
        }
        return Ok(0);
    }
    if let Some(word) = options.operand_texts().first() {
        return Err(SlurmError::error(format!("Unknown arguments: {word}")));
    }
    let columns = columns(&options)?;
    let unit = unit(&options)?;
    let mut filter = Filter::read(&mut client, &options).await?;
    let mut since = instant(&options, "starttime")?;
    let until = instant(&options, "endtime")?;
    let with_steps = !options.has("allocations");
    let with_duplicates = options.has("duplicates");

    let jobs = if options.has("jobs") {
        named_jobs(&mut client, &options, with_steps).await?
    } else {
        // As in Slurm, the default is today's jobs: a user's own, or for an administrator all.
        if filter.users.is_empty() && !options.has("allusers") {
            let cluster = client.cluster().await?;
            if !cluster.is_admin {
                filter.users.push(cluster.user);
            }
        }
        since = since.or(time::instant("today", false));
        recent_jobs(&mut client, &filter, since, with_steps).await?
    };

    let is_in_period = |row: &Row| {
        let ended_before = row
            .ended
            .zip(since)
            .is_some_and(|(ended, since)| ended < since);
        let submitted_after = until.is_some_and(|until| row.job().submitted_at > until);
        !ended_before && !submitted_after
    };
    let needs_nodes = filter.names_nodes() || columns.has("NodeList");
    let mut lines = Vec::new();
    for listed in jobs {
        let job = listed.job;
        let needs_attempts =
            needs_nodes || job.array.is_some() || with_duplicates || options.has("jobs");
        let attempts = if needs_attempts && job.started_at.is_some() {
            records::attempts(&mut client, job.id).await?
        } else {
            Vec::new()
        };
        let mut rows = Vec::new();
        records::rows(job.into(), &attempts, with_duplicates, &mut rows);
        if listed.only_tasks.is_some() {
            rows = records::split_into_tasks(rows, listed.only_tasks.as_ref());
        }
        rows.retain(|row| filter.admits(row) && is_in_period(row));
        for mut row in rows {
            let mut step_lines = Vec::new();
            if with_steps && row.details().is_batch && row.started.is_some() {
                step_lines.push(Line::script(&row));
            }
            for (number, step_jobs) in steps_of(&row, &listed.steps) {
                let nodes = nodes_of_step(&mut client, &step_jobs, needs_nodes).await?;
                let line = Line::step(&row, number, &step_jobs, nodes);
                row.usage.add(line.row.usage);
                step_lines.push(line);
            }
            if let Some(id) = &listed.only_step {
                step_lines.retain(|line| line.step.as_ref().is_some_and(|step| step.id == *id));
            }
            lines.push(Line {
                row,
                step: None,
                unit: None,
            });
            lines.extend(step_lines);
        }
    }
    for line in &mut lines {
        line.unit = unit;
    }
    columns.print(&lines, &options)?;
    Ok(0)
}

/// The columns of `--brief` or `--long`, followed by those of `--format`.
fn columns(options: &Options) -> Result<Columns<Line>, SlurmError> {
    let default = std::env::var("SACCT_FORMAT").unwrap_or(DEFAULT_FORMAT.into());
    let chosen = [options.list("format"), options.list("fields")].concat();
    let mut names = Vec::new();
    if options.has("brief") {
        names.extend(BRIEF_FORMAT.split(','));
    } else if options.has("long") {
        names.extend(LONG_FORMAT.split(','));
    } else if chosen.is_empty() {
        names.extend(default.split(','));
    }
    names.extend(chosen);
    if names.iter().any(|name| name.eq_ignore_ascii_case("all")) {
        names = COLUMNS.iter().map(|column| column.name).collect();
    }
    Columns::choose(&names, COLUMNS)
}

/// The unit that `--units` or `--noconvert` chooses for sizes, as an index into [`UNITS`].
fn unit(options: &Options) -> Result<Option<usize>, SlurmError> {
    let letter = match options.get("units") {
        Some(letter) => letter,
        None if options.has("noconvert") => "M",
        None => return Ok(None),
    };
    match UNITS.find(&letter.to_uppercase()) {
        Some(index) if letter.len() == 1 => Ok(Some(index)),
        _ => Err(SlurmError::invalid("units")),
    }
}

fn instant(options: &Options, option: &str) -> Result<Option<f64>, SlurmError> {
    let Some(text) = options.get(option) else {
        return Ok(None);
    };
    match time::instant(text, false) {
        Some(instant) => Ok(Some(instant)),
        None => Err(SlurmError::plain(format!(
            "Invalid time specification (pos=0): {text}"
        ))),
    }
}

/// The jobs of `--jobs`, in the order of their ids.
async fn named_jobs(
    client: &mut Client,
    options: &Options,
    with_steps: bool,
) -> Result<Vec<Listed>, SlurmError> {
    let mut jobs = Vec::new();
    let mut seen = BTreeSet::new();
    for word in options.all("jobs").into_iter().flat_map(ids::split) {
        if !seen.insert(word) {
            continue;
        }
        let id = ids::parse(word)
            .ok_or_else(|| SlurmError::fatal(&format!("Bad job/step specified: {word}")))?;
        if let Some((job, only_tasks)) = records::find_tasks(client, &id).await? {
            jobs.push(Listed {
                job,
                steps: Vec::new(),
                only_tasks,
                only_step: id.step,
            });
        }
    }
    jobs.sort_by_key(|listed| listed.job.id);
    if with_steps {
        for listed in &mut jobs {
            let filter = JobFilter {
                within: Some(listed.job.id),
                ..JobFilter::default()
            };
            listed.steps = client.jobs(&filter).await?;
        }
    }
    Ok(jobs)
}

/// The jobs that had not ended before `since`, oldest first.
async fn recent_jobs(
    client: &mut Client,
    filter: &Filter,
    since: Option<f64>,
    with_steps: bool,
) -> Result<Vec<Listed>, Error> {
    let mut wanted = JobFilter {
        since,
        ..filter.for_cluster()
    };
    if with_steps {
        wanted.within = None;
    }
    let mut jobs = Vec::new();
    let mut steps = BTreeMap::<JobId, Vec<Job>>::new();
    for job in client.jobs(&wanted).await?.into_iter().rev() {
        match job.within {
            Some(within) => steps.entry(within.job).or_default().push(job),
            None => jobs.push(job),
        }
    }
    let mut listed = Vec::with_capacity(jobs.len());
    for job in jobs {
        let steps = steps.remove(&job.id).unwrap_or_default();
        listed.push(Listed {
            job,
            steps,
            only_tasks: None,
            only_step: None,
        });
    }
    Ok(listed)
}

/// Finding a node's name takes a request, so unless names are needed, numbers stand in for them and
/// only keep the count right.
async fn nodes_of_step(
    client: &mut Client,
    jobs: &[&Job],
    needs_names: bool,
) -> Result<Vec<String>, Error> {
    if !needs_names {
        return Ok((0..jobs.len()).map(|number| number.to_string()).collect());
    }
    let mut nodes = Vec::new();
    for job in jobs {
        if let Some(last) = records::attempts(client, job.id).await?.pop() {
            nodes.push(last.node);
        }
    }
    Ok(nodes)
}

/// The steps that started during one run, by their numbers.
fn steps_of<'a>(row: &Row, steps: &'a [Job]) -> BTreeMap<u32, Vec<&'a Job>> {
    let mut numbered = BTreeMap::<_, Vec<_>>::new();
    for job in steps.iter().filter(|job| job.started_at.is_some()) {
        let Some(within) = job.within else {
            continue;
        };
        let is_own = row
            .part
            .index()
            .is_none_or(|index| within.task == Some(index));
        let is_after_start = row
            .started
            .is_some_and(|started| row.attempt == 1 || job.submitted_at + CLOCK_SKEW >= started);
        let is_before_end = row
            .ended
            .is_none_or(|ended| job.submitted_at <= ended + CLOCK_SKEW);
        if is_own && is_after_start && is_before_end {
            let number = within.step.unwrap_or(0);
            numbered.entry(number).or_default().push(job);
        }
    }
    for jobs in numbered.values_mut() {
        jobs.sort_by_key(|job| job.id);
    }
    numbered
}

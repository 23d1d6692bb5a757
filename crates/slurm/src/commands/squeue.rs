//! squeue: lists the jobs that wait or run, and those that have just ended.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::Duration;

use weir_client::Client;

use crate::fault::Fault;
use crate::getopt::{Given, Syntax};
use crate::report::filter::Filter;
use crate::report::job_fields::{BRIEF, FIELDS};
use crate::report::layout::{self, Layout};
use crate::report::records::{self, Entry, MIN_JOB_AGE, Row};
use crate::report::say;
use crate::report::states::Status;
use crate::values::ids::{self, Id};
use crate::values::time;

const SYNTAX: Syntax = Syntax {
    command: "squeue",
    used: &[
        "A/account= r/array o/format= O/Format= i/iterate= j/jobs? l/long me n/name= w/nodelist=
         h/noheader p/partition= S/sort= start t/states= u/user= users=",
    ],
    ignored: &[
        "a/all array-unique M/clusters= cluster= federation hide local noconvert only-job-state P/priority sibling v/verbose",
    ],
    refused: &["json L/licenses= q/qos= R/reservation= s/steps? yaml"],
    stops_at_operand: false,
};
/// The variables that stand for options, after `SQUEUE_`.
const VARIABLES: &str = "ACCOUNT:account ARRAY:array FORMAT:format FORMAT2:Format NAMES:name
    PARTITION:partition SORT:sort STATES:states USERS:users";
// Slurm's formats: by default, with `--long` and with `--start`.
const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
/// The letters of the fields that show a job's nodes.
const NODE_FIELDS: &str = "BNR";
/// The states that squeue lists unless `--states` names others.
const UNENDED: [Status; 3] = [Status::Pending, Status::Running, Status::Completing];

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let mut from_environment = SYNTAX.environment("SQUEUE_", VARIABLES)?;
    let from_line = SYNTAX.parse(arguments)?;
    // A list on the command line replaces the environment's, and does not add to it.
    from_environment
        .options
        .retain(|setting| !from_line.has(setting.name));
    let given = from_environment.overridden_by(from_line);
    let layout = choose_format(&given)?;
    let mut filter = Filter::read(&mut client, &given).await?;
    if filter.states.is_empty() {
        filter.states = if given.has("start") {
            vec![Status::Pending.name()]
        } else {
            UNENDED.map(Status::name).into()
        };
    }
    let words = [given.all("jobs").join(","), given.operand_texts().join(",")].join(",");
    let letters = || layout.cells.iter().map(|cell| cell.field.letter);
    let query = Query {
        named: &distinct_ids(&words)?,
        filter: &filter,
        is_brief: !given.has("sort") && letters().all(|letter| BRIEF.contains(letter)),
        needs_nodes: filter.names_nodes() || letters().any(|letter| NODE_FIELDS.contains(letter)),
        // As in Slurm, only a lone id must exist. Some clients name one twice to avoid the error.
        must_exist: ids::split(&words).count() == 1,
    };

    loop {
        let mut rows = query.fetch(&mut client).await?;
        rows.retain(|row| {
            filter.admits(row) && row.ended.is_none_or(|at| at + MIN_JOB_AGE > time::now())
        });
        if letters().any(|letter| letter == 'S') {
            records::estimate_starts(&mut client, &mut rows).await?;
        }
        if given.has("array") {
            rows = records::each_task(rows, None);
        }
        order(&mut rows, &given)?;
        if !given.has("noheader") && (given.has("iterate") || given.has("long")) {
            say(&time::formatted(time::now(), time::HEADER_FORMAT))?;
        }
        layout.print(&rows, !given.has("noheader"))?;
        let Some(seconds) = crate::job::options::count(&given, &["iterate"])? else {
            // Freeing many rows takes longer than printing them.
            std::mem::forget(rows);
            return Ok(0);
        };
        say("")?;
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    }
}

fn choose_format(given: &Given) -> Result<Layout<Row>, Fault> {
    let users_format = given.last_of(&["format", "Format"]);
    match users_format.or(given.last_of(&["long", "start"])) {
        Some(("format", format)) => Layout::short(format, FIELDS),
        Some(("Format", format)) => Layout::long(format, FIELDS),
        Some(("long", _)) => Layout::short(LONG_FORMAT, FIELDS),
        Some(_) => Layout::short(START_FORMAT, FIELDS),
        None => Layout::short(DEFAULT_FORMAT, FIELDS),
    }
}

fn distinct_ids(words: &str) -> Result<Vec<Id>, Fault> {
    let mut named = Vec::new();
    let mut seen = BTreeSet::new();
    for word in ids::split(words) {
        if seen.insert(word) {
            let invalid = || Fault::error(format!("Invalid job id: {word}"));
            named.push(ids::parse(word).ok_or_else(invalid)?);
        }
    }
    Ok(named)
}

/// Sorts by `--sort`, and among equals by partition and state.
fn order(rows: &mut [Row], given: &Given) -> Result<(), Fault> {
    rows.sort_by(|a, b| (a.partition(), a.status.short()).cmp(&(b.partition(), b.status.short())));
    layout::sort(rows, given.get("sort").unwrap_or_default(), FIELDS)
}

pub fn invalid_job_id() -> Fault {
    Fault::plain("slurm_load_jobs error: Invalid job id specified")
}

/// Which jobs to fetch, and how much of each.
pub struct Query<'a> {
    /// With no ids, the jobs are all that the filter may admit.
    pub named: &'a [Id],
    pub filter: &'a Filter,
    /// Whether a job's brief, which is much cheaper to fetch, has all that is shown.
    pub is_brief: bool,
    pub needs_nodes: bool,
    /// Whether an unknown id is an error.
    pub must_exist: bool,
}

impl Query<'_> {
    /// Returns the rows, oldest first.
    pub async fn fetch(&self, client: &mut Client) -> Result<Vec<Row>, Fault> {
        let states = &self.filter.states;
        let unended = UNENDED.map(Status::name);
        let with_ended = states.is_empty() || states.iter().any(|state| !unended.contains(state));
        let since = time::now() - MIN_JOB_AGE;
        // Each job comes with the tasks of it that were named, if not all.
        let mut entries = Vec::new();
        for id in self.named {
            match records::pick(client, id).await? {
                Some((job, tasks)) if job.ended_at.is_none_or(|at| at >= since) => {
                    entries.push((Entry::from(job), tasks));
                }
                _ if self.must_exist => return Err(invalid_job_id()),
                _ => {}
            }
        }
        if self.named.is_empty() {
            let mut wanted = self.filter.for_cluster();
            if with_ended {
                wanted.since = Some(since);
            } else {
                wanted.ended = Some(false);
            }
            entries = if self.is_brief {
                let to_entry = |brief| (Entry { brief, full: None }, None);
                client.briefs(&wanted, to_entry).await?
            } else {
                let jobs = client.jobs(&wanted).await?;
                jobs.into_iter().map(|job| (job.into(), None)).collect()
            };
            entries.reverse();
        }

        let mut rows = Vec::with_capacity(entries.len());
        for (entry, tasks) in entries {
            let brief = &entry.brief;
            let needs_ended_runs =
                brief.array.is_some() || (self.needs_nodes && brief.state.has_ended());
            let attempts = if with_ended && needs_ended_runs {
                records::attempts(client, brief.id).await?
            } else {
                Vec::new()
            };
            let first = rows.len();
            records::rows(entry, &attempts, false, &mut rows);
            if tasks.is_some() {
                let chosen = records::each_task(rows.split_off(first), tasks.as_ref());
                rows.extend(chosen);
            }
        }
        Ok(rows)
    }
}

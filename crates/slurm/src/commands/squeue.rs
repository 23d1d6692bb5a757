use std::ffi::OsString;

use weir_client::Client;
use weir_protocol::JobFilter;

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
        "A/account= r/array o/format= O/Format= i/iterate= j/jobs? l/long me n/name= w/nodelist= h/noheader p/partition= S/sort= start t/states= u/user= users=",
    ],
    ignored: &[
        "a/all array-unique M/clusters= cluster= federation hide local noconvert only-job-state P/priority sibling v/verbose",
    ],
    refused: &["json L/licenses= q/qos= R/reservation= s/steps? yaml"],
    stops_at_operand: false,
};
const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let variables = "ACCOUNT:account ARRAY:array FORMAT:format FORMAT2:Format NAMES:name PARTITION:partition SORT:sort STATES:states USERS:users";
    let (mut given, line) = (
        SYNTAX.environment("SQUEUE_", variables)?,
        SYNTAX.parse(arguments)?,
    );
    given.options.retain(|setting| !line.has(setting.name));
    let given = given.then(line);
    let layout = match given
        .last_of(&["format", "Format", "long", "start"])
        .filter(|_| !given.has("format") && !given.has("Format"))
        .or(given.last_of(&["format", "Format"]))
    {
        Some(("format", format)) => Layout::short(format, FIELDS),
        Some(("Format", format)) => Layout::long(format, FIELDS),
        Some((name, _)) => Layout::short(if name == "long" { LONG } else { START }, FIELDS),
        None => Layout::short(USUAL, FIELDS),
    }?;
    let mut filter = Filter::read(&mut client, &given).await?;
    if filter.states.is_empty() {
        let usual = [Status::Pending, Status::Running, Status::Completing];
        filter.states = usual.map(Status::name)[..if given.has("start") { 1 } else { 3 }].into();
    }
    let words = [given.all("jobs").join(","), given.words().join(",")].join(",");
    let mut seen = std::collections::BTreeSet::new();
    let named = ids::split(&words)
        .filter(|&word| seen.insert(word))
        .map(|word| {
            ids::parse(word).ok_or_else(|| Fault::error(format!("Invalid job id: {word}")))
        });
    let named = named.collect::<Result<Vec<_>, _>>()?;
    let is_brief = !given.has("sort")
        && layout
            .cells
            .iter()
            .all(|cell| BRIEF.contains(cell.field.letter));
    let needs_nodes = filter.names_nodes()
        || layout
            .cells
            .iter()
            .any(|cell| "BNR".contains(cell.field.letter));

    loop {
        let mut rows = fetch(
            &mut client,
            &named,
            &filter,
            is_brief,
            needs_nodes,
            ids::split(&words).count() == 1,
        )
        .await?;
        rows.retain(|row| {
            filter.admits(row) && row.ended.is_none_or(|at| at + MIN_JOB_AGE > time::now())
        });
        if layout.cells.iter().any(|cell| cell.field.letter == 'S') {
            records::estimate_starts(&mut client, &mut rows).await?;
        }
        if given.has("array") {
            rows = records::each_task(rows, None);
        }
        order(&mut rows, &given)?;
        if !given.has("noheader") && (given.has("iterate") || given.has("long")) {
            say(&time::formatted(time::now(), "%a %b %d %H:%M:%S %Y"))?;
        }
        layout.print(&rows, !given.has("noheader"))?;
        // Freeing many rows takes longer than printing them.
        let Some(seconds) = crate::job::options::count(&given, &["iterate"])? else {
            return Ok((std::mem::forget(rows), 0).1);
        };
        say("")?;
        tokio::time::sleep(std::time::Duration::from_secs(seconds.into())).await;
    }
}

fn order(rows: &mut [Row], given: &Given) -> Result<(), Fault> {
    rows.sort_by(|a, b| (a.partition(), a.status.short()).cmp(&(b.partition(), b.status.short())));
    layout::sort(rows, given.get("sort").unwrap_or_default(), FIELDS)
}

/// Oldest first. An unknown id is an error only if it `is_lone`: some clients name one twice to avoid that.
pub async fn fetch(
    client: &mut Client,
    named: &[Id],
    filter: &Filter,
    is_brief: bool,
    needs_nodes: bool,
    is_lone: bool,
) -> Result<Vec<Row>, Fault> {
    let unended = [Status::Pending, Status::Running, Status::Completing].map(Status::name);
    let (with_ended, since) = (
        filter.states.is_empty() || filter.states.iter().any(|state| !unended.contains(state)),
        time::now() - MIN_JOB_AGE,
    );
    let mut entries = Vec::new();
    for id in named {
        let found = records::pick(client, id)
            .await?
            .filter(|(job, _)| job.ended_at.is_none_or(|at| at >= since));
        if found.is_none() && is_lone {
            return Err(Fault::plain(
                "slurm_load_jobs error: Invalid job id specified",
            ));
        }
        entries.extend(found.map(|(job, tasks)| (Entry::from(job), tasks)));
    }
    if named.is_empty() {
        let wanted = JobFilter {
            since: with_ended.then_some(since),
            ended: (!with_ended).then_some(false),
            ..filter.for_cluster()
        };
        entries = match is_brief {
            true => {
                client
                    .briefs(&wanted, |brief| (Entry { brief, full: None }, None))
                    .await?
            }
            false => client
                .jobs(&wanted)
                .await?
                .into_iter()
                .map(|job| (job.into(), None))
                .collect(),
        };
        entries.reverse();
    }
    let mut rows = Vec::with_capacity(entries.len());
    for (entry, tasks) in entries {
        let has_ended_runs = with_ended
            && (entry.brief.array.is_some() || (needs_nodes && entry.brief.state.has_ended()));
        let attempts = if has_ended_runs {
            records::attempts(client, entry.brief.id).await?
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

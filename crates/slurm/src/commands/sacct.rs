use std::collections::BTreeMap;
use std::ffi::OsString;

use weir_client::Client;
use weir_protocol::{Array, Job, JobFilter, JobId};

use crate::fault::Fault;
use crate::getopt::{Given, Syntax};
use crate::report::account_fields::{COLUMNS, Line, UNITS};
use crate::report::columns::Columns;
use crate::report::filter::Filter;
use crate::report::records::{self, Part, Row};
use crate::report::say;
use crate::values::{ids, time};

const SYNTAX: Syntax = Syntax {
    command: "sacct",
    used: &["A/accounts= X/allocations a/allusers b/brief delimiter= D/duplicates E/endtime= o/format= fields= e/helpformat j/jobs= l/long
        name= N/nodelist= noconvert n/noheader p/parsable P/parsable2 r/partition= S/starttime= s/state= u/uid= units= user="],
    ignored: &["L/allclusters M/clusters= cluster= federation local v/verbose"],
    refused: &["x/associations= B/batch-script c/completion C/constraints= env-vars f/file= F/flags= g/gid= group= json I/ncpus= i/nnodes= q/qos=
        R/reason= K/timelimit-max= k/timelimit-min= T/truncate W/wckeys= yaml"],
    stops_at_operand: false,
};
const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES";

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = SYNTAX.parse(arguments)?;
    if given.has("helpformat") {
        return Ok(COLUMNS
            .iter()
            .try_for_each(|column| say(column.name))
            .map(|()| 0)?);
    } else if let Some(word) = given.words().first() {
        return Err(Fault::error(format!("Unknown arguments: {word}")));
    }
    let usual = std::env::var("SACCT_FORMAT").unwrap_or(USUAL.into());
    let mut names = [given.list("format"), given.list("fields")].concat();
    let preset = given
        .has("brief")
        .then_some("JobID,State,ExitCode")
        .or(given.has("long").then_some(LONG));
    names.splice(
        ..0,
        preset
            .or(names.is_empty().then_some(&usual))
            .into_iter()
            .flat_map(|list| list.split(',')),
    );
    if names.iter().any(|name| name.eq_ignore_ascii_case("all")) {
        names = COLUMNS.iter().map(|column| column.name).collect();
    }
    let columns = Columns::choose(&names, COLUMNS)?;
    let unit = given
        .get("units")
        .or(given.has("noconvert").then_some("M"))
        .map(|unit| {
            UNITS
                .find(&unit.to_uppercase())
                .filter(|_| unit.len() == 1)
                .ok_or_else(|| Fault::invalid("units"))
        });
    let unit = unit.transpose()?;
    let (mut filter, with_steps) = (
        Filter::read(&mut client, &given).await?,
        !given.has("allocations"),
    );
    let instant = |name| {
        given
            .get(name)
            .map(|text| {
                time::instant(text, false).ok_or_else(|| {
                    Fault::plain(format!("Invalid time specification (pos=0): {text}"))
                })
            })
            .transpose()
    };
    let (mut since, until) = (instant("starttime")?, instant("endtime")?);

    let mut jobs = named_jobs(&mut client, &given).await?;
    let mut steps = BTreeMap::<JobId, Vec<Job>>::new();
    if given.has("jobs") {
        for (job, ..) in jobs.iter().filter(|_| with_steps) {
            steps.insert(
                job.id,
                client
                    .jobs(&JobFilter {
                        within: Some(job.id),
                        ..JobFilter::default()
                    })
                    .await?,
            );
        }
    } else {
        if filter.users.is_empty() && !given.has("allusers") {
            let cluster = client.cluster().await?;
            filter
                .users
                .extend((!cluster.is_admin).then_some(cluster.user));
        }
        since = since.or(time::instant("today", false));
        let wanted = JobFilter {
            since,
            within: (!with_steps).then_some(0),
            ..filter.for_cluster()
        };
        for job in client.jobs(&wanted).await?.into_iter().rev() {
            match job.within {
                Some(within) => steps.entry(within.job).or_default().push(job),
                None => jobs.push((job, None, None)),
            }
        }
    }

    let (needs_nodes, mut lines) = (
        filter.names_nodes() || columns.has_any(&["NodeList"]),
        Vec::new(),
    );
    for (job, tasks, only_step) in jobs {
        let needs_attempts =
            needs_nodes || job.array.is_some() || given.has("duplicates") || given.has("jobs");
        let attempts = if needs_attempts && job.started_at.is_some() {
            records::attempts(&mut client, job.id).await?
        } else {
            Vec::new()
        };
        let (own_steps, mut rows) = (
            steps.get(&job.id).map_or(&[][..], Vec::as_slice),
            Vec::new(),
        );
        records::rows(job.into(), &attempts, given.has("duplicates"), &mut rows);
        if tasks.is_some() {
            rows = records::each_task(rows, tasks.as_ref());
        }
        let is_in_time = |row: &Row| {
            row.ended
                .zip(since)
                .is_none_or(|(ended, since)| ended >= since)
                && until.is_none_or(|until| row.job().submitted_at <= until)
        };
        for mut row in rows
            .into_iter()
            .filter(|row| filter.admits(row) && is_in_time(row))
        {
            let mut parts: Vec<_> = (with_steps && row.plan().is_batch && row.started.is_some())
                .then(|| Line::script(&row))
                .into_iter()
                .collect();
            for (number, jobs) in steps_of(&row, own_steps) {
                let mut nodes = Vec::new();
                for job in jobs.iter().filter(|_| needs_nodes) {
                    nodes.extend(
                        records::attempts(&mut client, job.id)
                            .await?
                            .pop()
                            .map(|attempt| attempt.node),
                    );
                }
                let line = Line::step(
                    &row,
                    number,
                    &jobs,
                    if needs_nodes {
                        nodes
                    } else {
                        (0..jobs.len()).map(|node| node.to_string()).collect()
                    },
                );
                row.usage.add(line.row.usage);
                parts.push(line);
            }
            lines.push(Line {
                row,
                step: None,
                unit,
            });
            lines.extend(parts.into_iter().filter(|part| {
                only_step.is_none() || part.step.as_ref().map(|step| &step.id) == only_step.as_ref()
            }));
        }
    }
    lines.iter_mut().for_each(|line| line.unit = unit);
    Ok(columns.print(&lines, &given).map(|()| 0)?)
}

/// In the order of their ids, each with the tasks and the step that were asked for, if not all.
async fn named_jobs(
    client: &mut Client,
    given: &Given,
) -> Result<Vec<(Job, Option<Array>, Option<String>)>, Fault> {
    let (mut jobs, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
    let words = given.all("jobs").into_iter().flat_map(ids::split);
    for word in words.filter(|&word| seen.insert(word)) {
        let id = ids::parse(word)
            .ok_or_else(|| Fault::fatal(&format!("Bad job/step specified: {word}")))?;
        jobs.extend(
            records::pick(client, &id)
                .await?
                .map(|(job, tasks)| (job, tasks, id.step)),
        );
    }
    jobs.sort_by_key(|(job, ..)| job.id);
    Ok(jobs)
}

/// The steps that started during one run, by their numbers.
fn steps_of<'a>(row: &Row, steps: &'a [Job]) -> BTreeMap<u32, Vec<&'a Job>> {
    let mut numbered = BTreeMap::<_, Vec<_>>::new();
    for (job, within) in steps
        .iter()
        .filter_map(|job| Some((job, job.within?)))
        .filter(|(job, _)| job.started_at.is_some())
    {
        let is_own = !matches!(row.part, Part::Task(index) if within.task != Some(index));
        // Nodes' clocks may differ a little from the manager's.
        let is_during = row
            .started
            .is_some_and(|started| row.attempt == 1 || job.submitted_at + 0.5 >= started)
            && row
                .ended
                .is_none_or(|ended| job.submitted_at <= ended + 0.5);
        if is_own && is_during {
            numbered
                .entry(within.step.unwrap_or(0))
                .or_default()
                .push(job);
        }
    }
    numbered
        .values_mut()
        .for_each(|jobs| jobs.sort_by_key(|job| job.id));
    numbered
}

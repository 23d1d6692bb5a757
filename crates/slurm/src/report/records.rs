//! Jobs as Slurm lists them: a row for each job, for each task of an array that has started, and for all of those that
//! have not.

use std::collections::BTreeMap;
use std::rc::Rc;

use weir_client::Client;
use weir_protocol::{
    Array, Brief, Cursor, Error, Job, JobFilter, JobId, ReasonCode, State, Task, Usage,
};

use super::states::{Status, ending};
use super::{Text, text};
use crate::job::plan::{PARTITION_TAG, Plan};
use crate::job::sites::DEFAULT_PARTITION;
use crate::values::ids::{self, Id};
use crate::values::{hosts, show_ranges, time};

/// How long squeue and scontrol know of a job that has ended.
pub const MIN_JOB_AGE: f64 = 300.0;
/// Each estimate is a request that the scheduler works for, and those far down a queue would be worth little.
const MOST_ESTIMATES: usize = 100;

/// Slurm's accounts nest too, but have flat names.
pub fn account(group: &str) -> &str {
    group.rsplit('/').next().unwrap_or(group)
}

pub fn is_account(group: &str, name: &str) -> bool {
    group == name || account(group).eq_ignore_ascii_case(name)
}

/// The job with an id, or the array that has a task with it and that task's index.
pub async fn find(
    client: &mut Client,
    id: JobId,
    locate: bool,
) -> Result<Option<(Job, Option<u32>)>, Error> {
    let filter = JobFilter {
        before: Some(id + 1),
        limit: Some(1),
        whereabouts: Some(locate),
        ..JobFilter::default()
    };
    Ok(client
        .jobs(&filter)
        .await?
        .pop()
        .filter(|job| job.within.is_none())
        .and_then(|job| {
            let index = job
                .array
                .as_ref()
                .filter(|_| job.numbered)
                .and_then(|array| ids::index_with(id, job.id, array));
            (job.id == id || index.is_some()).then_some((job, index))
        }))
}

/// The same, with the tasks that the id picks, if not all.
pub async fn pick(client: &mut Client, id: &Id) -> Result<Option<(Job, Option<Array>)>, Error> {
    let Some((job, index)) = find(client, id.job, true).await? else {
        return Ok(None);
    };
    let tasks = index
        .map(|index| index.to_string().parse())
        .transpose()?
        .or(id.tasks.clone());
    Ok((tasks.is_none() || job.array.is_some()).then_some((job, tasks)))
}

pub async fn attempts(client: &mut Client, id: JobId) -> Result<Vec<Task>, Error> {
    let (mut tasks, mut next) = (Vec::new(), Some(Cursor::default()));
    while let Some(cursor) = next {
        let page = client.tasks(id, cursor).await?;
        tasks.extend(page.tasks);
        next = page.next;
    }
    Ok(tasks)
}

/// Asks when the first of the rows that wait for room will start.
pub async fn estimate_starts(client: &mut Client, rows: &mut [Row]) -> Result<(), Error> {
    let waiting = rows
        .iter_mut()
        .filter(|row| matches!(row.reason, "Resources" | "Priority"));
    for row in waiting.take(MOST_ESTIMATES) {
        let why = client.why(row.brief().id).await?;
        row.expected_start = why.starts_by.or(why.room_by);
    }
    Ok(())
}

/// Why an attempt's program never began, if that is how it ended.
pub fn start_failure(attempt: &Task) -> Option<&str> {
    attempt
        .reason
        .as_ref()
        .filter(|reason| reason.code == ReasonCode::Fault)
        .map(|reason| reason.message.as_str())
}

pub struct Entry {
    pub brief: Brief,
    /// Only if more is to be shown than the brief has.
    pub full: Option<Box<(Job, Plan)>>,
}

impl From<Job> for Entry {
    fn from(mut job: Job) -> Self {
        let (whereabouts, plan) = (job.whereabouts.take(), Plan::of(&job));
        Self {
            brief: Brief {
                whereabouts,
                ..job.clone().into()
            },
            full: Some((job, plan).into()),
        }
    }
}

#[derive(Clone)]
pub enum Part {
    Whole,
    Task(u32),
    Tasks(Array),
}

#[derive(Clone)]
pub struct Row {
    pub entry: Rc<Entry>,
    pub part: Part,
    pub status: Status,
    pub reason: &'static str,
    pub nodes: Vec<String>,
    pub attempt: u32,
    pub started: Option<f64>,
    /// When one that waits for room is likely to start, if [`estimate_starts`] was asked and could tell.
    pub expected_start: Option<f64>,
    pub ended: Option<f64>,
    /// The script's exit code and signal.
    pub ending: (i32, i32),
    pub usage: Usage,
}

/// With no `attempts`, an array has no rows for tasks that have ended, and a job that has ended no nodes. With
/// `earlier`, each run that was followed by another has a row too.
pub fn rows(entry: Entry, attempts: &[Task], earlier: bool, rows: &mut Vec<Row>) {
    let entry = Rc::new(entry);
    let (brief, job) = (&entry.brief, entry.full.as_ref().map(|full| &full.0));
    let (status, reason) = (
        Status::of(brief.state, brief.reason.as_ref()),
        brief.reason.as_ref(),
    );
    let has_started = job.map_or(
        status != Status::Pending && (status != Status::Cancelled || brief.done > 0),
        |job| job.started_at.is_some(),
    );
    let whole = Row {
        entry: entry.clone(),
        part: Part::Whole,
        status,
        reason: status.reason(reason),
        nodes: Vec::new(),
        attempt: 1,
        started: (has_started && status != Status::Pending).then_some(brief.since),
        expected_start: None,
        ended: brief.ended_at,
        ending: ending(job.and_then(|job| job.exit_code), reason),
        usage: job.map(|job| job.usage).unwrap_or_default(),
    };
    if attempts.is_empty() && brief.whereabouts.is_none() && brief.array.is_none() {
        return rows.push(whole);
    }

    // A run is an attempt at a task of an array, or at all of a gang.
    let part = |task| {
        if brief.array.is_some() {
            Part::Task(task)
        } else {
            Part::Whole
        }
    };
    let run_of = |task, attempt| (if brief.array.is_some() { task } else { 0 }, attempt);
    let mut runs = BTreeMap::new();
    for task in attempts.iter().filter(|task| task.state != State::Running) {
        let (status, reason) = (
            Status::of(task.state, task.reason.as_ref()),
            task.reason.as_ref(),
        );
        let run = runs
            .entry(run_of(task.task, task.attempt))
            .or_insert_with(|| Row {
                part: part(task.task),
                status,
                reason: status.reason(reason),
                attempt: task.attempt,
                started: Some(task.started_at),
                ended: task.ended_at,
                ending: ending(task.exit_code, reason),
                usage: task.usage.unwrap_or_default(),
                ..whole.clone()
            });
        run.nodes.push(task.node.clone());
    }
    let mut running: Vec<_> = brief
        .whereabouts
        .iter()
        .flat_map(|whereabouts| &whereabouts.running)
        .collect();
    running.sort_by_key(|placed| placed.task);
    running
        .iter()
        .for_each(|placed| _ = runs.remove(&run_of(placed.task, placed.attempt)));
    let unended = Row {
        reason: "None",
        started: None,
        ended: None,
        ending: (0, 0),
        usage: Usage::default(),
        ..whole.clone()
    };
    for placed in running {
        let (status, started) = (
            if placed.stopping {
                Status::Completing
            } else {
                Status::Running
            },
            Some(placed.started_at),
        );
        let run = runs.entry(run_of(placed.task, placed.attempt));
        run.or_insert_with(|| Row {
            part: part(placed.task),
            status,
            attempt: placed.attempt,
            started,
            ..unended.clone()
        })
        .nodes
        .push(placed.node.clone());
    }

    let waiting = brief
        .whereabouts
        .as_ref()
        .and_then(|whereabouts| whereabouts.waiting.as_ref());
    let is_last = |&(task, attempt): &(u32, u32)| {
        let waits = if brief.array.is_some() {
            waiting.is_some_and(|waiting| waiting.position_of(task).is_some())
        } else {
            status == Status::Pending
        };
        !waits
            && runs
                .range((task, attempt + 1)..=(task, u32::MAX))
                .next()
                .is_none()
    };
    let last: Vec<_> = runs.keys().map(is_last).collect();
    let has_last = last.contains(&true);
    let never_run = brief.array.as_ref().filter(|_| {
        status == Status::Cancelled && reason.is_some_and(|reason| reason.cancelled_by.is_some())
    });
    let never_run = never_run.and_then(|array| {
        let after = runs
            .keys()
            .filter_map(|&(task, _)| array.position_of(task))
            .max()
            .map_or(0, |position| position + 1);
        array.at(std::iter::once(after..array.count()))
    });
    for (mut run, is_last) in runs
        .into_values()
        .zip(last)
        .filter(|&(_, is_last)| is_last || earlier)
    {
        // The job has the last word: a gang may have failed through another task than its first.
        if is_last && brief.array.is_none() && run.status.has_ended() {
            (run.status, run.reason, run.ended) = (status, whole.reason, whole.ended);
        }
        rows.push(run);
    }
    match (waiting.filter(|_| brief.array.is_some()), never_run) {
        (Some(tasks), _) => rows.push(Row {
            part: Part::Tasks(tasks.clone()),
            status: Status::Pending,
            reason: Status::Pending.reason(reason),
            ..unended
        }),
        (None, Some(tasks)) => rows.push(Row {
            part: Part::Tasks(tasks),
            started: None,
            ending: (0, 0),
            usage: Usage::default(),
            ..whole
        }),
        (None, None) if brief.array.is_none() && !has_last => rows.push(whole),
        (None, None) => {}
    }
}

/// Keeps of some rows only these tasks, or with `None` all, and gives each that waits a row of its own.
pub fn each_task(rows: Vec<Row>, chosen: Option<&Array>) -> Vec<Row> {
    let is_chosen = |index| chosen.is_none_or(|chosen| chosen.position_of(index).is_some());
    let single = |row: Row| match &row.part {
        Part::Tasks(tasks) => tasks
            .indices()
            .filter(|&index| is_chosen(index))
            .map(|index| Row {
                part: Part::Task(index),
                ..row.clone()
            })
            .collect(),
        Part::Task(index) if !is_chosen(*index) => Vec::new(),
        _ => vec![row],
    };
    rows.into_iter().flat_map(single).collect()
}

impl Row {
    pub fn brief(&self) -> &Brief {
        &self.entry.brief
    }

    fn full(&self) -> &(Job, Plan) {
        self.entry
            .full
            .as_ref()
            .expect("whole jobs are fetched for the fields that need them")
    }

    pub fn job(&self) -> &Job {
        &self.full().0
    }

    pub fn plan(&self) -> &Plan {
        &self.full().1
    }

    /// The list of indices is cut short past `longest`.
    pub fn id(&self, longest: usize) -> Text<'_> {
        match self.part {
            Part::Whole => text(self.brief().id),
            Part::Task(index) => format!("{}_{index}", self.brief().id).into(),
            Part::Tasks(_) => format!("{}_[{}]", self.brief().id, self.indices(longest)).into(),
        }
    }

    pub fn indices(&self, longest: usize) -> Text<'_> {
        match &self.part {
            Part::Whole => "N/A".into(),
            Part::Task(index) => text(index),
            Part::Tasks(tasks) => {
                let ranges = show_ranges(tasks.indices().map(u64::from), 0, longest);
                (ranges
                    + &tasks
                        .limit
                        .map_or(String::new(), |limit| format!("%{limit}")))
                    .into()
            }
        }
    }

    pub fn raw_id(&self) -> JobId {
        match (&self.part, &self.brief().array) {
            (&Part::Task(index), Some(array))
                if self.status != Status::Pending && self.job().numbered =>
            {
                ids::raw(self.brief().id, array, index)
            }
            _ => self.brief().id,
        }
    }

    pub fn partition(&self) -> &str {
        self.brief()
            .tags
            .get(PARTITION_TAG)
            .map_or(DEFAULT_PARTITION, String::as_str)
    }

    pub fn node_count(&self) -> u32 {
        match self.nodes.len() {
            0 => self.brief().gang.unwrap_or(1),
            _ => self.distinct_nodes().len() as u32,
        }
    }

    fn distinct_nodes(&self) -> Vec<&String> {
        let mut nodes: Vec<_> = self.nodes.iter().collect();
        nodes.dedup();
        nodes
    }

    pub fn node_list(&self) -> String {
        hosts::compress(&self.distinct_nodes())
    }

    pub fn cpus(&self) -> u64 {
        u64::from(self.plan().cpus_on_node) * self.plan().tasks.len() as u64
    }

    pub fn elapsed(&self) -> u64 {
        self.started.map_or(0, |started| {
            (self.ended.unwrap_or_else(time::now) - started) as u64
        })
    }

    /// A job that was stopped has no code of its own, though its script has.
    pub fn exit_code(&self) -> String {
        let (code, signal) = if matches!(self.status, Status::Failed | Status::OutOfMemory) {
            self.ending
        } else {
            (0, 0)
        };
        format!("{code}:{signal}")
    }
}

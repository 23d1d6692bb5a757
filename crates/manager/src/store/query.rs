//! Users' questions about jobs, answered on connections of their own so that scheduling never waits.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rusqlite::types::{FromSqlError, ValueRef};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, Rows, named_params};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::StrDeserializer;
use tokio::sync::Semaphore;
use weir_api::admin::AuditEntry;
use weir_api::agent::KeptOutput;
use weir_api::grants::Event;
use weir_api::limits::{MAX_EVENTS_IN_A_PAGE, MAX_NAME_BYTES, MAX_PAGE, MAX_PAGE_BYTES};
use weir_api::text::shorten;
use weir_api::units::{Micros, seconds};
use weir_api::{Error, JobFilter, JobId, Selection, State, Usage};

use super::{Attempt, Books, Facts, Json, NodeRow, Progress, Recent, TaskId, explain, json, ledger};
use crate::cluster::Cluster;
use crate::engine::Engine;

const MAX_READERS: usize = 8;
const EXAMPLES: usize = 10;

pub type JobRow = (JobId, Facts, Progress);

pub struct Page<T> {
    pub jobs: Vec<T>,
    /// If there are more, they are below this id.
    pub next: Option<JobId>,
}

#[derive(Default)]
pub struct Verdict {
    /// A job that is no longer in the store.
    pub gone: Option<JobId>,
    /// How many failed or were cancelled, and the newest few of them.
    pub unsuccessful: u64,
    pub examples: Vec<JobRow>,
    pub jobs: Vec<JobRow>,
}

pub struct Readers {
    path: PathBuf,
    idle: Arc<Mutex<Vec<Connection>>>,
    turns: Arc<Semaphore>,
}

impl Readers {
    pub fn new(path: PathBuf) -> Self {
        Self { path, idle: Arc::default(), turns: Semaphore::new(MAX_READERS).into() }
    }

    pub(super) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        // It goes with the query, which runs on if the client hangs up.
        let turn = self.turns.clone().acquire_owned().await;
        let (path, idle) = (self.path.clone(), self.idle.clone());
        crate::blocking(move || {
            let _turn = turn;
            let spare = idle.lock().expect("no holder panics").pop();
            let connection = spare.map_or_else(|| open(&path), Ok);
            let result = connection.and_then(|connection| {
                let result = read(&connection);
                idle.lock().expect("no holder panics").push(connection);
                result
            });
            result.map_err(|cause| explain(&path, cause))
        })
        .await
    }

    /// Reads the store as it is at the moment when the engine says what it lacks, so that no task counts twice.
    pub async fn books<T: Send + 'static>(
        &self,
        engine: &Engine,
        recent: fn(&Cluster) -> Recent,
        read: impl FnOnce(Books) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (turn, fault) = (self.turns.clone().acquire_owned().await, |cause| explain(&self.path, cause));
        let db = open(&self.path).map_err(fault)?;
        let pin = move |cluster: &mut Cluster| {
            db.execute_batch("BEGIN").and_then(|()| ledger::start(&db)).map(|_| (db, recent(cluster)))
        };
        let (db, recent) = engine.after_commit(pin).await?.map_err(fault)?;
        crate::blocking(move || Ok((read(Books { db: &db, recent }), turn))).await?.0.map_err(fault)
    }

    pub async fn job(&self, id: JobId) -> Result<JobRow, Error> {
        let key = i64::try_from(id).unwrap_or(0);
        let row = self.read(move |db| job(db, key).optional()).await?;
        row.ok_or_else(|| crate::unknown_job(id))
    }

    /// Each row goes through `view` as it is read, so that a page of rows is never in memory. `F` is as much
    /// of its facts as that needs.
    pub async fn jobs<F: DeserializeOwned + Into<Facts>, T: Send + 'static>(
        &self,
        filter: JobFilter,
        view: impl Fn(JobRow) -> T + Send + 'static,
    ) -> Result<Page<T>, Error> {
        // Each state is a range of the index, so finding a few unfinished jobs does not read the history.
        let is = |state: State| format!("state = '{}'", state.name());
        let recently_ended = "id IN (SELECT id FROM jobs WHERE has_output IN (0, 1) AND ended >= :since)";
        let within = match filter.within {
            None => "TRUE".into(),
            Some(0) => "+within IS NULL".into(),
            Some(job) => format!("within = {job}"),
        };
        let states = match (filter.state, filter.ended) {
            (Some(state), Some(ended)) if state.has_ended() != ended => {
                return Ok(Page { jobs: Vec::new(), next: None });
            }
            (Some(state), _) => vec![is(state)],
            (None, Some(false)) => vec![is(State::Waiting), is(State::Running)],
            (None, None) if filter.since.is_some() => {
                vec![is(State::Waiting), is(State::Running), recently_ended.into()]
            }
            (None, Some(true)) if filter.since.is_some() => vec![recently_ended.into()],
            (None, Some(true)) => vec!["+state NOT IN ('waiting', 'running')".into()],
            (None, None) => vec!["TRUE".into()],
        };
        let select = |state| {
            format!(
                "SELECT id, facts, progress FROM jobs JOIN submissions ON job = id
 WHERE id < :before AND {state} AND {within} AND (ended IS NULL OR +ended >= :since) AND (:user IS NULL OR user = :user)
 AND (:group IS NULL OR group_name = :group OR (group_name > :group || '/' AND group_name < :group || '0'))
 AND (:search IS NULL OR name LIKE :search ESCAPE '!')"
            )
        };
        let sql = states.into_iter().map(select).collect::<Vec<_>>().join(" UNION ALL ")
            + " ORDER BY id DESC LIMIT :limit";
        self.read(move |db| {
            let before = filter.before.and_then(|id| i64::try_from(id).ok()).unwrap_or(i64::MAX);
            let limit = filter.limit.unwrap_or(MAX_PAGE).min(MAX_PAGE);
let search = filter.search.map(|text| format!("%{}%", shorten(&text, MAX_NAME_BYTES).replace('!', "!!").replace('%', "!%").replace('_', "!_")));
            let values = named_params! { ":before": before, ":user": filter.user, ":group": filter.group, ":search": search, ":limit": limit + 1, ":since": filter.since.map_or(0, |at| (at * 1e6) as i64) };
            page::<F, T>(db.prepare_cached(&sql)?.query(values)?, limit, view)
})
.await
    }

    /// How the chosen jobs, which have ended, did. With `show`, they come too.
    pub async fn verdict(&self, jobs: Selection, user: String, show: bool) -> Result<Verdict, Error> {
        self.read(move |db| {
let mut verdict = Verdict::default();
let mut unsuccessful = Vec::new();
if jobs.all {
let sql = "SELECT id FROM jobs WHERE state IN ('failed', 'cancelled') AND user = ? ORDER BY id DESC";
unsuccessful = db.prepare_cached(sql)?.query_map([user], |row| row.get(0))?.collect::<Result<_, _>>()?;
}
let _snapshot = db.unchecked_transaction()?;
let mut statement = db.prepare_cached("SELECT state = 'succeeded' FROM jobs WHERE id = ?")?;
for &id in jobs.ids.iter().collect::<BTreeSet<_>>().into_iter().rev() {
match statement.query_row([id], |row| row.get(0)).optional()? {
None => verdict.gone = Some(id),
Some(false) => unsuccessful.push(id as i64),
Some(true) => {}
}
}
verdict.unsuccessful = unsuccessful.len() as u64;
verdict.examples = unsuccessful.iter().take(EXAMPLES).map(|&id| job(db, id)).collect::<Result<_, _>>()?;
if show {
let sql = "SELECT id, facts, progress FROM jobs JOIN submissions ON job = id WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id DESC";
verdict.jobs = page::<Facts, _>(db.prepare_cached(sql)?.query([Json(&jobs.ids)])?, MAX_PAGE, |row| row)?.jobs;
}
Ok(verdict)
})
.await
    }

    pub async fn audit(&self, after: u64) -> Result<Vec<AuditEntry>, Error> {
        let sql = "SELECT number, at, user, action FROM audit WHERE number > ? ORDER BY number LIMIT ?";
        let read = |row: &Row| {
            Ok(AuditEntry {
                number: row.get(0)?,
                at: seconds(row.get(1)?),
                user: row.get(2)?,
                action: row.get(3)?,
            })
        };
        self.read(move |db| {
            db.prepare_cached(sql)?.query_map((after.min(i64::MAX as u64), MAX_PAGE), read)?.collect()
        })
        .await
    }

    /// Those of the jobs that are not in the store, or that ended before a time.
    pub async fn gone(&self, jobs: Vec<JobId>, ended_before: Micros) -> Result<Vec<JobId>, Error> {
        let sql = "SELECT value FROM json_each(?) LEFT JOIN jobs ON jobs.id = value WHERE jobs.id IS NULL OR ended < ?";
        self.read(move |db| {
            db.prepare_cached(sql)?.query_map((Json(&jobs), ended_before), |row| row.get(0))?.collect()
        })
        .await
    }

    /// A page of the events that follow the first `cursor`.
    pub async fn events(&self, job: JobId, cursor: u64) -> Result<Vec<Event>, Error> {
        let sql = "SELECT event FROM events WHERE job = ? AND number > ? ORDER BY number LIMIT ?";
        self.read(move |db| {
            db.prepare_cached(sql)?
                .query_map((job, cursor, MAX_EVENTS_IN_A_PAGE), |row| json(row, 0))?
                .collect()
        })
        .await
    }

    /// Finished attempts from `from` up to the position `last`, each with the name of its node.
    pub async fn attempts(
        &self,
        job: JobId,
        from: TaskId,
        last: u32,
        limit: usize,
    ) -> Result<Vec<(Attempt, String)>, Error> {
        let sql =
            "SELECT position, attempt, attempts.node, started, ended, state, outcome, output, nodes.node,
                          cpu_seconds, peak_memory, output_cut
                   FROM attempts CROSS JOIN nodes ON nodes.id = attempts.node
                   WHERE job = ? AND (position, attempt) >= (?, ?) AND position <= ?
                   ORDER BY position, attempt LIMIT ?";
        let values = (job, from.position, from.attempt, last, limit);
        let read = |row: &Row| Ok((attempt_row(row)?, json::<NodeRow>(row, 8)?.name));
        self.read(move |db| db.prepare_cached(sql)?.query_map(values, read)?.collect()).await
    }
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)
}

/// A page is closed sooner if the jobs' commands are long.
fn page<F: DeserializeOwned + Into<Facts>, T>(
    mut rows: Rows,
    limit: usize,
    view: impl Fn(JobRow) -> T,
) -> rusqlite::Result<Page<T>> {
    let (mut jobs, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.next()? {
        if jobs.len() == limit || bytes >= MAX_PAGE_BYTES {
            return Ok(Page { jobs, next: Some(row.get::<_, JobId>(0)? + 1) });
        }
        bytes += row.get_ref(1)?.as_bytes()?.len();
        jobs.push(view(job_row::<F>(row)?));
    }
    Ok(Page { jobs, next: None })
}

fn job(db: &Connection, id: i64) -> rusqlite::Result<JobRow> {
    db.prepare_cached("SELECT id, facts, progress FROM jobs JOIN submissions ON job = id WHERE id = ?")?
        .query_row([id], job_row::<Facts>)
}

fn job_row<F: DeserializeOwned + Into<Facts>>(row: &Row) -> rusqlite::Result<JobRow> {
    Ok((row.get(0)?, json::<F>(row, 1)?.into(), json(row, 2)?))
}

fn attempt_row(row: &Row) -> rusqlite::Result<Attempt> {
    let state = StrDeserializer::<serde_json::Error>::new(row.get_ref(5)?.as_str()?);
    Ok(Attempt {
        task: TaskId { position: row.get(0)?, attempt: row.get(1)? },
        node: row.get(2)?,
        started: row.get(3)?,
        ended: row.get(4)?,
        state: State::deserialize(state).map_err(FromSqlError::other)?,
        outcome: json(row, 6)?,
        output: match row.get_ref(7)? {
            ValueRef::Blob(frames) => Some(KeptOutput::Inline(frames.to_vec().into())),
            ValueRef::Integer(bytes) => Some(KeptOutput::File(bytes as u64)),
            _ => None,
        },
        usage: Usage { cpu_seconds: row.get(9)?, peak_memory: row.get(10)?, output_cut: row.get(11)? },
    })
}

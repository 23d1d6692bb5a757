//! Lists of jobs. The history is read in windows of ids, each by a statement of its own, so a page
//! costs only what it passes over, and a search that finds little holds up neither other readers
//! nor the emptying of the log.

use std::time::{Duration, Instant};

use rusqlite::{Connection, Rows, named_params};
use weir_protocol::limits::{MAX_NAME_BYTES, MAX_PAGE, MAX_PAGE_BYTES};
use weir_protocol::text::shorten;
use weir_protocol::{Error, JobFilter, JobId, State};

use crate::Reader;
use crate::job_rows::{self, Detail, JobRow};
use crate::rows::state_name;
use crate::sql::query_one;

/// The table `job_blocks` has one row for this many ids, so this is part of the format.
pub const IDS_IN_A_BLOCK: i64 = 4096;
/// A few milliseconds of reading.
const IDS_IN_A_WINDOW: i64 = 4 * IDS_IN_A_BLOCK;
/// After this long, a list gives up its reader and queues for another.
const LONGEST_READ: Duration = Duration::from_millis(20);

pub struct Page<T> {
    pub jobs: Vec<T>,
    /// If there are more, they are below this id.
    pub next: Option<JobId>,
    /// How much text the jobs' specs came to.
    bytes: usize,
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self {
            jobs: Vec::new(),
            next: None,
            bytes: 0,
        }
    }
}

impl<T> Page<T> {
    /// Takes rows of ids, specs and progress until the page is full, which is sooner if the jobs'
    /// commands are long.
    pub(crate) fn fill(
        &mut self,
        db: &Connection,
        mut rows: Rows,
        limit: usize,
        detail: Detail,
        view: impl Fn(JobRow) -> T,
    ) -> rusqlite::Result<()> {
        while let Some(row) = rows.next()? {
            if self.jobs.len() == limit || self.bytes >= MAX_PAGE_BYTES {
                self.next = Some(row.get::<_, JobId>(0)? + 1);
                break;
            }
            self.bytes += row.get_ref(1)?.as_bytes()?.len();
            self.jobs.push(view(job_rows::read(db, row, detail)?));
        }
        Ok(())
    }
}

impl Reader {
    /// Reads on until the scan is finished, or until others should have a chance to read. Each row
    /// goes through `view` as it is read, so that a page of rows is never in memory.
    pub fn continue_scan<T>(
        &self,
        scan: &mut JobScan<T>,
        view: impl Fn(JobRow) -> T,
    ) -> Result<(), Error> {
        let began = Instant::now();
        while !scan.is_finished() && began.elapsed() < LONGEST_READ {
            self.with_db(|db| scan.read_window(db, &view))?;
        }
        Ok(())
    }
}

/// A walk through the ids, from the newest job to the oldest, that fills one page.
pub struct JobScan<T> {
    page: Page<T>,
    detail: Detail,
    filter: JobFilter,
    sql: String,
    /// The next window ends below this id.
    before: i64,
    /// An index finds just the jobs that are wanted, so one window can have every id.
    is_indexed: bool,
}

impl<T> JobScan<T> {
    pub fn new(mut filter: JobFilter, detail: Detail) -> Self {
        let is = |state: State| format!("state = '{}'", state_name(state));
        // Each state is a range of an index, so finding a few unfinished jobs does not read the
        // history.
        let states = match (filter.state, filter.ended) {
            (Some(state), Some(ended)) if state.has_ended() != ended => vec!["FALSE".into()],
            (Some(state), _) => vec![is(state)],
            (None, Some(false)) => vec![is(State::Waiting), is(State::Running)],
            (None, Some(true)) => vec!["+state NOT IN ('waiting', 'running')".into()],
            (None, None) => vec!["TRUE".into()],
        };
        let within = match filter.within {
            None => "TRUE".into(),
            Some(0) => "+within IS NULL".into(),
            Some(job) => format!("within = {job}"),
        };
        let select = |state| {
            format!(
                "SELECT id, facts, progress FROM jobs JOIN submissions ON job = id
                 WHERE id < :before AND id >= :first AND {state} AND {within}
                 AND (ended IS NULL OR ended >= :since) AND (:user IS NULL OR user = :user)
                 AND (:group IS NULL OR group_name = :group
                      OR (group_name > :group || '/' AND group_name < :group || '0'))
                 AND (:search IS NULL OR name LIKE :search ESCAPE '!')"
            )
        };
        let selects: Vec<_> = states.into_iter().map(select).collect();
        let is_unfinished =
            filter.ended == Some(false) || filter.state.is_some_and(|state| !state.has_ended());
        filter.search = filter.search.as_deref().map(like_pattern);
        Self {
            page: Page::default(),
            detail,
            sql: selects.join(" UNION ALL ") + " ORDER BY id DESC",
            before: filter
                .before
                .and_then(|id| i64::try_from(id).ok())
                .unwrap_or(i64::MAX),
            is_indexed: is_unfinished || filter.within.is_some_and(|job| job > 0),
            filter,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.before <= 0 || self.page.next.is_some()
    }

    pub fn into_page(self) -> Page<T> {
        self.page
    }

    fn since(&self) -> i64 {
        self.filter.since.map_or(0, |at| (at * 1e6) as i64)
    }

    fn read_window(&mut self, db: &Connection, view: impl Fn(JobRow) -> T) -> rusqlite::Result<()> {
        let mut first = 0;
        if !self.is_indexed {
            self.before = self.before.min(self.highest_candidate(db)? + 1);
            first = self.before - IDS_IN_A_WINDOW;
        }
        let values = named_params! {
            ":before": self.before,
            ":first": first,
            ":since": self.since(),
            ":user": self.filter.user,
            ":group": self.filter.group,
            ":search": self.filter.search,
        };
        let limit = self.filter.limit.unwrap_or(MAX_PAGE).min(MAX_PAGE);
        let mut statement = db.prepare_cached(&self.sql)?;
        let rows = statement.query(values)?;
        self.page.fill(db, rows, limit, self.detail, view)?;
        self.before = first;
        Ok(())
    }

    /// The highest id below `before` that may be wanted, or 0 if none is left.
    fn highest_candidate(&self, db: &Connection) -> rusqlite::Result<i64> {
        if self.filter.since.is_none() {
            let sql = "SELECT coalesce(max(id), 0) FROM jobs WHERE id < ?";
            return query_one(db, sql, [self.before], |row| row.get(0));
        }
        let sql = "SELECT max(
            coalesce((SELECT max(id) FROM jobs WHERE state = 'waiting' AND id < ?1), 0),
            coalesce((SELECT max(id) FROM jobs WHERE state = 'running' AND id < ?1), 0),
            coalesce((SELECT (block + 1) * ?3 - 1 FROM job_blocks
                      WHERE block <= (?1 - 1) / ?3 AND ended_by >= ?2
                      ORDER BY block DESC LIMIT 1), 0))";
        let values = (self.before, self.since(), IDS_IN_A_BLOCK);
        query_one(db, sql, values, |row| row.get(0))
    }
}

/// Matches the names that have the text in them, whatever characters it has.
fn like_pattern(text: &str) -> String {
    let escaped = shorten(text, MAX_NAME_BYTES)
        .replace('!', "!!")
        .replace('%', "!%")
        .replace('_', "!_");
    format!("%{escaped}%")
}

#[cfg(test)]
mod tests {
    use rusqlite::StatementStatus;

    use super::*;
    use crate::migrate::empty_store;

    /// How many steps SQLite takes to list, page by page, a history in which every job has just
    /// ended.
    fn steps_to_list_recent(jobs: usize) -> i32 {
        let db = empty_store();
        let history = format!(
            "WITH RECURSIVE ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < {jobs})
             INSERT INTO jobs (id, user, group_name, state, progress, ended, has_output, name)
             SELECT id, 'ana', 'ana', 'succeeded', '{{}}', 2000000, TRUE, 'job' FROM ids;
             INSERT INTO submissions SELECT id, '{{}}', x'', NULL FROM jobs;
             INSERT INTO job_blocks SELECT id / {IDS_IN_A_BLOCK}, 2000000 FROM jobs GROUP BY 1;"
        );
        db.execute_batch(&history).unwrap();
        let mut filter = JobFilter {
            since: Some(1.0),
            limit: Some(100),
            ..JobFilter::default()
        };
        let mut listed = 0;
        loop {
            let mut scan = JobScan::new(filter.clone(), Detail::Full);
            while !scan.is_finished() {
                scan.read_window(&db, |_| ()).unwrap();
            }
            let page = &scan.page;
            listed += page.jobs.len();
            filter.before = page.next;
            if page.next.is_none() {
                assert_eq!(listed, jobs);
                return db
                    .prepare_cached(&scan.sql)
                    .unwrap()
                    .get_status(StatementStatus::VmStep);
            }
        }
    }

    #[test]
    fn listing_ten_times_the_history_costs_ten_times_as_much() {
        let small = steps_to_list_recent(2_000);
        let large = steps_to_list_recent(20_000);
        assert!(small > 0 && large < 11 * small, "{small} and {large}");
    }
}

//! How jobs that have ended did, for those who waited for them.

use std::collections::BTreeSet;

use rusqlite::{Connection, OptionalExtension};
use weir_protocol::limits::MAX_PAGE;
use weir_protocol::{Error, JobId, Selection};

use crate::job_rows::{self, Detail, JobRow};
use crate::sql::{Json, query_all};
use crate::{Page, Reader};

/// How many of the jobs that did not succeed are shown.
const EXAMPLES: usize = 10;

#[derive(Default)]
pub struct Verdict {
    /// A job that is no longer in the store.
    pub gone: Option<JobId>,
    /// How many failed or were cancelled, and the newest few of them.
    pub unsuccessful: u64,
    pub examples: Vec<JobRow>,
    pub jobs: Vec<JobRow>,
}

impl Reader {
    /// `user` is the caller. With `show`, the jobs that were named come too.
    pub fn verdict(&self, jobs: &Selection, user: &str, show: bool) -> Result<Verdict, Error> {
        self.with_db(|db| judge(db, jobs, user, show))
    }
}

fn judge(db: &Connection, jobs: &Selection, user: &str, show: bool) -> rusqlite::Result<Verdict> {
    let _snapshot = db.unchecked_transaction()?;
    let mut verdict = Verdict::default();
    let mut unsuccessful: Vec<JobId> = Vec::new();
    if let Some(owner) = jobs.owner(user) {
        let sql = "SELECT id FROM jobs WHERE state IN ('failed', 'cancelled') AND user = ?
                   ORDER BY id DESC";
        unsuccessful = query_all(db, sql, [owner], |row| row.get(0))?;
    }
    let mut statement = db.prepare_cached("SELECT state = 'succeeded' FROM jobs WHERE id = ?")?;
    let named: BTreeSet<JobId> = jobs.ids.iter().copied().collect();
    for id in named.into_iter().rev() {
        match statement.query_row([id], |row| row.get(0)).optional()? {
            None => verdict.gone = Some(id),
            Some(false) => unsuccessful.push(id),
            Some(true) => {}
        }
    }
    verdict.unsuccessful = unsuccessful.len() as u64;
    let examples = unsuccessful
        .iter()
        .take(EXAMPLES)
        .map(|&id| job_rows::find(db, id));
    verdict.examples = examples.collect::<Result<_, _>>()?;
    if show {
        let sql = "SELECT id, facts, progress FROM jobs JOIN submissions ON job = id
                   WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id DESC";
        let mut page = Page::default();
        let mut statement = db.prepare_cached(sql)?;
        let rows = statement.query([Json(&jobs.ids)])?;
        page.fill(db, rows, MAX_PAGE, Detail::Full, |row| row)?;
        verdict.jobs = page.jobs;
    }
    Ok(verdict)
}

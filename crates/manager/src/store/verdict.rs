//! How jobs that have ended did, for those who waited for them.

use std::collections::BTreeSet;

use rusqlite::{Connection, OptionalExtension};
use weir_protocol::limits::MAX_PAGE;
use weir_protocol::{Error, JobId, Selection};

use super::job_rows::{self, JobRow};
use super::{Facts, Json, Page, Readers};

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

impl Readers {
    /// With `show`, the jobs come too.
    pub async fn verdict(
        &self,
        jobs: Selection,
        user: String,
        show: bool,
    ) -> Result<Verdict, Error> {
        self.read(move |db| judge(db, &jobs, &user, show)).await
    }
}

fn judge(db: &Connection, jobs: &Selection, user: &str, show: bool) -> rusqlite::Result<Verdict> {
    let _snapshot = db.unchecked_transaction()?;
    let mut verdict = Verdict::default();
    let mut unsuccessful: Vec<i64> = Vec::new();
    if let Some(owner) = jobs.owner(user) {
        let sql = "SELECT id FROM jobs WHERE state IN ('failed', 'cancelled') AND user = ? ORDER BY id DESC";
        unsuccessful = db
            .prepare_cached(sql)?
            .query_map([owner], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
    }
    let mut statement = db.prepare_cached("SELECT state = 'succeeded' FROM jobs WHERE id = ?")?;
    for &id in jobs.ids.iter().collect::<BTreeSet<_>>().into_iter().rev() {
        match statement.query_row([id], |row| row.get(0)).optional()? {
            None => verdict.gone = Some(id),
            Some(false) => unsuccessful.push(id as i64),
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
        page.fill::<Facts>(
            db,
            db.prepare_cached(sql)?.query([Json(&jobs.ids)])?,
            MAX_PAGE,
            |row| row,
        )?;
        verdict.jobs = page.jobs;
    }
    Ok(verdict)
}

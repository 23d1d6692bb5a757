//! Retention. It goes a little at a time, as the engine waits for it.

use rusqlite::{Connection, OptionalExtension};
use weir_api::units::Micros;
use weir_api::{Error, JobId};

use super::{Store, ledger, readings};

const ROWS_AT_A_TIME: usize = 2_000;
const PARTS_AT_A_TIME: usize = 32;
/// By then, the submission that a list came with was refused or cut short.
const LOOSE_FOR: Micros = 600 * weir_core::SECOND;

impl Store {
    /// Brings the ledger a step nearer to the commits, and says whether it has further to go.
    pub fn post(&self) -> Result<bool, Error> {
        self.read(|db| {
            let transaction = db.unchecked_transaction()?;
            ledger::post(db).and_then(|has_more| transaction.commit().map(|()| has_more))
        })
    }

    /// Drops the output and events of jobs that ended before one time, and the jobs themselves before another.
    /// Says whether there may be more to drop.
    pub fn prune(&self, output_before: Micros, history_before: Micros) -> Result<bool, Error> {
        self.read(|db| {
            let (transaction, mut left) = (db.unchecked_transaction()?, ROWS_AT_A_TIME);
            // A job must still be there when its tasks are posted.
            if ledger::post(db)? {
                return transaction.commit().map(|()| true);
            }
            left = left.saturating_sub(
                ledger::prune(db, history_before, left)?
                    + 20 * readings::thin(db, crate::clock::now(), history_before)?,
            );
            while left > 0 {
                let dropped = match (oldest(db, true, output_before)?, oldest(db, false, history_before)?) {
                    (Some(job), _) => drop_output(db, job, left)?,
                    (None, Some(job)) => drop_job(db, job, left)?,
                    (None, None) => match drop_loose_lines(db)? {
                        0 => break,
                        parts => parts * ROWS_AT_A_TIME / PARTS_AT_A_TIME,
                    },
                };
                left = left.saturating_sub(dropped + 4);
            }
            transaction.commit().map(|()| left == 0)
        })
    }
}

fn oldest(db: &Connection, has_output: bool, before: Micros) -> rusqlite::Result<Option<JobId>> {
    let sql = "SELECT id FROM jobs WHERE has_output = ? AND ended < ? ORDER BY ended LIMIT 1";
    db.prepare_cached(sql)?.query_row((has_output, before), |row| row.get(0)).optional()
}

fn run(db: &Connection, sql: &str, values: impl rusqlite::Params) -> rusqlite::Result<usize> {
    db.prepare_cached(sql)?.execute(values)
}

fn drop_output(db: &Connection, job: JobId, most: usize) -> rusqlite::Result<usize> {
    let output = "UPDATE attempts SET output = NULL WHERE job = ?1 AND (position, attempt) IN
                  (SELECT position, attempt FROM attempts WHERE job = ?1 AND typeof(output) = 'blob' LIMIT ?2)";
    let events =
        "DELETE FROM events WHERE job = ?1 AND number IN (SELECT number FROM events WHERE job = ?1 LIMIT ?2)";
    let dropped = run(db, output, (job, most))? + run(db, events, (job, most))?;
    if dropped < most {
        run(db, "UPDATE jobs SET has_output = FALSE WHERE id = ?", [job])?;
    }
    Ok(dropped)
}

/// Drops one part of a list that no job has, or at the last the list itself.
fn drop_loose_lines(db: &Connection) -> rusqlite::Result<usize> {
    let before = [crate::clock::now().saturating_sub(LOOSE_FOR)];
    let part = "DELETE FROM lines WHERE rowid = (SELECT lines.rowid FROM loose_lists CROSS JOIN lines USING (list) WHERE since < ?)";
    match run(db, part, before)? {
        0 => run(db, "DELETE FROM loose_lists WHERE since < ?", before).map(|_| 0),
        dropped => Ok(dropped),
    }
}

fn drop_job(db: &Connection, job: JobId, most: usize) -> rusqlite::Result<usize> {
    let attempts = "DELETE FROM attempts WHERE job = ?1 AND (position, attempt) IN
                    (SELECT position, attempt FROM attempts WHERE job = ?1 LIMIT ?2)";
    let environment =
        "DELETE FROM environments WHERE digest = (SELECT environment FROM submissions WHERE job = ?1)
                       AND NOT EXISTS (SELECT 1 FROM submissions WHERE environment = digest AND job != ?1)";
    let dropped = run(db, attempts, (job, most))?;
    if dropped < most {
        let lines =
            "INSERT INTO loose_lists SELECT lines, 0 FROM submissions WHERE job = ? AND lines NOT NULL";
        for sql in [
            environment,
            lines,
            "DELETE FROM submissions WHERE job = ?",
            "DELETE FROM job_usage WHERE job = ?",
            "DELETE FROM jobs WHERE id = ?",
        ] {
            run(db, sql, [job])?;
        }
    }
    Ok(dropped)
}

//! Finds the jobs that a purge is to delete, and the nodes that have their output.

use std::collections::BTreeMap;

use rusqlite::Connection;
use weir_core::NodeId;
use weir_protocol::{Error, JobId};

use crate::Reader;
use crate::sql::{Json, query_all};

/// A purge goes through a user's history this many jobs at a time.
const JOBS_AT_A_TIME: usize = 2_000;

#[derive(Default)]
pub struct Purgeable {
    /// These jobs have all ended.
    pub jobs: Vec<JobId>,
    pub by_node: BTreeMap<NodeId, Vec<JobId>>,
}

impl Reader {
    /// The first of a user's jobs after an id. With `output_only`, those whose output has gone are
    /// passed over.
    pub fn purgeable_of_user(
        &self,
        user: &str,
        after: JobId,
        output_only: bool,
    ) -> Result<Purgeable, Error> {
        let sql = "SELECT id FROM jobs WHERE id > ? AND user = ? AND ended IS NOT NULL
                   AND (has_output OR NOT ?) ORDER BY id LIMIT ?";
        self.with_db(|db| find(db, sql, (after, user, output_only, JOBS_AT_A_TIME)))
    }

    /// These jobs, and the steps within them.
    pub fn purgeable_among(&self, jobs: Vec<JobId>) -> Result<Purgeable, Error> {
        let sql = "SELECT id FROM jobs WHERE ended IS NOT NULL AND id IN (
                       SELECT value FROM json_each(?1)
                       UNION SELECT jobs.id FROM json_each(?1) JOIN jobs ON within = value)";
        self.with_db(|db| find(db, sql, [Json(&jobs)]))
    }
}

fn find(db: &Connection, sql: &str, values: impl rusqlite::Params) -> rusqlite::Result<Purgeable> {
    let jobs = query_all(db, sql, values, |row| row.get(0))?;
    let mut found = Purgeable {
        jobs,
        ..Purgeable::default()
    };
    // An attempt that was lost may have left a file that nobody reported.
    let sql = "SELECT DISTINCT node FROM attempts
               WHERE job = ? AND (typeof(output) = 'integer' OR state = 'failed')";
    let mut nodes = db.prepare_cached(sql)?;
    for &job in &found.jobs {
        for node in nodes.query_map([job], |row| row.get(0))? {
            found.by_node.entry(node?).or_default().push(job);
        }
    }
    Ok(found)
}

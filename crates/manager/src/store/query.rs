//! Users' questions about single jobs, and about the audit log.

use rusqlite::types::ValueRef;
use rusqlite::{OptionalExtension, Row};
use weir_protocol::admin::AuditEntry;
use weir_protocol::agent::KeptOutput;
use weir_protocol::grants::Event;
use weir_protocol::limits::{MAX_EVENTS_IN_A_PAGE, MAX_PAGE};
use weir_protocol::units::seconds;
use weir_protocol::{Error, JobId, Usage};

use super::job_rows::{self, JobRow};
use super::{Attempt, Json, Readers, TaskId, json};

impl Readers {
    pub async fn job(&self, id: JobId) -> Result<JobRow, Error> {
        let key = i64::try_from(id).unwrap_or(0);
        let row = self
            .read(move |db| job_rows::find(db, key).optional())
            .await?;
        row.ok_or_else(|| crate::unknown_job(id))
    }

    /// Says false once a job's output has expired or has been purged.
    pub async fn has_output(&self, job: JobId) -> Result<bool, Error> {
        Ok(self.without_output(vec![job]).await?.is_empty())
    }

    pub async fn audit(&self, after: u64) -> Result<Vec<AuditEntry>, Error> {
        let sql =
            "SELECT number, at, user, action FROM audit WHERE number > ? ORDER BY number LIMIT ?";
        let read = |row: &Row| {
            Ok(AuditEntry {
                number: row.get(0)?,
                at: seconds(row.get(1)?),
                user: row.get(2)?,
                action: row.get(3)?,
            })
        };
        self.read(move |db| {
            db.prepare_cached(sql)?
                .query_map((after.min(i64::MAX as u64), MAX_PAGE), read)?
                .collect()
        })
        .await
    }

    /// Those of the jobs whose output is no longer kept.
    pub async fn without_output(&self, jobs: Vec<JobId>) -> Result<Vec<JobId>, Error> {
        let sql = "SELECT value FROM json_each(?) LEFT JOIN jobs ON jobs.id = value WHERE has_output IS NOT TRUE";
        self.read(move |db| {
            db.prepare_cached(sql)?
                .query_map([Json(&jobs)], |row| row.get(0))?
                .collect()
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
            "SELECT position, attempt, attempts.node, started, ended, state, outcome, output, nodes.node ->> 'name',
                          cpu_seconds, peak_memory, output_cut
                   FROM attempts CROSS JOIN nodes ON nodes.id = attempts.node
                   WHERE job = ? AND (position, attempt) >= (?, ?) AND position <= ?
                   ORDER BY position, attempt LIMIT ?";
        let values = (job, from.position, from.attempt, last, limit);
        let read = |row: &Row| Ok((attempt_row(row)?, row.get(8)?));
        self.read(move |db| db.prepare_cached(sql)?.query_map(values, read)?.collect())
            .await
    }
}

fn attempt_row(row: &Row) -> rusqlite::Result<Attempt> {
    Ok(Attempt {
        task: TaskId {
            position: row.get(0)?,
            attempt: row.get(1)?,
        },
        node: row.get(2)?,
        started: row.get(3)?,
        ended: row.get(4)?,
        state: job_rows::state(row, 5)?,
        outcome: json(row, 6)?,
        output: match row.get_ref(7)? {
            ValueRef::Blob(frames) => Some(KeptOutput::Inline(frames.to_vec().into())),
            ValueRef::Integer(bytes) => Some(KeptOutput::File(bytes as u64)),
            _ => None,
        },
        usage: Usage {
            cpu_seconds: row.get(9)?,
            peak_memory: row.get(10)?,
            output_cut: row.get(11)?,
        },
    })
}

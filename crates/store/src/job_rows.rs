//! Reads a job's record. One that cannot be read is shown by its plain columns, so that it breaks
//! no list.

use rusqlite::{Connection, Row};
use weir_protocol::{JobId, Reason, ReasonCode};
use weir_records::{JobSpec, Progress};

use crate::rows::BriefSpecRow;
use crate::sql::{FromJson, json, query_one, state};

pub type JobRow = (JobId, JobSpec, Progress);

/// How much of each job's spec a list reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Full,
    /// Only the kind, user, group, name, time of submission, array and tags, which is quicker.
    Brief,
}

pub fn find(db: &Connection, id: JobId) -> rusqlite::Result<JobRow> {
    // No job has the id 0, nor one that is too large for SQLite.
    let id = i64::try_from(id).unwrap_or(0);
    let sql = "SELECT id, facts, progress FROM jobs LEFT JOIN submissions ON job = id WHERE id = ?";
    query_one(db, sql, [id], |row| read(db, row, Detail::Full))
}

/// The row has the columns `id`, `facts` and `progress`.
pub fn read(db: &Connection, row: &Row, detail: Detail) -> rusqlite::Result<JobRow> {
    let id = row.get(0)?;
    let spec = match detail {
        Detail::Full => json(row, 1),
        Detail::Brief => row
            .get(1)
            .map(|FromJson::<BriefSpecRow>(brief)| brief.into()),
    };
    let spec = spec.or_else(|_| spec_from_columns(db, id))?;
    let progress = json(row, 2).or_else(|_| progress_from_columns(db, id))?;
    Ok((id, spec, progress))
}

fn spec_from_columns(db: &Connection, id: JobId) -> rusqlite::Result<JobSpec> {
    let sql = "SELECT user, group_name, name, coalesce(queued, ended, 0) FROM jobs WHERE id = ?";
    db.query_row(sql, [id], |row| {
        let (user, group, name, submitted_at) = row.try_into()?;
        Ok(JobSpec {
            user,
            group,
            name,
            submitted_at,
            ..JobSpec::default()
        })
    })
}

fn progress_from_columns(db: &Connection, id: JobId) -> rusqlite::Result<Progress> {
    db.query_row("SELECT state, ended FROM jobs WHERE id = ?", [id], |row| {
        let reason = Reason::new(ReasonCode::Store, "part of its record cannot be read");
        Ok(Progress {
            state: state(row, 0)?,
            ended_at: row.get(1)?,
            reason: Some(reason),
            ..Progress::default()
        })
    })
}

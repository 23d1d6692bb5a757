//! Reads a job's record. One that cannot be read is shown by its plain columns, so that it breaks no list.

use rusqlite::types::FromSqlError;
use rusqlite::{Connection, Row};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::StrDeserializer;
use weir_protocol::{JobId, Reason, ReasonCode, State};

use super::{Facts, Progress, json};

pub type JobRow = (JobId, Facts, Progress);

pub fn find(db: &Connection, id: i64) -> rusqlite::Result<JobRow> {
    db.prepare_cached(
        "SELECT id, facts, progress FROM jobs LEFT JOIN submissions ON job = id WHERE id = ?",
    )?
    .query_row([id], |row| read::<Facts>(db, row))
}

/// The row has a job's id, facts and progress. `F` is as much of the facts as is wanted.
pub fn read<F: DeserializeOwned + Into<Facts>>(
    db: &Connection,
    row: &Row,
) -> rusqlite::Result<JobRow> {
    let id = row.get(0)?;
    let facts = json::<F>(row, 1)
        .map(Into::into)
        .or_else(|_| facts_from_columns(db, id))?;
    let progress = json(row, 2).or_else(|_| progress_from_columns(db, id))?;
    Ok((id, facts, progress))
}

pub fn state(row: &Row, column: usize) -> rusqlite::Result<State> {
    let name = StrDeserializer::<serde_json::Error>::new(row.get_ref(column)?.as_str()?);
    Ok(State::deserialize(name).map_err(FromSqlError::other)?)
}

fn facts_from_columns(db: &Connection, id: JobId) -> rusqlite::Result<Facts> {
    let sql = "SELECT user, group_name, name, coalesce(queued, ended, 0) FROM jobs WHERE id = ?";
    db.query_row(sql, [id], |row| {
        let (user, group, name, submitted_at) = row.try_into()?;
        Ok(Facts {
            user,
            group,
            name,
            submitted_at,
            ..Facts::default()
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

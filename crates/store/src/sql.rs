//! Running statements, and the encodings of the columns that hold more than a plain value.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, Params, Row, ToSql};
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_protocol::State;

use crate::rows::{AsRow, Format, state_from_name};

/// Returns how many rows changed.
pub fn execute(db: &Connection, sql: &str, values: impl Params) -> rusqlite::Result<usize> {
    db.prepare_cached(sql)?.execute(values)
}

pub fn run(db: &Connection, sql: &str, values: impl Params) -> rusqlite::Result<()> {
    execute(db, sql, values).map(drop)
}

pub fn query_one<T>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read: impl FnOnce(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    db.prepare_cached(sql)?.query_row(values, read)
}

pub fn query_all<T, C: FromIterator<T>>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<C> {
    db.prepare_cached(sql)?.query_map(values, read)?.collect()
}

/// Writes a column as MessagePack, with fields by position.
pub struct Packed<T>(pub T);

impl<T: Serialize> ToSql for Packed<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        rmp_serde::to_vec(&self.0)
            .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))?
            .to_sql(column)
    }
}

pub fn packed<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    let bytes = row.get_ref(column)?.as_blob()?;
    Ok(rmp_serde::from_slice(bytes).map_err(FromSqlError::other)?)
}

/// Writes a column as the JSON of a value's row.
pub struct Json<'a, T>(pub &'a T);

impl<T: Format> Json<'_, T> {
    pub fn text(&self) -> rusqlite::Result<String> {
        serde_json::to_string(&AsRow(self.0))
            .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))
    }
}

impl<T: Format> ToSql for Json<'_, T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        self.text()?.to_sql(column)
    }
}

/// Reads a column of JSON into a row type.
pub struct FromJson<T>(pub T);

impl<T: DeserializeOwned> FromSql for FromJson<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?)
            .map(Self)
            .map_err(FromSqlError::other)
    }
}

pub fn json<T: Format>(row: &Row, column: usize) -> rusqlite::Result<T> {
    let FromJson(AsRow(value)) = row.get(column)?;
    Ok(value)
}

pub fn state(row: &Row, column: usize) -> rusqlite::Result<State> {
    let name = row.get_ref(column)?.as_str()?;
    Ok(state_from_name(name).map_err(FromSqlError::other)?)
}

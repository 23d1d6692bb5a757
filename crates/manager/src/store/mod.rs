//! The store: one SQLite file. It records decisions and not inputs, so a new policy cannot change history.

mod load;
mod query;
mod record;
mod rows;
mod work;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode};
use weir_api::{Code, Error};

pub use self::query::{JobRow, Readers};
pub use self::record::Record;
pub use self::rows::*;
pub use self::work::{Environment, Lines, Work};

/// Raise it with a migration whenever `schema.sql` or a type in `rows.rs` changes what is stored.
const FORMAT_VERSION: u32 = 1;

pub struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // It holds users' environments. SQLite gives its other files the same mode.
        let private = File::options().create(true).append(true).mode(0o600).open(path).map(drop);
        private.map_err(|cause| Error::file("open", path, cause))?;
        let fault = |cause| explain(path, cause);
        let connection = Connection::open(path).map_err(fault)?;
        let version: u32 =
            connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(fault)?;
        if version > FORMAT_VERSION {
            let message = format!(
                "{} has format {version}, and this weir reads up to {FORMAT_VERSION}",
                path.display()
            );
            return Err(Error::new(Code::Conflict, message, "run the newer weir that wrote it"));
        }
        // NORMAL could lose an acknowledged commit when the power fails.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").map_err(fault)?;
        if version == 0 {
            let schema = include_str!("schema.sql");
            connection
                .execute_batch(&format!("BEGIN; {schema} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"))
                .map_err(fault)?;
        }
        Ok(Self { connection, path: path.into() })
    }

    /// Writes all the records or none, and syncs once.
    pub fn commit(&mut self, records: &[Record]) -> Result<(), Error> {
        if records.is_empty() {
            return Ok(());
        }
        let mut write = || {
            let transaction = self.connection.transaction()?;
            records.iter().try_for_each(|record| record.write(&transaction))?;
            transaction.commit()
        };
        write().map_err(|cause| explain(&self.path, cause))
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, Error> {
        read(&self.connection).map_err(|cause| explain(&self.path, cause))
    }
}

fn explain(path: &Path, cause: rusqlite::Error) -> Error {
    let hint = match cause.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => {
            "it is damaged: put back a copy, or move the folder away to start with no jobs"
        }
        Some(_) => "nothing was changed; check the free space there and the file's permissions",
    };
    Error::new(Code::System, format!("cannot use the store {}: {cause}", path.display()), hint)
}

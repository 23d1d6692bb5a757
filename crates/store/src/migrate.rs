//! The store's formats. A new store goes through every migration too, so that it cannot differ from
//! an old one.

use std::path::Path;

use rusqlite::Connection;
use weir_protocol::{Code, Error};

use crate::errors::explain;

/// Each takes a store from the format before its number to that number. A migration that has been
/// released never changes. Add one whenever a table or a type in `rows/` changes what a release has
/// stored.
const MIGRATIONS: [&str; 2] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];
pub const FORMAT_VERSION: u32 = MIGRATIONS.len() as u32;

/// A file with no tables has format 0. A store of a later release is refused.
pub fn format_version(connection: &Connection, path: &Path) -> Result<u32, Error> {
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0));
    let version = version.map_err(|cause| explain(path, cause))?;
    if version > FORMAT_VERSION {
        let message = format!(
            "{} has format {version}, and this weir reads up to {FORMAT_VERSION}",
            path.display()
        );
        return Err(Error::new(
            Code::Conflict,
            message,
            "run the newer weir that wrote it",
        ));
    }
    Ok(version)
}

/// Brings a store up to date in one transaction, so that a crash or a full disk leaves it as it
/// was.
pub fn migrate(connection: &Connection, from: u32) -> rusqlite::Result<()> {
    if from == FORMAT_VERSION {
        return Ok(());
    }
    if from > 0 {
        tracing::info!(
            from,
            to = FORMAT_VERSION,
            "bringing the store up to this release's format"
        );
    }
    let transaction = connection.unchecked_transaction()?;
    for migration in &MIGRATIONS[from as usize..] {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
    transaction.commit()
}

#[cfg(test)]
pub fn empty_store() -> Connection {
    let connection = Connection::open_in_memory().unwrap();
    migrate(&connection, 0).unwrap();
    connection
}

//! The store: one SQLite file. It records decisions and not inputs, so a new policy cannot change history.

mod backup;
mod charges;
mod disk;
mod job_rows;
mod journal;
mod ledger;
mod listing;
mod load;
mod mark;
mod migrate;
mod prune;
mod purge;
mod query;
mod readers;
mod readings;
mod record;
mod retention_clock;
#[cfg(test)]
mod round_trip;
mod rows;
mod usage;
mod verdict;
mod work;

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode};
use weir_protocol::{Code, Error};

pub use self::backup::restore;
use self::charges::Charges;
pub use self::charges::JOB_BYTES;
use self::disk::OpenFiles;
pub use self::disk::Room;
pub use self::job_rows::JobRow;
pub use self::journal::Journal;
pub use self::ledger::Span;
pub use self::listing::Page;
pub use self::load::Unreadable;
use self::mark::Mark;
use self::migrate::{FORMAT_VERSION, format_version};
pub use self::purge::Purgeable;
pub use self::readers::Readers;
pub use self::readings::{Reading, Totals, add as add_totals};
pub use self::record::Record;
use self::retention_clock::RetentionClock;
pub use self::rows::*;
pub use self::usage::{Books, Recent};
pub use self::work::{Bookmark, Environment, Lines, ListId, Work};

pub const FILE: &str = "weir.db";
/// SQLite empties its log at 4 MiB, unless readers prevent it. Past twice that, they are made to let it.
const LONGEST_LOG_BYTES: u64 = 8 << 20;
/// A larger store is not read through at the start, which would then grow with the history.
const CHECKED_AT_START_BYTES: u64 = 32 << 20;
/// More than the engine uses, so that none is ever prepared twice.
const CACHED_STATEMENTS: usize = 128;
const HOW_TO_MEND: &str =
    "put back a backup with `weir restore FILE`, or move the home away to start with no jobs";

pub struct Store {
    connection: Connection,
    path: PathBuf,
    mark: Mark,
    files: OpenFiles,
    clock: RetentionClock,
    pruned_to: Cell<prune::Cursor>,
    is_failing: Cell<bool>,
    journal: Option<Box<dyn Journal>>,
}

/// It holds users' environments. SQLite gives its other files the same mode.
fn create_private(path: &Path) -> Result<u64, Error> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path);
    file.and_then(|file| Ok(file.metadata()?.len()))
        .map_err(|cause| Error::file("open", path, cause))
}

fn check_whole(connection: &Connection, path: &Path) -> Result<(), Error> {
    let verdict: String = connection
        .query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))
        .map_err(|cause| explain(path, cause))?;
    if verdict == "ok" {
        Ok(())
    } else {
        Err(damaged(path, verdict.lines().last().unwrap_or_default()))
    }
}

fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    Error::new(
        Code::System,
        format!("the store {} is damaged: {how}", path.display()),
        HOW_TO_MEND,
    )
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (mark, size) = (Mark::open(path)?, create_private(path)?);
        if size == 0 && mark.read().is_some() {
            return Err(damaged(path, "it is missing or empty"));
        }
        let fault = |cause| explain(path, cause);
        let connection = Connection::open(path).map_err(fault)?;
        let version = format_version(&connection, path)?;
        // NORMAL could lose an acknowledged commit when the power fails.
        connection
            .execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -65536",
            )
            .map_err(fault)?;
        if version == 0 && mark.read().is_some() {
            return Err(damaged(path, "it has lost its tables"));
        } else if version > 0 && size <= CHECKED_AT_START_BYTES {
            check_whole(&connection, path)?;
        }
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        migrate::migrate(&connection, version).map_err(fault)?;
        let store = Self {
            clock: RetentionClock::load(&connection).map_err(fault)?,
            files: OpenFiles::note(path),
            connection,
            path: path.into(),
            mark,
            pruned_to: Cell::default(),
            is_failing: Cell::new(false),
            journal: None,
        };
        let next_job = store.counters()?.next_job;
        if let Some(marked) = store.mark.read().filter(|&marked| marked > next_job) {
            return Err(damaged(
                path,
                format!("jobs {next_job} to {} are missing from it", marked - 1),
            ));
        }
        store.mark.write(next_job);
        Ok(store)
    }

    /// Writes all the records or none, and syncs once. With failover that is etcd's sync, and the file follows.
    pub fn commit(&self, records: &[Record]) -> Result<(), Error> {
        if let Some(journal) = &self.journal {
            return self.commit_through(&**journal, records);
        } else if records.is_empty() {
            return Ok(());
        }
        let written = self.write(records, || Ok(None));
        self.is_failing.set(written.is_err());
        if written.is_err() {
            self.give_up_reserve();
        }
        if let (Ok(()), Some(Record::Counters(counters))) = (&written, records.last()) {
            self.mark.write(counters.next_job);
        }
        written
    }

    /// `position` says, just before the commit, where the records end in the journal if there is one.
    fn write(
        &self,
        records: &[Record],
        position: impl FnOnce() -> Result<Option<u64>, Error>,
    ) -> Result<(), Error> {
        let (db, fault) = (&self.connection, |cause| explain(&self.path, cause));
        let transaction = db.unchecked_transaction().map_err(fault)?;
        let mut charges = Charges::default();
        let now = self.clock.now();
        records
            .iter()
            .try_for_each(|record| record.write(db, now, &mut charges))
            .and_then(|()| charges.write(db))
            .and_then(|()| ledger::note(db, records))
            .map_err(fault)?;
        let noted = position()?.iter().try_for_each(|position| {
            record::run(db, "UPDATE standing SET position = ?", [position])
        });
        noted.and_then(|()| transaction.commit()).map_err(fault)
    }

    /// Either kind of manager would wreck the other's jobs.
    pub fn claim_for(&self, pods: bool) -> Result<(), Error> {
        if self.read(|db| {
            db.query_row("SELECT has_pods = ? FROM standing", [pods], |row| {
                row.get(0)
            })
        })? {
            return Ok(());
        } else if self.counters()?.next_job > 1 || !self.nodes()?.is_empty() {
            let message = format!(
                "{} is the store of {}",
                self.path.display(),
                if pods {
                    "a cluster with agents"
                } else {
                    "`weir kube`"
                }
            );
            return Err(Error::new(
                Code::Conflict,
                message,
                "set WEIR_HOME to another folder",
            ));
        }
        self.read(|db| db.execute("UPDATE standing SET has_pods = ?", [pods]))
            .map(drop)
    }

    /// Whether the last commit failed, and a write still does.
    pub fn is_failing(&self) -> bool {
        let touch = || {
            self.connection
                .pragma_update(None, "user_version", FORMAT_VERSION)
        };
        self.is_failing
            .set(self.is_failing.get() && touch().is_err());
        self.is_failing.get()
    }

    fn damaged(&self, how: String) -> Error {
        damaged(&self.path, how)
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, Error> {
        read(&self.connection).map_err(|cause| explain(&self.path, cause))
    }
}

fn explain(path: &Path, cause: rusqlite::Error) -> Error {
    match cause.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => damaged(path, cause),
        Some(_) => {
            let hint = "nothing was changed; check the free space there and the file's permissions";
            Error::new(
                Code::System,
                format!("cannot use the store {}: {cause}", path.display()),
                hint,
            )
        }
    }
}

//! Copies of the store, and putting one back.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};
use weir_protocol::{Error, JobId, units};

use crate::errors::explain;
use crate::mark::HighWaterMark;
use crate::migrate::format_version;
use crate::{FILE, Reader, check_integrity, create_private};

/// How many ids are skipped when nothing says how many were given out after the backup.
const UNKNOWN_JOBS: u64 = 1_000_000;

/// Whatever was unfinished may have run since, so it is held for its owner to judge, and no node is
/// believed when it says that a launch never reached it (R8).
const AFTER_RESTORING: &str = "
    UPDATE jobs SET progress = json_set(progress, '$.held', json('true'))
        WHERE state IN ('waiting', 'running') AND json_valid(progress);
    UPDATE nodes SET node = json_set(node, '$.incarnation', '') WHERE json_valid(node);";

fn copy(from: &Connection, to: &Path) -> rusqlite::Result<()> {
    from.execute("VACUUM INTO CAST(? AS TEXT)", [to.as_os_str().as_bytes()])
        .map(drop)
}

impl Reader {
    /// Writes the store as of one commit to an empty file, while the engine goes on.
    pub fn copy_to(&self, path: &Path) -> Result<(), Error> {
        self.with_db(|db| copy(db, path))
    }
}

/// Makes a backup the store of a home, which the caller has locked. Returns how many jobs are held
/// as a result.
pub fn restore(home: &Path, backup: &Path) -> Result<u64, Error> {
    let path = home.join(FILE);
    let draft = home.join("weir.db.new");
    fs::metadata(backup).map_err(|cause| Error::file("read", backup, cause))?;
    let source = open_backup(backup).map_err(|error| {
        let hint = "use another file from `weir backup`";
        Error::new(error.code, error.message, hint)
    })?;
    let _ = fs::remove_file(&draft);
    create_private(&draft)?;
    let next_job = HighWaterMark::open(&path)?.read();
    let held = write_draft(source, &draft, next_job).map_err(|cause| explain(&path, cause))?;
    move_store_aside(home)?;
    fs::rename(draft, &path).map_err(|cause| Error::file("replace", path, cause))?;
    Ok(held)
}

fn open_backup(backup: &Path) -> Result<Connection, Error> {
    let source = Connection::open_with_flags(backup, OpenFlags::SQLITE_OPEN_READ_ONLY)
        .map_err(|cause| explain(backup, cause))?;
    if format_version(&source, backup)? == 0 {
        let message = format!("{} is not a store", backup.display());
        return Err(Error::invalid(message, ""));
    }
    check_integrity(&source, backup)?;
    Ok(source)
}

/// Copies the backup, and makes the copy safe to start from. Returns how many jobs it holds back.
fn write_draft(source: Connection, draft: &Path, next_job: Option<JobId>) -> rusqlite::Result<u64> {
    copy(&source, draft)?;
    let db = Connection::open(draft)?;
    let sql = "UPDATE counters SET next_job = max(next_job, coalesce(?, next_job + ?))";
    db.execute(sql, (next_job, UNKNOWN_JOBS))?;
    // Grants' ids go on from the clock, so that no grant, and so no task's token, recurs even if
    // this backup is restored again.
    let sql = "UPDATE counters SET next_grant = max(next_grant, ?)";
    db.execute(sql, [units::now()])?;
    // The term does too, or nodes would take the manager for a former leader.
    let sql = "UPDATE standing SET term = max(term, ?), journal = NULL, position = 0";
    db.execute(sql, [units::now()])?;
    db.execute_batch(AFTER_RESTORING)?;
    let sql = "SELECT count(*) FROM jobs WHERE ended IS NULL";
    db.query_row(sql, [], |row| row.get(0))
}

fn move_store_aside(home: &Path) -> Result<(), Error> {
    let aside = format!("weir.before-restore-{}.db", units::now() / 1_000_000);
    for ending in ["-shm", "-wal", ""] {
        let old = home.join(format!("{FILE}{ending}"));
        if old.exists() {
            fs::rename(&old, home.join(format!("{aside}{ending}")))
                .map_err(|cause| Error::file("move", old, cause))?;
        }
    }
    Ok(())
}

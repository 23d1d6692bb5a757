//! Copies of the store, and putting one back.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags};
use weir_protocol::{Error, units};

use super::{FILE, Mark, Readers, check_whole, create_private, explain, format_version};

/// How many ids are skipped when nothing says how many were given out after the backup.
const UNKNOWN_JOBS: u64 = 1_000_000;

/// Whatever was unfinished may have run since, so it is held for its owner to judge, and no node is believed when it
/// says that a launch never reached it (R8).
const AFTER_RESTORING: &str = "
    UPDATE jobs SET progress = json_set(progress, '$.held', json('true'))
        WHERE state IN ('waiting', 'running') AND json_valid(progress);
    UPDATE nodes SET node = json_set(node, '$.incarnation', '') WHERE json_valid(node);";

fn copy(from: &Connection, to: &Path) -> rusqlite::Result<()> {
    from.execute("VACUUM INTO CAST(? AS TEXT)", [to.as_os_str().as_bytes()])
        .map(drop)
}

impl Readers {
    /// Writes the store as of one commit to an empty file, while the engine goes on.
    pub async fn copy_to(&self, path: PathBuf) -> Result<(), Error> {
        self.read(move |db| copy(db, &path)).await
    }
}

/// Makes a backup the store of a home, which the caller has locked. Returns how many jobs are held as a result.
pub fn restore(home: &Path, backup: &Path) -> Result<u64, Error> {
    let (path, draft) = (home.join(FILE), home.join("weir.db.new"));
    fs::metadata(backup).map_err(|cause| Error::file("read", backup, cause))?;
    let not_a_backup = |error: Error| {
        Error::new(
            error.code,
            error.message,
            "use another file from `weir backup`",
        )
    };
    let source = Connection::open_with_flags(backup, OpenFlags::SQLITE_OPEN_READ_ONLY);
    let source = source.map_err(|cause| not_a_backup(explain(backup, cause)))?;
    if format_version(&source, backup).map_err(not_a_backup)? == 0 {
        return Err(not_a_backup(Error::invalid(
            format!("{} is not a store", backup.display()),
            "",
        )));
    }
    check_whole(&source, backup).map_err(not_a_backup)?;
    let _ = fs::remove_file(&draft);
    create_private(&draft)?;
    let mark = Mark::open(&path)?;
    let adjust = move || {
        copy(&source, &draft)?;
        let copy = Connection::open(&draft)?;
        copy.execute(
            "UPDATE counters SET next_job = max(next_job, coalesce(?, next_job + ?))",
            (mark.read(), UNKNOWN_JOBS),
        )?;
        // By the clock, so that no grant, and so no task's token, recurs even if this backup is restored again.
        copy.execute(
            "UPDATE counters SET next_grant = max(next_grant, ?)",
            [units::now()],
        )?;
        // The same for the term, or nodes would take it for a former leader.
        copy.execute(
            "UPDATE standing SET term = max(term, ?), journal = NULL, position = 0",
            [units::now()],
        )?;
        copy.execute_batch(AFTER_RESTORING)?;
        let held = copy.query_row("SELECT count(*) FROM jobs WHERE ended IS NULL", [], |row| {
            row.get(0)
        })?;
        Ok((held, draft))
    };
    let (held, draft) = adjust().map_err(|cause| explain(&path, cause))?;
    let aside = format!("weir.before-restore-{}.db", units::now() / 1_000_000);
    for ending in ["-shm", "-wal", ""]
        .into_iter()
        .filter(|ending| home.join(format!("{FILE}{ending}")).exists())
    {
        let old = home.join(format!("{FILE}{ending}"));
        fs::rename(&old, home.join(format!("{aside}{ending}")))
            .map_err(|cause| Error::file("move", old, cause))?;
    }
    fs::rename(draft, &path)
        .map_err(|cause| Error::file("replace", path, cause))
        .map(|()| held)
}

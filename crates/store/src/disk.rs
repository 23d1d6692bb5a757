//! The disk under the store: whether its files are still there, how much room is left, and a
//! reserve for the day that there is none.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;
use weir_protocol::limits::disk_floor;
use weir_protocol::{Code, Error};
use weir_records::DiskRoom;

use crate::Store;
use crate::sql::query_one;

/// This much is enough to cancel about 100,000 jobs and to begin a purge.
const LARGEST_RESERVE: u64 = 32 << 20;
/// rusqlite's default, which is put back after a checkpoint.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// SQLite empties its log at 4 MiB, unless readers prevent it. Twice that shows that they do.
const LONGEST_LOG_BYTES: u64 = 8 << 20;

/// Whether readers should be paused for [`Store::empty_log`].
pub fn is_log_long(store: &Path) -> bool {
    fs::metadata(log_path(store)).is_ok_and(|log| log.len() > LONGEST_LOG_BYTES)
}

fn log_path(store: &Path) -> PathBuf {
    store.with_extension("db-wal")
}

/// The store's file and its log, with the inodes that were opened.
pub struct OpenFiles(Vec<(PathBuf, u64)>);

impl OpenFiles {
    pub fn note(store: &Path) -> Self {
        let with_inode = |path: PathBuf| Some((path.clone(), fs::metadata(path).ok()?.ino()));
        Self(
            [store.into(), log_path(store)]
                .into_iter()
                .filter_map(with_inode)
                .collect(),
        )
    }

    fn find_missing(&self) -> Option<&Path> {
        let is_missing = |(path, inode): &&(PathBuf, u64)| match fs::metadata(path) {
            Ok(found) => found.ino() != *inode,
            Err(cause) => cause.kind() == ErrorKind::NotFound,
        };
        self.0
            .iter()
            .find(is_missing)
            .map(|(path, _)| path.as_path())
    }
}

impl Store {
    /// Writes to a file that has been deleted succeed, and no later start would find them.
    pub fn check_present(&self) -> Result<(), Error> {
        let Some(missing) = self.files.find_missing() else {
            return Ok(());
        };
        // If only the log has gone, this saves what it had.
        let _ = self
            .connection
            .execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
        let message = format!(
            "{} was deleted, moved or replaced while the manager ran",
            missing.display()
        );
        let hint = "put the home back or use `weir restore FILE`, and start the manager again; tasks run on meanwhile";
        Err(Error::new(Code::System, message, hint))
    }

    /// Measures the room, which does not count the reserve. This also sets the reserve aside while
    /// there is plenty, and gives it up when the disk is full.
    pub fn measure_room(&self, min_free_disk: u64) -> Result<DiskRoom, Error> {
        let disk = statvfs(&self.path)
            .map_err(|cause| Error::file("measure the disk of", &self.path, cause))?;
        let available = disk.blocks_available() * disk.fragment_size();
        let size = disk.blocks() * disk.fragment_size();
        if size == 0 {
            // The file system does not say how large it is, as with ramfs.
            return Ok(DiskRoom {
                free: u64::MAX,
                floor: 0,
            });
        }
        let floor = disk_floor(min_free_disk, size);
        // SQLite's log takes 4 MB before it is reused, whatever the size of the disk, so a small
        // disk needs a reserve as large as its floor.
        let wanted_reserve = floor.min(LARGEST_RESERVE);
        let is_full = available < (floor / 8).min(LARGEST_RESERVE / 2);
        let reserve = fs::metadata(self.reserve_path()).map_or(0, |file| file.len());
        if is_full {
            self.give_up_reserve();
        } else if reserve < wanted_reserve && available > floor {
            self.set_reserve_aside(wanted_reserve);
        }
        let sql = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
        let free_pages: u64 = self.with_db(|db| query_one(db, sql, [], |row| row.get(0)))?;
        let missing_reserve = wanted_reserve.saturating_sub(reserve);
        Ok(DiskRoom {
            free: available.saturating_sub(missing_reserve) + free_pages,
            floor,
        })
    }

    fn reserve_path(&self) -> PathBuf {
        self.path.with_extension("reserve")
    }

    /// A file system that cannot allocate ahead has no reserve, and the floor alone protects the
    /// store.
    fn set_reserve_aside(&self, bytes: u64) {
        let opened = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.reserve_path());
        if let Ok(file) = opened {
            let _ = fallocate(&file, FallocateFlags::empty(), 0, bytes as i64);
            let _ = file.set_len(bytes);
        }
    }

    pub(crate) fn give_up_reserve(&self) {
        let _ = fs::remove_file(self.reserve_path());
    }

    /// Moves the whole log into the store's file and empties it, unless somebody is reading.
    pub fn empty_log(&self) -> Result<(), Error> {
        self.with_db(|db| {
            // The engine must not wait for a reader outside Weir.
            db.busy_timeout(Duration::ZERO)?;
            let emptied = db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
            db.busy_timeout(BUSY_TIMEOUT)?;
            emptied
        })
    }
}

//! A note beside the store of how far it has got. SQLite takes a lost file for a new one, and drops
//! without a word whatever follows damage in its log. The note shows both up.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use weir_protocol::{Error, JobId};

/// Enough for any id, so that each write covers the whole of the one before.
const DIGITS: usize = 20;

pub struct HighWaterMark {
    file: File,
    written: Cell<JobId>,
}

impl HighWaterMark {
    pub fn open(store: &Path) -> Result<Self, Error> {
        let path = store.with_extension("mark");
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&path);
        Ok(Self {
            file: file.map_err(|cause| Error::file("open", path, cause))?,
            written: Cell::new(0),
        })
    }

    /// The id that the next job was to have.
    pub fn read(&self) -> Option<JobId> {
        let mut digits = [0; DIGITS];
        self.file.read_exact_at(&mut digits, 0).ok()?;
        str::from_utf8(&digits).ok()?.parse().ok()
    }

    /// The mark is written after the commit and is not synced, so it may lag but is never ahead.
    pub fn write(&self, next_job: JobId) {
        if self.written.get() == next_job {
            return;
        }
        self.written.set(next_job);
        let line = format!("{next_job:0DIGITS$}\n");
        let _ = self.file.write_all_at(line.as_bytes(), 0);
    }
}

//! How much output each user has on the node.
//!
//! Each user has a counter, a small file that supervisors add to as they write. The files of output
//! are the truth, and the agent counts those again after it has deleted some, and now and then, in
//! case a supervisor died with a sum untold.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::{Add, Sub};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::statvfs::statvfs;

/// The file in a job's folder that has its user's key. Output from release 0.1.0 has none, and
/// counts for nobody.
pub const OWNER_FILE: &str = "owner";
/// File systems hand out space in blocks, and mostly of this size.
const BLOCK_BYTES: u64 = 4 << 10;
/// A counter is locked for microseconds, unless its holder has been stopped. So these tries wait 50
/// ms in all.
const LOCK_TRIES: u32 = 50;
/// The pause between those tries.
const LOCK_PAUSE: Duration = Duration::from_millis(1);

/// Space and inodes. A change to a counter may be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub bytes: i64,
    pub files: i64,
}

impl Amount {
    /// What a file of this length takes.
    pub fn of_file(length: u64) -> Self {
        Self {
            bytes: length.next_multiple_of(BLOCK_BYTES) as i64,
            files: 1,
        }
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.bytes <= room.bytes && self.files <= room.files
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            files: self.files.saturating_add(other.files),
        }
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            files: self.files.saturating_sub(other.files),
        }
    }
}

pub struct Disk {
    pub size: Amount,
    /// What users other than root may still take.
    pub free: Amount,
}

impl Disk {
    pub fn of(path: &Path) -> io::Result<Self> {
        let disk = statvfs(path)?;
        let amount = |blocks: u64, files: u64| Amount {
            bytes: i64::try_from(blocks.saturating_mul(disk.fragment_size())).unwrap_or(i64::MAX),
            files: i64::try_from(files).unwrap_or(i64::MAX),
        };
        Ok(Self {
            size: amount(disk.blocks(), disk.files()),
            free: amount(disk.blocks_available(), disk.files_available()),
        })
    }
}

/// A user's name may have any characters, so files are named by its digest.
pub fn key_of(user: &str) -> String {
    weir_client::digest(user)
}

fn counters(logs: &Path) -> PathBuf {
    logs.with_file_name("usage")
}

fn keys(logs: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(counters(logs)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

pub struct Counter(File);

impl Counter {
    pub fn open(logs: &Path, key: &str) -> io::Result<Self> {
        let folder = counters(logs);
        let open = || {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(folder.join(key))
        };
        open()
            .or_else(|_| fs::create_dir_all(&folder).and_then(|()| open()))
            .map(Self)
    }

    pub fn read(&self) -> io::Result<Amount> {
        let mut fields = [[0; 8]; 2];
        // A new counter is empty, and so reads as zero.
        self.0.read_at(fields.as_flattened_mut(), 0)?;
        let [bytes, files] = fields.map(i64::from_le_bytes);
        Ok(Amount { bytes, files })
    }

    /// Returns the new total, or `None` if another process has the counter locked.
    pub fn try_add(&self, change: Amount) -> io::Result<Option<Amount>> {
        if change == Amount::default() {
            return self.read().map(Some);
        }
        match self.0.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
        let total = self.read().and_then(|before| self.write(before + change));
        self.0.unlock()?;
        total.map(Some)
    }

    /// Waits a moment for the lock, but never for long.
    pub fn add(&self, change: Amount) -> io::Result<()> {
        for _ in 0..LOCK_TRIES {
            if self.try_add(change)?.is_some() {
                return Ok(());
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn write(&self, total: Amount) -> io::Result<Amount> {
        let fields = [total.bytes.to_le_bytes(), total.files.to_le_bytes()];
        self.0.write_all_at(fields.as_flattened(), 0)?;
        Ok(total)
    }
}

fn read_counters(logs: &Path) -> HashMap<String, Amount> {
    let read = |key: String| {
        let amount = Counter::open(logs, &key)
            .and_then(|counter| counter.read())
            .ok()?;
        Some((key, amount))
    };
    keys(logs).filter_map(read).collect()
}

/// The most bytes that any user has, and the most files.
pub fn heaviest(logs: &Path) -> Amount {
    let larger = |a: Amount, b: Amount| Amount {
        bytes: a.bytes.max(b.bytes),
        files: a.files.max(b.files),
    };
    read_counters(logs)
        .into_values()
        .fold(Amount::default(), larger)
}

/// Corrects the counters by the files. What is written meanwhile may be counted twice, until the
/// next time.
pub fn recount(logs: &Path) {
    // Two counts at once would each make the same correction.
    static LAST_BEGUN: Mutex<Option<Instant>> = Mutex::new(None);
    let asked = Instant::now();
    let mut last_begun = LAST_BEGUN.lock().expect("a panic ends the agent");
    if last_begun.is_some_and(|begun| begun > asked) {
        return;
    }
    *last_begun = Some(Instant::now());

    let mut corrections = read_counters(logs);
    for amount in corrections.values_mut() {
        *amount = Amount::default() - *amount;
    }
    let Ok(jobs) = fs::read_dir(logs) else { return };
    for job in jobs.flatten() {
        if let Ok(key) = fs::read_to_string(job.path().join(OWNER_FILE))
            && !key.is_empty()
        {
            let correction = corrections.entry(key).or_default();
            *correction = *correction + size_of_folder(&job.path());
        }
    }
    for (key, correction) in corrections {
        if let Err(cause) = Counter::open(logs, &key).and_then(|counter| counter.add(correction)) {
            tracing::warn!(error = %cause, "cannot correct the count of a user's output");
        }
    }
}

fn size_of_folder(folder: &Path) -> Amount {
    let files = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|file| file.metadata().ok());
    files
        .map(|about| Amount::of_file(about.size()))
        .fold(Amount::of_file(1), Amount::add)
}

//! The copy of a batch script that a node runs. Scripts submit or run themselves again by
//! `realpath "$0"`, so it is a real file where that can be had.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{getuid, mkdtemp};
use rustix::fs::{MemfdFlags, memfd_create};

/// Slurm gives its copy this name.
const NAME: &str = "slurm_script";
/// A script may hold secrets, so only its user may read the copy.
const OWNER_ONLY: u32 = 0o700;
/// A folder that is younger may belong to a job that has made it and has yet to lock it.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

pub struct ScriptFile {
    pub path: PathBuf,
    /// The job's own folder, which is removed with the copy.
    folder: Option<PathBuf>,
    /// The folder, locked to show that it is in use, or else the copy in memory. systemd-tmpfiles
    /// honours such a lock too.
    _open: File,
}

impl ScriptFile {
    /// A full or read-only /tmp does not stop the job: the copy is then kept in memory.
    pub fn new(script: &[u8]) -> io::Result<Self> {
        Self::on_disk(script).or_else(|_| Self::in_memory(script))
    }

    fn on_disk(script: &[u8]) -> io::Result<Self> {
        let parent = users_folder()?;
        remove_abandoned(&parent);
        let folder = mkdtemp(&parent.join("job-XXXXXX"))?;
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        let copy = Self {
            path: folder.join(NAME),
            folder: Some(folder),
            _open: lock,
        };
        File::options()
            .write(true)
            .create_new(true)
            .mode(OWNER_ONLY)
            .open(&copy.path)?
            .write_all(script)?;
        Ok(copy)
    }

    fn in_memory(script: &[u8]) -> io::Result<Self> {
        let mut copy = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?);
        copy.write_all(script)?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd()).into();
        Ok(Self {
            path,
            folder: None,
            _open: copy,
        })
    }
}

impl Drop for ScriptFile {
    fn drop(&mut self) {
        if let Some(folder) = &self.folder {
            // What cannot be removed now is tried again by the user's next job.
            let _ = fs::remove_dir_all(folder);
        }
    }
}

/// The folder for all of a user's copies. It is not in TMPDIR, which may be on NFS, and which
/// scripts empty. Anyone could have made a folder of this name, so it is used only if it is the
/// user's alone.
fn users_folder() -> io::Result<PathBuf> {
    let folder = PathBuf::from(format!("/tmp/weir-scripts-{}", getuid()));
    let _ = DirBuilder::new().mode(OWNER_ONLY).create(&folder);
    let found = folder.symlink_metadata()?;
    if found.is_dir() && found.uid() == getuid().as_raw() && found.mode() & 0o777 == OWNER_ONLY {
        Ok(folder)
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

/// Removes the folders that killed jobs have left, which nobody has locked.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let age = entry
            .metadata()
            .ok()
            .filter(|found| found.is_dir())
            .and_then(|found| found.modified().ok()?.elapsed().ok());
        if age.is_none_or(|age| age <= ABANDONED_AFTER) {
            continue;
        }
        let is_unlocked = File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok());
        if is_unlocked {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

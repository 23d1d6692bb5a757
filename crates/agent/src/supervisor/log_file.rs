//! The file that keeps one attempt's output on the node. The file is made at the first write, and
//! only ever has whole frames.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use weir_protocol::agent::LogId;

use super::budget::{OutputBudget, Shortage};
use crate::folder::log_path;
use crate::folder::usage::{Amount, OWNER_FILE};

pub struct LogFile {
    pub id: LogId,
    path: PathBuf,
    file: Option<File>,
    length: u64,
    budget: Arc<Mutex<OutputBudget>>,
}

impl LogFile {
    pub fn new(logs: &Path, id: LogId, budget: Arc<Mutex<OutputBudget>>) -> Self {
        Self {
            id,
            path: log_path(logs, id),
            file: None,
            length: 0,
            budget,
        }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Writes all the frames, or none of them.
    pub fn append(&mut self, frames: &[u8]) -> Result<(), Shortage> {
        let wanted = self.growth(frames);
        self.budget().take(wanted)?;
        self.write(frames).map_err(|cause| {
            let shortage = Shortage::from(cause);
            self.budget().give_back(wanted, shortage.clone());
            shortage
        })
    }

    /// Adds a short notice to a file that has output, whatever its user's budget. Returns whether
    /// it could.
    pub fn append_notice(&mut self, frames: &[u8]) -> bool {
        let growth = self.growth(frames);
        if self.length == 0 {
            return false;
        }
        if self.write(frames).is_err() {
            return false;
        }
        self.budget().count(growth);
        true
    }

    fn budget(&self) -> MutexGuard<'_, OutputBudget> {
        self.budget.lock().expect("a panic ends the supervisor")
    }

    fn growth(&self, frames: &[u8]) -> Amount {
        let after = Amount::of_file(self.length + frames.len() as u64);
        if self.length == 0 {
            after
        } else {
            after - Amount::of_file(self.length)
        }
    }

    fn write(&mut self, frames: &[u8]) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => self.create()?,
        };
        let file = self.file.insert(file);
        if let Err(cause) = file.write_all_at(frames, self.length) {
            // If this fails too, the next write covers the part that was written.
            let _ = file.set_len(self.length);
            return Err(cause);
        }
        self.length += frames.len() as u64;
        Ok(())
    }

    fn create(&self) -> io::Result<File> {
        match File::create(&self.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            created => return created,
        }
        let folder = self.path.parent().expect("a job's files are in a folder");
        fs::create_dir_all(folder)?;
        let mut budget = self.budget();
        fs::write(folder.join(OWNER_FILE), budget.key())?;
        // The folder and the owner's file take a block each.
        budget.count(Amount::of_file(1) + Amount::of_file(1));
        File::create(&self.path)
    }
}

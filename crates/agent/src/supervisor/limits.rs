//! A grant's cgroup. It is kept from task to task, and from grant to grant, as making one costs
//! more than a task.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::cgroups::{Cgroup, Limits, read_number, sum_counters, sweep};

const PERIOD_MICROS: u64 = 100_000;
/// The most that Linux takes for `pids.max`.
const MOST_PROCESSES: u32 = 1 << 22;
/// Less than this changes nothing about which task is furthest over its part of a node.
const LEFTOVER_BYTES: u64 = 16 << 20;

pub struct Enclosure {
    cgroup: Cgroup,
    limits: Limits,
    /// On v2 its folder, and on v1 each `tasks` file.
    doors: Vec<File>,
    oom_kills: AtomicU64,
    is_sealed: AtomicBool,
    is_killed_whole: AtomicBool,
}

fn write(folder: &Option<PathBuf>, file: &str, value: impl ToString) -> io::Result<()> {
    folder.iter().try_for_each(|folder| {
        let written = File::options()
            .write(true)
            .open(folder.join(file))
            .and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()));
        written.map_err(|cause| io::Error::new(cause.kind(), format!("cannot set {file}: {cause}")))
    })
}

/// For a file that only some kernels have.
fn if_there(written: io::Result<()>) -> io::Result<()> {
    written.or_else(|cause| {
        if cause.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(cause)
        }
    })
}

impl Enclosure {
    pub fn new(cgroup: Cgroup, limits: Limits) -> io::Result<Self> {
        let mut this = Self {
            cgroup,
            limits,
            doors: Vec::new(),
            oom_kills: AtomicU64::new(0),
            is_sealed: AtomicBool::new(true),
            is_killed_whole: AtomicBool::new(false),
        };
        this.cgroup.create()?;
        for folder in this.cgroup.folders() {
            this.doors.push(sweep::hold(folder, this.cgroup.is_v2)?);
        }
        this.limit_memory()
            .and_then(|()| this.limit_cpu())
            .map(|()| this)
    }

    /// What an earlier grant left in a tmpfs still counts as the cgroup's memory, and would be held
    /// against the next. So a grant with a limit needs a fresh one, as does any grant once much has
    /// been left.
    pub fn suits(&self, cgroup: &Cgroup, limits: Limits) -> bool {
        self.cgroup == *cgroup
            && self.limits == limits
            && limits.memory == 0
            && self.memory_in_use() < LEFTOVER_BYTES
    }

    /// Says whether v2 is to kill all of the task at once for memory. Otherwise, and on v1, the
    /// supervisor ends the rest when it next looks.
    pub fn set_killed_whole(&self, is_killed_whole: bool) -> io::Result<()> {
        if self.cgroup.is_v2 && self.is_killed_whole.load(Relaxed) != is_killed_whole {
            if_there(write(
                &self.cgroup.memory,
                "memory.oom.group",
                u8::from(is_killed_whole),
            ))?;
            self.is_killed_whole.store(is_killed_whole, Relaxed);
        }
        Ok(())
    }

    fn limit_memory(&self) -> io::Result<()> {
        let (folder, bytes) = (&self.cgroup.memory, self.limits.memory);
        match (bytes, self.cgroup.is_v2) {
            (0, _) => Ok(()),
            (_, true) => write(folder, "memory.max", bytes).and(if_there(write(
                folder,
                "memory.swap.max",
                0,
            ))),
            (_, false) => write(folder, "memory.limit_in_bytes", bytes).and(if_there(write(
                folder,
                "memory.memsw.limit_in_bytes",
                bytes,
            ))),
        }
    }

    fn limit_cpu(&self) -> io::Result<()> {
        let (folder, thousandths) = (&self.cgroup.cpu, self.limits.cpu);
        // The kernel takes no quota under a millisecond.
        let quota = (thousandths.min(1 << 30) * PERIOD_MICROS / 1000).max(1000);
        match (thousandths, self.cgroup.is_v2) {
            (0, _) => Ok(()),
            (_, true) => write(folder, "cpu.weight", (thousandths / 10).clamp(1, 10_000)).and(
                if_there(write(folder, "cpu.max", format!("{quota} {PERIOD_MICROS}"))),
            ),
            (_, false) => {
                write(folder, "cpu.shares", thousandths.clamp(2, 262_144))?;
                match if_there(write(folder, "cpu.cfs_quota_us", quota)) {
                    // It is more than a parent's quota, which then binds.
                    Err(cause) if cause.kind() == ErrorKind::InvalidInput => Ok(()),
                    written => written,
                }
            }
        }
    }

    /// Lets a task in: by v2's folder, or v1's files.
    pub fn open(&self) -> io::Result<(Option<BorrowedFd<'_>>, &[File])> {
        if self.is_sealed.load(Relaxed) {
            // On v2, one that is inside another grant's has no files of its own.
            if_there(write(
                &self.cgroup.pids,
                "pids.max",
                self.limits.processes.min(MOST_PROCESSES),
            ))?;
            self.is_sealed.store(false, Relaxed);
        }
        Ok(if self.cgroup.is_v2 {
            (self.doors.first().map(AsFd::as_fd), &[])
        } else {
            (None, &self.doors)
        })
    }

    pub fn kill(&self) {
        self.is_sealed.store(true, Relaxed);
        self.cgroup.kill();
    }

    /// Without the files that it has cached, which the kernel can take back.
    pub fn memory_in_use(&self) -> u64 {
        self.cgroup.memory_in_use()
    }

    /// Whether the kernel has killed one of its processes for memory since the last call.
    pub fn ran_out_of_memory(&self) -> bool {
        let file = if self.cgroup.is_v2 {
            "memory.events"
        } else {
            "memory.oom_control"
        };
        let kills = self
            .cgroup
            .memory
            .as_ref()
            .map_or(0, |folder| sum_counters(folder, file, &["oom_kill"]));
        self.oom_kills.swap(kills, Relaxed) < kills
    }

    /// Whether its user's tasks have most of the processes that they may have on this node. Some
    /// may have ended since a `fork` failed, and the node must not be blamed for that.
    pub fn user_is_short_of_processes(&self) -> bool {
        let Some(user) = &self.cgroup.user else {
            return false;
        };
        read_number(&user.folder, "pids.current").is_some_and(|count| count >= user.processes / 2)
    }

    /// 0 if none is enforced.
    pub fn memory_limit(&self) -> u64 {
        if self.cgroup.memory.is_some() {
            self.limits.memory
        } else {
            0
        }
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        if let Err(cause) = self.cgroup.remove() {
            eprintln!("cannot remove a cgroup: {cause}");
        }
    }
}

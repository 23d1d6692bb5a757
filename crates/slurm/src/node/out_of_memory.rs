//! Notices that the kernel has killed a process of the job for memory, so that the job's log can
//! say so.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::{MountInfo, Process};

pub struct OomKills {
    /// The file in which the task's cgroup counts the kills. A node that makes no cgroups has none.
    file: Option<PathBuf>,
    /// A cgroup is used for one task after another, so the count need not start at 0.
    seen: u64,
}

impl OomKills {
    pub fn watch() -> Self {
        let file = counting_file();
        Self {
            seen: file.as_deref().and_then(count_in).unwrap_or(0),
            file,
        }
    }

    /// Slurm's words for the kills since the last call, if there were any. `step` is as in
    /// `7.batch`.
    pub fn message(&mut self, step: &str) -> Option<String> {
        let count = count_in(self.file.as_ref()?)?;
        let new = count.checked_sub(self.seen).filter(|&new| new > 0)?;
        self.seen = count;
        Some(format!(
            "Detected {new} oom-kill event(s) in StepId={step}. \
             Some of your processes may have been killed by the cgroup out-of-memory handler."
        ))
    }
}

fn count_in(file: &Path) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// The process's cgroup for memory, and whether that is of version 2.
fn memory_cgroup(process: &Process) -> Option<(String, bool)> {
    let all = process.cgroups().ok()?.0;
    let version_1 = all
        .iter()
        .find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"));
    let cgroup = version_1.or(all.iter().find(|cgroup| cgroup.hierarchy == 0))?;
    Some((cgroup.pathname.clone(), version_1.is_none()))
}

fn counting_file() -> Option<PathBuf> {
    let own = Process::myself().ok()?;
    let cgroup = memory_cgroup(&own)?;
    let supervisor = Process::new(nix::unistd::getppid().as_raw()).ok();
    if supervisor.as_ref().and_then(memory_cgroup).as_ref() == Some(&cgroup) {
        // The count would be of other jobs' processes too.
        return None;
    }
    let (path, is_v2) = cgroup;
    let has_memory = |mount: &MountInfo| {
        if is_v2 {
            mount.fs_type == "cgroup2"
        } else {
            mount.fs_type == "cgroup" && mount.super_options.contains_key("memory")
        }
    };
    let mount = own.mountinfo().ok()?.into_iter().find(has_memory)?;
    let folder = mount
        .mount_point
        .join(Path::new(&path).strip_prefix(&mount.root).ok()?);
    let name = if is_v2 {
        "memory.events"
    } else {
        "memory.oom_control"
    };
    // On version 2 a step's cgroup has no controllers, and its kills are counted in its job's.
    folder
        .ancestors()
        .take(2)
        .map(|folder| folder.join(name))
        .find(|file| file.exists())
}

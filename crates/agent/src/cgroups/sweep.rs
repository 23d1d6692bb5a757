//! Removes the cgroups that no supervisor will come back for, as when one was killed and its home
//! deleted.
//!
//! Other clusters may have cgroups beside ours, and those are empty between tasks. So a cgroup is
//! removed only if it has no process, and no supervisor has it open.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{
    Cgroup, USER_PREFIX, ancestors, children, family_processes, is_task_cgroup, remove_family,
};
use crate::supervisor_processes;

/// A supervisor opens its cgroup straight after making it, so one that is unused for this long is
/// abandoned.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(200);

/// The file by which tasks enter a cgroup: on v2 its folder, and on v1 its `tasks`.
fn entrance(folder: &Path, is_v2: bool) -> PathBuf {
    if is_v2 {
        folder.into()
    } else {
        folder.join("tasks")
    }
}

/// Opens a cgroup for tasks to enter. No sweep removes it while the file is open.
pub fn hold(folder: &Path, is_v2: bool) -> io::Result<File> {
    let file = File::options()
        .read(is_v2)
        .write(!is_v2)
        .open(entrance(folder, is_v2))?;
    // This fails only if another holds the lock, and a sweep then leaves the cgroup alone too.
    let _ = file.try_lock_shared();
    Ok(file)
}

pub fn remove_abandoned(base: &Cgroup) {
    let mut users = Vec::new();
    let mut tasks = Vec::new();
    // The last release made its cgroups above the agent's on v2.
    for parent in base
        .folders()
        .into_iter()
        .flat_map(|folder| ancestors(folder))
    {
        for child in children(parent) {
            if child
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(USER_PREFIX.as_bytes()))
            {
                tasks.extend(children(&child));
                users.push(child);
            } else {
                tasks.push(child);
            }
        }
    }
    tasks.retain(|folder| is_task_cgroup(folder));
    keep_unused(&mut tasks, base.is_v2);
    if !tasks.is_empty() {
        std::thread::sleep(SECOND_LOOK_AFTER);
        keep_unused(&mut tasks, base.is_v2);
    }
    // The kernel refuses to remove one that is another user's, or has come into use.
    for folder in tasks {
        let _ = remove_family(&folder);
    }
    for folder in users {
        let _ = fs::remove_dir(folder);
    }
}

fn keep_unused(folders: &mut Vec<PathBuf>, is_v2: bool) {
    let is_unlocked =
        |folder| File::open(entrance(folder, is_v2)).is_ok_and(|file| file.try_lock().is_ok());
    *folders = folders
        .iter()
        .filter(|folder| is_unlocked(folder) && family_processes(folder).is_empty())
        .cloned()
        .collect();
    if !folders.is_empty() {
        let open = files_of_supervisors();
        folders.retain(|folder| !open.contains(&entrance(folder, is_v2)));
    }
}

/// The last release's supervisors take no lock. The lock is still needed, for those in other pid
/// namespaces.
fn files_of_supervisors() -> HashSet<PathBuf> {
    let supervisors = supervisor_processes::all();
    supervisors
        .flat_map(|process| supervisor_processes::open_paths(&process))
        .collect()
}

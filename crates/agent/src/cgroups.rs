//! Where this node may make cgroups, on v2 or v1. They go below the agent's own, or as near as v2 allows.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

/// One cgroup, which on v1 is a folder for each controller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    pub is_v2: bool,
    pub memory: Option<PathBuf>,
    pub cpu: Option<PathBuf>,
    pub pids: Option<PathBuf>,
}

impl Cgroup {
    /// The parent of the tasks' cgroups. It has no controllers where none can be used.
    pub fn detect() -> Self {
        let v2 = own_folder(None).and_then(|(mount, own)| prepare_v2(&mount, &own)).map(|folder| {
            let [memory, cpu, pids] =
                CONTROLLERS.map(|name| hands_down(&folder, name).then(|| folder.clone()));
            Self { is_v2: true, memory, cpu, pids }
        });
        v2.filter(|v2| v2.check().is_ok() && crate::supervisor::can_spawn_into_cgroups()).unwrap_or_else(
            || {
                let [memory, cpu, pids] = CONTROLLERS.map(|name| {
                    let (_, folder) = own_folder(Some(name))?;
                    Self { memory: Some(folder.clone()), ..Self::default() }.check().ok().map(|()| folder)
                });
                Self { is_v2: false, memory, cpu, pids }
            },
        )
    }

    pub fn enforced(&self) -> Vec<String> {
        let named = [("memory", &self.memory), ("cpu", &self.cpu), ("processes", &self.pids)];
        named.into_iter().filter(|(_, folder)| folder.is_some()).map(|(name, _)| name.into()).collect()
    }

    /// Whether a child can be made.
    fn check(&self) -> io::Result<()> {
        let child = self.child(fastrand::u64(..));
        let made = child.create();
        child.remove().and(made)
    }

    pub fn child(&self, slot: u64) -> Self {
        let below =
            |folder: &Option<PathBuf>| folder.as_ref().map(|folder| folder.join(format!("weir-{slot:x}")));
        Self {
            is_v2: self.is_v2,
            memory: below(&self.memory),
            cpu: below(&self.cpu),
            pids: below(&self.pids),
        }
    }

    pub fn folders(&self) -> Vec<&PathBuf> {
        let mut folders: Vec<_> = [&self.memory, &self.cpu, &self.pids].into_iter().flatten().collect();
        folders.sort();
        folders.dedup();
        folders
    }

    pub fn create(&self) -> io::Result<()> {
        self.folders().into_iter().try_for_each(fs::create_dir)
    }

    /// It must have no processes.
    pub fn remove(&self) -> io::Result<()> {
        self.folders()
            .into_iter()
            .flat_map(|folder| family(folder))
            .map(fs::remove_dir)
            .fold(Ok(()), Result::and)
    }

    /// Kills its processes, which can then start no more, and returns their pids.
    pub fn kill(&self) -> Vec<i32> {
        if let Some(folder) = &self.pids {
            // Without it, killing again and again still gets there.
            let _ = fs::write(folder.join("pids.max"), "0");
        }
        let family = self.folders().first().map(|folder| family(folder)).unwrap_or_default();
        let listed: Vec<_> =
            family.iter().filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok()).collect();
        let pids = listed
            .iter()
            .flat_map(|listed| listed.lines())
            .filter_map(|pid| pid.parse().ok())
            .filter(|&pid| pid > 0);
        pids.filter(|&pid| kill(Pid::from_raw(pid), Signal::SIGKILL).is_ok()).collect()
    }
}

/// A cgroup that exists, after any that a task has made below it, as a container runtime does.
fn family(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let children = entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| family(&child.path())).chain([folder.into()]).collect()
}

/// A hierarchy's mount point, and this process's folder in it. With no controller, it is v2's.
fn own_folder(controller: Option<&str>) -> Option<(PathBuf, PathBuf)> {
    let process = Process::myself().ok()?;
    let own = process.cgroups().ok()?.into_iter().find(|own| match controller {
        Some(name) => own.controllers.iter().any(|other| other == name),
        None => own.hierarchy == 0,
    })?;
    process.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_it = controller.map_or(mount.fs_type == "cgroup2", |name| {
            mount.fs_type == "cgroup" && mount.super_options.contains_key(name)
        });
        let folder = mount
            .mount_point
            .join(Path::new(&own.pathname).strip_prefix(&mount.root).ok().filter(|_| is_it)?);
        Some((mount.mount_point, folder))
    })
}

fn hands_down(folder: &Path, controller: &str) -> bool {
    fs::read_to_string(folder.join("cgroup.subtree_control"))
        .is_ok_and(|list| list.split_whitespace().any(|name| name == controller))
}

/// A v2 cgroup with processes hands no controllers down. So the nearest above that is ours to write is used,
/// or failing that, the agent moves into a leaf if it has its own to itself.
fn prepare_v2(mount: &Path, own: &Path) -> Option<PathBuf> {
    let is_ours = |folder: &&Path| access(&folder.join("cgroup.procs"), AccessFlags::W_OK).is_ok();
    let is_alone =
        fs::read_to_string(own.join("cgroup.procs")).ok()?.trim() == std::process::id().to_string();
    let above = own.ancestors().take_while(|folder| folder.starts_with(mount)).take_while(is_ours);
    let offers_any = |folder: &&Path| {
        // Each fails on its own if the kernel or the parent lacks it.
        CONTROLLERS
            .iter()
            .for_each(|name| _ = fs::write(folder.join("cgroup.subtree_control"), format!("+{name}")));
        CONTROLLERS.iter().any(|name| hands_down(folder, name))
    };
    // Only the root has no type, and only it may have both processes and controllers.
    let is_inner = |folder: &&Path| {
        !folder.join("cgroup.type").exists()
            || fs::read(folder.join("cgroup.procs")).is_ok_and(|pids| pids.is_empty())
    };
    let found = || above.clone().filter(is_inner).find(offers_any).map(PathBuf::from);
    found().or_else(|| {
        let leaf = own.join("agent");
        is_alone.then(|| {
            fs::create_dir_all(&leaf).and_then(|()| fs::write(leaf.join("cgroup.procs"), "0")).ok()
        })??;
        found()
    })
}

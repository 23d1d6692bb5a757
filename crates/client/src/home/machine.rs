//! Which machine uses a home.
//!
//! A home may be on NFS, where a socket reaches only the machine that made it, a pid means nothing
//! elsewhere, and a lock may bind only one machine. SQLite's write-ahead log is not safe from two
//! machines either. So a machine writes its name in the home, and others keep out.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::digest;

/// The `f_type` that statfs(2) gives for file systems that several machines can mount.
const NETWORK_FILE_SYSTEMS: [u32; 15] = [
    0x0000_6969, // NFS
    0x0000_517b, // SMB
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB2
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x00c3_6400, // CephFS
    0x1983_0326, // BeeGFS
    0x5346_414f, // OpenAFS
    0x6b41_4653, // kAFS
    0x0116_1970, // GFS2
    0x7461_636f, // OCFS2
    0xaad7_aaea, // PanFS
    0x0102_1997, // 9P
    0x6573_5546, // FUSE, as for GlusterFS, JuiceFS and sshfs
];

pub fn is_on_network(path: &Path) -> bool {
    nix::sys::statfs::statfs(path)
        .is_ok_and(|about| NETWORK_FILE_SYSTEMS.contains(&(about.filesystem_type().0 as u32)))
}

pub fn host_name() -> String {
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// Tells apart machines of one name, such as `localhost`. machine-id(5) asks that the id itself be
/// kept private.
fn short_machine_id() -> String {
    digest(std::fs::read("/etc/machine-id").unwrap_or_default())[..8].into()
}

/// Names this machine in a way that stays the same if it is renamed while it runs.
fn boot_and_namespace() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/uts").unwrap_or_default();
    format!("{} {}", boot.trim(), namespace.display())
}

/// The name of this machine's own folder in a home that belongs to another. The Python package
/// makes the same.
pub fn folder_name() -> String {
    format!("{}-{}", host_name().replace('/', "_"), short_machine_id())
}

/// What a machine writes of itself in a home.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub host: String,
    id: String,
    boot: String,
    /// The file server itself sees a local disk, and learns from this that others share it.
    pub has_home_on_network: bool,
}

impl Machine {
    pub fn this(home: &Path) -> Self {
        Self {
            host: host_name(),
            id: short_machine_id(),
            boot: boot_and_namespace(),
            has_home_on_network: is_on_network(home),
        }
    }

    /// Returns `None` if the file is missing, or cannot be understood.
    pub fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()
    }

    pub fn is_this(&self) -> bool {
        self.boot == boot_and_namespace()
            || (self.host == host_name() && self.id == short_machine_id())
    }

    /// On a local disk, another name is only this machine's old one, or that of a container that
    /// has gone.
    pub fn shares(&self, home: &Path) -> bool {
        self.has_home_on_network || is_on_network(home)
    }
}

//! The node's lease (R8). The agent writes its end to a file, where supervisors find it even if the
//! agent has died.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use weir_protocol::units::{Micros, uptime};

#[derive(Debug)]
pub struct Lease(File);

impl Lease {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)
            .map(Self)
    }

    /// Both times are uptimes. The file is written in place, so that a full disk does not end the
    /// lease.
    pub fn renew(&self, ends: Micros, kill_by: Micros) -> io::Result<()> {
        self.0.write_all_at(
            [ends.to_le_bytes(), kill_by.to_le_bytes()].as_flattened(),
            0,
        )
    }

    /// How long until the lease ends, and until the tasks that it covers must be dead.
    pub fn left(&self) -> (Micros, Micros) {
        let mut bytes = [[0; 8]; 2];
        // A lease that cannot be read has ended.
        let _ = self.0.read_exact_at(bytes.as_flattened_mut(), 0);
        bytes
            .map(|at| Micros::from_le_bytes(at).saturating_sub(uptime()))
            .into()
    }
}

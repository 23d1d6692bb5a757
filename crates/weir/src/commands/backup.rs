use std::io::Write;
use std::path::{Path, PathBuf};

use weir_client::{Client, Home};
use weir_console::failure::Outcome;
use weir_protocol::Error;
use weir_protocol::text::count;

use crate::daemon::{Role, files, lock};
use crate::show;

/// Copy the store to a file, while the cluster goes on
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir backup /backups/weir.db      keep it private: it has users' environments and the \
      cluster's keys")]
pub struct Backup {
    file: PathBuf,
}

/// Put a backup in place of the store. The manager must be stopped
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir restore /backups/weir.db && weir manager --detach")]
pub struct Restore {
    file: PathBuf,
}

impl Backup {
    pub async fn run(self, mut client: Client) -> Outcome {
        let cannot_write = |cause| Error::file("write", &self.file, cause);
        let path = std::path::absolute(&self.file).map_err(cannot_write)?;
        let folder = path.parent().unwrap_or(Path::new("/"));
        let is_home = folder.join("weir.lock").exists();
        if is_home && path.file_stem().is_some_and(|stem| stem == "weir") {
            let message = format!("{} is one of the cluster's own files", path.display());
            return Err(Error::invalid(message, "name another").into());
        }
        if path.exists() && !path.is_file() {
            let message = format!("{} is not a plain file", path.display());
            return Err(Error::invalid(message, "name the file to write").into());
        }
        // An earlier backup of that name stays until this one is whole.
        let mut draft = tempfile::NamedTempFile::new_in(folder).map_err(cannot_write)?;
        client
            .backup(|bytes| draft.write_all(bytes).map_err(cannot_write))
            .await?;
        draft.as_file().sync_all().map_err(cannot_write)?;
        draft
            .persist(&path)
            .map_err(|error| cannot_write(error.error))?;
        Ok(0)
    }
}

impl Restore {
    pub fn run(self) -> Outcome {
        let home = Home::from_env()?;
        files::prepare(&home)?;
        let _lock = lock::acquire(Role::Manager, &home)?;
        match weir_manager::restore(&home.path, &self.file)? {
            0 => show::note("restored"),
            held => note_held(held),
        }
        Ok(0)
    }
}

pub fn note_held(jobs: u64) {
    let held = count(jobs, "unfinished job");
    show::note(&format!(
        "restored, with {held} held, as they may have run since; `weir release` lets them go on"
    ));
}

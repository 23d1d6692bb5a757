use weir_client::{Home, write_private};
use weir_console::block_on;
use weir_console::failure::Outcome;
use weir_manager::failover::{self, Key};
use weir_protocol::{Code, Error};

use crate::daemon::{Options, Role, files};
use crate::show;

/// Add a standby to a cluster that has failover, or take the cluster off etcd. Run it on a manager's machine
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir etcd key | ssh standby 'weir manager --etcd URLS --join - --detach'
  weir etcd leave && weir manager --detach")]
pub struct Etcd {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Print the line that adds a standby. Whoever has its key can read and do anything in the cluster
    Key,
    /// With every manager stopped, make this one the only one, and remove the cluster from etcd
    Leave {
        /// Do not ask etcd, and restore this manager's store as if it were a backup
        #[arg(long)]
        force: bool,
    },
}

impl Etcd {
    pub fn run(self) -> Outcome {
        let home = Home::from_env()?;
        let options = Options::last_used(Role::Manager, &home);
        let (Some(key), Some(access)) = (Key::load(&home.path)?, options.etcd.access()) else {
            let message = format!(
                "no manager with failover has its home in {}",
                home.path.display()
            );
            return Err(Error::new(
                Code::Conflict,
                message,
                "check WEIR_HOME, or start one with `weir manager --etcd URLS`",
            )
            .into());
        };
        let Verb::Leave { force } = self.verb else {
            let prefix = if access.prefix == "/weir" {
                String::new()
            } else {
                format!(" --etcd-prefix {}", access.prefix)
            };
            show::note(
                "keep this secret; add the same --config, and any options for etcd's TLS and user",
            );
            show::line(&format!(
                "weir manager --etcd {}{prefix} --join {}",
                access.urls.join(","),
                key.text()
            ))?;
            return Ok(0);
        };
        let _lock = files::lock(Role::Manager, &home)?;
        let held = block_on(failover::leave(
            &home.path,
            Some(&access).filter(|_| !force),
        ))??;
        write_private(
            &Role::Manager.options_file(&home),
            &Options {
                etcd: Default::default(),
                ..options
            }
            .to_json()?,
        )?;
        if held > 0 {
            super::backup::note_held(held);
        }
        show::note(
            "this is now the cluster's only manager; start it with `weir manager`, and never the others",
        );
        Ok(0)
    }
}

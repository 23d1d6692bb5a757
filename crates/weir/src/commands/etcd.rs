use weir_client::{Home, write_private};
use weir_console::block_on;
use weir_console::failure::Outcome;
use weir_manager::failover::{self, Access, Key};
use weir_protocol::{Code, Error};

use crate::daemon::{DEFAULT_ETCD_PREFIX, Options, Role, lock};
use crate::show;

/// Add a standby to a cluster that has failover, or take the cluster off etcd. Run it on a
/// manager's machine
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir etcd key | ssh standby 'weir manager --etcd URLS --join - --detach'
  weir etcd leave && weir manager --detach")]
pub struct Etcd {
    #[command(subcommand)]
    subcommand: Subcommand,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    /// Print the line that adds a standby. Whoever has its key can read and do anything in the
    /// cluster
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
            let hint = "check WEIR_HOME, or start one with `weir manager --etcd URLS`";
            return Err(Error::new(Code::Conflict, message, hint).into());
        };
        match self.subcommand {
            Subcommand::Key => print_key(&key, &access),
            Subcommand::Leave { force } => leave(&home, options, &access, force),
        }
    }
}

fn print_key(key: &Key, access: &Access) -> Outcome {
    let mut line = format!("weir manager --etcd {}", access.urls.join(","));
    if access.prefix != DEFAULT_ETCD_PREFIX {
        line += &format!(" --etcd-prefix {}", access.prefix);
    }
    show::note("keep this secret; add the same --config, and any options for etcd's TLS and user");
    show::line(&format!("{line} --join {}", key.text()))?;
    Ok(0)
}

fn leave(home: &Home, mut options: Options, access: &Access, force: bool) -> Outcome {
    let _lock = lock::acquire(Role::Manager, home)?;
    let access = if force { None } else { Some(access) };
    let held_jobs = block_on(failover::leave(&home.path, access))??;
    options.etcd = Default::default();
    write_private(&Role::Manager.options_file(home), &options.to_json()?)?;
    if held_jobs > 0 {
        super::backup::note_held(held_jobs);
    }
    show::note(
        "this is now the cluster's only manager; start it with `weir manager`, and never the \
         others",
    );
    Ok(0)
}

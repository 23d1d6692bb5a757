use weir_client::{Home, write_private};
use weir_console::failure::Outcome;
use weir_manager::failover::Key;

use super::login::read_secret;
use crate::daemon::{EtcdOptions, ManagerOptions, Options, Role, Start, files, lock};

/// Start the manager of a cluster of many machines, and print the line that adds one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir manager --detach --config groups.toml
  weir manager --advertise weir.example.org --cert chain.pem --key key.pem
  weir manager --detach --etcd https://etcd1:2379,https://etcd2:2379,https://etcd3:2379")]
pub struct Manager {
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    options: ManagerOptions,
    #[command(flatten, next_help_heading = "Failover")]
    etcd: EtcdOptions,
    /// Be a standby of the cluster whose key `weir etcd key` prints; `-` reads it from standard
    /// input
    #[arg(long, value_name = "KEY", requires = "etcd")]
    join: Option<String>,
    /// Keep the options and any key, and exit, for a service to start the manager
    #[arg(long, requires = "etcd", conflicts_with = "detach")]
    only_join: bool,
}

impl Manager {
    pub fn run(self) -> Outcome {
        let home = Home::from_env()?;
        let options = Options {
            manager: self.options,
            etcd: self.etcd,
            ..Options::default()
        };
        if self.join.is_none() && !self.only_join {
            return self.start.run(Role::Manager, &home, options);
        }
        let key = match &self.join {
            Some(argument) => Some(Key::parse(&read_secret(argument)?)?),
            None => None,
        };
        files::prepare(&home)?;
        let lock = lock::acquire(Role::Manager, &home)?;
        if let Some(key) = key {
            key.save(&home.path)?;
        }
        write_private(&Role::Manager.options_file(&home), &options.to_json()?)?;
        drop(lock);
        if self.only_join {
            Ok(0)
        } else {
            self.start.run_without_secret(Role::Manager, &home, options)
        }
    }
}

use weir_api::Home;
use weir_console::failure::Outcome;

use crate::daemon::{ManagerOptions, Options, Role, Start};

/// Start the manager of a cluster of many machines, and print the line that adds one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir manager --detach --config groups.toml
  weir manager --advertise weir.example.org --cert chain.pem --key key.pem")]
pub struct Manager {
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    options: ManagerOptions,
}

impl Manager {
    pub fn run(self) -> Outcome {
        self.start.run(
            Role::Manager,
            &Home::from_env()?,
            Options { manager: self.options, ..Options::default() },
        )
    }
}

use weir_api::{Cluster, Home};

use crate::failure::Outcome;
use crate::{daemon, show};

/// Start a cluster on this machine
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir up --detach
  weir up --detach --cpus 12 --gpus 2 --config groups.toml
  WEIR_HOME=/tmp/trial weir up          a second cluster, in the foreground")]
pub struct Up {
    /// Run in the background, and return once it is ready
    #[arg(long, short)]
    detach: bool,
    /// Given no options, do not repeat those that it last had
    #[arg(long)]
    afresh: bool,
    #[arg(long, hide = true)]
    background: bool,
    #[command(flatten)]
    options: daemon::Options,
}

impl Up {
    pub fn run(mut self) -> Outcome {
        let home = Home::from_env()?;
        if self.options == daemon::Options::default() && !self.afresh {
            self.options = daemon::Options::last_used(&home);
        }
        if self.background {
            daemon::background(&home)?;
        } else if self.detach {
            announce(&daemon::detach(&home, &self.options)?);
        } else {
            daemon::serve(&home, &self.options, announce)?;
        }
        Ok(0)
    }
}

fn announce(cluster: &Cluster) {
    let config = cluster.config.as_ref().map_or(String::new(), |path| format!(", configured by {path}"));
    show::note(&format!("the cluster in {} is up with {}{config}", cluster.home, cluster.capacity));
}

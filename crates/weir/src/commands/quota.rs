use std::path::PathBuf;

use weir_config::{QuotaFile, words};
use weir_console::failure::Outcome;
use weir_protocol::Resources;

use crate::show::Format;

/// Work out the quotas for a capacity and demands. Needs no cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir quota demands.toml

with demands.toml:
  capacity = { cpu = 100 }
  groups.a = { demand = { cpu = 10 } }
  groups.b = { demand = { cpu = 100 }, weight = 2 }
  groups.c = { demand = { cpu = 100 } }")]
pub struct Quota {
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Quota {
    pub fn run(self) -> Outcome {
        let QuotaFile {
            rules,
            capacity,
            demands,
        } = QuotaFile::load(&self.file)?;
        let quotas = weir_core::quotas(&rules, &capacity, &demands);
        let groups = words::groups(quotas, &rules, &capacity);
        super::groups::print(&groups, &Resources(capacity), &self.format)?;
        Ok(0)
    }
}

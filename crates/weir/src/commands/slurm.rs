use std::path::PathBuf;

use weir_console::failure::Outcome;

use crate::show;

/// Use Slurm's commands, and bring its configuration over
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir slurm install ~/.local/bin && sbatch job.sh
  sacctmgr dump CLUSTER file=accounts.cfg && weir slurm import /etc/slurm/slurm.conf \
      accounts.cfg > weir.toml")]
pub struct Slurm {
    #[command(subcommand)]
    subcommand: Subcommand,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    /// Put sbatch, srun, squeue and the rest in a folder, as links to this program
    Install { folder: PathBuf },
    /// Print a configuration made from a slurm.conf, a dump of sacctmgr, or both
    Import {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

impl Slurm {
    pub fn run(self) -> Outcome {
        match self.subcommand {
            Subcommand::Install { folder } => {
                weir_slurm::install(&folder)?;
                show::note(&format!(
                    "Slurm's commands are in {}; put it in PATH",
                    folder.display()
                ));
            }
            Subcommand::Import { files } => {
                for line in weir_slurm::import(&files)?.lines() {
                    show::line(line)?;
                }
            }
        }
        Ok(0)
    }
}

use std::io::Write;
use std::path::PathBuf;

use clap::CommandFactory;
use weir_console::failure::Outcome;
use weir_protocol::Error;

use crate::{Arguments, show};

/// Print a script that completes weir's commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(weir completions bash)
  weir completions fish > ~/.config/fish/completions/weir.fish")]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

/// Write a man page for each command to a folder
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir man ~/.local/share/man/man1 && man weir-submit")]
pub struct Man {
    folder: PathBuf,
}

/// With every subcommand's options, which are otherwise made only when they are needed.
fn commands() -> clap::Command {
    let mut commands = Arguments::command().disable_help_subcommand(true);
    commands.build();
    commands
}

impl Completions {
    pub fn run(self) -> Outcome {
        // The library panics if its output is closed.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut commands(), "weir", &mut script);
        std::io::stdout().write_all(&script)?;
        Ok(0)
    }
}

impl Man {
    pub fn run(self) -> Outcome {
        let written = std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(commands(), &self.folder));
        written.map_err(|cause| Error::file("write to", &self.folder, cause))?;
        show::note(&format!("the pages are in {}", self.folder.display()));
        Ok(0)
    }
}

use std::io::Write;
use std::path::PathBuf;

use weir_console::failure::Outcome;
use weir_protocol::Error;

use crate::show;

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

/// Builds every subcommand's options, which are otherwise made only when they are needed.
fn build_all(command_line: clap::Command) -> clap::Command {
    let mut commands = command_line.disable_help_subcommand(true);
    commands.build();
    commands
}

impl Completions {
    pub fn run(self, command_line: clap::Command) -> Outcome {
        // The library panics if its output is closed.
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut build_all(command_line),
            "weir",
            &mut script,
        );
        std::io::stdout().write_all(&script)?;
        Ok(0)
    }
}

impl Man {
    pub fn run(self, command_line: clap::Command) -> Outcome {
        let cannot_write = |cause| Error::file("write to", &self.folder, cause);
        std::fs::create_dir_all(&self.folder).map_err(cannot_write)?;
        clap_mangen::generate_to(build_all(command_line), &self.folder).map_err(cannot_write)?;
        show::note(&format!("the pages are in {}", self.folder.display()));
        Ok(0)
    }
}

//! The `weir` program.

mod commands;
mod daemon;
mod help;
mod job_options;
mod show;

use std::process::ExitCode;

use clap::{FromArgMatches, Parser};
use weir_agent::supervisor;

use crate::commands::Command;

/// Shares a cluster's CPUs, memory and GPUs fairly between groups.
#[derive(Parser)]
#[command(name = "weir", version, max_term_width = 100, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  weir run -- echo hello                             start a cluster if need be, and run a command
  weir submit --group a --array 1-100 -- ./train.sh  queue 100 tasks
  weir groups                                        see who has what
  weir wait --all

A cluster keeps its state in $WEIR_HOME, or else in ~/.local/state/weir.";

fn parse_arguments() -> Arguments {
    let first_two: Vec<_> = std::env::args_os().skip(1).take(2).collect();
    if !help::is_wanted(&first_two) {
        return Arguments::parse();
    }
    Arguments::from_arg_matches(&help::command().get_matches()).unwrap_or_else(|error| error.exit())
}

fn main() -> ExitCode {
    weir_manager::abort_on_panics_outside_requests();
    let result = if std::env::args_os()
        .next()
        .is_some_and(|name| name == supervisor::NAME)
    {
        let Err(cause) = supervisor::run();
        Err(weir_protocol::Error::system("supervise", cause).into())
    } else if let Some(code) = weir_slurm::run_by_name() {
        Ok(code)
    } else {
        parse_arguments().command.run()
    };
    result
        .unwrap_or_else(weir_console::failure::Failure::report)
        .into()
}

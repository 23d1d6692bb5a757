//! Starting a daemon, in the foreground or detached.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use weir_client::Home;
use weir_console::failure::Outcome;
use weir_protocol::{Code, Error};

use super::options::{Options, Role};
use super::serve::serve;
use super::started::{Started, announce};
use super::{files, log};
use crate::show;

/// The options that `up`, `manager` and `agent` share.
#[derive(clap::Args)]
pub struct Start {
    /// Run in the background, and return once it is ready
    #[arg(long, short)]
    pub detach: bool,
    /// Given no options, do not repeat those that it last had
    #[arg(long)]
    afresh: bool,
    #[arg(long, hide = true)]
    background: bool,
}

impl Start {
    pub fn options(&self, role: Role, home: &Home, given: Options) -> Options {
        let last = if self.afresh || self.background {
            Options::default()
        } else {
            Options::last_used(role, home)
        };
        if given == Options::default() {
            return last;
        }
        let dropped = last.missing_from(&given);
        if !dropped.is_empty() {
            show::note(&format!(
                "starting without {}, which it had last time",
                dropped.join(", ")
            ));
        }
        given
    }

    /// Runs with options that have been saved. Every user can read a process's arguments, so a
    /// secret must not stay among them.
    pub fn run_without_secret(&self, role: Role, home: &Home, options: Options) -> Outcome {
        if self.detach {
            return self.run(role, home, options);
        }
        let program =
            std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
        let cause = Command::new(program).arg(role.command()).exec();
        Err(Error::system("start", cause).into())
    }

    pub fn run(&self, role: Role, home: &Home, given: Options) -> Outcome {
        if let Some(daemon) = home.daemon()
            && role == Role::Both
            && !self.afresh
            && !self.background
        {
            let hint = format!(
                "start it with `weir {daemon} --detach`, or add --afresh to make a cluster of \
                 this machine alone"
            );
            let message = format!(
                "{} is the home of a cluster's {daemon}",
                home.path.display()
            );
            return Err(Error::new(Code::Conflict, message, hint).into());
        }
        let options = self.options(role, home, given);
        if self.background {
            background(role, home)?;
        } else if self.detach {
            announce(&detach(role, home, &options)?);
        } else {
            serve(role, home, &options, announce)?;
        }
        Ok(0)
    }
}

/// Starts a private cluster for a client that found none, unless the real one is only away for the
/// moment.
pub fn start_private(home: &Home) -> Result<Started, Error> {
    if let Some(error) = home.bar_to_private_cluster() {
        return Err(error);
    }
    detach(Role::Both, home, &Options::last_used(Role::Both, home))
}

/// Starts a process of its own, and returns when that is ready.
fn detach(role: Role, home: &Home, options: &Options) -> Result<Started, Error> {
    files::prepare(home)?;
    let log_path = role.file(home, "log");
    let log = files::open_private(&log_path)?;
    let options = options.to_json()?;
    let start = || {
        let mut child = Command::new(std::env::current_exe()?)
            .args([role.command(), "--background"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        let mut stdin = child.stdin.take().expect("it is piped");
        stdin.write_all(&options)?;
        // The daemon reads its options to the end of its input.
        drop(stdin);
        let stdout = child.stdout.take().expect("it is piped");
        BufReader::new(stdout).lines().next().transpose()
    };
    let report = start().map_err(|cause| Error::system("start", cause))?;
    if let Some(report) = report
        && let Ok(result) = serde_json::from_str(&report)
    {
        return result;
    }
    let hint = format!("see {}", log_path.display());
    Err(Error::new(Code::System, "it stopped as it started", hint))
}

/// The other end of [`detach`]: options come on standard input, and the first report goes to
/// standard output.
fn background(role: Role, home: &Home) -> Result<(), Error> {
    let leave = || {
        weir_agent::close_inherited_files()?;
        nix::unistd::setsid()?;
        std::env::set_current_dir("/")?;
        io::Result::Ok(serde_json::from_reader(io::stdin())?)
    };
    let options = leave().map_err(|cause| Error::system("detach", cause))?;
    log::keep_bounded(role.file(home, "log"));
    // After the first report nobody is reading.
    let report = |result: Result<&Started, &Error>| drop(show::json(&result));
    serve(role, home, &options, |started| report(Ok(started)))
        .inspect_err(|error| report(Err(error)))
}

//! Starting a daemon, in the foreground or detached, and saying that it is up.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};
use weir_client::Home;
use weir_console::failure::Outcome;
use weir_protocol::{Cluster, Code, Error};

use super::{Options, Role, files, log, serve};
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

#[derive(Serialize, Deserialize)]
pub enum Started {
    /// With a join token, if this is its first start on the network.
    Cluster(Box<Cluster>, Option<String>),
    Agent {
        is_connected: bool,
    },
    /// With why it cannot follow the leader, if it cannot.
    Standby(Option<Error>),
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

    /// For options that have been saved. Every user can read a process's arguments, so a secret must not stay among them.
    pub fn run_without_secret(&self, role: Role, home: &Home, options: Options) -> Outcome {
        if self.detach {
            return self.run(role, home, options);
        }
        let program =
            std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
        Err(Error::system("start", Command::new(program).arg(role.command()).exec()).into())
    }

    pub fn run(&self, role: Role, home: &Home, given: Options) -> Outcome {
        if let Some(daemon) = home
            .daemon()
            .filter(|_| role == Role::Both && !self.afresh && !self.background)
        {
            let hint = format!(
                "start it with `weir {daemon} --detach`, or add --afresh to make a cluster of this machine alone"
            );
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "{} is the home of a cluster's {daemon}",
                    home.path.display()
                ),
                hint,
            )
            .into());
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

fn announce(started: &Started) {
    match started {
        Started::Cluster(cluster, token) => {
            let config = cluster
                .config
                .as_ref()
                .map_or(String::new(), |path| format!(", configured by {path}"));
            let at = cluster
                .addresses
                .first()
                .map_or(String::new(), |address| format!(" at {address}"));
            let with = if cluster.capacity.0.is_empty() {
                String::new()
            } else {
                format!(" with {}", cluster.capacity)
            };
            show::note(&format!(
                "the cluster in {} is up{at}{with}{config}",
                cluster.home
            ));
            if !cluster.managers.is_empty() {
                show::note("it leads; `weir etcd key` prints the line that adds a standby");
            }
            if let Some(token) = token {
                show::note(
                    "for a day, this adds a machine; keep it secret, and run it there as root:",
                );
                // The cluster is up whether or not anyone reads this.
                let _ = show::line(&format!("weir agent --join {token}"));
            } else if !cluster.addresses.is_empty() {
                show::note("`weir token join` prints the line that adds a machine");
            }
        }
        Started::Standby(None) => show::note("this manager is standing by"),
        Started::Standby(Some(error)) => show::note(&format!(
            "this manager is up, but cannot stand by yet: {error}"
        )),
        Started::Agent { is_connected: true } => show::note("the agent is up"),
        Started::Agent {
            is_connected: false,
        } => show::note("the agent is up, and is trying to reach the manager"),
    }
}

/// Starts a private cluster for a client that found none, unless the real one is only away for the moment.
pub fn start_private(home: &Home) -> Result<Started, Error> {
    if let Some(error) = home.bar_to_private_cluster() {
        return Err(error);
    }
    detach(Role::Both, home, &Options::last_used(Role::Both, home))
}

/// Starts a process of its own, and returns when that is ready.
fn detach(role: Role, home: &Home, options: &Options) -> Result<Started, Error> {
    files::prepare(home)?;
    let (log, options) = (
        files::open_private(&role.file(home, "log"))?,
        options.to_json()?,
    );
    let start = || {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .args([role.command(), "--background"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        child
            .stdin
            .take()
            .expect("it is piped")
            .write_all(&options)?;
        BufReader::new(child.stdout.take().expect("it is piped"))
            .lines()
            .next()
            .transpose()
    };
    let report = start().map_err(|cause| Error::system("start", cause))?;
    report
        .and_then(|report| serde_json::from_str(&report).ok())
        .unwrap_or_else(|| {
            Err(Error::new(
                Code::System,
                "it stopped as it started",
                format!("see {}", role.file(home, "log").display()),
            ))
        })
}

/// The other end of [`detach`]: options come on standard input, and the first news goes to standard output.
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

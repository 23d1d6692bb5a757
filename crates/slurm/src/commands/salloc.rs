use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::time::Duration;

use bytes::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use weir_client::Client;
use weir_console::attach::{Start, attach};
use weir_console::patiently;
use weir_protocol::{Action, Change, Error, InputQuery, Job, JobId, Selection};

use crate::fault::Fault;
use crate::getopt::Given;
use crate::job::allocation::Allocation;
use crate::job::options::{SALLOC, one_memory, with_tasks_for_sockets};
use crate::job::request::Request;
use crate::job::variables;
use crate::node::{self, watch::code_of};
use crate::report::records;
use crate::values;

/// A wait shorter than this is not worth a word.
const SPEAK_AFTER: Duration = Duration::from_millis(300);

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = variables::options_of_a_job(&SALLOC, "SALLOC_")?
        .then(one_memory(SALLOC.parse(arguments)?)?);
    let given = with_tasks_for_sockets(given, false)?;
    let signal_at_revocation = kill_signal(&given)?;
    let name = given
        .operands
        .first()
        .map_or("interactive".into(), program_name);
    let mut held = Held::new(&mut client, &given, &name, "salloc").await?;
    let tell = |words: &str, id: JobId| {
        _ = (!given.has("quiet"))
            .then(|| Fault::plain(format!("{{}}: {words} job allocation {id}")).report("salloc"))
    };
    let id = held.allocation.id;
    tell("Granted", id);

    let program = given
        .operands
        .first()
        .cloned()
        .or(std::env::var_os("SHELL"))
        .unwrap_or("/bin/sh".into());
    let mut command = std::process::Command::new(&program);
    command
        .args(given.operands.iter().skip(1))
        .current_dir(held.allocation.plan.folder.as_os_str());
    node::apply(
        &mut command,
        [variables::of_a_new_job(&given), held.allocation.variables()].concat(),
    );
    // Ctrl-C is for the command.
    let _interrupts = [SignalKind::interrupt(), SignalKind::quit()].map(signal);
    let code = match tokio::process::Command::from(command).spawn() {
        Err(_) => Fault::error(format!("Unable to find command \"{}\"", program.display()))
            .report("salloc"),
        Ok(mut child) => tokio::select! {
            status = child.wait() => code_of(status?),
            _ = &mut held.end => {
                Fault::plain(format!("{{}}: Job allocation {id} has been revoked.")).report("salloc");
                if let Some((pid, signal)) = child.id().zip(signal_at_revocation) {
                    let _ = kill(Pid::from_raw(pid as i32), signal);
                }
                return Ok(code_of(child.wait().await?));
            }
        },
    };
    tell("Relinquishing", id);
    held.give_back(&mut client, code).await;
    Ok(code)
}

/// What `--kill-command` sends. Without that option, a command runs on when its allocation has gone.
fn kill_signal(given: &Given) -> Result<Option<Signal>, Fault> {
    match given.get("kill-command") {
        None => Ok(None),
        Some("") if io::stdin().is_terminal() => Ok(Some(Signal::SIGHUP)),
        Some("") => Ok(Some(Signal::SIGTERM)),
        Some(name) => {
            let number = values::signal(name).ok_or_else(|| Fault::invalid("kill-command"))?;
            Ok(Signal::try_from(i32::from(number)).ok())
        }
    }
}

/// How long `--immediate` waits.
pub fn patience(given: &Given) -> Option<Duration> {
    given
        .get("immediate")
        .map(|seconds| Duration::from_secs(seconds.parse::<u32>().unwrap_or(1).into()))
}

pub fn program_name(program: &OsString) -> String {
    std::path::Path::new(program)
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// An allocation that lasts until it is given back, or this process goes.
pub struct Held {
    pub allocation: Allocation,
    end: JoinHandle<Result<Job, Error>>,
}

impl Held {
    pub async fn new(
        client: &mut Client,
        given: &Given,
        name: &str,
        command: &str,
    ) -> Result<Self, Fault> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let program = given.operands.iter().cloned().map(Into::into).collect();
        let id = Request::new(client, given, name, program, false)
            .await?
            .submit(client, None)
            .await?;
        let start = Start::default();
        let mut end = tokio::task::spawn_local({
            let mut follower = client.take_connection();
            let start = start.clone();
            async move { attach(&mut follower, id, &start).await }
        });

        let tell = |words: &str| {
            _ = (!given.has("quiet"))
                .then(|| Fault::plain(format!("{{}}: job {id} {words}")).report(command))
        };
        let granted = async {
            let mut started = std::pin::pin!(async {
                // Its first task takes input only once it runs.
                let takes_input =
                    async || client.input(id, &InputQuery::default(), Bytes::new()).await;
                if start.reached().await {
                    patiently(takes_input).await.ok()
                } else {
                    None
                }
            });
            if let Ok(started) = tokio::time::timeout(SPEAK_AFTER, &mut started).await {
                return started;
            }
            tell("queued and waiting for resources");
            started
                .await
                .inspect(|()| tell("has been allocated resources"))
        };
        let revoked = || Fault::plain(format!("{{}}: Job allocation {id} has been revoked"));
        let outcome = tokio::select! {
            granted = granted => granted.ok_or_else(revoked),
            _ = &mut end => Err(revoked()),
            _ = interrupt.recv() => Err(revoked()),
            Some(()) = async { patience(given).map(tokio::time::sleep)?.await; Some(()) } => Err(Fault::error("Unable to allocate resources: Requested nodes are busy").with_code_from("SLURM_EXIT_IMMEDIATE")),
        };
        if let Err(fault) = outcome {
            client
                .change(&Change {
                    jobs: Selection::of(vec![id]),
                    action: Action::Cancel,
                })
                .await?;
            return Err(fault);
        }
        let allocation = records::find(client, id, true)
            .await?
            .and_then(|(job, index)| Allocation::of(job, index));
        Ok(Self {
            allocation: allocation.ok_or_else(revoked)?,
            end,
        })
    }

    /// The job ends with this code. If it cannot be told, it ends once we have.
    pub async fn give_back(self, client: &mut Client, code: u8) {
        let told = client
            .input(
                self.allocation.id,
                &InputQuery {
                    offset: 0,
                    end: true,
                },
                format!("{code}\n").into(),
            )
            .await;
        if told.is_ok() {
            let _ = self.end.await;
        }
    }
}

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::Notify;
use weir_client::Client;
use weir_console::attach::{Start, attach};
use weir_console::failure::{Failure, Outcome};
use weir_console::input::forward_input;
use weir_console::output::{Destination, copy_output, streams_are_one};
use weir_console::terminal;
use weir_protocol::{
    Action, Change, Error, Job, JobId, Output, OutputQuery, ReasonCode, Selection, State,
};

use crate::job_options::{JobOptions, submit};
use crate::show;

/// After a signal, how long the rest of the output may take to be read.
const LAST_WORDS: Duration = Duration::from_secs(1);
const EXIT_INTERRUPTED: u8 = 130;
/// A second Ctrl-C this soon after the first kills the job.
const INSISTENCE: Duration = Duration::from_secs(2);

/// Run a command in the cluster as if it ran here: its streams, its exit code, Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir run -- echo hello
  weir run --gpus 1 --mem 16G -- python train.py
  weir run --gpus 1 -- bash
  zcat data.gz | weir run --cpus 8 -- sort --parallel 8 > sorted")]
pub struct Run {
    /// Leave standard input unread, as in a `while read` loop
    #[arg(long, short = 'n')]
    no_input: bool,
    /// Give the task a terminal. That is the default when all three streams are one
    #[arg(long, overrides_with = "no_pty")]
    pty: bool,
    /// Give it pipes, even so
    #[arg(long)]
    no_pty: bool,
    #[command(flatten)]
    job: JobOptions,
}

impl Run {
    pub async fn run(self, mut client: Client) -> Outcome {
        let mut submission = self.job.submission()?;
        submission.attached = true;
        submission.run.one_stream = streams_are_one();
        let is_kept = submission.run.output == Output::Kept;
        let is_single = submission.gang.is_none_or(|size| size == 1)
            && submission
                .array
                .as_ref()
                .map_or(submission.lines.is_none(), |array| array.count() == 1);
        if self.pty && !(is_single && is_kept) {
            return Err(Error::invalid(
                "a terminal is for one task whose output is shown",
                "leave out --pty",
            )
            .into());
        }
        let has_terminal = self.pty
            || (is_single && is_kept && !self.no_pty && !self.no_input && terminal::is_ours());
        submission.run.terminal = has_terminal.then(terminal::size);
        let mut signals = Signals::catch()?;
        let id = submit(&mut client, &submission).await?;
        let start = Start::default();
        if is_single {
            let input = forward_input(client.clone(), vec![id], self.no_input, has_terminal);
            let start = start.clone();
            tokio::task::spawn_local(async move {
                if start.reached().await {
                    input.await;
                }
            });
        }
        if io::stderr().is_terminal() {
            tokio::task::spawn_local(explain_wait(client.clone(), id));
        }

        let (mut reader, mut controller) = (client.clone(), client.clone());
        let was_signalled = Notify::new();
        let follow = async {
            let wanted = OutputQuery {
                task: None,
                follow: true,
            };
            let output = async {
                let has_output = is_kept && start.reached().await;
                if has_output {
                    copy_output(&mut reader, id, &wanted, Destination::Own).await
                } else {
                    Ok(())
                }
            };
            let end = async { Ok::<_, Failure>(attach(&mut client, id, &start).await?) };
            let (mut end, mut output) = (pin!(end), pin!(output));
            let job = tokio::select! {
                job = &mut end => job?,
                copied = &mut output => {
                    copied?;
                    return end.await;
                }
            };
            let impatience = async {
                was_signalled.notified().await;
                tokio::time::sleep(LAST_WORDS).await;
            };
            tokio::select! {
                copied = output => copied.map(|()| job),
                () = impatience => Ok(job),
            }
        };
        let followed = tokio::select! {
            followed = follow => followed,
            error = signals.forward(&mut controller, id, &was_signalled) => Err(error.into()),
        };
        terminal::restore();
        match followed {
            Ok(job) => {
                // The task's own terminal turned Ctrl-C into the signal.
                let by_key = has_terminal
                    && job
                        .reason
                        .as_ref()
                        .is_some_and(|reason| reason.code == ReasonCode::Signal)
                    && job.exit_code == Some(EXIT_INTERRUPTED.into());
                Ok(conclude(
                    &job,
                    signals
                        .last
                        .map(|(action, _)| action)
                        .or(by_key.then_some(Action::Interrupt)),
                ))
            }
            Err(failure) => {
                // If this fails too, the manager cancels the job once it misses us.
                let _ = stop(&mut controller, id, Action::Cancel).await;
                Err(failure)
            }
        }
    }
}

async fn stop(client: &mut Client, id: JobId, action: Action) -> Result<(), Error> {
    client
        .change(&Change {
            jobs: Selection::of(vec![id]),
            action,
        })
        .await
        .map(drop)
}

struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    last: Option<(Action, Instant)>,
}

impl Signals {
    fn catch() -> Result<Self, Error> {
        let catch =
            |kind| unix::signal(kind).map_err(|cause| Error::system("catch signals", cause));
        Ok(Self {
            interrupt: catch(SignalKind::interrupt())?,
            terminate: catch(SignalKind::terminate())?,
            last: None,
        })
    }

    /// Passes signals on to the job. Returns only if that fails.
    async fn forward(&mut self, client: &mut Client, id: JobId, heard: &Notify) -> Error {
        loop {
            let action = tokio::select! {
                _ = self.interrupt.recv() => Action::Interrupt,
                _ = self.terminate.recv() => Action::Cancel,
            };
            let insists = action == Action::Interrupt
                && self.last.is_some_and(|(_, at)| at.elapsed() < INSISTENCE);
            self.last = Some((action, Instant::now()));
            heard.notify_one();
            if let Err(error) = stop(client, id, if insists { Action::Kill } else { action }).await
            {
                return error;
            } else if insists
                && let Ok(Job {
                    reason: Some(reason),
                    ..
                }) = client.job(id).await
                && reason.code == ReasonCode::NodeAway
            {
                return Error::new(
                    weir_protocol::Code::Unavailable,
                    format!("job {id} is cancelled, but {}", reason.message),
                    "",
                );
            }
        }
    }
}

/// Says what the output has not, and gives the exit code.
fn conclude(job: &Job, signalled: Option<Action>) -> u8 {
    let reason = job
        .reason
        .as_ref()
        .filter(|reason| !reason.is_the_commands_own() && signalled.is_none());
    if let Some(reason) = reason.filter(|reason| {
        reason.code == ReasonCode::InputGone
            || job.state == State::Cancelled
            || job.output != Output::Kept
    }) {
        show::note(&format!("job {}: {}", job.id, reason.message));
    }
    let code = match (job.exit_code, signalled) {
        (Some(code), _) => code as u8,
        (None, Some(Action::Interrupt)) => EXIT_INTERRUPTED,
        (None, Some(_)) => 128 + Signal::SIGTERM as u8,
        (None, None) => 1,
    };
    // A shell leaves a loop at Ctrl-C only if the command died of it.
    if code == EXIT_INTERRUPTED
        && signalled == Some(Action::Interrupt)
        && io::stderr().is_terminal()
    {
        let _ = signal_hook::low_level::emulate_default_handler(Signal::SIGINT as i32);
    }
    code
}

async fn explain_wait(mut client: Client, id: JobId) {
    tokio::time::sleep(Duration::from_secs(1)).await;
    if let Ok(Job {
        started_at: None,
        ended_at: None,
        reason: Some(reason),
        ..
    }) = client.job(id).await
    {
        show::note(&format!("job {id} is waiting: {}", reason.message));
    }
}

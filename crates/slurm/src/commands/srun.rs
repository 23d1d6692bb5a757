//! srun: runs a step in the job that it is in, or else in a job of its own.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::stream::{self, FuturesUnordered, Stream, StreamExt};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use weir_client::Client;
use weir_console::attach::{Start, attach};
use weir_console::input::forward_input;
use weir_console::output::{Destination, copy_output};
use weir_console::{patiently, terminal};
use weir_protocol::{Action, Code, Job, JobId, OutputQuery, State, TaskAction};

use crate::control::{change_jobs, change_tasks};
use crate::error::{SlurmError, log_error};
use crate::getopt::Options;
use crate::job::allocation::Allocation;
use crate::job::details::JobDetails;
use crate::job::interactive::InteractiveJob;
use crate::job::options::{
    SRUN, check_one_memory_option, immediate_timeout, program_name, with_tasks_for_sockets,
};
use crate::job::request::submit;
use crate::job::step::{Step, refuse};
use crate::job::variables;
use crate::node::step::StepLaunch;
use crate::node::watcher::SIGNAL_EXIT_BASE;
use crate::node::{self, env_var};
use crate::report::records;
use crate::values::{ids, patterns};

/// A second Ctrl-C this soon after the first kills the step.
const SECOND_INTERRUPT_WITHIN: Duration = Duration::from_secs(2);
/// srun acts on these for its step, in place of dying of them.
const CAUGHT: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, SlurmError> {
    let from_environment = variables::options_of_srun()?;
    let options = from_environment.overridden_by(check_one_memory_option(SRUN.parse(arguments)?)?);
    let Some(program) = options.operands.first() else {
        return Err(SlurmError::fatal("No command given to execute."));
    };
    if let Some(kind) = options.get("mpi").filter(|&kind| kind != "none") {
        return Err(SlurmError::unsupported(&format!("--mpi={kind}")));
    }
    if options.operands.iter().any(|operand| operand == ":") {
        return Err(SlurmError::unsupported("A heterogeneous job"));
    }
    if let Some(mut allocation) = own_allocation(&mut client, &options).await? {
        let restarts = env_var::<u32>("SLURM_RESTART_COUNT").unwrap_or(0);
        allocation.attempt = restarts.saturating_add(1);
        let step = Step::new(allocation, &options, false)?;
        return run_step(&mut client, step, &options, immediate_timeout(&options)).await;
    }

    let name = program_name(program);
    let options = variables::options_of_sruns_job()?.overridden_by(options);
    let options = with_tasks_for_sockets(options, true)?;
    let job = InteractiveJob::allocate(&mut client, &options, &name, "srun").await?;
    let outcome = match Step::new(job.allocation.clone(), &options, true) {
        Ok(step) => run_step(&mut client, step, &options, None).await,
        Err(error) => Err(error),
    };
    let code = *outcome.as_ref().unwrap_or(&1);
    job.relinquish(&mut client, code).await;
    outcome
}

/// The allocation that `--jobid` names, or that srun runs in. Weir's own variables tell which, if a
/// client has removed Slurm's.
async fn own_allocation(
    client: &mut Client,
    options: &Options,
) -> Result<Option<Allocation>, SlurmError> {
    let named = options
        .get("jobid")
        .map(String::from)
        .or(env_var("SLURM_JOB_ID"))
        .or(env_var("SLURM_JOBID"))
        .filter(|id| !id.is_empty());
    let (id, index) = match (&named, env_var("WEIR_JOB")) {
        (Some(text), _) => {
            let id = ids::parse(text)
                .ok_or_else(|| SlurmError::error(format!("Invalid job id {text}")))?;
            (id.job, id.tasks.map(|tasks| tasks.index_at(0)))
        }
        (None, Some(id)) => match patiently(async || client.job(id).await).await? {
            Job {
                within: Some(within),
                ..
            } => (within.job, within.task),
            job if JobDetails::stored_in(&job).is_some() => (id, env_var("WEIR_TASK")),
            _ => return Ok(None),
        },
        (None, None) => return Ok(None),
    };
    let found = patiently(async || records::find(client, id, true).await).await?;
    let cause = if found.is_some() {
        "Job/step already completing or completed"
    } else {
        "Invalid job id specified"
    };
    match found.and_then(|(job, own_index)| Allocation::of(job, own_index.or(index))) {
        Some(allocation) => Ok(Some(allocation)),
        None => {
            let problem = format!("Unable to confirm allocation for job {id}: {cause}");
            let hint =
                format!("Check SLURM_JOB_ID environment variable. Expired or invalid job {id}");
            Err(SlurmError::error(problem).and_info(hint))
        }
    }
}

/// The jobs that run a step, one for each of its nodes.
#[derive(Default)]
struct StepJobs {
    ids: Vec<JobId>,
    starts: Vec<Start>,
    /// Each copies a job's output, and finishes with the result of [`follow`].
    followers: FuturesUnordered<JoinHandle<Result<Option<u8>, SlurmError>>>,
}

/// Runs a step to its end, and returns the highest exit code of its tasks. With `immediate`, a step
/// that has no room by then is given up.
async fn run_step(
    client: &mut Client,
    step: Step,
    options: &Options,
    immediate: Option<Duration>,
) -> Result<u8, SlurmError> {
    let launch = &step.launch;
    truncate_shared_files(launch);
    let mut signals = catch_signals()?;
    let mut jobs = submit_step(client, &step, options).await?;
    start_forwarding_input(client, launch, &jobs, options.has("pty"));
    let all_started = futures_util::future::join_all(jobs.starts.iter().map(Start::reached));
    let mut too_late = std::pin::pin!(async {
        match immediate {
            Some(timeout) if tokio::time::timeout(timeout, all_started).await.is_err() => {}
            _ => std::future::pending().await,
        }
    });

    let mut highest_code = 0;
    let mut was_cancelled = false;
    let mut interrupted_at = None::<Instant>;
    let mut kill_at = None;
    let outcome = loop {
        let action = tokio::select! {
            followed = jobs.followers.next() => {
                let Some(followed) = followed else {
                    let terminated = SIGNAL_EXIT_BASE + Signal::SIGTERM as i32;
                    let is_terminated = highest_code == 0 && was_cancelled;
                    break Ok(if is_terminated { terminated as u8 } else { highest_code });
                };
                let code = match followed.expect("a follower does not panic") {
                    Ok(Some(code)) => code,
                    Ok(None) => {
                        was_cancelled = true;
                        continue;
                    }
                    Err(error) => break Err(error),
                };
                highest_code = highest_code.max(code);
                if kill_at.is_none() && let Some(seconds) = launch.wait_seconds {
                    kill_at = Some(Instant::now() + Duration::from_secs(seconds.into()));
                }
                if code == 0 || !launch.stops_at_failure {
                    continue;
                }
                Action::Cancel
            }
            () = &mut too_late => {
                change_jobs(client, &jobs.ids, Action::Kill).await?;
                let busy = refuse(&launch.allocation, "Requested nodes are busy");
                break Err(busy.with_code_from("SLURM_EXIT_IMMEDIATE"));
            }
            () = sleep_until(kill_at) => {
                kill_at = None;
                Action::Kill
            }
            Some(caught) = signals.next() => match caught {
                Signal::SIGINT => {
                    let previous = interrupted_at.replace(Instant::now());
                    if previous.is_some_and(|at| at.elapsed() < SECOND_INTERRUPT_WITHIN) {
                        Action::Kill
                    } else {
                        if options.has("quit-on-interrupt") {
                            kill_at = Some(Instant::now() + SECOND_INTERRUPT_WITHIN);
                        }
                        Action::Interrupt
                    }
                }
                Signal::SIGUSR1 | Signal::SIGUSR2 => {
                    for &id in &jobs.ids {
                        change_tasks(client, id, None, TaskAction::Signal(caught as u8)).await?;
                    }
                    continue;
                }
                _ => Action::Cancel,
            },
        };
        // If the manager cannot be told, it stops the step once srun has gone.
        if let Err(error) = change_jobs(client, &jobs.ids, action).await {
            break Err(error.into());
        }
    };
    terminal::restore();
    outcome
}

/// Empties each output file that several nodes will append to, as none of them could safely do so.
fn truncate_shared_files(launch: &StepLaunch) {
    if launch.tasks.len() <= 1 || launch.files.append {
        return;
    }
    for pattern in [&launch.files.output, &launch.files.error]
        .into_iter()
        .flatten()
    {
        if patterns::has_any(pattern, "tnNsJ") {
            continue;
        }
        let name = patterns::expand(pattern, launch.allocation.placeholders());
        let path = Path::new(launch.folder.as_os_str()).join(name);
        // The nodes may have a folder that this machine lacks.
        let _ = node::open_output(&path, true);
    }
}

fn catch_signals() -> std::io::Result<impl Stream<Item = Signal> + Unpin> {
    let mut streams = Vec::new();
    for caught in CAUGHT {
        let mut listener = signal(SignalKind::from_raw(caught as i32))?;
        let arrivals = stream::poll_fn(move |context| listener.poll_recv(context));
        streams.push(arrivals.map(move |()| caught));
    }
    Ok(stream::select_all(streams))
}

/// Submits the step's job for each node, and starts following each.
async fn submit_step(
    client: &mut Client,
    step: &Step,
    options: &Options,
) -> Result<StepJobs, SlurmError> {
    let allocation = &step.launch.allocation;
    let mut jobs = StepJobs::default();
    let mut step_number = None;
    for node_number in 0..step.launch.tasks.len() {
        let previous = jobs.ids.last().copied();
        let mut job = step.submission(node_number, step_number, previous, options)?;
        if options.has("pty") && node_number == 0 {
            job.run.terminal = Some(terminal::size());
        }
        let submitted = submit(client, &job)
            .await
            .map_err(|error| match error.code {
                Code::CannotFit => {
                    refuse(allocation, "Invalid generic resource (gres) specification")
                }
                _ => refuse(allocation, &error.to_string()),
            })?;
        step_number = submitted.step;
        let start = Start::default();
        let follower = follow(client.take_connection(), submitted.id, start.clone());
        jobs.ids.push(submitted.id);
        jobs.starts.push(start);
        jobs.followers.push(tokio::task::spawn_local(follower));
    }
    Ok(jobs)
}

/// Forwards srun's input, from when the first node has started.
fn start_forwarding_input(
    client: &Client,
    launch: &StepLaunch,
    jobs: &StepJobs,
    has_terminal: bool,
) {
    // A node with no reader among its tasks must not hold up the input of the rest.
    let mut readers = Vec::new();
    let mut first_rank = 0;
    for (&id, &count) in jobs.ids.iter().zip(&launch.tasks) {
        let ranks = first_rank..first_rank + count;
        if launch.only_reader.is_none_or(|rank| ranks.contains(&rank)) {
            readers.push(id);
        }
        first_rank = ranks.end;
    }
    let input = forward_input(
        client.clone(),
        readers,
        launch.files.input.is_some(),
        has_terminal,
    );
    let first_start = jobs.starts[0].clone();
    tokio::task::spawn_local(async move {
        if first_start.reached().await {
            input.await;
        }
    });
}

/// With no instant, this never returns.
async fn sleep_until(instant: Option<Instant>) {
    match instant {
        Some(instant) => tokio::time::sleep_until(instant.into()).await,
        None => std::future::pending().await,
    }
}

/// Copies the output of the step's job on one node, and returns its exit code. A job that was
/// cancelled has none, unless its tasks then failed.
async fn follow(mut client: Client, id: JobId, start: Start) -> Result<Option<u8>, SlurmError> {
    let mut reader = client.clone();
    let wanted = OutputQuery {
        task: None,
        follow: true,
    };
    let end = async { Ok(attach(&mut client, id, &start).await?) };
    let output = async {
        if start.reached().await {
            copy_output(&mut reader, id, &wanted, Destination::Own).await
        } else {
            Ok(())
        }
    };
    let (job, ()) = tokio::try_join!(end, output)?;
    // The step's own wrapper has told of its tasks' codes and signals, but not of what the cluster
    // did.
    if job.state == State::Failed
        && let Some(reason) = job.reason
        && !reason.is_the_commands_own()
    {
        log_error("srun", &reason.message);
    }
    Ok(match job.exit_code {
        Some(code) => Some(code as u8),
        None if job.state == State::Cancelled => None,
        None => Some(1),
    })
}

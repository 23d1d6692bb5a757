use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::stream::{self, FuturesUnordered, StreamExt};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use weir_client::Client;
use weir_console::attach::{Start, attach};
use weir_console::input::forward_input;
use weir_console::output::{Destination, copy_output};
use weir_console::{patiently, terminal};
use weir_protocol::{
    Action, Change, Code, Job, JobId, OutputQuery, Selection, State, TaskAction, TaskChange,
};

use super::salloc::{Held, patience, program_name};
use crate::fault::Fault;
use crate::getopt::Given;
use crate::job::allocation::Allocation;
use crate::job::options::{SRUN, one_memory, with_tasks_for_sockets};
use crate::job::plan::Plan;
use crate::job::request::submit;
use crate::job::step::Step;
use crate::job::variables;
use crate::node::{self, variable};
use crate::report::records;
use crate::values::{ids, patterns};

/// A second Ctrl-C this soon after the first kills the step.
const INSISTENCE: Duration = Duration::from_secs(2);
const CAUGHT: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = variables::options_of_srun()?.then(one_memory(SRUN.parse(arguments)?)?);
    let Some(program) = given.operands.first() else {
        return Err(Fault::fatal("No command given to execute."));
    };
    if let Some(kind) = given.get("mpi").filter(|&kind| kind != "none") {
        return Err(Fault::unsupported(&format!("--mpi={kind}")));
    }
    if given.operands.iter().any(|operand| operand == ":") {
        return Err(Fault::unsupported("A heterogeneous job"));
    }
    if let Some(mut allocation) = own_allocation(&mut client, &given).await? {
        allocation.attempt = variable::<u32>("SLURM_RESTART_COUNT")
            .unwrap_or(0)
            .saturating_add(1);
        return run_step(
            &mut client,
            Step::new(allocation, &given, false)?,
            &given,
            patience(&given),
        )
        .await;
    }
    let name = program_name(program);
    let given = with_tasks_for_sockets(variables::options_of_sruns_job()?.then(given), true)?;
    let held = Held::new(&mut client, &given, &name, "srun").await?;
    let outcome = async {
        run_step(
            &mut client,
            Step::new(held.allocation.clone(), &given, true)?,
            &given,
            None,
        )
        .await
    }
    .await;
    held.give_back(&mut client, *outcome.as_ref().unwrap_or(&1))
        .await;
    outcome
}

/// The one that is named, or that we run in. Weir's own variables tell if a client has removed Slurm's.
async fn own_allocation(client: &mut Client, given: &Given) -> Result<Option<Allocation>, Fault> {
    let named = given
        .get("jobid")
        .map(String::from)
        .or(variable("SLURM_JOB_ID"))
        .or(variable("SLURM_JOBID"))
        .filter(|id| !id.is_empty());
    let (id, index) = match (&named, variable("WEIR_JOB")) {
        (Some(text), _) => {
            let id =
                ids::parse(text).ok_or_else(|| Fault::error(format!("Invalid job id {text}")))?;
            (id.job, id.tasks.map(|tasks| tasks.index_at(0)))
        }
        (None, Some(id)) => match patiently(async || client.job(id).await).await? {
            Job {
                within: Some(within),
                ..
            } => (within.job, within.task),
            job if Plan::stored_in(&job).is_some() => (id, variable("WEIR_TASK")),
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
    found
        .and_then(|(job, own)| Allocation::of(job, own.or(index)))
        .map(Some)
        .ok_or_else(|| {
            Fault::error(format!(
                "Unable to confirm allocation for job {id}: {cause}"
            ))
            .and_plain(format!(
                "{{}}: Check SLURM_JOB_ID environment variable. Expired or invalid job {id}"
            ))
        })
}

/// With `patience`, it gives up a step that has no room by then.
async fn run_step(
    client: &mut Client,
    step: Step,
    given: &Given,
    patience: Option<Duration>,
) -> Result<u8, Fault> {
    let (orders, has_terminal) = (&step.orders, given.has("pty"));
    let shared = [&orders.files.output, &orders.files.error]
        .into_iter()
        .flatten()
        .filter(|pattern| !patterns::has_any(pattern, "tnNsJ"));
    for pattern in shared.filter(|_| orders.tasks.len() > 1 && !orders.files.append) {
        // The nodes may have a folder that this machine lacks.
        let _ = node::open_output(
            &Path::new(orders.folder.as_os_str()).join(patterns::expand(
                pattern,
                orders.allocation.pattern_values(),
            )),
            true,
        );
    }
    let catch = |number: Signal| {
        signal(SignalKind::from_raw(number as i32)).map(|caught| {
            stream::unfold(caught, move |mut caught| async move {
                caught.recv().await.map(|()| (number, caught))
            })
            .boxed()
        })
    };
    let mut signals = stream::select_all(
        CAUGHT
            .into_iter()
            .map(catch)
            .collect::<Result<Vec<_>, _>>()?,
    );

    let mut ids = Vec::new();
    let mut starts = Vec::new();
    let mut number = None;
    let mut parts = FuturesUnordered::new();
    for node_number in 0..orders.tasks.len() {
        let mut job = step.submission(node_number, number, ids.last().copied(), given)?;
        job.run.terminal = (has_terminal && node_number == 0).then(terminal::size);
        let submitted = submit(client, &job).await.map_err(|error| {
            let cause = if error.code == Code::CannotFit {
                "Invalid generic resource (gres) specification".into()
            } else {
                error.to_string()
            };
            Fault::error(format!(
                "Unable to create step for job {}: {cause}",
                orders.allocation.raw_id()
            ))
        })?;
        let start = Start::default();
        number = submitted.step;
        ids.push(submitted.id);
        starts.push(start.clone());
        parts.push(tokio::task::spawn_local(follow(
            client.take_connection(),
            submitted.id,
            start,
        )));
    }
    // With no reader among its tasks, a node must not hold up the input of the rest.
    let firsts = orders.tasks.iter().scan(0, |next, count| {
        Some(std::mem::replace(next, *next + count)..*next)
    });
    let readers = ids.iter().zip(firsts).filter(|(_, ranks)| {
        orders
            .only_reader
            .is_none_or(|reader| ranks.contains(&reader))
    });
    let input = forward_input(
        client.clone(),
        readers.map(|(&id, _)| id).collect(),
        orders.files.input.is_some(),
        has_terminal,
    );
    let first_start = starts[0].clone();
    tokio::task::spawn_local(async move {
        if first_start.reached().await {
            input.await;
        }
    });
    let all_started = futures_util::future::join_all(starts.iter().map(Start::reached));
    let mut too_late = std::pin::pin!(async {
        match patience {
            Some(patience) if tokio::time::timeout(patience, all_started).await.is_err() => {}
            _ => std::future::pending().await,
        }
    });

    let (mut highest, mut interrupted_at) = (0, None::<Instant>);
    let mut kill_at = None;
    let mut was_cancelled = false;
    let outcome = loop {
        let action = tokio::select! {
            part = parts.next() => match part.map(|part| part.expect("it does not panic")) {
                None if highest == 0 && was_cancelled => break Ok(128 + Signal::SIGTERM as u8),
                None => break Ok(highest),
                Some(Ok(None)) => {
                    was_cancelled = true;
                    continue;
                }
                Some(Err(fault)) => break Err(fault),
                Some(Ok(Some(code))) => {
                    highest = highest.max(code);
                    let wait = orders.wait_seconds.map(|seconds| Duration::from_secs(seconds.into()));
                    kill_at = kill_at.or(wait.map(|wait| Instant::now() + wait));
                    if code == 0 || !orders.stops_at_failure { continue }
                    Action::Cancel
                }
            },
            () = &mut too_late => {
                client.change(&Change { jobs: Selection::of(ids.clone()), action: Action::Kill }).await?;
                let job = orders.allocation.raw_id();
                let busy = Fault::error(format!("Unable to create step for job {job}: Requested nodes are busy"));
                break Err(busy.with_code_from("SLURM_EXIT_IMMEDIATE"));
            }
            () = sleep_until(kill_at) => {
                kill_at = None;
                Action::Kill
            }
            Some(caught) = signals.next() => match caught {
                Signal::SIGINT if interrupted_at.replace(Instant::now()).is_some_and(|at| at.elapsed() < INSISTENCE) => Action::Kill,
                Signal::SIGINT => {
                    if given.has("quit-on-interrupt") {
                        kill_at = Some(Instant::now() + INSISTENCE);
                    }
                    Action::Interrupt
                }
                Signal::SIGUSR1 | Signal::SIGUSR2 => {
                    for &id in &ids {
                        client.change_tasks(id, &TaskChange { tasks: None, action: TaskAction::Signal(caught as u8) }).await?;
                    }
                    continue;
                }
                _ => Action::Cancel,
            },
        };
        // If the cluster cannot be told, it stops the step once we have gone.
        if let Err(error) = client
            .change(&Change {
                jobs: Selection::of(ids.clone()),
                action,
            })
            .await
        {
            break Err(error.into());
        }
    };
    terminal::restore();
    outcome
}

/// With no instant, it never returns.
async fn sleep_until(instant: Option<Instant>) {
    match instant {
        Some(instant) => tokio::time::sleep_until(instant.into()).await,
        None => std::future::pending().await,
    }
}

/// Copies one node's output, and gives its code. A part that was cancelled has none, unless its tasks then failed.
async fn follow(mut client: Client, id: JobId, start: Start) -> Result<Option<u8>, Fault> {
    let (mut reader, wanted) = (
        client.clone(),
        OutputQuery {
            task: None,
            follow: true,
        },
    );
    let end = async { Ok(attach(&mut client, id, &start).await?) };
    let output = async {
        if start.reached().await {
            copy_output(&mut reader, id, &wanted, Destination::Own).await
        } else {
            Ok(())
        }
    };
    let (job, ()) = tokio::try_join!(end, output)?;
    // The step's own wrapper has told of its tasks' codes and signals, but not of what the cluster did.
    if let Some(reason) = job
        .reason
        .filter(|reason| job.state == State::Failed && !reason.is_the_commands_own())
    {
        Fault::error(reason.message).report("srun");
    }
    Ok(match job.exit_code {
        Some(code) => Some(code as u8),
        None if job.state == State::Cancelled => None,
        None => Some(1),
    })
}

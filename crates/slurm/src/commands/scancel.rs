use std::ffi::OsString;

use nix::sys::signal::Signal;
use weir_client::Client;
use weir_protocol::limits::MAX_IDS;
use weir_protocol::{
    Action, Array, Brief, Change, Error, JobFilter, JobId, Selection, TaskAction, TaskChange,
    Within,
};

use crate::fault::Fault;
use crate::getopt::{Given, Syntax};
use crate::report::filter::Filter;
use crate::report::records::{self, Entry, Part};
use crate::report::states::Status;
use crate::values::{self, ids, show_ranges};

const SYNTAX: Syntax = Syntax {
    command: "scancel",
    used: &[
        "A/account= b/batch f/full n/name= jobname= me w/nodelist= p/partition= Q/quiet s/signal= t/state= u/user=",
    ],
    ignored: &["M/clusters= cluster= ctld H/hurry v/verbose"],
    refused: &["i/interactive q/qos= R/reservation= sibling= wckey="],
    stops_at_operand: false,
};

/// A job, or some of its tasks, or one of its steps.
type Target = (JobId, Option<Array>, Option<String>);

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = SYNTAX.parse(arguments)?;
    let signal = given
        .get("signal")
        .map(|name| {
            values::signal(name).ok_or_else(|| Fault::plain(format!("Unknown job signal: {name}")))
        })
        .transpose()?;
    let (filter, mut code) = (Filter::read(&mut client, &given).await?, 0);
    let mut complain = |id: &str, cause: &str| {
        code = Fault::error(format!("Kill job error on job id {id}: {cause}")).report("scancel")
    };
    let words = given.words().join(",");
    let named = ids::split(&words).map(|word| {
        ids::parse(word)
            .map(|id| (word, id))
            .ok_or_else(|| Fault::error(format!("Invalid job id {word}")))
    });
    let named = named.collect::<Result<Vec<_>, _>>()?;

    let mut targets = Vec::new();
    for (word, id) in &named {
        match records::pick(&mut client, id)
            .await?
            .filter(|(job, _)| !job.state.has_ended())
        {
            Some((job, tasks)) => targets.extend(
                narrow(job.into(), tasks, &filter)
                    .map(|(job, tasks)| (job, tasks, id.step.clone())),
            ),
            None if signal.is_some() && !given.has("quiet") => {
                complain(word, "Invalid job id specified")
            }
            None => {}
        }
    }
    if named.is_empty() && filter.is_empty() {
        return Err(Fault::error("No job identification provided"));
    } else if named.is_empty() {
        let cluster = client.cluster().await?;
        let wanted = JobFilter {
            ended: Some(false),
            ..filter.for_cluster()
        };
        let wanted = JobFilter {
            user: if cluster.is_admin {
                wanted.user
            } else {
                Some(cluster.user)
            },
            ..wanted
        };
        let briefs = client.briefs(&wanted, |brief| brief).await?;
        targets.extend(
            briefs
                .into_iter()
                .filter_map(|brief| narrow(brief, None, &filter))
                .map(|(job, tasks)| (job, tasks, None)),
        );
    }

    let is_kill = signal == Some(Signal::SIGKILL as u8);
    let whole = targets.extract_if(.., |(_, tasks, step)| {
        tasks.is_none() && step.is_none() && (signal.is_none() || is_kill)
    });
    for ids in whole
        .map(|(job, ..)| job)
        .collect::<Vec<_>>()
        .chunks(MAX_IDS)
    {
        client
            .change(&Change {
                jobs: Selection::of(ids.into()),
                action: if is_kill {
                    Action::Kill
                } else {
                    Action::Cancel
                },
            })
            .await?;
    }
    for target in targets {
        if let Err(error) = change(&mut client, &target, signal, &given).await {
            complain(&target.0.to_string(), &error.to_string());
        }
    }
    Ok(code)
}

/// The job, and the tasks of it that pass the filter if not all do.
fn narrow(brief: Brief, tasks: Option<Array>, filter: &Filter) -> Option<(JobId, Option<Array>)> {
    let (id, mut rows) = (brief.id, Vec::new());
    if filter.is_empty() {
        return Some((id, tasks));
    }
    records::rows(Entry { brief, full: None }, &[], false, &mut rows);
    if tasks.is_none() && !rows.is_empty() && rows.iter().all(|row| filter.admits(row)) {
        return Some((id, None));
    }
    rows.retain(|row| filter.admits(row) && row.status != Status::Completing);
    let indices = records::each_task(rows, tasks.as_ref())
        .into_iter()
        .filter_map(|row| {
            if let Part::Task(index) = row.part {
                Some(index.into())
            } else {
                None
            }
        });
    Some((id, Some(show_ranges(indices, 0, usize::MAX).parse().ok()?)))
}

async fn change(
    client: &mut Client,
    (job, tasks, step): &Target,
    signal: Option<u8>,
    given: &Given,
) -> Result<(), Error> {
    let number = step.as_ref().and_then(|step| step.parse().ok());
    let is_meant = |within: Within| {
        number.is_none_or(|number| within.step == Some(number))
            && tasks
                .as_ref()
                .zip(within.task)
                .is_none_or(|(tasks, task)| tasks.position_of(task).is_some())
    };
    let (kill, to_script) = (
        Signal::SIGKILL as u8,
        given.has("batch") || (step.is_some() && number.is_none()),
    );
    let action = match signal {
        _ if number.is_some() => {
            return signal_steps(
                client,
                *job,
                is_meant,
                TaskAction::Signal(signal.unwrap_or(kill)),
            )
            .await;
        }
        None if to_script && tasks.is_none() => TaskAction::Signal(Signal::SIGTERM as u8),
        None => TaskAction::Cancel,
        Some(signal) if signal == kill && step.is_none() => TaskAction::Kill,
        Some(signal) if given.has("full") => {
            signal_steps(client, *job, is_meant, TaskAction::Signal(signal)).await?;
            TaskAction::Signal(signal)
        }
        Some(signal) if to_script => TaskAction::SignalFirst(signal),
        Some(signal) => {
            return signal_steps(client, *job, is_meant, TaskAction::Signal(signal)).await;
        }
    };
    // The other nodes of an allocation only hold room, and would die of a signal.
    let is_gang = tasks.is_none() && client.job(*job).await?.gang.is_some();
    client
        .change_tasks(
            *job,
            &TaskChange {
                tasks: if is_gang {
                    Some("0".parse()?)
                } else {
                    tasks.clone()
                },
                action,
            },
        )
        .await
        .map(drop)
}

/// The jobs that stand for the chosen steps on each of their nodes.
pub async fn unended_steps(
    client: &mut Client,
    job: JobId,
    is_meant: impl Fn(Within) -> bool,
) -> Result<Vec<JobId>, Error> {
    let steps = client
        .jobs(&JobFilter {
            within: Some(job),
            ended: Some(false),
            ..JobFilter::default()
        })
        .await?;
    Ok(steps
        .into_iter()
        .filter(|step| step.within.is_some_and(&is_meant))
        .map(|step| step.id)
        .collect())
}

pub async fn signal_steps(
    client: &mut Client,
    job: JobId,
    is_meant: impl Fn(Within) -> bool,
    action: TaskAction,
) -> Result<(), Error> {
    for id in unended_steps(client, job, is_meant).await? {
        if action == TaskAction::Signal(Signal::SIGKILL as u8) {
            // Unlike a signal, this also reaches one that waits for room.
            client
                .change(&Change {
                    jobs: Selection::of(vec![id]),
                    action: Action::Kill,
                })
                .await?;
        } else {
            client
                .change_tasks(
                    id,
                    &TaskChange {
                        tasks: None,
                        action,
                    },
                )
                .await?;
        }
    }
    Ok(())
}

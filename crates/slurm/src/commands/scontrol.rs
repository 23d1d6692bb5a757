use std::ffi::OsString;

use nix::sys::signal::{SigSet, Signal};
use weir_client::Client;
use weir_protocol::admin::{NodeAction, NodeChange};
use weir_protocol::limits::MAX_TASKS;
use weir_protocol::{Action, Change, Code, Selection, State, TaskAction, TaskChange};

use super::{sinfo, squeue};
use crate::fault::Fault;
use crate::getopt::Syntax;
use crate::job::plan::Plan;
use crate::job::sites;
use crate::node::variable;
use crate::report::filter::Filter;
use crate::report::records::{self, MIN_JOB_AGE};
use crate::report::{listings, say};
use crate::values::{hosts, ids, time};

const SYNTAX: Syntax = Syntax {
    command: "scontrol",
    used: &["o/oneliner"],
    ignored: &["a/all M/clusters= d/details federation hide local Q/quiet v/verbose"],
    refused: &["u/uid="],
    stops_at_operand: false,
};
const NOT_DONE: &str =
    "abort checkpoint completing create delete listpids notify pidinfo reboot reconfigure requeuehold resume
    setdebug shutdown suspend takeover token top wait_job write";

/// Whether a word is a keyword, or at least this much of it.
fn is(word: &str, keyword: &str, least: usize) -> bool {
    word.len() >= least && keyword.starts_with(&word.to_lowercase())
}

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = SYNTAX.parse(arguments)?;
    let words = given.words();
    let Some((verb, rest)) = words.split_first() else {
        return Err(Fault::unsupported("scontrol with no command"));
    };
    match verb {
        _ if is(verb, "show", 3) => show(&mut client, rest, given.has("oneliner")).await?,
        _ if is(verb, "hold", 4) || is(verb, "uhold", 5) => {
            change(&mut client, rest, Some(Action::Hold)).await?
        }
        _ if is(verb, "release", 3) => change(&mut client, rest, Some(Action::Release)).await?,
        _ if is(verb, "requeue", 3) => change(&mut client, rest, None).await?,
        _ if is(verb, "update", 1) => update(&mut client, rest).await?,
        _ if is(verb, "version", 4) => say(&format!("slurm {}", crate::VERSION))?,
        _ if is(verb, "ping", 3) => {
            let (cluster, own) = (
                client.cluster().await,
                nix::unistd::gethostname().unwrap_or_default(),
            );
            let host = cluster
                .iter()
                .flat_map(|cluster| &cluster.addresses)
                .next()
                .map_or(own.to_string_lossy(), Into::into);
            say(&format!(
                "Slurmctld(primary) at {host} is {}",
                if cluster.is_ok() { "UP" } else { "DOWN" }
            ))?;
            cluster.as_ref().map_err(|_| Fault::silent(1))?;
        }
        _ if NOT_DONE
            .split_ascii_whitespace()
            .any(|known| is(verb, known, 3)) =>
        {
            return Err(Fault::unsupported(&format!("scontrol {verb}")));
        }
        _ => return Err(Fault::plain(format!("invalid keyword: {verb}"))),
    }
    Ok(0)
}

async fn show(client: &mut Client, words: &[String], on_one_line: bool) -> Result<(), Fault> {
    let first = words
        .first()
        .ok_or_else(|| Fault::plain("too few arguments for keyword:show"))?;
    let (entity, which) = first.split_once('=').map_or(
        (first.as_str(), words.get(1).map(String::as_str)),
        |(entity, which)| (entity, Some(which)),
    );
    let expand = |list: &str| {
        hosts::expand(list).ok_or_else(|| Fault::error(format!("Invalid hostlist: {list}")))
    };
    let listings: Vec<_> = if is(entity, "jobs", 1) || is(entity, "jobid", 1) {
        let named = which
            .map(|word| {
                ids::parse(word)
                    .ok_or_else(|| Fault::plain("slurm_load_jobs error: Invalid job id specified"))
            })
            .transpose()?;
        let mut rows = squeue::fetch(
            client,
            named.as_slice(),
            &Filter::default(),
            false,
            true,
            true,
        )
        .await?;
        records::estimate_starts(client, &mut rows).await?;
        if rows.is_empty() {
            say("No jobs in the system")?;
        }
        rows.iter().map(listings::job).collect()
    } else if is(entity, "nodes", 1) || is(entity, "nodename", 1) {
        let (nodes, named) = (
            sinfo::nodes(client).await?,
            expand(which.unwrap_or_default())?,
        );
        if let Some(name) = named
            .iter()
            .find(|&name| nodes.iter().all(|node| node.name != *name))
        {
            return say(&format!("Node {name} not found"))
                .map_err(Fault::from)
                .and(Err(Fault::silent(1)));
        }
        let mut partitions = std::collections::HashMap::<_, Vec<_>>::new();
        for (name, members) in sites::partitions(&nodes) {
            members
                .into_iter()
                .for_each(|node| partitions.entry(&node.name).or_default().push(name));
        }
        let shown = nodes
            .iter()
            .filter(|node| named.is_empty() || named.contains(&node.name));
        shown
            .map(|node| listings::node(node, partitions.get(&node.name).map_or(&[], Vec::as_slice)))
            .collect()
    } else if is(entity, "partitions", 1) || is(entity, "partitionname", 1) {
        let nodes = sinfo::nodes(client).await?;
        let shown: Vec<_> = sites::partitions(&nodes)
            .into_iter()
            .filter(|&(name, _)| which.is_none_or(|which| which == name))
            .collect();
        if shown.is_empty() {
            return say(&format!(
                "Partition {} not found",
                which.unwrap_or_default()
            ))
            .map_err(Fault::from)
            .and(Err(Fault::silent(1)));
        }
        shown
            .iter()
            .map(|(name, members)| listings::partition(name, members))
            .collect()
    } else if is(entity, "hostnames", 5) {
        let list = which
            .map(String::from)
            .or(variable("SLURM_JOB_NODELIST"))
            .or(variable("SLURM_NODELIST"));
        let list = list.ok_or_else(|| Fault::error("host list is empty").with_code(0))?;
        return Ok(expand(&list)?.iter().try_for_each(|host| say(host))?);
    } else if is(entity, "hostlistsorted", 5) {
        let mut names = expand(which.ok_or_else(|| Fault::error("host list is empty"))?)?;
        if entity.len() > "hostlist".len() {
            names.sort_by(|a, b| hosts::split(a).cmp(&hosts::split(b)));
        }
        return Ok(say(&hosts::compress(&names))?);
    } else if is(entity, "config", 2) {
        client.cluster().await?;
        return Ok(config().iter().try_for_each(|line| say(line))?);
    } else if is(entity, "reservations", 1) {
        return Ok(say("No reservations in the system")?);
    } else {
        return Err(Fault::plain(format!(
            "invalid entity:{entity} for keyword:show "
        )));
    };
    for lines in listings {
        match on_one_line {
            true => say(&lines.join(" "))?,
            false => lines
                .iter()
                .enumerate()
                .try_for_each(|(at, line)| {
                    say(&format!("{}{line}", if at == 0 { "" } else { "   " }))
                })
                .and(say(""))?,
        }
    }
    Ok(())
}

fn config() -> Vec<String> {
    let settings = [
        ("ClusterName", crate::CLUSTER.into()),
        ("JobRequeue", "1".into()),
        ("MaxArraySize", (MAX_TASKS + 1).to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE} sec")),
        ("MpiDefault", "none".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SLURM_VERSION", crate::VERSION.into()),
    ];
    let title = format!(
        "Configuration data as of {}",
        time::show(Some(time::now()), "")
    );
    [title]
        .into_iter()
        .chain(settings.map(|(name, value): (_, String)| format!("{name:23} = {value}")))
        .collect()
}

/// With no action, it requeues.
async fn change(
    client: &mut Client,
    words: &[String],
    action: Option<Action>,
) -> Result<(), Fault> {
    // A job that requeues itself is stopped with us in it, and must hear that we succeeded.
    let _ = SigSet::from(Signal::SIGTERM).thread_block();
    let (words, mut failure) = (words.join(","), None::<Fault>);
    for word in ids::split(&words).map(|word| word.split_once('=').map_or(word, |(_, id)| id)) {
        let found = match ids::parse(word) {
            Some(id) => records::pick(client, &id).await?,
            None => None,
        };
        let cause = match (found, action) {
            (None, _) => "Invalid job id specified",
            (Some((job, _)), _) if job.state.has_ended() => "Job has already finished",
            (Some((_, Some(_))), Some(_)) => {
                return Err(Fault::unsupported("Holding or releasing part of an array"));
            }
            (Some((job, None)), Some(action)) => {
                match client
                    .change(&Change {
                        jobs: Selection::of(vec![job.id]),
                        action,
                    })
                    .await
                {
                    Ok(_) => continue,
                    Err(error) if error.code == Code::Forbidden => "Access/permission denied",
                    Err(error) => return Err(error.into()),
                }
            }
            (Some((job, _)), None) if Plan::of(&job).no_requeue => {
                "Requested operation is presently disabled"
            }
            (Some((job, _)), None) if job.state == State::Waiting => "Job is pending execution",
            (Some((job, tasks)), None) => {
                // Inside the last task of an array, the array's id is that task's own.
                let own = variable::<String>("SLURM_ARRAY_TASK_ID").filter(|_| {
                    variable::<String>("SLURM_JOB_ID").as_deref() == Some(word)
                        && job.array.is_some()
                });
                let tasks = tasks.or(own.and_then(|index| index.parse().ok()));
                match client
                    .change_tasks(
                        job.id,
                        &TaskChange {
                            tasks,
                            action: TaskAction::Requeue,
                        },
                    )
                    .await?
                    .changed
                {
                    0 => "Job is pending execution",
                    _ => continue,
                }
            }
        };
        let fault = failure
            .unwrap_or(Fault::silent(1))
            .and_plain(format!("{cause} for job {word}"));
        failure = Some(if action.is_some() {
            fault.and_plain(format!("slurm_suspend error: {cause}"))
        } else {
            fault
        });
    }
    failure.map_or(Ok(()), Err)
}

/// Only `NodeName=LIST State=DRAIN|RESUME Reason=TEXT`.
async fn update(client: &mut Client, words: &[String]) -> Result<(), Fault> {
    let pairs: Vec<_> = words
        .iter()
        .map(|word| word.split_once('=').unwrap_or((word, "")))
        .collect();
    let value = |key| {
        pairs
            .iter()
            .find(|(name, _)| is(name, key, 3))
            .map(|&(_, value)| value)
    };
    let action = match value("state").map(str::to_lowercase).as_deref() {
        Some("drain" | "down") => Some(NodeAction::Drain),
        Some("resume" | "undrain" | "idle") => Some(NodeAction::Resume),
        _ => None,
    };
    let is_known = pairs.iter().all(|(name, _)| {
        ["nodename", "state", "reason"]
            .iter()
            .any(|key| is(name, key, 3))
    });
    let Some((nodes, action)) = value("nodename")
        .and_then(hosts::expand)
        .zip(action)
        .filter(|_| is_known)
    else {
        return Err(Fault::unsupported(&format!(
            "scontrol update {}",
            words.join(" ")
        )));
    };
    Ok(client
        .change_nodes(&NodeChange {
            nodes,
            action,
            reason: value("reason").map(String::from),
        })
        .await
        .map(drop)?)
}

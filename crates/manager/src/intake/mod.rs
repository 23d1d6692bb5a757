//! Checks a submission and fills in its defaults, away from the engine thread.

mod fields;
mod outside;

use std::path::Path;

use weir_config::Config;
use weir_engine::NewJob;
use weir_protocol::limits::*;
use weir_protocol::text::{OsText, check_length, shorten};
use weir_protocol::{
    Array, Code, Error, Gate, LINE_PLACEHOLDER, Milestone, Resources, Submission, units,
};
use weir_records::{Environment, JobKind, JobSpec, Lines, Payload};

pub use self::fields::check_count;
use self::fields::*;
pub use self::outside::{check_launches, check_opening, check_request};
use crate::groups::Account;

/// A step is in the group of the job that it is within.
pub fn check(
    mut job: Submission,
    host_group: Option<String>,
    account: &Account,
    config: &Config,
) -> Result<NewJob, Error> {
    check_extras(&job)?;
    let (line_count, lines) = job.lines.take().map(check_lines).transpose()?.unzip();
    let name = job
        .name
        .take()
        .unwrap_or_else(|| default_name(&job.run.command));
    check_length("job name", &name)?;
    if lines.is_some() {
        job.run.command = command_for_lines(job.run.command)?;
    }
    check_command(&job.run.command)?;
    check_place(&job.run.folder, &job.run.output)?;
    let environment = Environment::new(check_environment(job.environment)?);
    check_count(job.retries as usize, "retries", MAX_RETRIES as usize)?;
    check_count(job.after.len(), "dependencies", MAX_DEPENDENCIES)?;
    check_labels(&job.labels)?;
    let ranks = job
        .gang
        .map(|size| {
            ranks(
                size,
                job.array.is_some() || job.at_once.is_some() || lines.is_some(),
            )
        })
        .transpose()?;
    let (group, may_make_group) = match host_group {
        Some(group) => (group, false),
        None => account.choose_group(job.group, config)?,
    };

    job.after.sort_unstable();
    job.after.dedup();
    let kind = match (job.within, job.gang) {
        (Some(within), _) => JobKind::Step(within),
        (None, Some(_)) => JobKind::Gang {
            has_leader: job.led,
        },
        (None, None) => JobKind::Batch,
    };
    let array = array(job.array.or(ranks), line_count, job.at_once)?;
    let resources = match kind.is_step() {
        true => step_resources(job.resources)?,
        false => task_resources(job.resources, config)?,
    };
    job.run.set_time_limit(time_limit(job.run.time_limit)?);
    let preemptible = job
        .preemptible
        .unwrap_or_else(|| config.is_preemptible(&group));
    let spec = JobSpec {
        kind,
        user: account.name.clone(),
        group,
        name,
        submitted_at: units::now(),
        run: job.run,
        wraps: job.wraps.map(Box::new),
        array,
        resources,
        labels: job.labels,
        nodes: job.nodes,
        priority: job.priority,
        retries: job.retries,
        // A step goes only with its host.
        preemptible: preemptible && !kind.is_step(),
        no_requeue: job.no_requeue,
        after: job.after,
        gate: job
            .gate
            .filter(|gate| *gate != Gate::default())
            .map(Box::new),
        attached: job.attached,
        job_manager: job.job_manager,
        numbered: job.number_tasks,
        tags: job.tags,
        memo: job.memo,
    };
    let payload = Payload {
        environment,
        lines: line_count.map(|_| fastrand::u64(..1 << 63)),
    };
    Ok(NewJob {
        spec,
        payload: payload.into(),
        lines: lines.unwrap_or_default(),
        hold: job.hold,
        park: job.park,
        may_make_group,
    })
}

fn check_extras(job: &Submission) -> Result<(), Error> {
    check_count(job.nodes.len(), "nodes", MAX_NAMED_NODES)?;
    job.nodes
        .iter()
        .try_for_each(|name| check_length("node name", name))?;
    job.array
        .iter()
        .try_for_each(Array::check_no_index_repeats)?;
    if let Some(wrapped) = &job.wraps {
        check_wrapped(wrapped)?;
    }
    check_labels(&job.tags)?;
    too_large("the memo", job.memo.len(), MAX_MEMO_BYTES, "shorten it")?;
    if let Some(gate) = &job.gate {
        check_count(gate.conditions.len(), "conditions", MAX_DEPENDENCIES)?;
        let has_pairs = gate
            .conditions
            .iter()
            .any(|condition| condition.has == Milestone::SucceededTaskForTask);
        if has_pairs && (gate.any || job.gang.is_some()) {
            return Err(Error::invalid(
                "waiting task for task does not go with `any` or a gang",
                "wait for the whole job",
            ));
        }
    }
    let is_plain = job.array.is_none()
        && job.lines.is_none()
        && job.gang.is_none()
        && job.retries == 0
        && !job.job_manager;
    if job.within.is_some() && !is_plain {
        return Err(Error::invalid(
            "a step is one task, with no retries, and no job manager",
            "submit each task as a step",
        ));
    }
    Ok(())
}

/// It has only what it asks for, and shares its host's memory.
fn step_resources(mut resources: Resources) -> Result<Resources, Error> {
    check_resources(&resources)?;
    resources
        .0
        .retain(|name, amount| *amount > 0 && name != units::MEM);
    Ok(resources)
}

/// Everyone sees a job's name, so it is only ever the program's. A whole command line that was
/// quoted by mistake, or variables that were set as a shell would set them, may have secrets in
/// them.
fn default_name(command: &[OsText]) -> String {
    let ends_a_word = |c: char| c.is_whitespace() || ";&|<>()".contains(c);
    let first_word = |argument: &OsText| {
        argument
            .lossy()
            .split(ends_a_word)
            .find(|word| !word.is_empty())
            .map(String::from)
    };
    let program = command
        .first()
        .and_then(first_word)
        .filter(|word| !word.split('/').next().unwrap_or_default().contains('='));
    let name = program
        .as_deref()
        .and_then(|program| Path::new(program).file_name());
    name.map_or("sh".into(), |name| {
        shorten(&name.to_string_lossy(), 60).into()
    })
}

/// Takes them however they end, and without the blank ones. Also says how many there are.
fn check_lines(text: String) -> Result<(u32, Vec<Lines>), Error> {
    too_large(
        "the list of lines",
        text.len(),
        MAX_LINES_BYTES,
        "split it into several jobs",
    )?;
    let (mut count, mut fault) = (0, Ok(()));
    let lines = text
        .lines()
        .flat_map(|line| line.split('\r'))
        .filter(|line| !line.trim().is_empty());
    let parts = Lines::in_parts(lines.take_while(|line| {
        count += 1;
        fault = check_text(|| format!("the line of task {count}"), line.as_bytes());
        fault.is_ok()
    }));
    match count {
        0 => Err(Error::invalid(
            "the list of lines is empty",
            "give it one line for each task",
        )),
        1..=MAX_TASKS => fault.map(|()| (count as u32, parts)),
        _ => Err(Error::new(
            Code::TooLarge,
            format!("{count} lines are too many"),
            format!("split them into jobs of at most {MAX_TASKS}"),
        )),
    }
}

/// A line is only ever a whole argument, so that it cannot become part of a script.
fn command_for_lines(mut command: Vec<OsText>) -> Result<Vec<OsText>, Error> {
    if command.is_empty() {
        command = vec!["/bin/sh".into(), "-c".into(), "--".into()];
    }
    if let count @ 1.. = command
        .iter()
        .filter(|argument| argument.lossy() == LINE_PLACEHOLDER)
        .count()
    {
        return check_count(count, "arguments that are `{}`", MAX_PLACEHOLDERS).map(|()| command);
    }
    if let Some(argument) = command
        .iter()
        .map(OsText::lossy)
        .find(|argument| argument.contains(LINE_PLACEHOLDER))
    {
        let message = format!(
            "`{{}}` is inside the argument `{}`, where it is not replaced",
            shorten(&argument, 60)
        );
        return Err(Error::invalid(
            message,
            "make it an argument of its own, or use \"$WEIR_LINE\" inside sh -c '...'",
        ));
    }
    command.push(LINE_PLACEHOLDER.into());
    Ok(command)
}

fn ranks(size: u32, is_array_too: bool) -> Result<Array, Error> {
    if is_array_too {
        return Err(Error::invalid(
            "--gang does not go with --array, --each-line or --at-once",
            "submit each gang as a job",
        ));
    } else if !(1..=MAX_GANG).contains(&size) {
        return Err(Error::invalid(
            format!("a gang cannot have {size} tasks"),
            format!("use 1 to {MAX_GANG}"),
        ));
    }
    format!("0-{}", size - 1).parse()
}

fn array(
    given: Option<Array>,
    lines: Option<u32>,
    at_once: Option<u32>,
) -> Result<Option<Array>, Error> {
    let all_lines = lines
        .map(|lines| format!("1-{lines}").parse())
        .transpose()?;
    let mut array: Option<Array> = given.or(all_lines);
    if let Some((array, lines)) = array.as_ref().zip(lines) {
        let (low, high) = array.bounds();
        if low == 0 || high > lines {
            let message = format!(
                "the array asks for line {}",
                if low == 0 { low } else { high }
            );
            return Err(Error::invalid(
                message,
                format!("the lines are numbered 1 to {lines}"),
            ));
        }
    }
    match (&mut array, at_once) {
        (_, None) => {}
        (_, Some(0)) => {
            return Err(Error::invalid(
                "0 tasks at once would let nothing run",
                "use 1 or more, or --hold",
            ));
        }
        (None, Some(_)) => {
            return Err(Error::invalid(
                "--at-once needs many tasks",
                "add --array or --each-line",
            ));
        }
        (Some(array), Some(at_once)) => {
            array.limit = Some(array.limit.map_or(at_once, |limit| limit.min(at_once)))
        }
    }
    Ok(array)
}

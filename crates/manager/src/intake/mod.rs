//! Checks a submission and fills in its defaults, away from the engine thread.

mod fields;
mod outside;

use std::path::Path;
use std::sync::Arc;

use weir_config::Config;
use weir_protocol::limits::*;
use weir_protocol::text::{OsText, check_length, shorten};
use weir_protocol::{
    Array, Code, Error, Gate, LINE_PLACEHOLDER, Milestone, Resources, Submission, units,
};

pub use self::fields::check_count;
use self::fields::*;
pub use self::outside::{NewTask, check_launches, check_opening, check_request};
use crate::groups::Account;
use crate::store::{Environment, Facts, JOB_BYTES, Lines, Work};

/// As in `1234567,`.
const BYTES_IN_A_RANGE: usize = 8;

pub struct NewJob {
    pub facts: Arc<Facts>,
    pub work: Arc<Work>,
    /// They are to be stored before the job is.
    pub lines: Vec<Lines>,
    pub hold: bool,
    pub park: bool,
    pub may_make_group: bool,
}

impl NewJob {
    /// About how much it will add to the store, if its environment is a new one.
    pub fn bytes(&self) -> u64 {
        let facts = &self.facts;
        let command: usize = facts.command.iter().map(|argument| argument.0.len()).sum();
        let lines: usize = self.lines.iter().map(|part| part.text.len()).sum();
        let ranges = facts.array.as_ref().map_or(0, Array::range_count) * BYTES_IN_A_RANGE;
        (JOB_BYTES
            + command
            + facts.memo.len()
            + ranges
            + lines
            + self.work.environment.block.len()) as u64
    }
}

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
    let facts = Facts {
        terminal: job.run.terminal,
        user: account.name.clone(),
        array: array(job.array.or(ranks), line_count, job.at_once)?,
        gang: job.gang.is_some(),
        preemptible: job.within.is_none()
            && job
                .preemptible
                .unwrap_or_else(|| config.is_preemptible(&group)),
        one_stream: job.run.one_stream,
        group,
        name,
        resources: if job.within.is_some() {
            step_resources(job.resources)?
        } else {
            task_resources(job.resources, config)?
        },
        time_limit: time_limit(job.run.time_limit)?,
        command: job.run.command,
        folder: job.run.folder,
        umask: job.run.umask,
        labels: job.labels,
        after: job.after,
        priority: job.priority,
        retries: job.retries,
        output: job.run.output,
        attached: job.attached,
        submitted_at: units::now(),
        job_manager: job.job_manager,
        lease: None,
        parent: None,
        nodes: job.nodes,
        led: job.led && job.gang.is_some(),
        numbered: job.number_tasks,
        gate: job
            .gate
            .filter(|gate| *gate != Gate::default())
            .map(Box::new),
        within: job.within,
        tags: job.tags,
        memo: job.memo,
        no_requeue: job.no_requeue,
        wraps: job.wraps.map(Box::new),
    };
    let work = Work {
        environment,
        lines: line_count.map(|_| fastrand::u64(..1 << 63)),
    };
    Ok(NewJob {
        facts: facts.into(),
        work: work.into(),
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

/// Everyone sees a job's name, so it is only ever the program's. A whole command line that was quoted by mistake, or
/// variables that were set as a shell would set them, may have secrets in them.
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

//! Checks a submission and fills in its defaults, away from the engine thread.

use std::path::Path;
use std::sync::Arc;

use weir_api::limits::*;
use weir_api::text::{OsText, check_group_name, check_length, shorten};
use weir_api::units::{self, CPU, MEM, show_size};
use weir_api::{Array, Code, Error, LINE_PLACEHOLDER, Output, PatternValues, Submission, expand_pattern};
use weir_config::Config;

use crate::Account;
use crate::groups::default_group;
use crate::store::{Environment, Facts, Lines, Work};

pub struct NewJob {
    pub facts: Arc<Facts>,
    pub work: Arc<Work>,
    pub hold: bool,
    pub park: bool,
}

pub fn check(mut job: Submission, account: &Account, config: &Config) -> Result<NewJob, Error> {
    let lines = job.lines.take().map(check_lines).transpose()?;
    let name = job.name.take().unwrap_or_else(|| default_name(&job.command));
    check_length("job name", &name)?;
    if lines.is_some() {
        job.command = command_for_lines(job.command)?;
    }
    check_process(&job)?;
    check_counts(&job)?;
    let ranks = job
        .gang
        .map(|size| ranks(size, job.array.is_some() || job.at_once.is_some() || lines.is_some()))
        .transpose()?;
    let group = job.group.unwrap_or_else(|| default_group(config, account));
    check_group_name(&group)?;

    let mut resources = job.resources;
    resources.whole_gpus()?;
    resources.0.entry(CPU.into()).or_insert(1000);
    resources.0.entry(MEM.into()).or_insert(config.default_mem);
    resources.0.retain(|_, amount| *amount > 0);

    let time_limit = job.time_limit.map(units::duration_from_seconds).transpose()?;
    if time_limit == Some(0) {
        return Err(Error::invalid(
            "a time limit of 0 would let nothing run",
            "leave it out to have no limit",
        ));
    }
    job.after.sort_unstable();
    job.after.dedup();
    let facts = Facts {
        uid: account.uid.as_raw(),
        user: account.name.clone(),
        array: array(job.array.or(ranks), lines.as_ref(), job.at_once)?,
        gang: job.gang.is_some(),
        preemptible: job.preemptible.unwrap_or_else(|| config.is_preemptible(&group)),
        one_stream: job.one_stream,
        group,
        name,
        resources,
        time_limit,
        command: job.command,
        folder: job.folder,
        umask: job.umask,
        labels: job.labels,
        after: job.after,
        priority: job.priority,
        retries: job.retries,
        output: job.output,
        attached: job.attached,
        submitted_at: units::now(),
    };
    let work = Work { environment: Environment::new(job.environment), lines };
    Ok(NewJob { facts: facts.into(), work: work.into(), hold: job.hold, park: job.park })
}

fn default_name(command: &[OsText]) -> String {
    let program = command.first().and_then(|program| Path::new(program.as_os_str()).file_name());
    program.map_or("sh".into(), |name| shorten(&name.to_string_lossy(), 60).into())
}

fn too_large(what: &str, bytes: usize, limit: usize, hint: &str) -> Result<(), Error> {
    if bytes > limit {
        let message = format!("{what} is {bytes} bytes long, and the limit is {}", show_size(limit as u64));
        return Err(Error::new(Code::TooLarge, message, hint));
    }
    Ok(())
}

/// Refuses what the kernel would.
fn check_text(what: impl Fn() -> String, text: &[u8]) -> Result<(), Error> {
    if text.contains(&0) {
        return Err(Error::invalid(
            format!("{} has a NUL byte", what()),
            "remove it; no program could be given it",
        ));
    }
    if text.len() > MAX_ARGUMENT_BYTES {
        too_large(&what(), text.len(), MAX_ARGUMENT_BYTES, "put the text in a file")?;
    }
    Ok(())
}

fn check_process(job: &Submission) -> Result<(), Error> {
    if job.command.first().is_none_or(|program| program.0.is_empty()) {
        return Err(Error::invalid(
            "there is no command to run",
            "put one after `--`, as in `weir run -- hostname`",
        ));
    }
    // Each also costs the kernel a terminator and a pointer.
    let size = |texts: &[OsText]| texts.iter().map(|text| text.0.len() + 9).sum();
    too_large(
        "the command",
        size(&job.command),
        MAX_COMMAND_BYTES,
        "put the arguments in a file, or use --each-line",
    )?;
    too_large("the environment", size(&job.environment), MAX_ENVIRONMENT_BYTES, "unset the large variables")?;
    for (number, argument) in job.command.iter().enumerate() {
        check_text(|| format!("argument {number}"), &argument.0)?;
    }
    for entry in &job.environment {
        check_text(
            || format!("the variable {}", shorten(entry.lossy().split('=').next().unwrap_or(""), 60)),
            &entry.0,
        )?;
    }
    check_text(|| "the folder".into(), &job.folder.0)?;
    if !job.folder.0.starts_with(b"/") {
        let message = format!("the folder `{}` is not an absolute path", shorten(&job.folder.lossy(), 200));
        return Err(Error::invalid(message, "start it with /"));
    }
    if let Output::File(pattern) = &job.output {
        check_text(|| "the output pattern".into(), &pattern.0)?;
        expand_pattern(pattern, &PatternValues::default())?;
        if ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/"]
            .iter()
            .any(|own| pattern.lossy().starts_with(own))
        {
            let message = format!("{} exists only for the command that submits", pattern.lossy());
            return Err(Error::invalid(message, "name a file, or pipe the output of `weir run`"));
        }
    }
    Ok(())
}

fn check_counts(job: &Submission) -> Result<(), Error> {
    for (number, what, limit) in [
        (job.retries as usize, "retries", MAX_RETRIES as usize),
        (job.after.len(), "dependencies", MAX_DEPENDENCIES),
        (job.labels.len(), "labels", MAX_LABELS),
    ] {
        if number > limit {
            return Err(Error::new(
                Code::TooLarge,
                format!("{number} {what} are too many"),
                format!("use at most {limit}"),
            ));
        }
    }
    job.labels.iter().flat_map(|(key, value)| [key, value]).try_for_each(|text| check_length("label", text))
}

fn check_lines(text: String) -> Result<Lines, Error> {
    too_large("the list of lines", text.len(), MAX_LINES_BYTES, "split it into several jobs")?;
    let lines = Lines::new(text);
    match u64::from(lines.count()) {
        0 => return Err(Error::invalid("the list of lines is empty", "give it one line for each task")),
        count @ 1.. if count > MAX_TASKS => {
            let hint = format!("split them into jobs of at most {MAX_TASKS}");
            return Err(Error::new(Code::TooLarge, format!("{count} lines are too many"), hint));
        }
        _ => {}
    }
    (1..=lines.count())
        .try_for_each(|task| check_text(|| format!("the line of task {task}"), lines.get(task).as_bytes()))?;
    Ok(lines)
}

/// A line is only ever a whole argument, so that it cannot become part of a script.
fn command_for_lines(mut command: Vec<OsText>) -> Result<Vec<OsText>, Error> {
    if command.is_empty() {
        command = vec!["/bin/sh".into(), "-c".into(), "--".into()];
    }
    if command.iter().any(|argument| argument.lossy() == LINE_PLACEHOLDER) {
        return Ok(command);
    }
    if let Some(argument) =
        command.iter().map(OsText::lossy).find(|argument| argument.contains(LINE_PLACEHOLDER))
    {
        let message =
            format!("`{{}}` is inside the argument `{}`, where it is not replaced", shorten(&argument, 60));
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

fn array(given: Option<Array>, lines: Option<&Lines>, at_once: Option<u32>) -> Result<Option<Array>, Error> {
    let all_lines = lines.map(|lines| format!("1-{}", lines.count()).parse()).transpose()?;
    let mut array: Option<Array> = given.or(all_lines);
    if let Some((array, lines)) = array.as_ref().zip(lines) {
        let (low, high) = array.bounds();
        if low == 0 || high > lines.count() {
            let message = format!("the array asks for line {}", if low == 0 { low } else { high });
            return Err(Error::invalid(message, format!("the lines are numbered 1 to {}", lines.count())));
        }
    }
    match (&mut array, at_once) {
        (_, None) => {}
        (_, Some(0)) => {
            return Err(Error::invalid("0 tasks at once would let nothing run", "use 1 or more, or --hold"));
        }
        (None, Some(_)) => {
            return Err(Error::invalid("--at-once needs many tasks", "add --array or --each-line"));
        }
        (Some(array), Some(at_once)) => {
            array.limit = Some(array.limit.map_or(at_once, |limit| limit.min(at_once)))
        }
    }
    Ok(array)
}

//! Works out which tasks a submission has, from its array, its gang or its list of lines.

use weir_protocol::limits::{MAX_GANG, MAX_LINES_BYTES, MAX_PLACEHOLDERS, MAX_TASKS};
use weir_protocol::text::{OsText, shorten};
use weir_protocol::{Array, Code, Error, LINE_PLACEHOLDER};
use weir_records::Lines;

use super::fields::{check_bytes, check_count, check_text};

/// Splits a list at any kind of line ending, and drops its blank lines. Also says how many lines
/// are left.
pub fn check_lines(text: String) -> Result<(u32, Vec<Lines>), Error> {
    check_bytes(
        "the list of lines",
        text.len(),
        MAX_LINES_BYTES,
        "split it into several jobs",
    )?;
    // The lines are counted and checked as they are packed, so that a long list is read once.
    let mut count = 0;
    let mut fault = Ok(());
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
pub fn command_for_lines(mut command: Vec<OsText>) -> Result<Vec<OsText>, Error> {
    if command.is_empty() {
        command = vec!["/bin/sh".into(), "-c".into(), "--".into()];
    }
    let is_placeholder = |argument: &&OsText| argument.lossy() == LINE_PLACEHOLDER;
    let placeholders = command.iter().filter(is_placeholder).count();
    if placeholders > 0 {
        check_count(placeholders, "arguments that are `{}`", MAX_PLACEHOLDERS)?;
        return Ok(command);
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

/// A gang's tasks are numbered as an array from 0.
pub fn ranks(size: u32, is_array_too: bool) -> Result<Array, Error> {
    if is_array_too {
        return Err(Error::invalid(
            "--gang does not go with --array, --each-line or --at-once",
            "submit each gang as a job",
        ));
    }
    if !(1..=MAX_GANG).contains(&size) {
        return Err(Error::invalid(
            format!("a gang cannot have {size} tasks"),
            format!("use 1 to {MAX_GANG}"),
        ));
    }
    format!("0-{}", size - 1).parse()
}

pub fn array(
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

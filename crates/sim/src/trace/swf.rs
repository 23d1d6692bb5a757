//! The Standard Workload Format of the Parallel Workloads Archive.

use weir_protocol::Error;

use super::bad_value;
use super::jobs::{Jobs, Row};

/// How many fields the format has. Any further ones are some log's own.
const FIELDS: usize = 18;
// The fields that are read, counted from 1 as the format counts them.
const JOB_NUMBER: usize = 1;
const SUBMIT_TIME: usize = 2;
const WAIT_TIME: usize = 3;
const RUN_TIME: usize = 4;
const ALLOCATED_CPUS: usize = 5;
const REQUESTED_CPUS: usize = 8;
const REQUESTED_TIME: usize = 9;
const USER: usize = 12;
const GROUP: usize = 13;
/// The user, group, program, queue and partition, which some logs give as names.
const NAMES: std::ops::RangeInclusive<usize> = 12..=16;

pub fn read_line(line: &str, jobs: &mut Jobs) -> Result<(), Error> {
    match line.trim_start().strip_prefix(';') {
        Some(comment) => read_header(comment, jobs),
        None => jobs.add(&row(line)?),
    }
}

fn read_header(comment: &str, jobs: &mut Jobs) -> Result<(), Error> {
    let Some((key, value)) = comment.split_once(':') else {
        return Ok(());
    };
    let stated = match key.trim().to_lowercase().as_str() {
        "maxprocs" => &mut jobs.max_procs,
        "maxnodes" => &mut jobs.max_nodes,
        _ => return Ok(()),
    };
    // The sizes of partitions may follow, in brackets.
    let size = value.split('(').next().unwrap_or_default().trim();
    if !size.is_empty() {
        let size: i64 = size.parse().map_err(|_| {
            bad_value(
                key.trim(),
                size,
                "a whole number",
                "write it in digits alone, or remove the line",
            )
        })?;
        if size > 0 {
            *stated = Some(size as f64);
        }
    }
    Ok(())
}

fn row(line: &str) -> Result<Row<'_>, Error> {
    let mut words = [""; FIELDS + 1];
    let mut numbers = [0.0; FIELDS + 1];
    let mut count = 0;
    for word in line.split_ascii_whitespace().take(FIELDS) {
        count += 1;
        words[count] = word;
    }
    if count < FIELDS {
        let message = format!("the row has {count} of SWF's {FIELDS} fields");
        return Err(Error::invalid(
            message,
            "separate them with spaces or tabs, and write -1 for what is unknown",
        ));
    }
    for field in (1..=FIELDS).filter(|field| !NAMES.contains(field)) {
        numbers[field] = number(words[field]).ok_or_else(|| {
            let hint = "use digits, with a point for decimals, or -1 for what is unknown";
            bad_value(&format!("field {field}"), words[field], "a number", hint)
        })?;
    }
    let known = |field: usize| Some(numbers[field]).filter(|&value| value >= 0.0);
    let name = |field: usize| {
        if number(words[field]).is_some_and(|id| id < 0.0) {
            ""
        } else {
            words[field]
        }
    };
    Ok(Row {
        id: words[JOB_NUMBER],
        submitted: known(SUBMIT_TIME),
        started: known(SUBMIT_TIME)
            .zip(known(WAIT_TIME))
            .map(|(submitted, wait)| submitted + wait),
        runs: numbers[RUN_TIME],
        cpus: if numbers[ALLOCATED_CPUS] > 0.0 {
            numbers[ALLOCATED_CPUS]
        } else {
            numbers[REQUESTED_CPUS]
        },
        time_asked: known(REQUESTED_TIME),
        user: name(USER),
        group: name(GROUP),
        ..Row::default()
    })
}

/// Reads a number. Nearly all are whole, and those parse faster.
fn number(word: &str) -> Option<f64> {
    let whole = word.parse::<i64>().map(|whole| whole as f64);
    whole
        .or_else(|_| word.parse())
        .ok()
        .filter(|number| number.is_finite())
}

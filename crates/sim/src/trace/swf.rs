//! The Standard Workload Format of the Parallel Workloads Archive.

use weir_protocol::Error;

use super::bad_value;
use super::jobs::{Jobs, Row};

const FIELDS: usize = 18;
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
        *stated = (size > 0).then_some(size as f64).or(*stated);
    }
    Ok(())
}

fn row(line: &str) -> Result<Row<'_>, Error> {
    // From 1, as the format counts them. Any further fields are some log's own.
    let (mut words, mut numbers, mut count) = ([""; FIELDS + 1], [0.0; FIELDS + 1], 0);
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
        id: words[1],
        submitted: known(2),
        started: known(2)
            .zip(known(3))
            .map(|(submitted, wait)| submitted + wait),
        runs: numbers[4],
        cpus: if numbers[5] > 0.0 {
            numbers[5]
        } else {
            numbers[8]
        },
        time_asked: known(9),
        user: name(12),
        group: name(13),
        ..Row::default()
    })
}

/// Nearly all are whole, and those parse faster.
fn number(word: &str) -> Option<f64> {
    let whole = word.parse::<i64>().map(|whole| whole as f64);
    whole
        .or_else(|_| word.parse())
        .ok()
        .filter(|number| number.is_finite())
}

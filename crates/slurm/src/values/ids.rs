//! Job ids: `41`, `41_5`, `41_[7-8]` and `41.0`.

use weir_protocol::{Array, JobId};

use super::split_optional;

/// Far above any real id, and low enough that adding to an id cannot overflow.
const ID_LIMIT: JobId = 1 << 48;

#[derive(Clone, Debug, PartialEq)]
pub struct JobStepId {
    pub job: JobId,
    /// The indices of an array's tasks, unless all are meant.
    pub tasks: Option<Array>,
    /// A step's number, `batch` or `extern`.
    pub step: Option<String>,
}

pub fn parse(text: &str) -> Option<JobStepId> {
    let (text, step) = split_optional(text, '.');
    let is_step = |step: &str| step.parse::<u32>().is_ok() || step == "batch" || step == "extern";
    if !step.is_none_or(is_step) {
        return None;
    }
    let (job, tasks) = split_optional(text, '_');
    let tasks = match tasks {
        None | Some("*") => None,
        Some(tasks) => {
            let indices = tasks.trim_start_matches('[').trim_end_matches(']');
            Some(indices.parse().ok()?)
        }
    };
    Some(JobStepId {
        job: job.parse().ok().filter(|job| (1..ID_LIMIT).contains(job))?,
        tasks,
        step: step.map(String::from),
    })
}

/// Slurm's `JobIDRaw`: the id that a task of an array has to itself. As in Slurm, the last task
/// keeps the array's id.
pub fn raw(job: JobId, array: &Array, index: u32) -> JobId {
    job + array
        .position_of(index)
        .map_or(0, |position| u64::from((position + 1) % array.count()))
}

/// The inverse of [`raw`], for the ids after the array's own.
pub fn index_with(raw: JobId, job: JobId, array: &Array) -> Option<u32> {
    let position = raw
        .checked_sub(job + 1)
        .filter(|&position| position + 1 < array.count().into())?;
    Some(array.index_at(position as u32))
}

/// Splits a list at commas and spaces, except at those inside brackets.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_between = move |c: char| {
        is_inside = c == '[' || (is_inside && c != ']');
        !is_inside && (c == ',' || c.is_whitespace())
    };
    list.split(is_between).filter(|word| !word.is_empty())
}

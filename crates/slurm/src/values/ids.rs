//! Job ids: `41`, `41_5`, `41_[7-8]` and `41.0`.

use weir_protocol::{Array, JobId};

#[derive(Clone, Debug, PartialEq)]
pub struct Id {
    pub job: JobId,
    pub tasks: Option<Array>,
    pub step: Option<String>,
}

pub fn parse(text: &str) -> Option<Id> {
    let (text, step) = text
        .split_once('.')
        .map_or((text, None), |(text, step)| (text, Some(step.to_owned())));
    step.as_ref()
        .is_none_or(|step| {
            step.parse::<u32>().is_ok() || ["batch", "extern"].contains(&step.as_str())
        })
        .then_some(())?;
    let (job, tasks) = text
        .split_once('_')
        .map_or((text, None), |(job, tasks)| (job, Some(tasks)));
    let tasks = tasks
        .filter(|&tasks| tasks != "*")
        .map(|tasks| tasks.trim_start_matches('[').trim_end_matches(']').parse());
    Some(Id {
        job: job.parse().ok().filter(|job| (1..1 << 48).contains(job))?,
        tasks: tasks.transpose().ok()?,
        step,
    })
}

/// The id that a task of an array has to itself. As in Slurm, the last keeps the array's.
pub fn raw(job: JobId, array: &Array, index: u32) -> JobId {
    job + array
        .position_of(index)
        .map_or(0, |position| u64::from((position + 1) % array.count()))
}

/// The index of the task that has an id after the array's own.
pub fn index_with(raw: JobId, job: JobId, array: &Array) -> Option<u32> {
    let position = raw
        .checked_sub(job + 1)
        .filter(|&position| position + 1 < array.count().into())?;
    Some(array.index_at(position as u32))
}

/// The words of a list, which may have commas inside brackets.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_between = move |c: char| {
        is_inside = c == '[' || (is_inside && c != ']');
        !is_inside && (c == ',' || c.is_whitespace())
    };
    list.split(is_between).filter(|word| !word.is_empty())
}

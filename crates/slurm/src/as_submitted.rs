//! A Slurm job as Weir's own commands show it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use weir_client::Client;
use weir_protocol::output::Kind;
use weir_protocol::text::OsText;
use weir_protocol::{Error, Job, Output};

use crate::job::details::JobDetails;
use crate::node::PROGRAM;
use crate::report::job_fields;
use crate::report::records::{self, ArrayPart, JobRecord};
use crate::values::patterns::{self, Placeholders};

/// A file that a batch script writes to.
pub struct LogFile {
    pub path: PathBuf,
    pub node: String,
    /// Why the script could not start, if that is how its last attempt ended.
    pub start_failure: Option<String>,
}

/// Replaces the wrapper's command, folder and output with those of the batch script. Returns false,
/// and changes nothing, for a job that did not come from sbatch.
pub fn show_as_submitted(job: &mut Job) -> bool {
    let Some(details) = JobDetails::stored_in(job).filter(|details| details.is_batch) else {
        return false;
    };
    // An older sbatch did not say what its wrapper runs, and an older manager does not keep that.
    if job
        .command
        .first()
        .is_some_and(|program| program.lossy() == PROGRAM)
    {
        let script = details.script.as_deref().unwrap_or("sbatch");
        let wrapper_words = job.command.len().min(2);
        job.command.splice(..wrapper_words, [script.into()]);
        job.folder = details.folder.clone();
    }
    let pattern = details.output_pattern(job.array.is_some());
    // Each task of an array has a file of its own, and a job does not say which node it is on.
    let varying = if job.array.is_some() { "NajJ" } else { "N" };
    let names_one_file = !patterns::has_any(&pattern, varying);
    let path = if names_one_file {
        let values = Placeholders {
            job: job.id,
            array_job: job.id,
            user: &job.user,
            name: &job.name,
            ..Placeholders::default()
        };
        details.path_of(&pattern, values)
    } else {
        PathBuf::from(details.folder.as_os_str()).join(pattern.as_os_str())
    };
    job.output = Output::File(OsText::from(path.into_os_string()));
    true
}

/// Lists the log files of the tasks that have started, or of one task, each file once. Returns
/// `None` for a job whose output Weir keeps.
pub async fn log_files(
    client: &mut Client,
    job: &Job,
    task: Option<u32>,
    only: Option<Kind>,
) -> Result<Option<Vec<LogFile>>, Error> {
    let Some(details) = JobDetails::stored_in(job).filter(|details| details.is_batch) else {
        return Ok(None);
    };
    if details
        .files
        .output
        .as_ref()
        .is_some_and(|output| output.0.starts_with(b"/dev/std"))
    {
        // The script writes to its wrapper's streams, which Weir keeps as it does any job's.
        return Ok(None);
    }
    let streams = [
        (Kind::Stdout, None),
        (Kind::Stderr, details.files.error.as_ref()),
    ];
    let wanted = streams
        .into_iter()
        .filter(|&(kind, _)| only.is_none_or(|only| only == kind));

    let located = records::find(client, job.id, true)
        .await?
        .map_or_else(|| job.clone(), |(job, _)| job);
    let mut attempts = records::attempts(client, job.id).await?;
    // Of a job's nodes, only the first runs the script.
    attempts.retain(|attempt| job.gang.is_none() || attempt.task == 0);
    let mut rows = Vec::new();
    records::rows(JobRecord::from(located), &attempts, true, &mut rows);
    rows.retain(|row| match row.part {
        ArrayPart::Task(index) => task.is_none_or(|task| task == index),
        _ => !row.nodes.is_empty(),
    });
    // An attempt that could not start on its node has no file, which matters only if no other
    // followed.
    let failed_starts: HashMap<_, _> = attempts
        .iter()
        .filter_map(|attempt| {
            Some((
                (attempt.task, attempt.attempt),
                records::start_failure(attempt)?,
            ))
        })
        .collect();

    let mut files = Vec::new();
    let mut seen = HashSet::new();
    for (at, row) in rows.iter().enumerate() {
        let index = row.part.index().unwrap_or(0);
        let start_failure = failed_starts
            .get(&(index, row.attempt))
            .map(|&cause| cause.to_owned());
        let was_retried = || rows.get(at + 1).is_some_and(|next| next.id(0) == row.id(0));
        if start_failure.is_some() && was_retried() {
            continue;
        }
        for (_, pattern) in wanted.clone() {
            let path = job_fields::file(row, pattern);
            if path.as_os_str() == "/dev/null" || seen.contains(&path) {
                continue;
            }
            seen.insert(path.clone());
            files.push(LogFile {
                path,
                node: row.nodes.first().cloned().unwrap_or_default(),
                start_failure: start_failure.clone(),
            });
        }
    }
    Ok(Some(files))
}

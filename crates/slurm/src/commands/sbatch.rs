use std::ffi::OsString;
use std::io::{self, Read};
use std::path::Path;

use weir_api::{Client, JobId, Selection, WaitFor};
use weir_console::patiently;

use crate::fault::Fault;
use crate::getopt::Given;
use crate::job::directives;
use crate::job::options::{SBATCH, SIZE_VARIABLES, VARIABLES, one_memory};
use crate::job::request::Request;
use crate::report::records::{self, Entry};
use crate::report::say;

/// It travels in the job's environment.
const MAX_SCRIPT_BYTES: u64 = 768 << 10;

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let line = one_memory(SBATCH.parse(arguments)?)?;
    let outside =
        one_memory(SBATCH.environment("SBATCH_", &[VARIABLES, SIZE_VARIABLES].join(" "))?)?.then(line);
    let (script, name) = script(&outside)?;
    let given = match outside.has("wrap") {
        true => outside,
        false => one_memory(directives::read(&script, outside.has("ignore-pbs"))?)?.then(outside),
    };

    let mut request = Request::new(&mut client, &given, &name, true).await?;
    request.plan.script = given
        .operands
        .first()
        .and_then(|path| Some(std::path::absolute(path).ok()?.to_string_lossy().into()));
    request.job.command.extend(given.operands.iter().skip(1).cloned().map(Into::into));
    let id = request.submit(&mut client, Some(&script)).await?;
    let cluster = given.last_of(&["clusters", "cluster"]).map(|_| crate::CLUSTER);
    match given.has("parsable") {
        true => say(&format!("{id}{}", cluster.map_or(String::new(), |name| format!(";{name}"))))?,
        false if given.has("quiet") => {}
        false => say(&format!(
            "Submitted batch job {id}{}",
            cluster.map_or(String::new(), |name| format!(" on cluster {name}"))
        ))?,
    }
    if given.has("wait") { wait(&mut client, id).await } else { Ok(0) }
}

/// With the name that the job has by default.
fn script(given: &Given) -> Result<(Vec<u8>, String), Fault> {
    let read = |source: &mut dyn Read, name: &str| {
        let mut script = Vec::new();
        match source.take(MAX_SCRIPT_BYTES + 1).read_to_end(&mut script) {
            Ok(length) if length as u64 > MAX_SCRIPT_BYTES => Err(Fault::error(format!(
                "The script is larger than {} KiB; move its data to a file",
                MAX_SCRIPT_BYTES >> 10
            ))),
            Ok(_) => Ok((script, name.to_owned())),
            Err(cause) => Err(Fault::error(format!("Unable to read {name}: {cause}"))),
        }
    };
    match (given.get("wrap"), given.operands.first().map(Path::new)) {
        (Some(_), Some(_)) => Err(Fault::error("Script arguments not permitted with --wrap option")),
        (Some(command), None) => Ok((format!("#!/bin/sh\n{command}\n").into(), "wrap".into())),
        (None, None) => read(&mut io::stdin(), "sbatch"),
        (None, Some(path)) => {
            let mut file = std::fs::File::open(path)
                .map_err(|_| Fault::error(format!("Unable to open file {}", path.display())))?;
            read(&mut file, &path.file_name().unwrap_or_default().to_string_lossy())
        }
    }
}

/// The highest code of its tasks, where any other failure counts as 1.
async fn wait(client: &mut Client, id: JobId) -> Result<u8, Fault> {
    let wanted = WaitFor { jobs: Selection::of(vec![id]), timeout: None, show: false };
    let Some(job) = patiently(async || client.wait(&wanted).await).await?.examples.pop() else {
        return Ok(0);
    };
    let mut rows = Vec::new();
    records::rows(Entry::from(job), &records::attempts(client, id).await?, false, &mut rows);
    Ok(rows.iter().map(|row| row.ending.0 as u8).fold(1, u8::max))
}

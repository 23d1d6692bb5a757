use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use weir_client::Client;
use weir_console::patiently;
use weir_protocol::text::{OsText, shorten};
use weir_protocol::{JobId, Selection, WaitFor};

use crate::fault::Fault;
use crate::getopt::Given;
use crate::job::options::{SBATCH, one_memory, with_tasks_for_sockets};
use crate::job::request::Request;
use crate::job::{directives, variables};
use crate::report::records::{self, Entry};
use crate::report::say;

/// It travels in the job's environment.
const MAX_SCRIPT_BYTES: u64 = 768 << 10;
/// How many characters of `--wrap` are stored again for `weir job` to show.
const LONGEST_SHOWN_COMMAND: usize = 1000;

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let line = one_memory(SBATCH.parse(arguments)?)?;
    let outside = variables::options_of_a_job(&SBATCH, "SBATCH_")?.then(line);
    let (script, name) = script(&outside)?;
    let given = match outside.has("wrap") {
        true => outside,
        false => one_memory(directives::read(&script, outside.has("ignore-pbs"))?)?.then(outside),
    };
    let given = with_tasks_for_sockets(given, false)?;

    let path = given
        .operands
        .first()
        .and_then(|path| std::path::absolute(path).ok());
    let shown = shown_command(&given, path.as_deref());
    let mut request = Request::new(&mut client, &given, &name, shown, true).await?;
    request.plan.script = path.map(|path| path.to_string_lossy().into());
    request
        .job
        .run
        .command
        .extend(given.operands.iter().skip(1).cloned().map(Into::into));
    let id = request.submit(&mut client, Some(&script)).await?;
    let cluster = given
        .last_of(&["clusters", "cluster"])
        .map(|_| crate::CLUSTER);
    match given.has("parsable") {
        true => say(&format!(
            "{id}{}",
            cluster.map_or(String::new(), |name| format!(";{name}"))
        ))?,
        false if given.has("quiet") => {}
        false => say(&format!(
            "Submitted batch job {id}{}",
            cluster.map_or(String::new(), |name| format!(" on cluster {name}"))
        ))?,
    }
    if given.has("wait") {
        wait(&mut client, id).await
    } else {
        Ok(0)
    }
}

/// What `weir job` shows as the command.
fn shown_command(given: &Given, script: Option<&Path>) -> Vec<OsText> {
    match (given.get("wrap"), script) {
        (Some(line), _) => {
            vec![
                "sh".into(),
                "-c".into(),
                shorten(line, LONGEST_SHOWN_COMMAND).as_ref().into(),
            ]
        }
        (None, Some(script)) => {
            let arguments = given.operands.iter().skip(1).cloned();
            [script.as_os_str().to_owned()]
                .into_iter()
                .chain(arguments)
                .map(Into::into)
                .collect()
        }
        // The script came on standard input.
        (None, None) => vec!["sbatch".into()],
    }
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
    match (given.bytes("wrap"), given.operands.first().map(Path::new)) {
        (Some(_), Some(_)) => Err(Fault::error(
            "Script arguments not permitted with --wrap option",
        )),
        (Some(command), None) => Ok((
            [b"#!/bin/sh\n", command.as_bytes(), b"\n"].concat(),
            "wrap".into(),
        )),
        (None, None) => read(&mut io::stdin(), "sbatch"),
        (None, Some(path)) => {
            let mut file = std::fs::File::open(path)
                .map_err(|_| Fault::error(format!("Unable to open file {}", path.display())))?;
            read(
                &mut file,
                &path.file_name().unwrap_or_default().to_string_lossy(),
            )
        }
    }
}

/// The highest code of its tasks, where any other failure counts as 1.
async fn wait(client: &mut Client, id: JobId) -> Result<u8, Fault> {
    let wanted = WaitFor {
        jobs: Selection::of(vec![id]),
        timeout: None,
        show: false,
    };
    let Some(job) = patiently(async || client.wait(&wanted).await)
        .await?
        .examples
        .pop()
    else {
        return Ok(0);
    };
    let mut rows = Vec::new();
    records::rows(
        Entry::from(job),
        &records::attempts(client, id).await?,
        false,
        &mut rows,
    );
    Ok(rows.iter().map(|row| row.ending.0 as u8).fold(1, u8::max))
}

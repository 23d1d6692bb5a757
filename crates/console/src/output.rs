//! Copies a job's output to our own.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use weir_client::Client;
use weir_protocol::output::{Kind, frames};
use weir_protocol::{Cursor, JobId, OutputQuery};

use crate::failure::Failure;
use crate::{patiently, terminal};

#[derive(Clone, Copy)]
pub enum Destination {
    /// Each of the task's streams goes to our stream of the same name.
    Own,
    /// Both go to standard output, with the tasks' headings if that is a terminal.
    Stdout { only: Option<Kind> },
}

/// Whether standard output and standard error are one file, as after `2>&1` or on a terminal.
pub fn streams_are_one() -> bool {
    let identity = |stream: std::os::fd::BorrowedFd| {
        nix::sys::stat::fstat(stream)
            .map(|stat| (stat.st_dev, stat.st_ino))
            .ok()
    };
    identity(io::stdout().as_fd()).is_some_and(|out| Some(out) == identity(io::stderr().as_fd()))
}

/// Each page is fetched while the one before is being written.
pub async fn copy_output(
    client: &mut Client,
    id: JobId,
    wanted: &OutputQuery,
    to: Destination,
) -> Result<(), Failure> {
    let mut fetch = async |cursor: Option<Cursor>| {
        let Some(cursor) = cursor else {
            return Ok::<_, Failure>(None);
        };
        let mut request = async || client.output(id, wanted, cursor).await;
        let page = if wanted.follow {
            patiently(request).await?
        } else {
            request().await?
        };
        Ok(Some(page))
    };
    let mut next = fetch(Some(Cursor::default())).await?;
    while let Some(page) = next {
        let written = async {
            if !page.frames.is_empty() {
                // The write has a thread of its own, so that a full pipe does not keep Ctrl-C from
                // being heard.
                tokio::task::spawn_blocking(move || write(&page.frames, to))
                    .await
                    .map_err(io::Error::from)??;
            }
            Ok(())
        };
        (next, ()) = tokio::try_join!(fetch(page.next), written)?;
    }
    Ok(())
}

fn write(page: &[u8], to: Destination) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    let headings = io::stdout().is_terminal();
    for (kind, bytes) in frames(page) {
        match (to, kind) {
            // A task with a terminal has only one stream, so these are Weir's own words.
            (Destination::Own, Kind::Stderr) if terminal::line_end() != "\n" => {
                let text = String::from_utf8_lossy(bytes).replace('\n', terminal::line_end());
                out.write_all(text.as_bytes())?;
            }
            (Destination::Own, Kind::Stderr) => {
                out.flush()?;
                io::stderr().write_all(bytes)?;
            }
            (Destination::Stdout { .. }, Kind::Heading) if headings => {
                writeln!(out, "==> {} <==", String::from_utf8_lossy(bytes))?;
            }
            (_, Kind::Heading) => {}
            (Destination::Stdout { only: Some(only) }, _) if only != kind => {}
            _ => out.write_all(bytes)?,
        }
    }
    out.flush()
}

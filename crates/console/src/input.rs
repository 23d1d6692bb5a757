//! Passes our standard input, and our terminal's size, to attached jobs.

use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsFd;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use weir_client::Client;
use weir_protocol::limits::MAX_INPUT_CHUNK_BYTES;
use weir_protocol::{InputQuery, JobId};

use crate::{note, patiently, terminal};

const UNHEARD_AFTER: Duration = Duration::from_secs(5);

/// Each job gets all of it. A terminal is for the first.
pub async fn forward_input(
    mut client: Client,
    mut jobs: Vec<JobId>,
    no_input: bool,
    has_terminal: bool,
) {
    // Until the task runs, Ctrl-C must still cancel the job.
    if has_terminal
        && patiently(async || {
            client
                .input(jobs[0], &InputQuery::default(), Bytes::new())
                .await
        })
        .await
        .is_ok()
    {
        terminal::make_raw();
        tokio::task::spawn_local(forward_size(client.clone(), jobs[0]));
    }
    let mut offset = 0;
    while !jobs.is_empty() {
        let read = if no_input {
            Ok(Bytes::new())
        } else {
            tokio::task::spawn_blocking(read_input).await
        };
        let bytes = read.unwrap_or_default();
        let place = InputQuery {
            offset,
            end: bytes.is_empty(),
        };
        offset += bytes.len() as u64;
        for id in std::mem::take(&mut jobs) {
            // An error means that the task has ended, or the cluster has gone, and the caller hears of both.
            let mut sent = pin!(patiently(async || client
                .input(id, &place, bytes.clone())
                .await));
            let sent = match tokio::time::timeout(UNHEARD_AFTER, &mut sent).await {
                Ok(sent) => sent,
                // With its node away, no key would get the user out.
                Err(_) if has_terminal => {
                    note("the task is not taking input; until it does, Ctrl-C twice kills the job");
                    terminal::restore();
                    sent.await.inspect(|()| terminal::make_raw())
                }
                Err(_) => sent.await,
            };
            jobs.extend((sent.is_ok() && !place.end).then_some(id));
        }
    }
    terminal::restore();
}

async fn forward_size(mut client: Client, id: JobId) {
    let Ok(mut changes) = unix::signal(SignalKind::window_change()) else {
        return;
    };
    loop {
        // The next change may get through.
        let _ = client.resize(id, terminal::size()).await;
        changes.recv().await;
    }
}

/// Empty at the end of the input.
fn read_input() -> Bytes {
    // In the background, reading a terminal then fails instead of stopping us, until we are in front again.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let mut buffer = vec![0; MAX_INPUT_CHUNK_BYTES];
    loop {
        match io::stdin().read(&mut buffer) {
            Ok(length) => return Bytes::from(buffer).slice(..length),
            Err(cause)
                if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                let _ = poll(
                    &mut [PollFd::new(io::stdin().as_fd(), PollFlags::POLLIN)],
                    PollTimeout::NONE,
                );
            }
            Err(_) if io::stdin().is_terminal() => std::thread::sleep(Duration::from_millis(200)),
            Err(cause) => {
                note(&format!(
                    "the job's input ends here, as it cannot be read: {cause}"
                ));
                return Bytes::new();
            }
        }
    }
}

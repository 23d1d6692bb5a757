//! Stops the node's tasks when its machine shuts down.
//!
//! Tasks outlive the agent's unit, so systemd would otherwise signal them last of all, when the
//! network and its file systems have gone and no checkpoint can be saved.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::SinkExt;
use futures_util::future::join_all;
use nix::sys::signal::Signal;
use weir_protocol::agent::{Order, encode};

use crate::folder::Folder;
use crate::journal::Replay;
use crate::link::Command;
use crate::slot::{Slot, SlotId};
use crate::systemd;

/// Time for a task to save a checkpoint, within the 90 s that systemd gives a unit to stop.
const GRACE: Duration = Duration::from_secs(60);
/// The grace period and time for the kill that ends it, still within those 90 s.
const LONGEST_WAIT: Duration = Duration::from_secs(70);
/// The journal is read this often, so that a task which ends quickly does not delay the shutdown.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Does nothing unless the machine is going down. The agent of this folder must have ceased to run.
pub async fn stop_tasks_at_shutdown(folder: &Path) -> io::Result<()> {
    if !systemd::is_shutting_down() {
        return Ok(());
    }
    tracing::info!("the machine is shutting down, so its tasks are stopped");
    let folder = Folder::open(folder)?;
    let stops = folder
        .slots()?
        .into_iter()
        .map(|slot| stop_task(&folder, slot));
    join_all(stops).await.into_iter().collect()
}

async fn stop_task(folder: &Folder, slot: SlotId) -> io::Result<()> {
    let journal = File::options().write(true).open(folder.journal(slot))?;
    let mut length_before = None;
    let stop = async {
        let Some(mut connection) = Slot::dial(folder, slot).await? else {
            return Ok(());
        };
        if !Slot::greeting(&mut connection).await {
            return Ok(());
        }
        length_before = Some(journal.metadata()?.len());
        let grace = Some(GRACE.as_micros() as u64);
        let order = Command::Order(Order::Stop {
            signal: Signal::SIGTERM as i32,
            grace,
            only: None,
        });
        connection.send(Bytes::from(encode(&[order]))).await?;
        while Replay::read(&folder.journal(slot))?
            .is_some_and(|replay| replay.state.running.is_some())
        {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        io::Result::Ok(())
    };
    let stopped = tokio::time::timeout(LONGEST_WAIT, stop)
        .await
        .unwrap_or_else(|late| Err(late.into()));
    // How the task took the signal says nothing about its work. With no exit in the journal, it is
    // reported as lost with its node, and runs again if it has retries.
    if let Some(length) = length_before {
        journal.set_len(length)?;
    }
    stopped
}

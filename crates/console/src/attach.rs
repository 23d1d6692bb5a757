//! Follows an attached job. Until the job starts, that takes only one connection, as a user may
//! queue thousands of jobs.

use tokio::sync::watch;
use weir_client::Client;
use weir_protocol::{Error, Job, JobId, State};

use crate::patiently;

/// Tells whatever carries a job's output and input when to begin.
#[derive(Clone, Default)]
pub struct Start(watch::Sender<Option<bool>>);

impl Start {
    /// Returns once the job has started or ended. Gives false if the job was cancelled first, and
    /// so has no output.
    pub async fn reached(&self) -> bool {
        let mut state = self.0.subscribe();
        state
            .wait_for(Option::is_some)
            .await
            .is_ok_and(|has_started| *has_started == Some(true))
    }
}

/// Keeps the job alive, and returns it when it has ended.
pub async fn attach(client: &mut Client, id: JobId, start: &Start) -> Result<Job, Error> {
    let on_start = || {
        start.0.send_replace(Some(true));
    };
    let job = patiently(async || client.attach_from_start(id, on_start).await).await?;
    let never_started = job.state == State::Cancelled && job.started_at.is_none();
    start.0.send_replace(Some(!never_started));
    Ok(job)
}

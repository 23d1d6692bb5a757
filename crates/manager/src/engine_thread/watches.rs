//! Wakes the requests that wait for news of a job.

use rustc_hash::FxHashMap;
use tokio::sync::watch;
use weir_protocol::JobId;

/// Wakes at every change to its job, and says whether the job has ended. It is closed if the engine
/// goes back to what is on disk.
pub type JobWatch = watch::Receiver<bool>;

#[derive(Default)]
pub struct Watches(FxHashMap<JobId, watch::Sender<bool>>);

impl Watches {
    pub fn subscribe(&mut self, id: JobId) -> JobWatch {
        self.0.entry(id).or_default().subscribe()
    }

    pub fn notify(&mut self, id: JobId, has_ended: bool) {
        let Some(watch) = self.0.get(&id) else { return };
        let has_watchers = watch.send(has_ended).is_ok();
        if has_ended || !has_watchers {
            self.0.remove(&id);
        }
    }
}

//! What only the engine knows about a job, for the requests that report on it.

use tokio::sync::watch;
use weir_api::{JobId, Reason};

use super::{Batch, part};
use crate::broker::Broker;
use crate::live::{Live, Outline};
use crate::outcome;
use crate::store::{Part, TaskId};

impl Batch {
    pub fn watch(&mut self, id: JobId) -> Option<watch::Receiver<bool>> {
        self.jobs.contains_key(&id).then(|| self.watches.subscribe(id))
    }

    pub fn live(&mut self, id: JobId, first: u32, last: u32, broker: &Broker) -> Option<Live> {
        let changes = self.watch(id)?;
        let job = &self.jobs[&id];
        let attempt = job.progress.round.earlier_attempts + 1;
        let fresh = Some(TaskId { position: job.progress.next.max(first), attempt })
            .filter(|task| task.position < job.total);
        // A gang starts over as a whole, so a task of it that has ended may yet run again.
        let rerun = TaskId { position: first, attempt: attempt + 1 };
        let rerun = (job.is_gang && (job.preemptible || job.retries > 0)).then_some(rerun);
        // One that has just ended may yet be queued again.
        let unlaunched =
            job.progress.again.iter().copied().chain(fresh).chain(rerun).chain(broker.unheard_tasks(id));
        Some(Live::new(job.grants.iter().copied(), unlaunched, first..=last, changes, broker))
    }

    /// Why the job's waiting tasks wait, if it has any (R7).
    pub fn why(&self, id: JobId, broker: &mut Broker) -> Option<Reason> {
        let job = self.jobs.get(&id).filter(|job| job.unlaunched() > 0)?;
        Some(match job.after.as_slice() {
            _ if job.progress.held => outcome::held(id),
            [earlier] => Reason::new("dependency", format!("it runs after job {earlier}")),
            [earlier, more @ ..] => {
                Reason::new("dependency", format!("it runs after job {earlier} and {} more", more.len()))
            }
            [] if job.wants() == 0 => {
                Reason::new("at_once", format!("only {} of its tasks may run at once", job.at_once))
            }
            [] => broker.why(part(id)),
        })
    }

    /// Its request, if the job waits for the scheduler and not for something of its own.
    pub fn waiting_request(&self, id: JobId) -> Option<Part> {
        self.jobs.get(&id).filter(|job| job.wanted > 0).map(|_| part(id))
    }

    pub fn ids(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    pub fn outline(&self, id: JobId) -> Option<Outline<'_>> {
        self.jobs.get(&id).map(|job| Outline {
            user: &job.user,
            unfinished_tasks: job.unfinished().into(),
            running_tasks: job.grants.len() as u64,
            is_active: job.attached || !job.grants.is_empty(),
        })
    }
}

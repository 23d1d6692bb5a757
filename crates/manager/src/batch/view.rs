//! What only the engine knows about a job, for the requests that report on it.

use rangemap::RangeSet;
use tokio::sync::watch;
use weir_protocol::{JobId, Placed, Reason, ReasonCode, Whereabouts};

use super::{Batch, Job, part};
use crate::broker::Broker;
use crate::live::{Live, Outline};
use crate::outcome;
use crate::store::{Part, Progress, TaskId};

impl Batch {
    pub fn watch(&mut self, id: JobId) -> Option<watch::Receiver<bool>> {
        self.jobs
            .contains_key(&id)
            .then(|| self.watches.subscribe(id))
    }

    pub fn live(&mut self, id: JobId, first: u32, last: u32, broker: &Broker) -> Option<Live> {
        let changes = self.watch(id)?;
        let job = &self.jobs[&id];
        let attempt = job.progress.round.earlier_attempts + 1;
        let fresh = Some(TaskId {
            position: job.progress.next.max(first),
            attempt,
        })
        .filter(|task| task.position < job.total);
        // A gang starts over as a whole, so a task of it that has ended may yet run again.
        let rerun = TaskId {
            position: first,
            attempt: attempt + 1,
        };
        let rerun = (job.is_gang && (job.runs_again_freely || job.retries > 0)).then_some(rerun);
        // One that has just ended may yet be queued again.
        let unlaunched = job
            .progress
            .again
            .iter()
            .copied()
            .chain(fresh)
            .chain(rerun)
            .chain(broker.unheard_tasks(id));
        Some(Live::new(
            job.grants.iter().copied(),
            unlaunched,
            first..=last,
            changes,
            broker,
        ))
    }

    /// Why the job's waiting tasks wait, if it has any (R7).
    pub fn why(&self, id: JobId, broker: &mut Broker) -> Option<Reason> {
        let job = self.jobs.get(&id).filter(|job| job.unlaunched() > 0)?;
        Some(match job.after.as_slice() {
            _ if job.progress.held => outcome::held(id, &job.progress),
            [earlier] => Reason::new(
                ReasonCode::Dependency,
                format!("it runs after job {earlier}"),
            ),
            [earlier, more @ ..] => Reason::new(
                ReasonCode::Dependency,
                format!("it runs after job {earlier} and {} more", more.len()),
            ),
            [] if let Some(step) = &job.step => super::steps::why(step),
            [] if let Some(gate) = job.gate.as_ref().filter(|_| job.ready() == 0) => gate.why(),
            [] if let Some(limit) = job.storage_limit => outcome::at_storage_limit(limit),
            [] if let Some(reason) = super::avoidance::why(job, broker) => reason,
            [] if job.wants() == 0 => Reason::new(
                ReasonCode::AtOnce,
                format!("only {} of its tasks may run at once", job.at_once),
            ),
            [] => broker.why(part(id)),
        })
    }

    /// Nothing is said of a lone task that waits.
    pub fn whereabouts(&self, id: JobId, broker: &Broker) -> Option<Whereabouts> {
        let job = self
            .jobs
            .get(&id)
            .filter(|job| !job.grants.is_empty() || (job.array.is_some() && !job.is_gang))?;
        let (progress, rows) = (
            &job.progress,
            job.grants.iter().map(|&grant| &broker.grant(grant).row),
        );
        let ahead = rows
            .clone()
            .flat_map(|row| row.tasks.iter().skip(1).map(|&(_, task)| task));
        let single = progress
            .again
            .iter()
            .copied()
            .chain(ahead)
            .chain(broker.unheard_tasks(id))
            .map(|task| task.position..task.position + 1);
        let waiting: RangeSet<_> = progress
            .skipped
            .gaps(&(progress.next..job.total))
            .chain(single)
            .collect();
        let running = rows.filter_map(|row| {
            let &(_, task) = row.tasks.front()?;
            let is_told_to_stop =
                progress.stop.is_some() || progress.stopping.contains_key(&task.position);
            Some(Placed {
                task: job.index_at(task.position),
                attempt: task.attempt,
                node: broker.node(row.node).name.clone(),
                started_at: crate::clock::seconds(row.since),
                stopping: row.evicted || is_told_to_stop,
                evicted: row.evicted && !is_told_to_stop,
            })
        });
        Some(Whereabouts {
            waiting: job.array.as_ref().and_then(|array| array.at(waiting)),
            running: running.collect(),
        })
    }

    /// Its request, if the job waits for the scheduler and not for something of its own.
    pub fn waiting_request(&self, id: JobId) -> Option<Part> {
        self.jobs
            .get(&id)
            .filter(|job| job.wanted > 0 && job.step.is_none())
            .map(|_| part(id))
    }

    pub fn progress(&self, id: JobId) -> Option<&Progress> {
        self.jobs.get(&id).map(|job| &job.progress)
    }

    pub fn progress_mut(&mut self, id: JobId) -> Option<&mut Progress> {
        self.jobs.get_mut(&id).map(|job| &mut job.progress)
    }

    pub fn ids(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    pub fn outline(&self, id: JobId) -> Option<Outline<'_>> {
        self.jobs.get(&id).map(outline)
    }

    pub fn outlines(&self) -> impl Iterator<Item = Outline<'_>> {
        self.jobs.values().map(outline)
    }
}

fn outline(job: &Job) -> Outline<'_> {
    Outline {
        user: &job.user,
        unfinished_tasks: job.unfinished().into(),
        running_tasks: job.grants.len() as u64,
        is_active: job.attached || !job.grants.is_empty(),
    }
}

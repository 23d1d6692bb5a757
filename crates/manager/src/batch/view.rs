//! What only the engine knows about a job, for the requests that report on it.

use tokio::sync::watch;
use weir_api::agent::{GrantId, Launch};
use weir_api::units::Micros;
use weir_api::{JobId, Reason, Selection, Waited};
use weir_core::NodeId;

use super::Batch;
use crate::broker::Broker;
use crate::store::TaskId;

#[derive(Clone, Debug)]
pub struct Running {
    pub task: TaskId,
    pub node: NodeId,
    pub node_name: String,
    pub grant: GrantId,
    pub launch: Launch,
    pub since: Micros,
}

/// A job that has not ended, within a range of its tasks.
#[derive(Debug)]
pub struct Live {
    pub running: Vec<Running>,
    /// The first attempt that has not ended. All before it are in the store.
    pub frontier: Option<TaskId>,
    pub changes: watch::Receiver<bool>,
}

impl Batch {
    pub fn watch(&mut self, id: JobId) -> Option<watch::Receiver<bool>> {
        self.jobs.contains_key(&id).then(|| self.watches.entry(id).or_default().subscribe())
    }

    pub fn live(&mut self, id: JobId, first: u32, last: u32, broker: &Broker) -> Option<Live> {
        let changes = self.watch(id)?;
        let job = &self.jobs[&id];
        let in_range = |task: &TaskId| (first..=last).contains(&task.position);
        let rows = job.grants.iter().map(|&grant| (grant, &broker.grant(grant).row));
        let running = rows.clone().filter_map(|(grant, row)| {
            let &(launch, task) = row.tasks.front().filter(|(_, task)| in_range(task))?;
            Some(Running {
                task,
                node: row.node,
                node_name: broker.node_name(row.node).into(),
                grant,
                launch,
                since: row.since,
            })
        });
        let launched = rows.flat_map(|(_, row)| row.tasks.iter().map(|&(_, task)| task));
        let fresh = Some(TaskId {
            position: job.progress.next.max(first),
            attempt: job.progress.round.earlier_attempts + 1,
        })
        .filter(|t| t.position < job.total);
        // A gang starts over as a whole, so a task of it that has ended may yet run again.
        let rerun = TaskId { position: first, attempt: job.progress.round.earlier_attempts + 2 };
        let rerun = (job.is_gang && (job.preemptible || job.retries > 0)).then_some(rerun);
        let frontier = launched
            .chain(job.progress.again.iter().copied())
            .chain(fresh)
            .chain(rerun)
            .filter(in_range)
            .min();
        Some(Live { running: running.collect(), frontier, changes })
    }

    /// Why the job's waiting tasks wait, if it has any (R7).
    pub fn why(&self, id: JobId, broker: &mut Broker) -> Option<Reason> {
        let job = self.jobs.get(&id).filter(|job| job.unlaunched() > 0)?;
        Some(match job.after.as_slice() {
            _ if job.progress.held => Reason::new("held", format!("it is held until `weir release {id}`")),
            [earlier] => Reason::new("dependency", format!("it runs after job {earlier}")),
            [earlier, more @ ..] => {
                Reason::new("dependency", format!("it runs after job {earlier} and {} more", more.len()))
            }
            [] if job.wants() == 0 => {
                Reason::new("at_once", format!("only {} of its tasks may run at once", job.at_once))
            }
            [] => broker.why(id),
        })
    }

    /// Whether the job waits for the scheduler, and not for something of its own.
    pub fn wants_grants(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.wanted > 0)
    }

    /// The chosen jobs that have not ended, oldest first.
    pub fn unfinished(&self, jobs: &Selection, uid: u32) -> Vec<JobId> {
        let mut ids: Vec<_> = match jobs.all {
            true => self.jobs.iter().filter(|(_, job)| job.uid == uid).map(|(&id, _)| id).collect(),
            false => jobs.ids.iter().copied().filter(|id| self.jobs.contains_key(id)).collect(),
        };
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn work_left(&self, ids: &[JobId]) -> Waited {
        let jobs = ids.iter().map(|id| &self.jobs[id]);
        Waited {
            unfinished_jobs: ids.len() as u64,
            unfinished_tasks: jobs.clone().map(|job| u64::from(job.unfinished())).sum(),
            running_tasks: jobs.map(|job| job.grants.len() as u64).sum(),
            ..Waited::default()
        }
    }

    pub fn running_or_attached(&self) -> Vec<JobId> {
        self.jobs
            .iter()
            .filter(|(_, job)| job.attached || !job.grants.is_empty())
            .map(|(&id, _)| id)
            .collect()
    }

    pub fn queued(&self) -> u64 {
        self.jobs.len() as u64
    }
}

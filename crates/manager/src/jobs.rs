//! The jobs that have not ended, seen as one list whichever job manager has them.

use tokio::sync::watch;
use weir_protocol::{Action, JobId, Reason, Selection, Waited};

use crate::cluster::Cluster;
use crate::live::{Live, Outline};
use crate::store::Part;

impl Cluster {
    pub fn outline(&self, id: JobId) -> Option<Outline<'_>> {
        self.batch
            .outline(id)
            .or_else(|| self.outside.outline(id))
            .or_else(|| self.pods.as_ref()?.outline(id))
    }

    pub fn unfinished_ids(&self) -> impl Iterator<Item = JobId> {
        self.batch.ids().chain(self.other_ids())
    }

    /// Those that the built-in job manager does not have.
    pub fn other_ids(&self) -> impl Iterator<Item = JobId> {
        self.outside
            .ids()
            .chain(self.pods.iter().flat_map(|pods| pods.ids()))
    }

    /// The chosen jobs that have not ended, oldest first.
    pub fn unfinished(&self, jobs: &Selection, user: &str) -> Vec<JobId> {
        let mut ids: Vec<_> = match jobs.owner(user) {
            Some(owner) => self
                .unfinished_ids()
                .filter(|&id| self.outline(id).is_some_and(|job| job.user == owner))
                .collect(),
            None => jobs
                .ids
                .iter()
                .copied()
                .filter(|&id| self.outline(id).is_some())
                .collect(),
        };
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn work_left(&self, ids: &[JobId]) -> Waited {
        let mut left = Waited {
            unfinished_jobs: ids.len() as u64,
            ..Waited::default()
        };
        for job in ids.iter().filter_map(|&id| self.outline(id)) {
            left.unfinished_tasks += job.unfinished_tasks;
            left.running_tasks += job.running_tasks;
        }
        left
    }

    pub fn watch(&mut self, id: JobId) -> Option<watch::Receiver<bool>> {
        self.batch
            .watch(id)
            .or_else(|| self.outside.watch(id))
            .or_else(|| self.pods.as_mut()?.watch(id))
    }

    pub fn live(&mut self, id: JobId, first: u32, last: u32) -> Option<Live> {
        self.batch
            .live(id, first, last, &self.broker)
            .or_else(|| self.outside.live(id, first, last, &self.broker))
            .or_else(|| self.pods.as_mut()?.live(id, first, last, &self.broker))
    }

    pub fn why(&mut self, id: JobId) -> Option<Reason> {
        self.batch
            .why(id, &mut self.broker)
            .or_else(|| self.outside.why(id, &mut self.broker))
            .or_else(|| self.pods.as_ref()?.why(id, &mut self.broker))
    }

    pub fn waiting_request(&self, id: JobId) -> Option<Part> {
        self.batch
            .waiting_request(id)
            .or_else(|| self.outside.waiting_request(id))
            .or_else(|| self.pods.as_ref()?.waiting_request(id))
    }

    pub fn is_held_by_admin(&self, id: JobId) -> bool {
        self.batch
            .progress(id)
            .or_else(|| self.outside.progress(id))
            .is_some_and(|progress| progress.held_by_admin)
    }

    /// For a job that has been held in this turn, and so is about to be stored.
    pub fn mark_held_by_admin(&mut self, id: JobId) {
        if let Some(progress) = self
            .batch
            .progress_mut(id)
            .or_else(|| self.outside.progress_mut(id))
        {
            progress.held_by_admin = true;
        }
    }

    /// Does as a user asks. `cause` explains a stop.
    pub fn change(&mut self, id: JobId, action: Action, cause: &Reason) {
        if !self.batch.change(id, action, cause, &mut self.broker) {
            self.outside.change(id, action, cause, &mut self.broker);
        }
    }
}

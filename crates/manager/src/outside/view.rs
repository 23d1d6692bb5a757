//! What the engine can tell of a job that a job manager opened.

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use weir_protocol::agent::GrantId;
use weir_protocol::grants::{Grant, Holdings, TaskInGrant};
use weir_protocol::units::Micros;
use weir_protocol::{JobId, Reason, ReasonCode};

use super::Outside;
use super::grants::notes;
use super::requests::Request;
use crate::broker::Broker;
use crate::clock::seconds;
use crate::live::{Live, Outline};
use crate::outcome;
use crate::store::Progress;
use crate::store::{Part, TaskId};

/// For a request that waits for events.
pub struct EventLog {
    pub length: u64,
    pub lease: Micros,
    pub streams: Arc<Semaphore>,
    pub changes: watch::Receiver<bool>,
}

impl Outside {
    pub fn watch(&mut self, id: JobId) -> Option<watch::Receiver<bool>> {
        self.jobs
            .contains_key(&id)
            .then(|| self.watches.subscribe(id))
    }

    pub fn event_log(&mut self, id: JobId, now: Micros) -> Option<EventLog> {
        let changes = self.watch(id)?;
        let job = self.renew(id, now)?;
        Some(EventLog {
            length: job.progress.dialogue.events,
            lease: job.lease(),
            streams: job.streams.clone(),
            changes,
        })
    }

    pub fn live(&mut self, id: JobId, first: u32, last: u32, broker: &Broker) -> Option<Live> {
        let changes = self.watch(id)?;
        let job = &self.jobs[&id];
        let fresh = TaskId {
            position: job.progress.next.max(first),
            attempt: 1,
        };
        Some(Live::new(
            job.grants.iter().copied(),
            [fresh].into_iter(),
            first..=last,
            changes,
            broker,
        ))
    }

    pub(super) fn view_grant(&self, id: GrantId, broker: &Broker) -> Grant {
        let row = &broker.grant(id).row;
        let (request, notes) = (
            &self.jobs[&row.part.job].requests[&row.part.number].row,
            notes(row),
        );
        let task = |(_, task): &(_, TaskId)| TaskInGrant {
            task: task.position,
            name: notes.names.get(&task.position).cloned(),
            grant: id,
        };
        Grant {
            id,
            request: request.name.clone(),
            node: broker.node(row.node).name.clone(),
            resources: request.request.resources.clone(),
            ends_at: notes.ends_at.map(seconds),
            deadline: notes.recall_by.map(seconds),
            returned: notes.fate.is_some(),
            tasks: row.tasks.iter().map(task).collect(),
        }
    }

    pub fn holdings(&self, id: JobId, broker: &Broker) -> Option<Holdings> {
        let job = self.jobs.get(&id)?;
        Some(Holdings {
            requests: job.requests.values().map(Request::view).collect(),
            grants: job
                .grants
                .iter()
                .map(|&grant| self.view_grant(grant, broker))
                .collect(),
            cursor: job.progress.dialogue.events,
        })
    }

    pub fn waiting_request(&self, id: JobId) -> Option<Part> {
        let (&number, _) = self
            .jobs
            .get(&id)?
            .requests
            .iter()
            .find(|(_, request)| request.wanted > 0)?;
        Some(Part { job: id, number })
    }

    /// Why the job has fewer grants than it asks for, or none (R7).
    pub fn why(&self, id: JobId, broker: &mut Broker) -> Option<Reason> {
        let job = self
            .jobs
            .get(&id)
            .filter(|job| job.progress.dialogue.ending.is_none())?;
        match self.waiting_request(id) {
            _ if job.progress.held => Some(outcome::held(id, &job.progress)),
            _ if job.progress.dialogue.is_orphaned => Some(Reason::new(
                ReasonCode::NoRequest,
                "the task that managed it has ended",
            )),
            Some(part) => Some(broker.why(part)),
            None => job
                .grants
                .is_empty()
                .then(|| Reason::new(ReasonCode::NoRequest, "its job manager asks for nothing")),
        }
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
        self.jobs.get(&id).map(|job| Outline {
            user: &job.facts.user,
            unfinished_tasks: job.tasks.len() as u64,
            running_tasks: job.busy.len() as u64,
            is_active: true,
        })
    }
}

//! Jobs that live only as long as a `weir run` follows them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use weir_core::SECOND;
use weir_protocol::JobId;
use weir_protocol::units::Micros;

/// Time for a client whose connection broke to come back.
const TIME_TO_RETURN: Micros = 2 * SECOND;

pub struct Attachments {
    /// Time for a client to attach, after submitting or after a restart of the manager.
    pub lease: Micros,
    /// How many clients each job has, and when it is abandoned if that is none.
    jobs: FxHashMap<JobId, (u32, Micros)>,
    deadlines: BTreeSet<(Micros, JobId)>,
}

impl Attachments {
    pub fn new(lease: Micros) -> Self {
        Self {
            lease,
            jobs: FxHashMap::default(),
            deadlines: BTreeSet::new(),
        }
    }

    pub fn expect(&mut self, job: JobId, now: Micros) {
        self.set(job, 0, now + self.lease);
    }

    /// A client has come (1) or gone (-1).
    pub fn shift(&mut self, job: JobId, change: i32, now: Micros) {
        if let Some(&(clients, _)) = self.jobs.get(&job) {
            self.set(
                job,
                clients.saturating_add_signed(change),
                now + TIME_TO_RETURN,
            );
        }
    }

    /// Clients stay connected when the engine goes back to what is on disk.
    pub fn keep_clients_of(&mut self, earlier: Self) {
        for (job, (clients, deadline)) in earlier.jobs {
            if self.jobs.contains_key(&job) {
                self.set(job, clients, deadline);
            }
        }
    }

    fn set(&mut self, job: JobId, clients: u32, deadline: Micros) {
        self.forget(job);
        self.jobs.insert(job, (clients, deadline));
        self.deadlines
            .extend((clients == 0).then_some((deadline, job)));
    }

    pub fn forget(&mut self, job: JobId) {
        if let Some((_, deadline)) = self.jobs.remove(&job) {
            self.deadlines.remove(&(deadline, job));
        }
    }

    pub fn next_deadline(&self) -> Option<Micros> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_abandoned(&mut self, now: Micros) -> Option<JobId> {
        let &(_, job) = self
            .deadlines
            .first()
            .filter(|&&(deadline, _)| deadline <= now)?;
        self.forget(job);
        Some(job)
    }
}

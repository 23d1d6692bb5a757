//! Keeps grants busy. A grant runs its job's tasks one after another for as long as R3 would grant it again,
//! and short tasks are sent ahead so that the node never waits for the manager.

use std::sync::Arc;

use weir_protocol::agent::{GrantId, Launch, Program, TaskSpec};
use weir_protocol::units::Micros;
use weir_protocol::{Action, Error, JobId, Reason, ReasonCode};

use super::Batch;
use super::job::Job;
use crate::broker::{Broker, Grant};
use crate::store::Store;

/// How much work is sent ahead. It bounds how late a newcomer's share can be.
const HORIZON: Micros = 25_000;
const MAX_AHEAD: u32 = 64;
/// On all grants together, so that a manager that cannot keep up falls only seconds behind.
const MAX_AHEAD_IN_ALL: usize = 400_000;
/// A grant's journal on the node grows until the grant is returned.
const MAX_LAUNCHES_IN_A_GRANT: Launch = 8192;

/// Whether a grant whose tasks have changed may have more.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Appetite {
    #[default]
    None,
    /// It has just been granted.
    Fresh,
    /// A task has ended in it.
    IfRenewed,
}

/// How long a job's recent tasks took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace(Option<Micros>);

impl Pace {
    pub fn observe(&mut self, took: Micros) {
        self.0 = Some(self.0.map_or(took, |mean| mean - mean / 8 + took / 8));
    }

    fn ahead(self) -> u32 {
        self.0.map_or(0, |mean| {
            (HORIZON / mean.max(1)).min(MAX_AHEAD.into()) as u32
        })
    }
}

impl Batch {
    /// Gives more tasks to the grants that have earned them, and gives back those that are left with none.
    pub(super) fn feed(&mut self, broker: &mut Broker, store: &Store) {
        let mut due: Vec<_> = self.to_feed.drain().collect();
        due.sort_unstable_by_key(|&(id, _)| id);
        for (id, appetite) in &mut due {
            let row = &broker.grant(*id).row;
            let has_work = self.jobs[&row.part.job].ready() > 0 || row.tasks.len() > 1;
            if !has_work || row.launches >= MAX_LAUNCHES_IN_A_GRANT {
                *appetite = Appetite::None;
            }
        }
        broker.renew(
            due.iter()
                .filter(|due| due.1 == Appetite::IfRenewed)
                .map(|&(id, _)| id)
                .collect(),
        );
        let most_ahead = (MAX_AHEAD_IN_ALL / broker.grant_count().max(1)) as u32;
        for (id, appetite) in due {
            // It may have gone with the last grant inside it.
            let Some(Grant { row, recalled, .. }) = broker.find_grant(id) else {
                continue;
            };
            let (job_id, in_hand, job) = (
                row.part.job,
                row.tasks.len() as u32,
                &self.jobs[&row.part.job],
            );
            if appetite != Appetite::None && !recalled {
                // Near the end, what is left is shared out, so that no grant idles while another has a queue.
                let ahead = job
                    .pace
                    .ahead()
                    .min(most_ahead)
                    .min(job.ready() / job.grants.len() as u32);
                self.launch(
                    job_id,
                    id,
                    (1 + ahead).saturating_sub(in_hand).min(job.ready()),
                    broker,
                    store,
                );
            }
            self.touch(job_id);
            self.give_back_if_empty(id, broker);
        }
    }

    fn give_back_if_empty(&mut self, id: GrantId, broker: &mut Broker) {
        let Some(Grant { row, .. }) = broker
            .find_grant(id)
            .filter(|grant| grant.row.tasks.is_empty() && grant.guests.is_empty())
        else {
            return;
        };
        let (job, host) = (
            row.part.job,
            row.guest.as_ref().map(|guest| (guest.host, guest.beside)),
        );
        let node = row.node;
        broker.give_back(id);
        let holder = self.jobs.get_mut(&job).expect("the job had a grant");
        holder.grants.remove(&id);
        if holder.step.is_some() {
            self.to_review
                .extend(self.step_slots.give_back(node, &holder.user));
        }
        self.touch(job);
        if let Some((host, beside)) = host {
            self.review_steps_beside(broker.grant(host).row.part.job, beside);
            self.give_back_if_empty(host, broker);
        }
    }

    /// Starts work in a new grant. A gang's tasks start when the last of its grants has come.
    pub(super) fn launch_first(
        &mut self,
        id: JobId,
        grant: GrantId,
        broker: &mut Broker,
        store: &Store,
    ) {
        let job = self.jobs.get_mut(&id).expect("the job has a grant");
        if !job.is_gang {
            self.launch(id, grant, 1, broker, store);
        } else if job.grants.len() as u32 == job.total {
            (job.rendezvous, job.program) = (Some(job.find_rendezvous(broker).into()), None);
            for grant in job.grants.clone() {
                self.launch(id, grant, 1, broker, store);
            }
        }
    }

    fn launch(
        &mut self,
        id: JobId,
        grant: GrantId,
        count: u32,
        broker: &mut Broker,
        store: &Store,
    ) {
        let job = self.jobs.get_mut(&id).expect("the job has a grant");
        if count == 0 {
            return;
        } else if let Err(error) = load(job, id, self.grace, store) {
            return job.stop(
                Action::Cancel,
                Reason::new(ReasonCode::Store, error.to_string()),
            );
        }
        let (Some((facts, work)), Some(program)) = (job.source.clone(), job.program.clone()) else {
            return;
        };
        let node = broker.grant(grant).row.node;
        let mut tasks = Vec::new();
        while tasks.len() < count as usize
            && let Some(task) = job.next_task_for(node)
        {
            let index = facts.index_at(task.position);
            match work
                .lines
                .map(|list| job.bookmark.line(list, index, store))
                .transpose()
            {
                Ok(line) => tasks.push((
                    task,
                    TaskSpec {
                        launch: 0,
                        index,
                        attempt: task.attempt,
                        fenced: job.is_fenced(task),
                        line,
                        own: None,
                    },
                )),
                Err(error) => {
                    job.stop(
                        Action::Cancel,
                        Reason::new(ReasonCode::Store, error.to_string()),
                    );
                    job.requeue(task);
                }
            }
        }
        if !tasks.is_empty() {
            job.progress
                .started_at
                .get_or_insert_with(weir_protocol::units::now);
            return broker.launch(grant, &program, tasks);
        }
        if broker.grant(grant).row.tasks.is_empty() {
            let is_forgiven = self.avoid_or_forgive(id, node, broker);
            if is_forgiven {
                self.launch(id, grant, count, broker, store);
            }
        }
    }
}

fn load(job: &mut Job, id: JobId, grace: Micros, store: &Store) -> Result<(), Error> {
    if job
        .program
        .as_ref()
        .is_some_and(|program| program.grace == grace)
    {
        return Ok(());
    }
    let (facts, work) = match job.source.take() {
        Some(source) => source,
        None => store
            .work(id)
            .map(|(facts, work)| (Arc::new(facts), Arc::new(work)))?,
    };
    job.program = Some(Arc::new(Program {
        gang: job.rendezvous.as_deref().cloned(),
        ..facts.program(id, &work, grace)
    }));
    job.source = Some((facts, work));
    Ok(())
}

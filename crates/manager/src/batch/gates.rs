//! Jobs that wait for a time, or for something to happen to others. A gate is tried at the start of a turn, against what
//! is on disk, so it reads the same after a restart.

use std::collections::BTreeSet;
use std::mem::take;

use rustc_hash::{FxHashMap, FxHashSet};
use weir_protocol::units::{self, Micros};
use weir_protocol::{
    Action, Code, Condition, Error, Gate, JobId, Milestone, Reason, ReasonCode, State,
};

use super::Batch;
use super::job::Job;
use crate::broker::Broker;
use crate::store::{Store, TaskId};

const GATES_IN_A_TURN: usize = 2_000;
const TASKS_IN_A_TURN: u32 = 500;
/// The machine's clock may be set meanwhile.
const LONGEST_SLEEP: Micros = 60 * weir_core::SECOND;

#[derive(Debug)]
pub struct ClosedGate {
    /// What is left of it.
    gate: Gate,
    /// The tasks at positions below this may go.
    pub open_below: u32,
    is_hopeless: bool,
    /// Every job that the gate named. A restart checks them all again, so they must not be purged.
    named: Vec<JobId>,
}

impl ClosedGate {
    pub fn new(gate: Gate, is_hopeless: bool) -> Self {
        let named = gate
            .conditions
            .iter()
            .map(|condition| condition.job)
            .collect();
        Self {
            gate,
            open_below: 0,
            is_hopeless,
            named,
        }
    }

    pub fn why(&self) -> Reason {
        match self.gate.conditions.first() {
            _ if self.is_hopeless => Reason::new(
                ReasonCode::DependencyNever,
                "what it waits for can no longer happen",
            ),
            Some(condition) => Reason::new(
                ReasonCode::Dependency,
                format!("it waits for job {}", condition.job),
            ),
            None if self.gate.alone => Reason::new(
                ReasonCode::Dependency,
                "it waits for your earlier jobs of the same name",
            ),
            None => Reason::new(ReasonCode::NotBefore, "its time to start has not come"),
        }
    }
}

#[derive(Default)]
pub struct Gates {
    pub to_try: BTreeSet<JobId>,
    /// By the job that they wait for, and whether only its end is of interest.
    watchers: FxHashMap<(JobId, bool), BTreeSet<JobId>>,
    alarms: BTreeSet<(Micros, JobId)>,
}

impl Gates {
    pub fn hear_of(&mut self, id: JobId, has_ended: bool) {
        if !self.watchers.is_empty() {
            self.to_try
                .extend(self.watchers.remove(&(id, false)).unwrap_or_default());
            self.to_try.extend(
                has_ended
                    .then(|| self.watchers.remove(&(id, true)))
                    .flatten()
                    .unwrap_or_default(),
            );
        }
    }

    pub fn wake_at(&self) -> Option<Micros> {
        if self.to_try.is_empty() {
            self.alarms.first().map(|&(at, _)| at)
        } else {
            Some(0)
        }
    }
}

/// How far a job or a task has got.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Running,
    Ended { succeeded: bool },
}

impl Stage {
    /// `None` if it is too soon to say.
    fn meets(self, milestone: Milestone) -> Option<bool> {
        match (self, milestone) {
            (Self::Running, Milestone::Started) => Some(true),
            (Self::Waiting | Self::Running, _) => None,
            (Self::Ended { .. }, Milestone::Started | Milestone::Ended) => Some(true),
            (Self::Ended { succeeded }, Milestone::NotSucceeded) => Some(!succeeded),
            (Self::Ended { succeeded }, Milestone::Succeeded | Milestone::SucceededTaskForTask) => {
                Some(succeeded)
            }
        }
    }
}

impl Batch {
    pub fn jobs_named_by_gates(&self) -> FxHashSet<JobId> {
        let gates = self
            .jobs
            .values()
            .filter_map(|job| job.gate.as_ref())
            .filter(|gate| !gate.is_hopeless);
        gates.flat_map(|gate| &gate.named).copied().collect()
    }

    /// It must come before anything else in a turn, while the books and the store agree.
    pub fn try_gates(&mut self, broker: &mut Broker, store: &Store) {
        while let Some(&(_, id)) = self
            .gates
            .alarms
            .first()
            .filter(|&&(at, _)| at <= broker.now)
        {
            self.gates.alarms.pop_first();
            self.gates.to_try.insert(id);
        }
        for id in std::iter::from_fn(|| self.gates.to_try.pop_first())
            .take(GATES_IN_A_TURN)
            .collect::<Vec<_>>()
        {
            let Some(mut closed) = self.jobs.get_mut(&id).and_then(|job| job.gate.take()) else {
                continue;
            };
            let open_below = closed.open_below;
            let is_open = self
                .try_gate(id, &mut closed, broker, store)
                .unwrap_or_else(|error| {
                    tracing::error!(job = id, %error, "a job's conditions cannot be checked");
                    self.gates.alarms.insert((broker.now + LONGEST_SLEEP, id));
                    false
                });
            let (job, gives_up) = (
                self.jobs.get_mut(&id).expect("it has not ended"),
                closed.is_hopeless && closed.gate.give_up,
            );
            if gives_up {
                job.stop(
                    Action::Cancel,
                    Reason::new(
                        ReasonCode::DependencyFailed,
                        "what it waited for can no longer happen",
                    ),
                );
            }
            let has_moved = is_open
                || gives_up
                || closed.open_below != open_below
                || closed.is_hopeless != job.progress.is_gate_hopeless;
            job.progress.is_gate_hopeless = closed.is_hopeless;
            (job.progress.is_past_gate, job.gate) = (is_open, (!is_open).then_some(closed));
            if has_moved {
                self.touch(id);
            }
        }
    }

    fn try_gate(
        &mut self,
        id: JobId,
        closed: &mut ClosedGate,
        broker: &Broker,
        store: &Store,
    ) -> Result<bool, Error> {
        let (gate, mut left) = (&mut closed.gate, Vec::new());
        let is_paired = |condition: &Condition| condition.has == Milestone::SucceededTaskForTask;
        for condition in gate.conditions.clone() {
            let verdict = if is_paired(&condition) {
                None
            } else {
                self.stage(condition.job, condition.task, broker, store)?
                    .meets(condition.has)
            };
            match verdict {
                None => left.push(condition),
                Some(true) if gate.any => {
                    (left, gate.conditions) = Default::default();
                    break;
                }
                Some(is_met) => closed.is_hopeless |= !is_met && !gate.any,
            }
        }
        closed.is_hopeless |= gate.any && left.is_empty() && !take(&mut gate.conditions).is_empty();
        gate.conditions = left;
        if closed.is_hopeless {
            return Ok(false);
        }

        let own = &self.jobs[&id];
        let is_namesake = |&(&other, job): &(&JobId, &Job)| {
            other < id && job.name == own.name && job.user == own.user && job.step.is_none()
        };
        let namesake = gate
            .alone
            .then(|| {
                self.jobs
                    .iter()
                    .filter(is_namesake)
                    .map(|(&other, _)| other)
                    .max()
            })
            .flatten();
        gate.alone = namesake.is_some();
        let plain = gate
            .conditions
            .iter()
            .filter(|condition| !is_paired(condition));
        let awaited = plain.map(|condition| {
            (
                condition.job,
                condition.task.is_none() && condition.has != Milestone::Started,
            )
        });
        let awaited: Vec<_> = awaited.chain(namesake.map(|other| (other, true))).collect();
        let early_by = gate
            .not_before
            .map_or(0, |at| ((at * 1e6) as Micros).saturating_sub(units::now()));
        self.gates
            .alarms
            .extend((early_by > 0).then(|| (broker.now + early_by.min(LONGEST_SLEEP), id)));
        awaited
            .iter()
            .for_each(|&key| _ = self.gates.watchers.entry(key).or_default().insert(id));
        Ok(awaited.is_empty()
            && early_by == 0
            && self.let_pairs_through(id, closed, broker, store)?)
    }

    /// Says whether all have been.
    fn let_pairs_through(
        &mut self,
        id: JobId,
        closed: &mut ClosedGate,
        broker: &Broker,
        store: &Store,
    ) -> Result<bool, Error> {
        let (total, pairs) = (self.jobs[&id].total, &closed.gate.conditions);
        for _ in 0..TASKS_IN_A_TURN {
            if pairs.is_empty() || closed.open_below == total {
                return Ok(true);
            }
            for pair in pairs {
                let index = self.jobs[&id]
                    .array
                    .as_ref()
                    .map(|array| array.index_at(closed.open_below));
                match self.stage(pair.job, index, broker, store)?.meets(pair.has) {
                    Some(true) => {}
                    Some(false) => {
                        _ = self
                            .jobs
                            .get_mut(&id)
                            .expect("it has not ended")
                            .skip(closed.open_below)
                    }
                    None => {
                        self.gates
                            .watchers
                            .entry((pair.job, false))
                            .or_default()
                            .insert(id);
                        return Ok(false);
                    }
                }
            }
            closed.open_below += 1;
        }
        self.gates.to_try.insert(id);
        Ok(false)
    }

    /// A task that the job does not have stands for the whole job. One that has left the history counts as succeeded.
    fn stage(
        &self,
        id: JobId,
        task: Option<u32>,
        broker: &Broker,
        store: &Store,
    ) -> Result<Stage, Error> {
        let (job, stored) = (
            self.jobs.get(&id),
            (!self.jobs.contains_key(&id)).then(|| store.progress(id)),
        );
        let progress = match (job, &stored) {
            (Some(job), _) => &job.progress,
            (_, Some(Ok(progress))) => progress,
            (_, Some(Err(error))) if error.code != Code::NotFound => return Err(error.clone()),
            _ => return Ok(Stage::Ended { succeeded: true }),
        };
        let position = match (task, job) {
            (Some(index), Some(job)) => job.position_of(index).filter(|_| !job.is_gang),
            (Some(index), None) if progress.state.has_ended() => {
                store.facts(id)?.position_of(index)
            }
            _ => None,
        };
        let Some(position) = position else {
            return Ok(match progress.state {
                state if state.has_ended() => Stage::Ended {
                    succeeded: state == State::Succeeded,
                },
                _ if progress.started_at.is_some() => Stage::Running,
                _ => Stage::Waiting,
            });
        };
        let is_it = |task: &TaskId| task.position == position;
        let mut launched = job
            .iter()
            .flat_map(|job| &job.grants)
            .flat_map(|&grant| &broker.grant(grant).row.tasks);
        Ok(if launched.any(|(_, task)| is_it(task)) {
            Stage::Running
        } else if progress.again.iter().any(is_it)
            || (position >= progress.next && !progress.skipped.contains(&position))
        {
            Stage::Waiting
        } else {
            Stage::Ended {
                succeeded: store.last_attempt(id, position)? == Some(true),
            }
        })
    }
}

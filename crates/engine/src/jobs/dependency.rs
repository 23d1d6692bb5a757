//! What one job still waits for, besides room. Its `after` is only more conditions of its gate.

use std::collections::BTreeMap;

use weir_core::SECOND;
use weir_protocol::units::Micros;
use weir_protocol::{Condition, Gate, JobId, Milestone, Reason, ReasonCode};

/// One part of a dependency. Each is checked on its own, so one job's end costs the same however
/// many conditions its dependents have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    /// The condition at this place in the gate, or past the gate's end in `after`.
    Condition(u32),
    /// The condition at this place by which each task waits for the one with its index.
    TaskForTask(u32),
    /// The user's earlier jobs of the same name.
    Namesakes,
    NotBefore,
}

#[derive(Debug, Default)]
pub struct Dependency {
    /// The conditions that are not settled yet, in order and with their places. Most jobs have one,
    /// for which a map would take ten times the memory.
    pub conditions: Vec<(u32, Condition)>,
    /// The conditions from this place on came from `after`. All of those must be met whatever the
    /// gate says, and the job is cancelled if one cannot be.
    pub first_after: u32,
    /// One of the gate's conditions is enough.
    pub needs_any: bool,
    /// The job is cancelled if the gate can never open. Otherwise it stays waiting.
    pub gives_up: bool,
    pub is_never_satisfied: bool,
    /// The conditions that go task for task and are not settled yet, by their places.
    pub pairings: BTreeMap<u32, Pairing>,
    pub waits_for_namesakes: bool,
    /// The latest of them, once it has been looked for.
    pub namesake: Option<JobId>,
    /// A time of day.
    pub not_before: Option<Micros>,
    /// Every job that the gate names. A purge leaves their records alone.
    pub named_jobs: Vec<JobId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    pub job: JobId,
    /// The waiting job's tasks at positions below this have been let through or cancelled.
    pub settled_below: u32,
}

impl Dependency {
    pub fn new(gate: Option<&Gate>, after: impl Iterator<Item = JobId>) -> Self {
        let mut dependency = gate.map(Self::of_gate).unwrap_or_default();
        for (place, job) in (dependency.first_after..).zip(after) {
            let condition = Condition {
                job,
                task: None,
                has: Milestone::Succeeded,
            };
            dependency.conditions.push((place, condition));
        }
        dependency.conditions.shrink_to_fit();
        dependency
    }

    fn of_gate(gate: &Gate) -> Self {
        let mut dependency = Self {
            first_after: gate.conditions.len() as u32,
            needs_any: gate.any,
            gives_up: gate.give_up,
            waits_for_namesakes: gate.alone,
            not_before: gate.not_before.map(|at| (at * SECOND as f64) as Micros),
            ..Self::default()
        };
        for (place, &condition) in (0..).zip(&gate.conditions) {
            dependency.named_jobs.push(condition.job);
            if condition.has == Milestone::SucceededTaskForTask {
                dependency.pairings.insert(
                    place,
                    Pairing {
                        job: condition.job,
                        settled_below: 0,
                    },
                );
            } else {
                dependency.conditions.push((place, condition));
            }
        }
        dependency
    }

    pub fn unsettled_parts(&self) -> impl Iterator<Item = Part> {
        let others = [
            self.waits_for_namesakes.then_some(Part::Namesakes),
            self.not_before.map(|_| Part::NotBefore),
        ];
        let conditions = self
            .conditions
            .iter()
            .map(|&(place, _)| Part::Condition(place));
        let pairings = self.pairings.keys().map(|&place| Part::TaskForTask(place));
        conditions
            .chain(pairings)
            .chain(others.into_iter().flatten())
    }

    pub fn is_satisfied(&self) -> bool {
        !self.is_never_satisfied && self.unsettled_parts().next().is_none()
    }

    /// How many of `conditions` are the gate's. They come first.
    pub fn gate_conditions_left(&self) -> usize {
        self.conditions
            .partition_point(|&(place, _)| place < self.first_after)
    }

    /// The tasks at positions below this may start.
    pub fn open_below(&self) -> u32 {
        let waits_as_a_whole =
            !self.conditions.is_empty() || self.waits_for_namesakes || self.not_before.is_some();
        if waits_as_a_whole || self.is_never_satisfied {
            return 0;
        }
        self.pairings
            .values()
            .map(|pairing| pairing.settled_below)
            .min()
            .unwrap_or(0)
    }

    pub fn why(&self) -> Reason {
        let waits = |message: String| Reason::new(ReasonCode::Dependency, message);
        let mut after = self.conditions[self.gate_conditions_left()..].iter();
        if let Some((_, first)) = after.next() {
            return waits(match after.count() {
                0 => format!("it runs after job {}", first.job),
                more => format!("it runs after job {} and {more} more", first.job),
            });
        }
        let first_condition = self.conditions.first().map(|(_, condition)| condition.job);
        let first_pairing = self.pairings.values().next().map(|pairing| pairing.job);
        if self.is_never_satisfied {
            Reason::new(
                ReasonCode::DependencyNever,
                "what it waits for can no longer happen",
            )
        } else if let Some(job) = first_condition.or(first_pairing) {
            waits(format!("it waits for job {job}"))
        } else if self.waits_for_namesakes {
            waits("it waits for your earlier jobs of the same name".into())
        } else {
            Reason::new(ReasonCode::NotBefore, "its time to start has not come")
        }
    }
}

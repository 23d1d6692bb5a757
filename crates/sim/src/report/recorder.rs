//! Samples a run into a bounded number of columns, so that a year of jobs gives no larger a page
//! than a day.

use weir_core::{Amounts, Scheduler, Time};

use super::subjects::Subjects;
use crate::{JobResult, Policy, Simulation, Summary, Workload};

/// How many columns the workload would fill if nothing waited.
const PLANNED_COLUMNS: u64 = 100;
/// When a run outgrows this many columns, they are merged in pairs.
const MAX_COLUMNS: usize = 160;
/// A prime, so that jobs with a round period do not fall in step with the samples.
const SAMPLES_PER_COLUMN: u64 = 53;

/// What is allocated, and what that is drawn against: a group's quota, or what the nodes offer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub allocated: f64,
    pub bound: f64,
}

/// The sums of the samples in one column: for each charted group, and then for each charted
/// resource.
#[derive(Clone)]
struct Column {
    sums: Vec<Level>,
    samples: u64,
}

pub struct Recorder<'a> {
    workload: &'a Workload,
    subjects: Subjects,
    origin: Time,
    step: Time,
    /// How many steps have been sampled.
    taken: u64,
    columns: Vec<Column>,
}

/// How a policy did.
pub struct Run {
    pub policy: Policy,
    pub summary: Summary,
    pub(super) results: Vec<JobResult>,
    pub(super) column_width: Time,
    columns: Vec<Column>,
}

impl<'a> Recorder<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        let origin = workload.first_arrival();
        let ends = workload.jobs.iter().map(|job| job.at + job.run_time());
        let end = ends
            .max()
            .unwrap_or(0)
            .min(workload.until.unwrap_or(Time::MAX));
        let step = end
            .saturating_sub(origin)
            .div_ceil(PLANNED_COLUMNS * SAMPLES_PER_COLUMN)
            .max(1);
        Self {
            workload,
            subjects: Subjects::of(workload),
            origin,
            step,
            taken: 0,
            columns: Vec::new(),
        }
    }

    /// Takes the samples that fall before the next instant. Call this after each instant.
    pub fn observe(&mut self, simulation: &mut Simulation) {
        let is_cut_short = simulation.jobs_done() < self.workload.jobs.len();
        let Some(until) = simulation
            .next_instant()
            .or(self.workload.until.filter(|_| is_cut_short))
        else {
            return;
        };
        let mut levels = None;
        while self.origin + self.taken * self.step + self.step / 2 < until {
            if self.taken == MAX_COLUMNS as u64 * SAMPLES_PER_COLUMN {
                self.columns = self.columns.chunks(2).map(merge).collect();
                self.step *= 2;
                self.taken /= 2;
                continue;
            }
            let sums = levels
                .get_or_insert_with(|| self.levels(&mut simulation.scheduler))
                .clone();
            let sample = Column { sums, samples: 1 };
            match self
                .columns
                .get_mut((self.taken / SAMPLES_PER_COLUMN) as usize)
            {
                Some(column) => column.add(&sample),
                None => self.columns.push(sample),
            }
            self.taken += 1;
        }
    }

    fn levels(&self, scheduler: &mut Scheduler) -> Vec<Level> {
        let statuses = scheduler.groups();
        let capacity = scheduler.capacity();
        let amount = |amounts: &Amounts, resource: &str| {
            amounts.get(resource).map_or(0.0, |&amount| amount as f64)
        };
        let groups = self.subjects.charted_groups().iter().map(|group| {
            statuses
                .iter()
                .find(|status| status.name == group.name)
                .map_or(Level::default(), |status| Level {
                    allocated: amount(&status.allocated, &group.resource),
                    bound: amount(&status.quota, &group.resource),
                })
        });
        // A group's figures include those of the groups below it.
        let outermost = statuses.iter().filter(|status| !status.name.contains('/'));
        let resources = self
            .subjects
            .charted_resources()
            .iter()
            .map(|resource| Level {
                allocated: outermost
                    .clone()
                    .map(|status| amount(&status.allocated, resource))
                    .sum(),
                bound: amount(&capacity, resource),
            });
        groups.chain(resources).collect()
    }

    pub fn finish(self, policy: Policy, summary: Summary, results: Vec<JobResult>) -> Run {
        Run {
            policy,
            summary,
            results,
            column_width: self.step * SAMPLES_PER_COLUMN,
            columns: self.columns,
        }
    }
}

impl Run {
    /// The means over columns of `width`, which must be a multiple of the run's own.
    pub(super) fn series(&self, subject: usize, width: Time) -> Vec<Level> {
        let mean = |Column { sums, samples }| {
            let Level { allocated, bound } = sums[subject];
            Level {
                allocated: allocated / samples as f64,
                bound: bound / samples as f64,
            }
        };
        self.columns
            .chunks((width / self.column_width) as usize)
            .map(merge)
            .map(mean)
            .collect()
    }
}

impl Column {
    fn add(&mut self, other: &Self) {
        self.samples += other.samples;
        for (sum, level) in self.sums.iter_mut().zip(&other.sums) {
            sum.allocated += level.allocated;
            sum.bound += level.bound;
        }
    }
}

fn merge(columns: &[Column]) -> Column {
    let mut merged = columns[0].clone();
    for column in &columns[1..] {
        merged.add(column);
    }
    merged
}

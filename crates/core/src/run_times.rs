//! How long recent tasks ran, which says how long the next should (R5).

use std::collections::VecDeque;

use crate::{SECOND, Time};

/// More are kept than a prediction uses, as only those with the same time limit count.
const RUN_TIMES_KEPT: usize = 16;
/// A prediction uses only the last few runs, so that it follows a change of work.
const RUN_TIMES_USED: usize = 3;
/// This is added to each run time in a prediction, so that one crash does not weigh too much.
const RUN_TIME_PADDING: Time = 10 * SECOND;
/// Enough that a few odd runs do not count, and few enough to follow a change of work.
const OPEN_ENDED_RUNS_KEPT: usize = 64;

/// A user's last few tasks with time limits, the newest first.
#[derive(Debug, Default)]
pub struct RunTimes(VecDeque<Run>);

#[derive(Debug)]
struct Run {
    limit: Time,
    took: Time,
}

impl RunTimes {
    pub fn record(&mut self, limit: Time, took: Time) {
        self.0.truncate(RUN_TIMES_KEPT - 1);
        self.0.push_front(Run { limit, took });
    }

    /// The geometric mean of the limit and of the last run times under that limit, as people run
    /// the same thing again and again.
    pub fn predict(&self, limit: Time) -> Time {
        let alike = self.0.iter().filter(|run| run.limit == limit);
        let spans = alike.map(|run| run.took).take(RUN_TIMES_USED);
        let mut count = 0.0;
        let mut sum_of_logs = 0.0;
        for span in spans.chain([limit]) {
            count += 1.0;
            sum_of_logs += ((span + RUN_TIME_PADDING) as f64).ln();
        }
        (sum_of_logs / count).exp() as Time
    }
}

/// How long the cluster's latest tasks with no time limit ran.
#[derive(Debug, Default)]
pub struct OpenEndedRuns(VecDeque<Time>);

impl OpenEndedRuns {
    pub fn record(&mut self, took: Time) {
        self.0.truncate(OPEN_ENDED_RUNS_KEPT - 1);
        self.0.push_front(took);
    }

    /// The time within which nine in ten ended. The rest may be notebooks that were left open.
    pub fn usual(&self) -> Time {
        let mut runs = Vec::from(self.0.clone());
        runs.sort_unstable();
        let index = runs.len().saturating_sub(2) * 9 / 10;
        runs.get(index).copied().unwrap_or(0)
    }

    /// How much longer, on average, the tasks that reached an age went on. A task older than them
    /// all should run as long again.
    pub fn left_after(&self, age: Time) -> Time {
        let mut count = 0;
        let mut left: Time = 0;
        for &took in self.0.iter().filter(|&&took| took > age) {
            count += 1;
            left += took - age;
        }
        left.checked_div(count).unwrap_or(age)
    }
}

//! What the past says: each share's decayed use, which breaks ties (R3), and each user's recent run times,
//! which say how long their next job should run (R5).

use std::collections::VecDeque;
use std::f64::consts::LN_2;

use crate::tree::{Kind, ROOT, Share, ShareId, Tree};
use crate::{SECOND, Time};

/// Past use never takes a weight below this fraction of itself.
const LEAST_WEIGHT: f64 = 1.0 / 16.0;
const RUN_TIMES_KEPT: usize = 16;
/// Enough that a few odd runs do not count, and few enough to follow a change of work.
const OPEN_ENDED_RUNS_KEPT: usize = 64;

/// Past use, in seconds of the whole cluster, decayed by the half-life.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    seconds: f64,
    at: Time,
    is_changed: bool,
}

impl Usage {
    /// `rate` is the fraction of the cluster that has been held since `at`.
    fn value(&self, now: Time, half_life: Time, rate: impl FnOnce() -> f64) -> f64 {
        if now <= self.at {
            return self.seconds;
        }
        let mean_life = half_life as f64 / SECOND as f64 / LN_2;
        let faded = -(-((now - self.at) as f64) / SECOND as f64 / mean_life).exp_m1();
        self.seconds * (1.0 - faded) + rate() * mean_life * faded
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UseOf {
    /// With the groups below it.
    Group,
    OwnJobs,
    User(String),
}

/// One share's use, in the form that outlives a restart.
#[derive(Clone, Debug, PartialEq)]
pub struct PastUse {
    pub group: String,
    pub of: UseOf,
    pub seconds: f64,
    pub at: Time,
    pub rate: f64,
}

impl Tree {
    pub fn recent_use(&self, now: Time, share: &Share) -> f64 {
        share.usage.value(now, self.policy.half_life, || {
            share.allocated.dominant_share(&self.whole)
        })
    }

    /// Brings a share's use up to now, as must be done before what it holds changes.
    pub fn account_use(&mut self, now: Time, id: ShareId) {
        let seconds = self.recent_use(now, &self.shares[id]);
        let share = &mut self.shares[id];
        if !std::mem::replace(
            &mut share.usage,
            Usage {
                seconds,
                at: now,
                is_changed: true,
            },
        )
        .is_changed
        {
            self.use_changed.push(id);
        }
        if share.has_siblings {
            self.mark_rank(id);
        }
    }

    pub fn take_changed_use(&mut self) -> Vec<PastUse> {
        let changed = std::mem::take(&mut self.use_changed);
        let past = |id: ShareId| {
            self.shares[id].usage.is_changed = false;
            let share = &self.shares[id];
            let of = match share.kind {
                Kind::Group => UseOf::Group,
                Kind::Own => UseOf::OwnJobs,
                Kind::User => UseOf::User(share.name.clone()),
            };
            let (Usage { seconds, at, .. }, rate) =
                (share.usage, share.allocated.dominant_share(&self.whole));
            PastUse {
                group: self.group_name(id),
                of,
                seconds,
                at,
                rate,
            }
        };
        changed.into_iter().map(past).collect()
    }

    pub fn restore_use(
        &mut self,
        now: Time,
        PastUse {
            group,
            of,
            seconds,
            at,
            rate,
        }: PastUse,
    ) {
        let id = match of {
            UseOf::Group => self.group(&group),
            UseOf::OwnJobs => self.own(&group),
            UseOf::User(user) => self.user(&group, &user),
        };
        let seconds = Usage {
            seconds,
            at,
            is_changed: false,
        }
        .value(now, self.policy.half_life, || rate);
        self.shares[id].usage = Usage {
            seconds,
            at: now,
            ..self.shares[id].usage
        };
        self.mark_rank(id);
    }

    /// Halves a group's weight each time that its part of its siblings' use grows by its part of their weight.
    pub fn scale_weights(&mut self, now: Time, parent: ShareId) {
        let children = self.shares[parent].demanding.clone();
        let used = |tree: &Self, id: ShareId| tree.recent_use(now, &tree.shares[id]);
        let all_use: f64 = children.iter().map(|&id| used(self, id)).sum();
        let all_weight: f64 = children
            .iter()
            .map(|&id| self.shares[id].stated_weight as f64)
            .sum();
        for &id in &children {
            let stated = self.shares[id].stated_weight as f64;
            if stated > 0.0 && all_use > 0.0 {
                let factor = (-(used(self, id) / all_use) / (stated / all_weight))
                    .exp2()
                    .max(LEAST_WEIGHT);
                self.shares[id].weight = (stated * factor).ceil() as u64;
            }
            self.scale_weights(now, id);
        }
        if children.len() > 1 || parent == ROOT {
            self.mark_division(parent);
        }
    }
}

/// The time limits and run times of a user's last few tasks, the newest first.
#[derive(Debug, Default)]
pub struct RunTimes(VecDeque<(Time, Time)>);

impl RunTimes {
    pub fn record(&mut self, limit: Time, took: Time) {
        self.0.truncate(RUN_TIMES_KEPT - 1);
        self.0.push_front((limit, took));
    }

    /// The geometric mean of the limit and of the last three run times under that limit, as people run the
    /// same thing again and again. Ten seconds are added to each, so that one crash does not weigh too much.
    pub fn predict(&self, limit: Time) -> Time {
        let alike = self
            .0
            .iter()
            .filter(|&&(other, _)| other == limit)
            .map(|&(_, took)| took)
            .take(3);
        let logs = alike
            .chain([limit])
            .map(|span| ((span + 10 * SECOND) as f64).ln());
        let (count, sum) = logs.fold((0.0, 0.0), |(count, sum), log| (count + 1.0, sum + log));
        (sum / count).exp() as Time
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

    /// Nine in ten ended within this. The rest may be notebooks that were left open.
    pub fn usual(&self) -> Time {
        let mut runs = Vec::from(self.0.clone());
        runs.sort_unstable();
        runs.get(runs.len().saturating_sub(2) * 9 / 10)
            .copied()
            .unwrap_or(0)
    }

    /// How much longer those that reached an age went on. A task older than them all should run as long again.
    pub fn left_after(&self, age: Time) -> Time {
        let longer = self.0.iter().filter(|&&took| took > age);
        let (count, left) =
            longer.fold((0, 0), |(count, left), took| (count + 1, left + took - age));
        left.checked_div(count).unwrap_or(age)
    }
}

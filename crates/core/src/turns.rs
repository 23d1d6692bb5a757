//! Oversize jobs (R5), which are larger than their quota. The fair order alone would never start
//! one, so once it is overdue it gets a *turn*: a run that is safe from reclaim. A lead time before
//! the turn and a cooldown after it keep such jobs from shutting out the rest.
//!
//! The constants were chosen on logs and labs, and `bench/run rules` shows what each rule is worth.

use crate::queue::{Class, ClassId};
use crate::{Rule, Scheduler, Time};

/// A job of more than this part of the cluster is taken to have shut others out.
const SHUTS_OUT: f64 = 0.4;
/// A lead time is the expected run, times the job's part of the cluster, times this.
const LEAD_PER_SIZE: f64 = 4.0;
/// A lead time is at most this many expected runs.
const LONGEST_LEAD: f64 = 2.0;

impl Scheduler {
    /// Whether one start of the class is more than the quota of its user, or of a group above.
    pub(crate) fn is_oversize(&self, class: &Class) -> bool {
        self.tree.path(class.user).any(|id| {
            let mut need = class.need.iter();
            need.any(|(resource, amount)| amount as f64 > self.quota(id, resource))
        })
    }

    /// How long an overdue class lets backfill go first. Shorter work fills that time, and would
    /// otherwise wait behind the job.
    pub(crate) fn lead_time(&self, class: &Class) -> Time {
        let policy = &self.tree.policy;
        let has_lead_time = policy.has(Rule::LeadTime)
            && class.terms.time_limit.is_some()
            && self.is_oversize(class)
            && !self.joins_convoy(class);
        if !has_lead_time {
            return 0;
        }
        let runs = (self.cluster_fraction(class) * LEAD_PER_SIZE).min(LONGEST_LEAD);
        (class.expected_run.min(policy.turn_after) as f64 * runs) as Time
    }

    /// Notes that a job which had a turn has ended. If it shut others out, its user's next oversize
    /// job waits as long as it ran, so that a backlog of them has half of the time at most.
    pub(crate) fn note_end_of_turn(&mut self, id: ClassId, began: Time) {
        let class = &self.classes[id];
        let fraction = self.cluster_fraction(class);
        let was_shut_out = |other: &Class| {
            other.user != class.user
                && other.waiting_since() <= began
                && self.cluster_fraction(other) < fraction
                && self.own_share(other).has_quota_for(&other.need)
                && self.within_bounds(other).is_ok()
        };
        let mut waiting = self.ageing.by_overdue_at.iter();
        if fraction > SHUTS_OUT || waiting.any(|&(_, other)| was_shut_out(&self.classes[other])) {
            let user = &mut self.tree.shares[class.user];
            user.cooldown_until =
                self.now.max(user.cooldown_until) + self.now.saturating_sub(began);
        }
    }
}

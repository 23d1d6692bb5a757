//! Ageing (R5): a job that smaller ones keep passing becomes overdue, and then goes ahead of the fair order.
//! The constants were chosen on logs and labs, and `bench/run rules` shows what each rule is worth.

use std::collections::BTreeSet;

use crate::grants::Start;
use crate::pass::MAX_STARTS_PER_TICK;
use crate::place::Placement;
use crate::queue::{Class, ClassId};
use crate::tree::{Kind, Share, ShareId};
use crate::vector::{Resource, Vector};
use crate::{Effects, Rule, SECOND, Scheduler, Time};

/// A job is overdue when it has waited this part of its expected run.
const PART_OF_RUN: f64 = 0.333;
/// Added to each expected run, so that jobs of seconds are left to the fair order.
const SHORTEST_RUN_SECONDS: f64 = 30.0;
/// Expected runs count for urgency up to this part of `turn_after`, so that among long jobs the oldest goes first.
const LONGEST_RUN_COUNTED: f64 = 0.333;
/// A job that needs more than this part of the cluster has had to drain nearly all of it.
const WHOLE_CLUSTER: f64 = 0.75;
/// A job of more than this part of the cluster is taken to have shut others out.
const SHUTS_OUT: f64 = 0.4;
/// A lead time is the expected run, times the job's part of the cluster, times this.
const LEAD_PER_SIZE: f64 = 4.0;
/// It is at most this many expected runs.
const LONGEST_LEAD: f64 = 2.0;
/// What it costs to judge and sort one overdue class, in the steps of `pass.rs`.
const STEPS_PER_CLASS: usize = 8;

#[derive(Debug, Default)]
pub struct Ageing {
    /// The waiting classes, by when each is overdue.
    pub by_due: BTreeSet<(Time, ClassId)>,
    /// For each resource, the starts that no later one has undercut: how much they took, and when.
    starts: Vec<Vec<(u64, Time)>>,
    /// Until when jobs up to this part of the cluster may follow one that drained it, which spares another drain.
    convoy_until: Time,
    convoy_size: f64,
}

impl Ageing {
    fn note_passing(&mut self, need: &Vector, now: Time) {
        for (resource, amount) in need.iter() {
            self.starts
                .resize_with(self.starts.len().max(resource + 1), Vec::new);
            let starts = &mut self.starts[resource];
            starts.truncate(starts.partition_point(|&(other, _)| other < amount));
            starts.push((amount, now));
        }
    }
}

impl Scheduler {
    pub(crate) fn own_share(&self, class: &Class) -> &Share {
        &self.tree.shares[self.tree.shares[class.user].parent]
    }

    /// The part of the cluster that one start takes.
    pub(crate) fn size(&self, class: &Class) -> f64 {
        class.need.dominant_share(&self.tree.whole)
    }

    /// A user's quota is taken to be an equal part of the group's, between the users who wait.
    fn quota(&self, id: ShareId, resource: Resource) -> f64 {
        let share = &self.tree.shares[id];
        let group = &self.tree.shares[share.parent];
        match share.kind {
            Kind::User => group.exact_quota.get(resource) / group.line.len().max(1) as f64,
            Kind::Group | Kind::Own => share.exact_quota.get(resource),
        }
    }

    /// Whether one start of the class is more than the quota of its user, or of a group above.
    fn is_oversize(&self, class: &Class) -> bool {
        let exceeds = |id| {
            class
                .need
                .iter()
                .any(|(resource, need)| need as f64 > self.quota(id, resource))
        };
        self.tree.path(class.user).any(exceeds)
    }

    /// In each resource that the class needs, its group is allocated less than its quota, or nothing.
    pub(crate) fn is_below_quota(&self, class: &Class) -> bool {
        let own = self.own_share(class);
        class
            .need
            .iter()
            .all(|(resource, _)| own.allocated.get(resource) < own.quota.get(resource).max(1))
    }

    /// Whether the same user has waiting work of a higher priority.
    pub(crate) fn is_outranked(&self, class: &Class) -> bool {
        let first = self.lanes[class.user]
            .first()
            .map(|(position, ..)| position.priority);
        first < class.listed.map(|listing| listing.position.priority)
    }

    /// Keeps a backlog of large jobs from taking the cluster by age alone. Smaller tasks of the same group do not count
    /// towards its quota here, as they are what has been passing the job, unless they too went ahead.
    pub(crate) fn may_go_ahead(&self, class: &Class) -> bool {
        let rests = self.now < self.tree.shares[class.user].rests_until && self.is_oversize(class);
        let has_its_quota = |id: ShareId, resource, need| {
            let share = &self.tree.shares[id];
            let quota = self.quota(id, resource).max(1.0);
            if (share.allocated.get(resource) as f64) < quota {
                return false;
            }
            self.pass.spend(share.running_classes.len());
            let running = share
                .running_classes
                .iter()
                .map(|&other| &self.classes[other]);
            let counted =
                running.filter(|other| other.went_ahead || other.need.get(resource) >= need);
            let allocated =
                |other: &Class| other.allocated * self.shapes[other.shape].resources.get(resource);
            counted.map(allocated).sum::<u64>() as f64 >= quota
        };
        let is_served = |id| {
            class
                .need
                .iter()
                .any(|(resource, need)| has_its_quota(id, resource, need))
        };
        !self.is_outranked(class) && !rests && !self.tree.path(class.user).any(is_served)
    }

    /// Works out afresh how long a waiting class should run, and so when it is overdue.
    pub(crate) fn set_due(&mut self, id: ClassId) {
        let class = &self.classes[id];
        let policy = &self.tree.policy;
        let predict = |limit| match policy.has(Rule::Prediction) {
            true => self.tree.shares[class.user].run_times.predict(limit),
            false => limit,
        };
        let shortest = (SHORTEST_RUN_SECONDS * SECOND as f64) as Time;
        let expected_run = class
            .terms
            .time_limit
            .map_or(Time::MAX, |limit| predict(limit) + shortest);
        let allowed_wait = ((expected_run as f64 * PART_OF_RUN) as Time).min(policy.turn_after);
        let class = &mut self.classes[id];
        self.ageing.by_due.remove(&(class.overdue_at, id));
        if let Some(listing) = class.listed {
            class.expected_run = expected_run;
            class.overdue_at = listing.since + allowed_wait;
            self.ageing.by_due.insert((class.overdue_at, id));
        }
    }

    pub(crate) fn has_overdue_work(&self) -> bool {
        self.ageing
            .by_due
            .first()
            .is_some_and(|&(due, _)| due <= self.now)
    }

    /// Whether something smaller has started since the class began to wait. Among jobs of one size the fair
    /// order starves nobody, and ageing would only make it first come, first served.
    fn has_been_passed(&self, class: &Class) -> bool {
        class.need.iter().any(|(resource, amount)| {
            let mut starts = self.ageing.starts.get(resource).into_iter().flatten();
            starts
                .rfind(|start| start.0 < amount)
                .is_some_and(|&(_, at)| at >= class.waiting_since())
        })
    }

    fn joins_convoy(&self, class: &Class) -> bool {
        self.now < self.ageing.convoy_until
            && class.terms.time_limit.is_some()
            && (WHOLE_CLUSTER..=self.ageing.convoy_size).contains(&self.size(class))
    }

    /// Whether a class is overdue, and there is free room for it or it may reserve some.
    fn is_next_by_age(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let has_reserved = self
            .reservations
            .by_class
            .get(&id)
            .is_some_and(|it| it.is_overdue);
        let fits = || self.shapes[class.shape].find_node(&self.nodes).is_some();
        class.listed.is_some()
            && !has_reserved
            && self.has_been_passed(class)
            && (fits() || self.may_reserve(id, 1, |other| other.is_overdue))
            && (self.joins_convoy(class)
                || (class.overdue_at <= self.now && self.may_go_ahead(class)))
            && self.within_bounds(class).is_ok()
    }

    /// The greatest goes first: a convoy by its shortest, and then the rest by their waits over their expected runs.
    fn urgency(&self, class: &Class) -> (bool, u64) {
        if self.joins_convoy(class) {
            return (true, Time::MAX - class.expected_run);
        }
        let policy = &self.tree.policy;
        let run = if policy.has(Rule::ShortestFirst) {
            class.expected_run
        } else {
            Time::MAX
        };
        let counted = (run as f64)
            .min(policy.turn_after as f64 * LONGEST_RUN_COUNTED)
            .max(1.0);
        (
            false,
            ((self.now - class.waiting_since()) as f64 / counted).to_bits(),
        )
    }

    /// Starts the overdue classes that fit, and reserves room for as many of the rest as the bounds allow.
    pub(crate) fn serve_overdue(&mut self, out: &mut Effects) {
        if let Some(&(due, _)) = self.ageing.by_due.range((self.now + 1, 0)..).next() {
            self.wake_at(due);
        }
        let has_convoy = self.now < self.ageing.convoy_until;
        let by_age = self
            .reservations
            .by_class
            .values()
            .filter(|reservation| reservation.is_overdue);
        if !self.pass.may_search()
            || by_age.map(|it| it.placement.len()).sum::<usize>() >= self.nodes.up
        {
            return;
        }
        // Work that is about to pass an overdue job counts already, as once started it may be in the way for weeks.
        let has_overdue_work = self.has_overdue_work();
        for (_, shape) in self.shapes.iter().take_while(|_| has_overdue_work) {
            if shape.waiting > 0 && shape.find_node(&self.nodes).is_some() {
                self.ageing.note_passing(&shape.resources, self.now);
            }
        }
        let due = self
            .ageing
            .by_due
            .iter()
            .take_while(|&&(due, _)| has_convoy || due <= self.now);
        let due = due.inspect(|_| self.pass.spend(STEPS_PER_CLASS));
        let mut overdue: Vec<_> = due
            .map(|&(_, id)| id)
            .filter(|&id| self.is_next_by_age(id))
            .collect();
        overdue.sort_by_cached_key(|&id| self.urgency(&self.classes[id]));
        let most_effects = out.list.len() + MAX_STARTS_PER_TICK;
        // A wide gang may reserve only once the other reservations have gone, so none is made on its nodes meanwhile.
        let mut wanted: Option<Placement> = None;
        while let Some(id) = overdue
            .pop()
            .filter(|_| out.list.len() < most_effects && self.pass.may_search())
        {
            let shape = &self.shapes[self.classes[id].shape];
            let must_yield = wanted
                .as_ref()
                .is_some_and(|it| self.nodes.suits(it[0].0, &shape.resources, &shape.site));
            if !self.is_next_by_age(id) {
                continue;
            } else if let Some(placement) = self.place_in_the_open(id) {
                self.start(id, &placement, Start::Ahead, out);
                let urgency = |id: ClassId| {
                    self.classes[id]
                        .listed
                        .map(|_| self.urgency(&self.classes[id]))
                };
                overdue.insert(
                    overdue.partition_point(|&other| urgency(other) < urgency(id)),
                    id,
                );
            } else if !must_yield && !self.has_room_past_tiny_task_limit(&self.classes[id]) {
                let refused = self.reserve_overdue(id, self.lead_time(&self.classes[id]));
                wanted = wanted.or(refused);
            }
        }
    }

    /// A job that is larger than its quota is promised a start some way off. Shorter work fills the time, and would
    /// otherwise wait behind it.
    fn lead_time(&self, class: &Class) -> Time {
        let policy = &self.tree.policy;
        let has_limit = class.terms.time_limit.is_some();
        if !policy.has(Rule::LeadTime)
            || !has_limit
            || !self.is_oversize(class)
            || self.joins_convoy(class)
        {
            return 0;
        }
        let runs = (self.size(class) * LEAD_PER_SIZE).min(LONGEST_LEAD);
        (class.expected_run.min(policy.turn_after) as f64 * runs) as Time
    }

    /// Notes that a class is starting, and returns until when it is then safe from reclaim. A job that is larger than
    /// its quota would otherwise be evicted as soon as it had had its turn to start.
    pub(crate) fn note_start(&mut self, id: ClassId, by: Start) -> Time {
        let reservation = self.cancel_reservation(id);
        self.classes[id].went_ahead = by == Start::Ahead;
        let class = &self.classes[id];
        self.ageing.note_passing(&class.need, self.now);
        // A job that joined a convoy begins none, or a backlog of such jobs would never let go.
        if let Some(reservation) = &reservation
            && self.tree.policy.has(Rule::Convoys)
            && reservation.since >= self.ageing.convoy_until
            && self.size(class) > WHOLE_CLUSTER
        {
            self.ageing.convoy_until = self.now + (self.now - reservation.since);
            self.ageing.convoy_size = self.size(class);
        }
        let has_turn = (reservation.is_some() || by == Start::Ahead) && self.is_oversize(class);
        if has_turn {
            self.now + self.tree.policy.turn_after
        } else {
            0
        }
    }

    /// A job that had a turn has ended. If it shut others out, its user's next such job waits as long as it ran, so that
    /// a backlog of them has half of the time at most.
    pub(crate) fn note_end_of_turn(&mut self, id: ClassId, began: Time) {
        let class = &self.classes[id];
        let was_shut_out = |other: &Class| {
            other.user != class.user
                && other.waiting_since() <= began
                && self.size(other) < self.size(class)
                && self.own_share(other).has_quota_for(&other.need)
                && self.within_bounds(other).is_ok()
        };
        let mut waiting = self
            .ageing
            .by_due
            .iter()
            .map(|&(_, other)| &self.classes[other]);
        if self.size(class) > SHUTS_OUT || waiting.any(was_shut_out) {
            let rests_until = &mut self.tree.shares[class.user].rests_until;
            *rests_until = self.now.max(*rests_until) + self.now.saturating_sub(began);
        }
    }
}

//! Ageing (R5): a job that smaller ones keep passing becomes overdue, and then goes ahead of the
//! fair order.
//!
//! The constants were chosen on logs and labs, and `bench/run rules` shows what each rule is worth.

use std::collections::BTreeSet;

use crate::grants::StartOrder;
use crate::pass::MAX_STARTS_PER_TICK;
use crate::place::Placement;
use crate::queue::{Class, ClassId};
use crate::tree::{Share, ShareId, ShareKind};
use crate::vector::{Resource, Vector};
use crate::{Effects, Rule, SECOND, Scheduler, Time};

/// A job is overdue when it has waited this part of its expected run.
const PART_OF_RUN: f64 = 0.333;
/// This is added to each expected run, so that jobs of seconds are left to the fair order.
const SHORTEST_RUN: Time = 30 * SECOND;
/// Expected runs count for urgency up to this part of `turn_after`, so that among long jobs the
/// oldest goes first.
const LONGEST_RUN_COUNTED: f64 = 0.333;
/// A job that needs more than this part of the cluster has had to drain nearly all of it.
const WHOLE_CLUSTER: f64 = 0.75;
/// What it costs to judge and sort one overdue class, in the steps of `pass.rs`.
const STEPS_PER_CLASS: usize = 8;

#[derive(Debug, Default)]
pub struct Ageing {
    /// The waiting classes, by when each is overdue.
    pub by_overdue_at: BTreeSet<(Time, ClassId)>,
    /// For each resource, the amounts that recent starts took, and when. An entry is dropped once a
    /// later start takes no more, so both rise along the list.
    starts: Vec<Vec<(u64, Time)>>,
    /// A job has drained the cluster. Until this time, jobs of up to `convoy_size` of the cluster
    /// may follow it, which saves another drain.
    convoy_until: Time,
    convoy_size: f64,
}

impl Ageing {
    fn note_passing(&mut self, need: &Vector, now: Time) {
        for (resource, amount) in need.iter() {
            if self.starts.len() <= resource {
                self.starts.resize_with(resource + 1, Vec::new);
            }
            let starts = &mut self.starts[resource];
            starts.truncate(starts.partition_point(|&(other, _)| other < amount));
            starts.push((amount, now));
        }
    }
}

impl Scheduler {
    /// The share of the jobs that are submitted to the class's own group.
    pub(crate) fn own_share(&self, class: &Class) -> &Share {
        &self.tree.shares[self.tree.shares[class.user].parent]
    }

    /// The part of the cluster that one start takes.
    pub(crate) fn cluster_fraction(&self, class: &Class) -> f64 {
        class.need.dominant_share(&self.tree.known_capacity)
    }

    /// A user's quota is taken to be an equal part of the group's, between the users who wait.
    pub(crate) fn quota(&self, id: ShareId, resource: Resource) -> f64 {
        let share = &self.tree.shares[id];
        let group = &self.tree.shares[share.parent];
        match share.kind {
            ShareKind::User => {
                group.exact_quota.get(resource) / group.waiting_children.len().max(1) as f64
            }
            ShareKind::Group | ShareKind::Own => share.exact_quota.get(resource),
        }
    }

    /// Whether the class's group is allocated less than its quota, or nothing, of each resource
    /// that the class needs.
    pub(crate) fn is_below_quota(&self, class: &Class) -> bool {
        let own = self.own_share(class);
        let is_below = |(resource, _)| own.allocated.get(resource) < own.quota.get(resource).max(1);
        class.need.iter().all(is_below)
    }

    /// Whether the same user has waiting work of a higher priority.
    pub(crate) fn is_outranked(&self, class: &Class) -> bool {
        let first = self.user_queues[class.user]
            .first()
            .map(|(position, ..)| position.priority);
        first < class.head.map(|head| head.position.priority)
    }

    /// Whether a class may go ahead of the fair order. This keeps a backlog of large jobs from
    /// taking the cluster by age alone.
    pub(crate) fn may_go_ahead(&self, class: &Class) -> bool {
        let is_cooling_down =
            self.now < self.tree.shares[class.user].cooldown_until && self.is_oversize(class);
        let is_served = |id| {
            let mut need = class.need.iter();
            need.any(|(resource, amount)| self.large_jobs_fill_quota(id, resource, amount))
        };
        !self.is_outranked(class) && !is_cooling_down && !self.tree.path(class.user).any(is_served)
    }

    /// Whether a share's quota is filled by jobs that need at least `amount`, or that went ahead.
    /// Its other jobs do not count, as they are what has been passing the large one.
    fn large_jobs_fill_quota(&self, id: ShareId, resource: Resource, amount: u64) -> bool {
        let share = &self.tree.shares[id];
        let quota = self.quota(id, resource).max(1.0);
        if (share.allocated.get(resource) as f64) < quota {
            return false;
        }
        self.pass.spend(share.running_classes.len());
        let mut allocated = 0;
        for &id in &share.running_classes {
            let class = &self.classes[id];
            if class.went_ahead || class.need.get(resource) >= amount {
                allocated += class.allocated * self.resources_of(id).get(resource);
            }
        }
        allocated as f64 >= quota
    }

    /// Works out afresh how long a waiting class should run, and so when it is overdue.
    pub(crate) fn update_overdue_at(&mut self, id: ClassId) {
        let class = &self.classes[id];
        let policy = &self.tree.policy;
        let run_times = &self.tree.shares[class.user].run_times;
        let expected_run = match class.terms.time_limit {
            None => Time::MAX,
            Some(limit) if policy.has(Rule::Prediction) => run_times.predict(limit) + SHORTEST_RUN,
            Some(limit) => limit + SHORTEST_RUN,
        };
        let allowed_wait = ((expected_run as f64 * PART_OF_RUN) as Time).min(policy.turn_after);
        let class = &mut self.classes[id];
        self.ageing.by_overdue_at.remove(&(class.overdue_at, id));
        if let Some(head) = class.head {
            class.expected_run = expected_run;
            class.overdue_at = head.since + allowed_wait;
            self.ageing.by_overdue_at.insert((class.overdue_at, id));
        }
    }

    pub(crate) fn has_overdue_work(&self) -> bool {
        self.ageing
            .by_overdue_at
            .first()
            .is_some_and(|&(due, _)| due <= self.now)
    }

    /// Whether something smaller has started since the class began to wait. Among jobs of one size
    /// the fair order starves nobody, and ageing would only make it first come, first served.
    fn has_been_passed(&self, class: &Class) -> bool {
        class.need.iter().any(|(resource, amount)| {
            let mut starts = self.ageing.starts.get(resource).into_iter().flatten();
            let last_smaller = starts.rfind(|&&(taken, _)| taken < amount);
            last_smaller.is_some_and(|&(_, at)| at >= class.waiting_since())
        })
    }

    pub(crate) fn joins_convoy(&self, class: &Class) -> bool {
        self.now < self.ageing.convoy_until
            && class.terms.time_limit.is_some()
            && (WHOLE_CLUSTER..=self.ageing.convoy_size).contains(&self.cluster_fraction(class))
    }

    /// Whether a class is overdue, and there is free room for it or it may reserve some.
    fn is_next_by_age(&self, id: ClassId) -> bool {
        let class = &self.classes[id];
        let reservation = self.reservations.by_class.get(&id);
        let has_reserved = reservation.is_some_and(|reservation| reservation.is_overdue);
        let fits = || self.shapes[class.shape].find_node(&self.nodes).is_some();
        class.head.is_some()
            && !has_reserved
            && self.has_been_passed(class)
            && (fits() || self.may_reserve(id, 1, |other| other.is_overdue))
            && (self.joins_convoy(class)
                || (class.overdue_at <= self.now && self.may_go_ahead(class)))
            && self.within_bounds(class).is_ok()
    }

    /// Orders overdue classes, the greatest first: a convoy by its shortest, and then the rest by
    /// their waits over their expected runs.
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
        let longest_counted = policy.turn_after as f64 * LONGEST_RUN_COUNTED;
        let counted = (run as f64).min(longest_counted).max(1.0);
        let waited = (self.now - class.waiting_since()) as f64;
        // The bits of floats that are not negative sort as the floats do.
        (false, (waited / counted).to_bits())
    }

    /// Starts the overdue classes that fit, and reserves room for as many of the rest as the bounds
    /// allow.
    pub(crate) fn serve_overdue(&mut self, out: &mut Effects) {
        if let Some(&(due, _)) = self.ageing.by_overdue_at.range((self.now + 1, 0)..).next() {
            self.wake_at(due);
        }
        if !self.pass.may_search() || self.nodes_reserved_by_age() >= self.nodes.up {
            return;
        }
        if self.has_overdue_work() {
            self.note_work_about_to_pass();
        }
        let mut overdue = self.overdue_classes();
        let most_effects = out.list.len() + MAX_STARTS_PER_TICK;
        // A wide gang may reserve only once the other reservations have gone, so none is made on
        // its nodes meanwhile.
        let mut wanted: Option<Placement> = None;
        while out.list.len() < most_effects && self.pass.may_search() {
            let Some(id) = overdue.pop() else {
                break;
            };
            if !self.is_next_by_age(id) {
                continue;
            }
            if let Some(placement) = self.place_in_open_room(id) {
                self.start(id, &placement, StartOrder::Ahead, out);
                self.insert_by_urgency(&mut overdue, id);
                continue;
            }
            let class = &self.classes[id];
            let shape = &self.shapes[class.shape];
            let must_yield = wanted.as_ref().is_some_and(|wanted| {
                let (node, _) = wanted[0];
                self.nodes.suits(node, &shape.resources, &shape.selector)
            });
            if !must_yield && !self.has_room_past_tiny_task_limit(class) {
                let refused = self.reserve_overdue(id, self.lead_time(class));
                wanted = wanted.or(refused);
            }
        }
    }

    fn nodes_reserved_by_age(&self) -> usize {
        let reservations = self.reservations.by_class.values();
        let overdue = reservations.filter(|reservation| reservation.is_overdue);
        overdue.map(|reservation| reservation.placement.len()).sum()
    }

    /// Work that is about to pass an overdue job counts already, as once started it may be in the
    /// way for weeks.
    fn note_work_about_to_pass(&mut self) {
        for (_, shape) in self.shapes.iter() {
            if shape.waiting > 0 && shape.find_node(&self.nodes).is_some() {
                self.ageing.note_passing(&shape.resources, self.now);
            }
        }
    }

    /// The classes that may go ahead of the fair order now, the most urgent last.
    fn overdue_classes(&self) -> Vec<ClassId> {
        // A class need not be overdue to join a convoy.
        let has_convoy = self.now < self.ageing.convoy_until;
        let mut overdue = Vec::new();
        for &(due, id) in &self.ageing.by_overdue_at {
            if due > self.now && !has_convoy {
                break;
            }
            self.pass.spend(STEPS_PER_CLASS);
            if self.is_next_by_age(id) {
                overdue.push(id);
            }
        }
        overdue.sort_by_cached_key(|&id| self.urgency(&self.classes[id]));
        overdue
    }

    /// Puts a class that has just started back among the overdue, as its next request may be
    /// overdue too.
    fn insert_by_urgency(&self, overdue: &mut Vec<ClassId>, id: ClassId) {
        let urgency = |id: ClassId| {
            let class = &self.classes[id];
            class.head.map(|_| self.urgency(class))
        };
        let own = urgency(id);
        let index = overdue.partition_point(|&other| urgency(other) < own);
        overdue.insert(index, id);
    }

    /// Notes that a class is starting, and returns the end of its turn, or 0 if it has none.
    /// Without a turn, an oversize job would be evicted as soon as it had started.
    pub(crate) fn note_start(&mut self, id: ClassId, order: StartOrder) -> Time {
        let reservation = self.cancel_reservation(id);
        self.classes[id].went_ahead = order == StartOrder::Ahead;
        let class = &self.classes[id];
        self.ageing.note_passing(&class.need, self.now);
        // A job that joined a convoy begins none, or a backlog of such jobs would never let go.
        if let Some(reservation) = &reservation
            && self.tree.policy.has(Rule::Convoys)
            && reservation.since >= self.ageing.convoy_until
            && self.cluster_fraction(class) > WHOLE_CLUSTER
        {
            self.ageing.convoy_until = self.now + (self.now - reservation.since);
            self.ageing.convoy_size = self.cluster_fraction(class);
        }
        let has_turn =
            (reservation.is_some() || order == StartOrder::Ahead) && self.is_oversize(class);
        if has_turn {
            self.now + self.tree.policy.turn_after
        } else {
            0
        }
    }
}

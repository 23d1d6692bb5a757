//! Gangs: which pods go through the gate together, and when.
//!
//! The scheduler grants a gang's tasks all at once, but they must all be of one size. So a gang
//! whose pods differ, such as a launcher and its workers, is split into parts. Each part is a job,
//! the parts ask for room one after another, and no gate is lifted until every part has its room.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use weir_core::{SECOND, Wait};
use weir_protocol::units::{CPU, GPU, MEM, Micros};
use weir_protocol::{JobId, Reason, ReasonCode, Resources};
use weir_records::RequestKey;

use super::jobs::{Lift, group_of};
use super::maxima::group_over_max;
use super::{Gang, Needs, Phase, PodDriver, TrackedPod, Uid};
use crate::engine::Engine;

/// A gang of unknown size counts as whole once no pod has joined it for this long. Operators make
/// several a second.
const WHOLE_AFTER: Micros = 3 * SECOND;
/// One gang at a time may keep the room of some parts this long while it waits for the rest. Two
/// that did could each wait for the room that the other has.
const LONG_WAIT: PartialWait = PartialWait {
    lasts: 600 * SECOND,
    pause: 600 * SECOND,
};
/// Any other gang keeps its room only for long enough to see whether the rest is free at once.
const SHORT_WAIT: PartialWait = PartialWait {
    lasts: 2 * SECOND,
    pause: 15 * SECOND,
};

/// How long a gang may keep the room of some parts while it waits for the rest.
#[derive(Clone, Copy, PartialEq)]
struct PartialWait {
    lasts: Micros,
    /// How long a gang that has given its room back waits before it asks again.
    pause: Micros,
}

/// How far a gang has come in getting room for all its parts.
#[derive(Default)]
pub struct Assembly {
    /// Set while some parts have room and the rest do not, with when that must end.
    partial_wait: Option<(PartialWait, Micros)>,
    paused_until: Micros,
    /// Why those of its pods wait that are not asking for room.
    cause: String,
}

#[derive(PartialEq)]
pub enum Membership<'a> {
    Alone,
    Gang(&'a Uid),
    /// One of its owners may be a gang, and has yet to be heard of.
    Unknown,
}

/// Whether two pods can be tasks of one job. They may still differ in what only Kubernetes sees,
/// such as volumes.
fn are_interchangeable(first: &Needs, second: &Needs) -> bool {
    *first
        == Needs {
            likeness: first.likeness,
            ..second.clone()
        }
}

impl PodDriver {
    pub(super) fn membership<'a>(&self, tracked: &'a TrackedPod) -> Membership<'a> {
        for owner in &tracked.pod.needs.owners {
            match self.owners.get(owner) {
                Some(Some(_)) => return Membership::Gang(owner),
                Some(None) => {}
                None => return Membership::Unknown,
            }
        }
        Membership::Alone
    }

    pub(super) fn why_gang_waits(&self, key: &Uid) -> Reason {
        let cause = self
            .assemblies
            .get(key)
            .map_or("it waits for its gang", |assembly| &assembly.cause);
        Reason::new(ReasonCode::Gang, cause)
    }

    /// Gives jobs to a gang's pods. As many gated pods go together as the gang lacks, so a
    /// replacement goes alone, and so does each pod beyond the gang's size.
    pub(super) fn form_gang(&mut self, key: &Uid, engine: &mut Engine) {
        let Some(Some(gang)) = self.owners.get(key).cloned() else {
            self.assemblies.remove(key);
            return;
        };
        let members = self.owned[key].iter().map(|(_, uid)| uid.clone());
        let members =
            members.filter(|uid| self.membership(&self.pods[uid]) == Membership::Gang(key));
        let (gated, through): (Vec<_>, Vec<_>) = members.partition(|uid| self.pods[uid].is_gated());
        let running = through
            .iter()
            .filter(|&uid| !self.pods[uid].pod.is_terminating)
            .count();
        let is_ready = |uid: &&Uid| self.pods[*uid].pod.phase == Phase::Gated { alone: true };
        let ready: Vec<_> = gated.iter().filter(is_ready).cloned().collect();

        for mut pods in self.split_by_needs(through) {
            pods.retain(|uid| self.pods[uid].job.is_none());
            if !pods.is_empty() {
                self.open(pods, &gang.name, Lift::WhenGranted, engine);
            }
        }
        if gang.size.is_some_and(|size| running >= size as usize) {
            self.assemblies.remove(key);
            self.dissolve_jobs_of(&gated, |_, lift| lift != Lift::WhenGranted, engine);
            for uid in ready {
                if self.pods[&uid].job.is_none() {
                    self.open(vec![uid], &gang.name, Lift::WhenGranted, engine);
                }
            }
            return;
        }

        let parts = match self.next_parts(key, &gang, &gated, ready, running, engine) {
            Ok(parts) => parts,
            Err(cause) => {
                self.assemblies.entry(key.clone()).or_default().cause = cause;
                Vec::new()
            }
        };
        let lift = Lift::WithGang {
            completes_it: running > 0,
        };
        let is_outdated = |members: &Vec<Uid>, old| old != lift || !parts.contains(members);
        self.dissolve_jobs_of(&gated, is_outdated, engine);
        self.assemble(key, &gang, &parts, lift, engine);
    }

    /// The pods that are to go through next, in parts and with the largest part first. The error
    /// says why none may.
    fn next_parts(
        &mut self,
        key: &Uid,
        gang: &Gang,
        gated: &[Uid],
        mut ready: Vec<Uid>,
        running: usize,
        engine: &Engine,
    ) -> Result<Vec<Vec<Uid>>, String> {
        let name = &gang.name;
        let now = engine.now();
        if let Some(assembly) = self
            .assemblies
            .get(key)
            .filter(|assembly| now < assembly.paused_until)
        {
            return Err(assembly.cause.clone());
        }
        let lacks = gang.size.map(|size| size as usize - running);
        if let Some(lacks) = lacks.filter(|&lacks| lacks <= ready.len()) {
            ready.truncate(lacks);
        } else if let Some(size) = gang.size
            && running + ready.len() + (gang.succeeded as usize) < size as usize
        {
            return Err(format!("the gang {name} goes when it has its {size} pods"));
        } else if ready.len() < gated.len() {
            return Err(format!(
                "another scheduling gate holds a pod of the gang {name}"
            ));
        } else if let Some(newest) = gated.iter().map(|uid| self.pods[uid].heard_at).max()
            && now < newest + WHOLE_AFTER
        {
            self.gang_timers.insert((newest + WHOLE_AFTER, key.clone()));
            return Err(format!(
                "the gang {name} goes when no more pods are joining it"
            ));
        }

        let mut parts = self.split_by_needs(ready);
        if parts.len() > 1 {
            let all = parts.concat();
            if let Some(bound) = self.bound_that_excludes(&all, engine) {
                self.await_nodes.insert(all[0].clone());
                return Err(format!("the gang {name} needs more {bound}"));
            }
        }
        // The largest part is the hardest to find room for, and no room idles while it waits.
        parts.sort_by_cached_key(|pods| {
            let total = self.total_of(pods);
            Reverse([GPU, CPU, MEM].map(|resource| total.get(resource)))
        });
        Ok(parts)
    }

    /// Asks for the first part that has no room yet, or lets the gang through if all have.
    fn assemble(
        &mut self,
        key: &Uid,
        gang: &Gang,
        parts: &[Vec<Uid>],
        lift: Lift,
        engine: &mut Engine,
    ) {
        let Some(waiting) = parts
            .iter()
            .position(|pods| self.pods[&pods[0]].grant.is_none())
        else {
            self.assemblies.entry(key.clone()).or_default().partial_wait = None;

            for uid in parts.iter().flatten() {
                self.lift(uid, engine);
                // Any pods beyond the gang's size may now follow.
                self.review_later(uid);
            }
            return;
        };
        if self.pods[&parts[waiting][0]].job.is_none() {
            self.open(parts[waiting].clone(), &gang.name, lift, engine);
        }
        let assembly = self.assemblies.entry(key.clone()).or_default();
        assembly.cause = format!("the gang {} waits for room for its other pods", gang.name);
        if waiting == 0 {
            assembly.partial_wait = None;
            return;
        }
        let now = engine.now();
        let is_long_wait_taken = self.assemblies.values().any(|other| {
            other
                .partial_wait
                .is_some_and(|(partial_wait, _)| partial_wait == LONG_WAIT)
        });
        let assembly = self
            .assemblies
            .get_mut(key)
            .expect("it has just been entered");
        let new_wait = if is_long_wait_taken {
            SHORT_WAIT
        } else {
            LONG_WAIT
        };
        let (partial_wait, ends) = *assembly
            .partial_wait
            .get_or_insert((new_wait, now + new_wait.lasts));
        self.gang_timers.insert((ends, key.clone()));

        let waiting_job = self.pods[&parts[waiting][0]]
            .job
            .filter(|&job| engine.jobs[job].wanted > 0);
        let wait = waiting_job.map(|job| engine.broker.wait_of(RequestKey::sole(job)));
        if now >= ends || matches!(wait, Some(Wait::Impossible(_))) {
            let pod = &self.pods[&parts[waiting][0]].pod.name;
            let cause = format!(
                "the gang {} found no room for pod {pod}, and will try again",
                gang.name
            );
            let paused_until = now + partial_wait.pause;
            self.assemblies.insert(
                key.clone(),
                Assembly {
                    partial_wait: None,
                    paused_until,
                    cause,
                },
            );
            self.gang_timers.insert((paused_until, key.clone()));
            self.dissolve_jobs_of(&parts.concat(), |_, _| true, engine);
        }
    }

    /// Says what would keep these pods from ever running at once, as the end of a sentence.
    fn bound_that_excludes(&self, pods: &[Uid], engine: &Engine) -> Option<String> {
        let total = self.total_of(pods);
        let capacity = engine.broker.capacity();
        if let Some((resource, _)) = total
            .0
            .iter()
            .find(|&(name, &amount)| amount > capacity.get(name))
        {
            return Some(format!("{resource} than the nodes have"));
        }
        let group = group_of(&self.pods[&pods[0]].pod.namespace, engine.config());
        let (group, resource) = group_over_max(&engine.config().rules, &group, &total, &[])?;
        Some(format!("{resource} than the max of group `{group}`"))
    }

    pub(super) fn total_of(&self, pods: &[Uid]) -> Resources {
        let mut total = Resources::default();
        for (name, &amount) in pods
            .iter()
            .flat_map(|uid| &self.pods[uid].pod.needs.resources.0)
        {
            let sum = total.0.entry(name.clone()).or_default();
            *sum = sum.saturating_add(amount);
        }
        total
    }

    fn split_by_needs(&self, pods: Vec<Uid>) -> Vec<Vec<Uid>> {
        let needs = |uid: &Uid| &self.pods[uid].pod.needs;
        let mut parts = Vec::<Vec<Uid>>::new();
        for uid in pods {
            match parts
                .iter_mut()
                .find(|part| are_interchangeable(needs(&part[0]), needs(&uid)))
            {
                Some(part) => part.push(uid),
                None => parts.push(vec![uid]),
            }
        }
        parts
    }

    fn dissolve_jobs_of(
        &mut self,
        pods: &[Uid],
        is_outdated: impl Fn(&Vec<Uid>, Lift) -> bool,
        engine: &mut Engine,
    ) {
        let jobs: BTreeSet<JobId> = pods.iter().filter_map(|uid| self.pods[uid].job).collect();
        for id in jobs {
            let job = engine.jobs[id].pods();
            if is_outdated(&job.members, job.lift) {
                self.dissolve(
                    id,
                    "its gang changed, or found room for only some of its pods",
                    engine,
                );
            }
        }
    }

    pub(super) fn pass_gang_timers(&mut self, now: Micros) {
        while self.gang_timers.first().is_some_and(|&(at, _)| at <= now) {
            self.owners_to_review
                .extend(self.gang_timers.pop_first().map(|(_, key)| key));
        }
    }
}

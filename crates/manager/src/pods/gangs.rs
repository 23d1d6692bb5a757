//! Gangs: which pods go through the gate together, and when.
//!
//! The scheduler grants a gang's tasks all at once, but they must all be of one size. So a gang whose pods differ, such
//! as a launcher and its workers, is split into parts. Each part is a job, the parts ask for room one after another,
//! and no gate is lifted until every part has its room.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use weir_core::SECOND;
use weir_protocol::units::{CPU, GPU, MEM, Micros};
use weir_protocol::{JobId, Reason, ReasonCode, Resources};

use super::jobs::{Release, group_of, part};
use super::maxima::group_over_max;
use super::placing::nodes_to_avoid;
use super::{Entry, Needs, Phase, Pods, Uid};
use crate::cluster::Cluster;

/// A gang of unknown size counts as whole once no pod has joined it for this long. Operators make several a second.
const WHOLE_AFTER: Micros = 3 * SECOND;
/// One gang at a time may keep the room of some parts this long while it waits for the rest. Two that did could each
/// wait for the room that the other has.
const LONG_HOLD: Hold = Hold {
    lasts: 600 * SECOND,
    pause: 600 * SECOND,
};
/// Any other gang keeps its room only for long enough to see whether the rest is free at once.
const SHORT_HOLD: Hold = Hold {
    lasts: 2 * SECOND,
    pause: 15 * SECOND,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Gang {
    pub name: String,
    /// How many pods must run at once, if anything says so.
    pub size: Option<u32>,
    /// Pods that have succeeded, and that `size` still counts. They may never be made again, or may be of an earlier run.
    pub succeeded: u32,
}

#[derive(Clone, Copy, PartialEq)]
struct Hold {
    lasts: Micros,
    /// How long a gang that has given its room back waits before it asks again.
    pause: Micros,
}

/// How far a gang has come in getting room for all its parts.
#[derive(Default)]
pub struct Assembly {
    /// With when it ends.
    hold: Option<(Hold, Micros)>,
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

/// Whether two pods can be tasks of one job. They may still differ in what only Kubernetes sees, such as volumes.
fn are_interchangeable(first: &Needs, second: &Needs) -> bool {
    *first
        == Needs {
            likeness: first.likeness,
            ..second.clone()
        }
}

impl Pods {
    pub(super) fn membership<'a>(&self, entry: &'a Entry) -> Membership<'a> {
        for owner in &entry.pod.needs.owners {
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

    /// Gives jobs to a gang's pods. As many gated pods go together as the gang lacks, so a replacement goes alone, and
    /// so does each pod beyond the gang's size.
    pub(super) fn form_gang(&mut self, key: &Uid, cluster: &mut Cluster) {
        let Some(Some(gang)) = self.owners.get(key).cloned() else {
            self.assemblies.remove(key);
            return;
        };
        let members = self.owned[key].iter().map(|(_, uid)| uid.clone());
        let members =
            members.filter(|uid| self.membership(&self.entries[uid]) == Membership::Gang(key));
        let (gated, through): (Vec<_>, Vec<_>) =
            members.partition(|uid| self.entries[uid].is_gated());
        let running = through
            .iter()
            .filter(|&uid| !self.entries[uid].pod.is_terminating)
            .count();
        let is_ready = |uid: &&Uid| self.entries[*uid].pod.phase == Phase::Gated { alone: true };
        let ready: Vec<_> = gated.iter().filter(is_ready).cloned().collect();

        for mut pods in self.split_by_needs(through) {
            pods.retain(|uid| self.entries[uid].job.is_none());
            if !pods.is_empty() {
                self.open(pods, &gang.name, Release::WhenGranted, cluster);
            }
        }
        if gang.size.is_some_and(|size| running >= size as usize) {
            self.assemblies.remove(key);
            self.dissolve_jobs_of(
                &gated,
                |_, release| release != Release::WhenGranted,
                cluster,
            );
            for uid in ready {
                if self.entries[&uid].job.is_none() {
                    self.open(vec![uid], &gang.name, Release::WhenGranted, cluster);
                }
            }
            return;
        }

        let parts = match self.next_parts(key, &gang, &gated, ready, running, cluster) {
            Ok(parts) => parts,
            Err(cause) => {
                self.assemblies.entry(key.clone()).or_default().cause = cause;
                Vec::new()
            }
        };
        let release = Release::WithGang {
            completes_it: running > 0,
        };
        let is_outdated = |members: &Vec<Uid>, old| old != release || !parts.contains(members);
        self.dissolve_jobs_of(&gated, is_outdated, cluster);
        self.assemble(key, &gang, &parts, release, cluster);
    }

    /// The pods that are to go through next, in parts and with the largest part first. The error says why none may.
    fn next_parts(
        &mut self,
        key: &Uid,
        gang: &Gang,
        gated: &[Uid],
        mut ready: Vec<Uid>,
        running: usize,
        cluster: &Cluster,
    ) -> Result<Vec<Vec<Uid>>, String> {
        let (name, now) = (&gang.name, cluster.broker.now);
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
        } else if let Some(newest) = gated.iter().map(|uid| self.entries[uid].heard_at).max()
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
            if let Some(bound) = self.bound_that_excludes(&all, cluster) {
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
        release: Release,
        cluster: &mut Cluster,
    ) {
        let Some(waiting) = parts
            .iter()
            .position(|pods| self.entries[&pods[0]].grant.is_none())
        else {
            self.assemblies.entry(key.clone()).or_default().hold = None;
            let reserved = nodes_to_avoid(&cluster.broker);
            for uid in parts.iter().flatten() {
                self.lift(uid, reserved.clone());
                // Any pods beyond the gang's size may now follow.
                self.review(uid);
            }
            return;
        };
        if self.entries[&parts[waiting][0]].job.is_none() {
            self.open(parts[waiting].clone(), &gang.name, release, cluster);
        }
        let assembly = self.assemblies.entry(key.clone()).or_default();
        assembly.cause = format!("the gang {} waits for room for its other pods", gang.name);
        if waiting == 0 {
            assembly.hold = None;
            return;
        }
        let now = cluster.broker.now;
        let is_long_hold_taken = self
            .assemblies
            .values()
            .any(|other| other.hold.is_some_and(|(hold, _)| hold == LONG_HOLD));
        let assembly = self
            .assemblies
            .get_mut(key)
            .expect("it has just been entered");
        let new_hold = if is_long_hold_taken {
            SHORT_HOLD
        } else {
            LONG_HOLD
        };
        let (hold, ends) = *assembly
            .hold
            .get_or_insert((new_hold, now + new_hold.lasts));
        self.gang_timers.insert((ends, key.clone()));

        let waiting_job = self.entries[&parts[waiting][0]]
            .job
            .filter(|(job, _)| self.jobs[job].is_wanted);
        let reason = waiting_job.map(|(job, _)| cluster.broker.why(part(job)));
        if now >= ends || reason.is_some_and(|reason| reason.code == ReasonCode::CannotFit) {
            let pod = &self.entries[&parts[waiting][0]].pod.name;
            let cause = format!(
                "the gang {} found no room for pod {pod}, and will try again",
                gang.name
            );
            let paused_until = now + hold.pause;
            self.assemblies.insert(
                key.clone(),
                Assembly {
                    hold: None,
                    paused_until,
                    cause,
                },
            );
            self.gang_timers.insert((paused_until, key.clone()));
            self.dissolve_jobs_of(&parts.concat(), |_, _| true, cluster);
        }
    }

    /// Says what would keep these pods from ever running at once, as the end of a sentence.
    fn bound_that_excludes(&self, pods: &[Uid], cluster: &Cluster) -> Option<String> {
        let total = self.total_of(pods);
        let capacity = cluster.broker.capacity();
        if let Some((resource, _)) = total
            .0
            .iter()
            .find(|&(name, &amount)| amount > capacity.get(name))
        {
            return Some(format!("{resource} than the nodes have"));
        }
        let group = group_of(&self.entries[&pods[0]].pod.namespace, cluster.config());
        let (group, resource) = group_over_max(&cluster.config().rules, &group, &total, &[])?;
        Some(format!("{resource} than the max of group `{group}`"))
    }

    pub(super) fn total_of(&self, pods: &[Uid]) -> Resources {
        let mut total = Resources::default();
        for (name, &amount) in pods
            .iter()
            .flat_map(|uid| &self.entries[uid].pod.needs.resources.0)
        {
            let sum = total.0.entry(name.clone()).or_default();
            *sum = sum.saturating_add(amount);
        }
        total
    }

    fn split_by_needs(&self, pods: Vec<Uid>) -> Vec<Vec<Uid>> {
        let needs = |uid: &Uid| &self.entries[uid].pod.needs;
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
        is_outdated: impl Fn(&Vec<Uid>, Release) -> bool,
        cluster: &mut Cluster,
    ) {
        let jobs: BTreeSet<JobId> = pods
            .iter()
            .filter_map(|uid| Some(self.entries[uid].job?.0))
            .collect();
        for id in jobs {
            if is_outdated(&self.jobs[&id].members, self.jobs[&id].release) {
                self.dissolve(
                    id,
                    "its gang changed, or found room for only some of its pods",
                    cluster,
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

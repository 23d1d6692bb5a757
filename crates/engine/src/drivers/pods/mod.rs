//! Drives the jobs of Kubernetes mode. A pod is a job, and so are the pods of a gang that go
//! together. A grant lifts a pod's scheduling gate. Kubernetes then places the pod, and the grant
//! follows it.

mod changes;
mod gangs;
mod jobs;
mod maxima;
mod placing;
mod reasons;
mod restart;
mod stuck;
mod tracking;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use weir_protocol::JobId;
use weir_protocol::agent::GrantId;
use weir_protocol::units::Micros;

pub use self::changes::{Change, Gang, Needs, Node, Order, Phase, Pod, SITE_LABEL, Site, Uid};
use self::gangs::Assembly;
pub(crate) use self::jobs::PodJob;
use self::maxima::Unplaced;
use self::reasons::Notices;
pub use self::restart::end_unfinished_jobs;
use crate::alarms::Alarms;
use crate::engine::Engine;
use crate::jobs::Driver;

/// When a pod was made, which is known only to the second, and then how many were heard of before
/// it.
type Rank = (Micros, u64);

struct TrackedPod {
    pod: Pod,
    rank: Rank,
    heard_at: Micros,
    job: Option<JobId>,
    /// Its place among its job's pods.
    position: u32,
    grant: Option<GrantId>,
    /// The order to lift its gate has gone out, though the pod may still look gated.
    is_lifted: bool,
    /// Why it has given its grant up, if it is past the gate and Kubernetes does not place it.
    stuck: Option<String>,
    /// Its time before this is already in the accounts.
    counted_until: Micros,
}

impl TrackedPod {
    fn is_gated(&self) -> bool {
        !self.is_lifted && matches!(self.pod.phase, Phase::Gated { .. })
    }

    fn is_bound(&self) -> bool {
        matches!(self.pod.phase, Phase::Bound { .. })
    }
}

#[derive(Default)]
pub(crate) struct PodDriver {
    pods: FxHashMap<Uid, TrackedPod>,
    pods_of_grants: FxHashMap<GrantId, Uid>,
    /// How many changes to pods have been heard of.
    heard: u64,
    /// When the last controller that had this store stopped.
    resumes_from: Micros,
    to_review: BTreeSet<(Rank, Uid)>,
    /// The pods that must be reviewed when nodes change.
    await_nodes: BTreeSet<Uid>,
    /// The kinds of resource that some node has offered. Pods may name any, and the scheduler takes
    /// only so many.
    offered: FxHashSet<String>,

    /// What owns pods, such as Jobs and PodGroups, with the gang of each that is one.
    owners: FxHashMap<Uid, Option<Gang>>,
    /// The pods of each owner, oldest first.
    owned: FxHashMap<Uid, BTreeSet<(Rank, Uid)>>,
    /// The owners that have lost a pod, or have changed.
    owners_to_review: BTreeSet<Uid>,
    assemblies: FxHashMap<Uid, Assembly>,
    /// When gangs must be reviewed.
    gang_timers: BTreeSet<(Micros, Uid)>,

    /// For each likeness, the jobs that are gated and the pods that are stuck.
    gated: FxHashMap<u64, BTreeSet<JobId>>,
    stuck: FxHashMap<u64, BTreeSet<Uid>>,
    /// How many likenesses each namespace has stuck.
    stuck_kinds: FxHashMap<String, usize>,
    gated_daemons: BTreeSet<JobId>,
    unplaced: Unplaced,
    /// When each pod that is past the gate gives its grant up, unless it is placed.
    deadlines: Alarms<Uid>,
    /// When pods that were spared may be evicted again.
    retries: BTreeSet<Micros>,

    /// The pods that the last tick evicted, by the job that their room is for.
    victims: BTreeMap<JobId, Vec<Uid>>,
    /// The nodes that had reservations after the last tick, once that has been asked.
    reserved_nodes: Option<Arc<[String]>>,
    notices: Notices,
    orders: Vec<Order>,
}

impl PodDriver {
    pub fn new(resumes_from: Micros) -> Self {
        Self {
            resumes_from,
            ..Self::default()
        }
    }

    fn tracked_mut(&mut self, uid: &Uid) -> &mut TrackedPod {
        self.pods.get_mut(uid).expect("the pod is known")
    }

    fn review_later(&mut self, uid: &Uid) {
        if let Some(tracked) = self.pods.get(uid) {
            self.to_review.insert((tracked.rank, uid.clone()));
        }
    }

    /// Runs before the scheduler's tick, and after it.
    pub fn act(&mut self, engine: &mut Engine) {
        self.evict_victims(engine);
        self.pass_deadlines(engine);
        self.pass_gang_timers(engine.now());
        let mut newly_bound_on = BTreeSet::new();
        while !(self.to_review.is_empty() && self.owners_to_review.is_empty()) {
            // A gang is formed once for all its pods that are due, as that reads every one of them.
            let mut formed = FxHashSet::default();
            for (_, uid) in take(&mut self.to_review) {
                self.find_job(&uid, &mut formed, engine);
                newly_bound_on.extend(self.place(&uid, engine));
                self.note_if_unplaced(&uid, engine);
            }
            for owner in take(&mut self.owners_to_review) {
                if self.owned.get(&owner).is_none_or(BTreeSet::is_empty) {
                    self.owned.remove(&owner);
                    self.assemblies.remove(&owner);
                } else if !formed.contains(&owner) {
                    self.form_gang(&owner, engine);
                }
            }
        }
        placing::make_way(newly_bound_on, engine);
        self.update_maxima(engine);
        self.lift_daemons(engine);
        self.tell_reasons(engine);
        self.reserved_nodes = None;
    }

    /// The group of a namespace, or whether it is preemptible, may have changed.
    pub fn reconfigure(&mut self, engine: &mut Engine) {
        self.unplaced.forget_rules();
        self.owners_to_review
            .extend(self.assemblies.keys().cloned());
        let moved = engine.jobs.ids_where(|job| {
            matches!(job.driver, Driver::Pods(_)) && !job.agrees_with(engine.config())
        });
        for id in moved {
            self.dissolve(
                id,
                "the configuration changed, and its pods go on as a new job",
                engine,
            );
        }
    }

    pub fn wake_at(&self) -> Option<Micros> {
        let deadlines = [
            (!self.to_review.is_empty()).then_some(0),
            self.deadlines.next(),
            self.gang_timers.first().map(|&(at, _)| at),
            self.retries.first().copied(),
            self.notices.wake_at(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn take_orders(&mut self) -> Vec<Order> {
        take(&mut self.orders)
    }
}

impl Engine {
    /// Lends the driver the rest of the engine. Does nothing unless the cluster is in Kubernetes
    /// mode.
    pub(crate) fn with_pods(&mut self, act: impl FnOnce(&mut PodDriver, &mut Self)) {
        if let Some(mut pods) = self.pods.take() {
            act(&mut pods, self);
            self.pods = Some(pods);
        }
    }
}

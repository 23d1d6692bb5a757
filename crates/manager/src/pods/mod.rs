//! The job manager of Kubernetes mode. A pod is a job, and so are the pods of a gang that go together. A grant lets a
//! pod through; Kubernetes places it, and the grant follows. Nothing here knows Kubernetes' API.

mod gangs;
mod jobs;
mod maxima;
mod placing;
mod reasons;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc;
use weir_protocol::agent::{Condition, GrantId, Outcome};
use weir_protocol::units::Micros;
use weir_protocol::{Error, JobId, Resources};

use self::gangs::Assembly;
pub use self::gangs::Gang;
use self::jobs::Job;
pub(crate) use self::jobs::close_books;
use self::maxima::Unplaced;
use self::reasons::Telling;
use crate::Manager;
use crate::cluster::Cluster;
use crate::live::Watches;
use crate::store::NodeRow;

/// Followed by a site, it is a label of the nodes at that site.
pub const SITE_LABEL: &str = "weir.site.";

pub type Uid = Arc<str>;
/// Stands for a set of selectors and tolerations.
pub type Site = u64;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What is left for the pods that Weir manages.
    pub resources: Resources,
    pub sites: BTreeSet<Site>,
    pub is_ready: bool,
    pub is_cordoned: bool,
}

/// A pod whose needs change begins again, as a new job.
#[derive(Clone, Debug, PartialEq)]
pub struct Needs {
    pub resources: Resources,
    pub site: Site,
    pub priority: i32,
    pub preemptible: Option<bool>,
    pub time_limit: Option<Micros>,
    /// The keys of what may make it part of a gang, such as its PodGroup and its Job. The first that is a gang counts.
    /// Each includes the namespace, as a pod may name any owner.
    pub owners: Vec<Uid>,
    /// It belongs to a DaemonSet, and so does not wait for room.
    pub is_daemon: bool,
    /// The same for pods that Kubernetes would place alike.
    pub likeness: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// `alone` unless other gates hold it too.
    Gated {
        alone: bool,
    },
    /// With why Kubernetes cannot place it, if it has tried.
    Through(Option<String>),
    Bound {
        node: String,
        since: Micros,
    },
    Ended {
        exit_code: i32,
        at: Option<Micros>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub created: Micros,
    pub needs: Needs,
    pub phase: Phase,
    pub is_terminating: bool,
}

/// `None` for what has gone, or is no longer Weir's.
#[derive(Debug)]
pub enum Change {
    Node(String, Option<Node>),
    Pod(Uid, Option<Pod>),
    /// One of [`Needs::owners`], with its gang if it is one.
    Owner(Uid, Option<Option<Gang>>),
    /// These were not evicted, as one of them could not be.
    Spared {
        pods: Vec<Uid>,
        obstacle: Uid,
    },
    /// Its gate cannot be lifted, for this cause.
    Jammed(Uid, String),
}

#[derive(Debug)]
pub enum Order {
    /// With the nodes whose room is kept for other pods.
    Lift(Uid, Arc<[String]>),
    /// All of them, or none is of use. With the longest that they may take to stop.
    Evict(Vec<Uid>, Micros),
    /// Says why a pod waits.
    Tell(Uid, String),
}

/// When a pod was made, which is known only to the second, and then how many were heard of before it.
type Rank = (Micros, u64);

struct Entry {
    pod: Pod,
    rank: Rank,
    heard_at: Micros,
    /// With its place in it.
    job: Option<(JobId, u32)>,
    grant: Option<GrantId>,
    /// The order has gone out, though the pod may still look gated.
    is_lifted: bool,
    /// When it gives its grant up, unless it is placed.
    deadline: Option<Micros>,
    /// Why it has done so.
    stuck: Option<String>,
    /// Its time before this is already in the accounts.
    counted_until: Micros,
}

impl Entry {
    fn is_gated(&self) -> bool {
        !self.is_lifted && matches!(self.pod.phase, Phase::Gated { .. })
    }
}

pub struct Pods {
    entries: FxHashMap<Uid, Entry>,
    jobs: FxHashMap<JobId, Job>,
    owners: FxHashMap<Uid, Option<Gang>>,
    /// The pods of each owner, oldest first.
    owned: FxHashMap<Uid, BTreeSet<(Rank, Uid)>>,
    assemblies: FxHashMap<Uid, Assembly>,
    /// When gangs must be looked at again.
    gang_timers: BTreeSet<(Micros, Uid)>,
    /// The owners that have lost a pod, or have changed.
    owners_to_review: BTreeSet<Uid>,
    gated_daemons: BTreeSet<JobId>,
    unplaced: Unplaced,
    holders: FxHashMap<GrantId, Uid>,
    /// For each likeness, the pods that are stuck and the jobs that are gated.
    stuck: FxHashMap<u64, BTreeSet<Uid>>,
    gated: FxHashMap<u64, BTreeSet<JobId>>,
    /// How many likenesses each namespace has stuck.
    stuck_kinds: FxHashMap<String, usize>,
    deadlines: BTreeSet<(Micros, Uid)>,
    retries: BTreeSet<Micros>,
    /// The kinds of resource that some node has offered. Pods may name any, and the scheduler takes only so many.
    offered: FxHashSet<String>,
    /// The pods that must be looked at again when nodes change, and those that must be now.
    await_nodes: BTreeSet<Uid>,
    to_review: BTreeSet<(Rank, Uid)>,
    heard: u64,
    telling: Telling,
    /// When the controller that had this store last ran.
    resumes_from: Micros,
    changed: BTreeMap<JobId, bool>,
    watches: Watches,
    orders: Vec<Order>,
    /// It has at most a few orders for each pod.
    outlet: mpsc::UnboundedSender<Order>,
}

impl Pods {
    pub(crate) fn new(outlet: mpsc::UnboundedSender<Order>, resumes_from: Micros) -> Self {
        Self {
            entries: Default::default(),
            jobs: Default::default(),
            owners: Default::default(),
            owned: Default::default(),
            assemblies: Default::default(),
            gang_timers: Default::default(),
            owners_to_review: Default::default(),
            gated_daemons: Default::default(),
            unplaced: Default::default(),
            holders: Default::default(),
            stuck: Default::default(),
            gated: Default::default(),
            stuck_kinds: Default::default(),
            deadlines: Default::default(),
            retries: Default::default(),
            offered: Default::default(),
            await_nodes: Default::default(),
            to_review: Default::default(),
            heard: 0,
            telling: Default::default(),
            resumes_from,
            changed: Default::default(),
            watches: Default::default(),
            orders: Vec::new(),
            outlet,
        }
    }

    fn review(&mut self, uid: &Uid) {
        self.to_review
            .extend(self.entries.get(uid).map(|entry| (entry.rank, uid.clone())));
    }

    fn apply(&mut self, change: Change, cluster: &mut Cluster) {
        match change {
            Change::Node(name, node) => self.set_node(name, node, cluster),
            Change::Pod(uid, pod) => self.set_pod(uid, pod, cluster),
            Change::Owner(uid, owner) => {
                let old = match owner.clone() {
                    Some(gang) => self.owners.insert(uid.clone(), gang),
                    None => self.owners.remove(&uid),
                };
                if old != owner {
                    self.to_review
                        .extend(self.owned.get(&uid).into_iter().flatten().cloned());
                }
            }
            Change::Spared { pods, obstacle } => self.spare(&pods, &obstacle, cluster),
            Change::Jammed(uid, cause) => self.give_up(&uid, cause, cluster),
        }
    }

    fn set_node(&mut self, name: String, node: Option<Node>, cluster: &mut Cluster) {
        let mut row = NodeRow {
            name,
            removed: node.is_none(),
            ..NodeRow::default()
        };
        let old = cluster.broker.node_ever_named(&row.name);
        if let Some(Node {
            resources,
            sites,
            is_cordoned,
            ..
        }) = node.clone()
        {
            self.offered.extend(resources.0.keys().cloned());
            row.labels = sites
                .iter()
                .map(|site| (format!("{SITE_LABEL}{site}"), String::new()))
                .collect();
            (row.condition, row.drained) = (
                Condition {
                    resources,
                    ..Condition::default()
                },
                is_cordoned.then(|| "cordoned".into()),
            );
        } else {
            let lost: Vec<_> = old
                .into_iter()
                .flat_map(|id| cluster.broker.grants_on(id))
                .map(|(grant, _)| self.holders[&grant].clone())
                .collect();
            lost.iter().for_each(|uid| self.review(uid));
        }
        std::mem::take(&mut self.await_nodes)
            .iter()
            .for_each(|uid| self.review(uid));
        let name = row.name.clone();
        if let Err(error) = cluster
            .broker
            .set_foreign_node(row, node.is_some_and(|node| node.is_ready))
        {
            tracing::error!(node = name, %error, "a node's change was refused");
        }
    }

    fn set_pod(&mut self, uid: Uid, pod: Option<Pod>, cluster: &mut Cluster) {
        let (outcome, at) = match &pod {
            Some(Pod {
                phase: Phase::Ended { exit_code, at },
                ..
            }) => (Some(Outcome::Exited(*exit_code)), *at),
            // It never will run, so it need not hold anything until it has gone.
            Some(Pod {
                is_terminating: true,
                phase: Phase::Gated { .. } | Phase::Through(_),
                ..
            })
            | None => (None, None),
            Some(pod) => {
                if let Some((job, _)) = self
                    .entries
                    .get(&uid)
                    .filter(|old| old.pod.needs != pod.needs)
                    .and_then(|old| old.job)
                {
                    self.dissolve(
                        job,
                        "its pod's needs changed, and it goes on as a new job",
                        cluster,
                    );
                }
                self.disown(&uid);
                self.heard += 1;
                let rank = self
                    .entries
                    .get(&uid)
                    .map_or((pod.created, self.heard), |entry| entry.rank);
                for owner in &pod.needs.owners {
                    self.owned
                        .entry(owner.clone())
                        .or_default()
                        .insert((rank, uid.clone()));
                }
                match self.entries.get_mut(&uid) {
                    Some(entry) => entry.pod = pod.clone(),
                    None => {
                        self.telling.schedule(&uid, pod, cluster.broker.now);
                        let entry = Entry {
                            pod: pod.clone(),
                            rank,
                            heard_at: cluster.broker.now,
                            job: None,
                            grant: None,
                            is_lifted: false,
                            deadline: None,
                            stuck: None,
                            counted_until: self.resumes_from,
                        };
                        self.entries.insert(uid.clone(), entry);
                    }
                }
                return self.review(&uid);
            }
        };
        self.finish(&uid, outcome, at, cluster);
        self.disown(&uid);
        self.entries.remove(&uid);
        self.await_nodes.remove(&uid);
        self.note_if_unplaced(&uid);
    }

    /// Takes a pod from its owners' lists. What is left of a gang is then looked at again.
    fn disown(&mut self, uid: &Uid) {
        let Some(entry) = self.entries.get(uid) else {
            return;
        };
        for owner in &entry.pod.needs.owners {
            if let Some(siblings) = self.owned.get_mut(owner) {
                siblings.remove(&(entry.rank, uid.clone()));
                self.owners_to_review.insert(owner.clone());
            }
        }
    }

    /// Before the scheduler's tick, and after it.
    pub(crate) fn act(&mut self, cluster: &mut Cluster) {
        self.hear_broker(cluster);
        self.pass_deadlines(cluster);
        self.pass_gang_timers(cluster.broker.now);
        let mut crowded = BTreeSet::new();
        while !(self.to_review.is_empty() && self.owners_to_review.is_empty()) {
            // A gang is formed once for all its pods that are due, as that reads every one of them.
            let mut formed = FxHashSet::default();
            for (_, uid) in std::mem::take(&mut self.to_review) {
                self.find_job(&uid, &mut formed, cluster);
                crowded.extend(self.place(&uid, cluster));
                self.note_if_unplaced(&uid);
            }
            for owner in std::mem::take(&mut self.owners_to_review) {
                if self.owned.get(&owner).is_none_or(BTreeSet::is_empty) {
                    self.owned.remove(&owner);
                    self.assemblies.remove(&owner);
                } else if !formed.contains(&owner) {
                    self.form_gang(&owner, cluster);
                }
            }
        }
        self.make_way(crowded, cluster);
        self.update_maxima(cluster);
        self.lift_daemons(cluster);
        self.tell_reasons(cluster);
    }

    /// The group of a namespace, or whether it is preemptible, may have changed.
    pub(crate) fn reconfigure(&mut self, cluster: &mut Cluster) {
        self.unplaced.forget_rules();
        self.owners_to_review
            .extend(self.assemblies.keys().cloned());
        let moved: Vec<_> = self
            .jobs
            .iter()
            .filter(|(_, job)| !job.agrees_with(cluster.config()))
            .map(|(&id, _)| id)
            .collect();
        moved.into_iter().for_each(|id| {
            self.dissolve(
                id,
                "the configuration changed, and its pods go on as a new job",
                cluster,
            )
        });
    }

    pub(crate) fn wake_at(&self) -> Option<Micros> {
        let now = (!self.to_review.is_empty()).then_some(0);
        [
            now,
            self.deadlines.first().map(|&(at, _)| at),
            self.gang_timers.first().map(|&(at, _)| at),
            self.retries.first().copied(),
            self.telling.wake_at(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Only after the records are on disk.
    pub(crate) fn announce(&mut self) {
        self.orders
            .drain(..)
            .for_each(|order| _ = self.outlet.send(order));
        std::mem::take(&mut self.changed)
            .into_iter()
            .for_each(|(id, has_ended)| self.watches.notify(id, has_ended));
    }
}

impl Cluster {
    /// Does nothing unless the cluster is in Kubernetes mode.
    pub(crate) fn with_pods(&mut self, act: impl FnOnce(&mut Pods, &mut Self)) {
        if let Some(mut pods) = self.pods.take() {
            act(&mut pods, self);
            self.pods = Some(pods);
        }
    }
}

impl Manager {
    pub async fn node_names(&self) -> Result<Vec<String>, Error> {
        self.engine
            .call(|cluster, _| {
                Ok(cluster
                    .broker
                    .node_ids()
                    .map(|id| cluster.broker.node(id).name.clone())
                    .collect())
            })
            .await
    }

    /// Nothing is decided until all of them have been applied.
    pub async fn change_pods(&self, changes: Vec<Change>) -> Result<(), Error> {
        let apply = |pods: &mut Pods, cluster: &mut Cluster| {
            changes
                .into_iter()
                .for_each(|change| pods.apply(change, cluster))
        };
        self.engine
            .call(|cluster, _| {
                cluster.with_pods(apply);
                Ok(())
            })
            .await
    }
}

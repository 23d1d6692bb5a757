//! What the driver hears of Kubernetes, and what it asks of it. Nothing here knows Kubernetes' API.

use std::collections::BTreeSet;
use std::sync::Arc;

use weir_protocol::Resources;
use weir_protocol::units::Micros;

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
    /// The keys of what may make it part of a gang, such as its PodGroup and its Job. The first
    /// that is a gang counts. Each includes the namespace, as a pod may name any owner.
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
#[derive(Clone, Debug)]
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

#[derive(Clone, Debug)]
pub enum Order {
    /// With the nodes whose room is kept for other pods.
    Lift(Uid, Arc<[String]>),
    /// All of them, or none is of use. With the longest that they may take to stop.
    Evict(Vec<Uid>, Micros),
    /// Says why a pod waits.
    Tell(Uid, String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gang {
    pub name: String,
    /// How many pods must run at once, if anything says so.
    pub size: Option<u32>,
    /// Pods that have succeeded, and that `size` still counts. They may never be made again, or may
    /// be of an earlier run.
    pub succeeded: u32,
}

//! A run in Kubernetes mode, against a model of the API server, its scheduler and its kubelets.

use std::collections::BTreeMap;
use std::mem::take;

use weir_core::SECOND;
use weir_engine::Mode;
use weir_engine::commands::{ChangePods, Configure};
use weir_engine::pods::{Change, Gang, Needs, Node, Order, Phase, Pod, Uid, end_unfinished_jobs};
use weir_engine::queries::Diagnose;
use weir_protocol::units::{CPU, Micros};

use crate::dice::Dice;
use crate::manager::{Manager, START};
use crate::workload::{self, USERS, cpus};
use crate::{Detail, Tally};

/// Longer than a pod that Kubernetes says nothing of keeps its grant.
const FAULTS_LAST: Micros = 45 * SECOND;
/// A gang of several parts may wait twenty minutes between two tries.
const TIME_TO_END: Micros = 6 * 3600 * SECOND;
const NODES: [&str; 3] = ["n0", "n1", "n2"];
const CPUS_OF_A_NODE: u64 = 3;
/// Every pod and every node is at this site.
const SITE: u64 = 1;

struct Kubernetes {
    time: Micros,
    dice: Dice,
    has_faults: bool,
    manager: Manager,
    nodes: BTreeMap<String, Node>,
    owners: BTreeMap<Uid, Gang>,
    /// Each with when it next moves on, if it is past the gate.
    pods: BTreeMap<Uid, (Pod, Micros)>,
    pods_made: u64,
    /// What the controller's watches have yet to deliver.
    unheard: Vec<Change>,
}

pub fn run(seed: u64, detail: Detail) -> Tally {
    let mut dice = Dice::new(seed);
    let mut cluster = Kubernetes {
        time: START,
        has_faults: true,
        manager: Manager::new(workload::config(&mut dice, false), detail),
        nodes: NODES.map(|name| (name.into(), ready_node())).into(),
        owners: BTreeMap::new(),
        pods: BTreeMap::new(),
        pods_made: 0,
        unheard: Vec::new(),
        dice,
    };
    cluster.restart_controller();
    while cluster.time < START + FAULTS_LAST {
        cluster.act_as_users();
        cluster.time += cluster.dice.milliseconds(0..900);
        cluster.advance();
    }
    cluster.heal();
    while !cluster.pods.is_empty() || !cluster.unheard.is_empty() {
        assert!(
            cluster.time < START + TIME_TO_END,
            "these never ended: {:#?}",
            cluster.pods
        );
        cluster.time += SECOND;
        cluster.advance();
    }
    let store = &cluster.manager.store;
    assert_eq!(store.unfinished().collect::<Vec<_>>(), []);
    assert_eq!(store.grants, BTreeMap::new());
    cluster.manager.tally
}

fn ready_node() -> Node {
    Node {
        resources: cpus(CPUS_OF_A_NODE),
        sites: [SITE].into(),
        is_ready: true,
        is_cordoned: false,
    }
}

impl Kubernetes {
    /// A new controller lists everything afresh.
    fn restart_controller(&mut self) {
        let stopped_at = self.manager.clock(self.time).wall;
        self.manager.crash();
        let records = end_unfinished_jobs(&self.manager.store, stopped_at, stopped_at).unwrap();
        self.manager.commit(&records);
        self.manager
            .start(self.time, Mode::Kubernetes { stopped_at }, &mut self.dice);
        let nodes = NODES.map(|name| Change::Node(name.into(), self.nodes.get(name).cloned()));
        let owners = self
            .owners
            .iter()
            .map(|(uid, gang)| Change::Owner(uid.clone(), Some(Some(gang.clone()))));
        let pods = self
            .pods
            .iter()
            .map(|(uid, (pod, _))| Change::Pod(uid.clone(), Some(pod.clone())));
        self.unheard = nodes.into_iter().chain(owners).chain(pods).collect();
    }

    fn act_as_users(&mut self) {
        let uid = self.dice.any(self.pods.keys().cloned());
        match (self.dice.within(0..40), uid) {
            (0..9, _) => {
                let namespace = self.dice.of(USERS);
                self.make_pod(namespace, None);
            }
            (9..12, _) => self.make_gang(),
            (12..14, Some(uid)) => self.delete_pod(&uid),
            // An administrator lifts a gate, or a user resizes a pod.
            (14, Some(uid)) => self.lift(&uid),
            (15, Some(uid)) => self.change_pod(&uid, |pod| pod.needs.resources = cpus(1)),
            (16..18, _) => {
                let name = self.dice.of(NODES);
                let node = self.dice.of([
                    None,
                    Some(Node {
                        is_cordoned: true,
                        ..ready_node()
                    }),
                    Some(ready_node()),
                ]);
                self.set_node(name, node);
            }
            (18, _) => self.restart_controller(),
            (19, _) => {
                let has_max = self.dice.one_in(2);
                self.reconfigure(has_max);
            }
            _ => {}
        }
    }

    fn make_pod(&mut self, namespace: &str, owner: Option<Uid>) {
        self.pods_made += 1;
        let milli_cpus = self.dice.of([1000, 1000, 2000]);
        let needs = Needs {
            resources: cpus(milli_cpus / 1000),
            site: SITE,
            priority: 0,
            preemptible: Some(owner.is_some() || self.dice.one_in(2)),
            time_limit: None,
            is_daemon: owner.is_none() && self.dice.one_in(15),
            owners: owner.into_iter().collect(),
            likeness: milli_cpus + u64::from(namespace.as_bytes()[0]),
        };
        let name = format!("pod-{}", self.pods_made);
        let uid = Uid::from(name.as_str());
        let phase = Phase::Gated { alone: true };
        let pod = Pod {
            namespace: namespace.into(),
            name,
            created: self.time,
            needs,
            phase,
            is_terminating: false,
        };
        self.pods.insert(uid.clone(), (pod, Micros::MAX));
        self.change_pod(&uid, |_| ());
    }

    /// The gang's size is not stated, so it goes with whichever of its pods are left.
    fn make_gang(&mut self) {
        let gang = Gang {
            name: format!("gang-{}", self.owners.len()),
            size: None,
            succeeded: 0,
        };
        let uid = Uid::from(gang.name.as_str());
        let namespace = self.dice.of(USERS);
        for _ in 0..self.dice.within(2..4) {
            self.make_pod(namespace, Some(uid.clone()));
        }
        self.owners.insert(uid.clone(), gang.clone());
        self.unheard.push(Change::Owner(uid, Some(Some(gang))));
    }

    fn change_pod(&mut self, uid: &Uid, change: impl FnOnce(&mut Pod)) {
        if let Some((pod, _)) = self.pods.get_mut(uid) {
            change(pod);
            self.unheard
                .push(Change::Pod(uid.clone(), Some(pod.clone())));
        }
    }

    fn delete_pod(&mut self, uid: &Uid) {
        self.pods.remove(uid);
        self.unheard.push(Change::Pod(uid.clone(), None));
    }

    fn lift(&mut self, uid: &Uid) {
        if let Some((
            Pod {
                phase: Phase::Gated { .. },
                ..
            },
            moves_at,
        )) = self.pods.get_mut(uid)
        {
            let longest = if self.has_faults {
                self.dice.of([100, 100, 40_000])
            } else {
                100
            };
            *moves_at = self.time + self.dice.milliseconds(0..longest);
            self.change_pod(uid, |pod| pod.phase = Phase::Through(None));
        }
    }

    fn set_node(&mut self, name: &str, node: Option<Node>) {
        self.nodes.remove(name);
        self.nodes
            .extend(node.clone().map(|node| (name.into(), node)));
        self.unheard.push(Change::Node(name.into(), node));
    }

    fn reconfigure(&mut self, has_max: bool) {
        self.manager.config = workload::config(&mut self.dice, has_max).into();
        self.manager.begin_turn(self.time);
        self.manager
            .execute(Configure {
                by: "root".into(),
                config: self.manager.config.clone(),
            })
            .unwrap();
        self.finish_turn();
    }

    fn heal(&mut self) {
        self.has_faults = false;
        self.reconfigure(false);
        for name in NODES {
            self.set_node(name, Some(ready_node()));
        }
    }

    fn advance(&mut self) {
        let due = self
            .pods
            .iter()
            .filter(|(_, (_, moves_at))| *moves_at <= self.time);
        for uid in due.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            self.move_on(&uid);
        }
        let mut changes = if self.has_faults && self.dice.one_in(4) {
            Vec::new()
        } else {
            take(&mut self.unheard)
        };
        while !changes.is_empty() || self.manager.wake_at().is_some_and(|at| at <= self.time) {
            self.manager.log(|| format!("{changes:?}"));
            self.manager.begin_turn(self.time);
            self.manager
                .execute(ChangePods(take(&mut changes)))
                .unwrap();
            if let Some(job) = self
                .dice
                .any(self.manager.store.unfinished().map(|(id, _)| id))
            {
                self.manager.execute(Diagnose(job)).unwrap();
            }
            self.finish_turn();
        }
    }

    /// A pod that is through the gate is bound to any node with room, and one that is bound ends.
    fn move_on(&mut self, uid: &Uid) {
        let (pod, _) = &self.pods[uid];
        if matches!(pod.phase, Phase::Bound { .. }) {
            let phase = Phase::Ended {
                exit_code: self.dice.one_in(5).into(),
                at: Some(self.time),
            };
            self.change_pod(uid, |pod| pod.phase = phase);
            return self.delete_pod(uid);
        }
        let has_room = |(name, node): &(&String, &Node)| {
            !node.is_cordoned
                && self.milli_cpus_on(name) + pod.needs.resources.get(CPU) <= CPUS_OF_A_NODE * 1000
        };
        let candidates: Vec<_> = self
            .nodes
            .iter()
            .filter(has_room)
            .map(|(name, _)| name.clone())
            .collect();
        let (phase, longest) = match self.dice.any(candidates) {
            Some(node) => (
                Phase::Bound {
                    node,
                    since: self.time,
                },
                15_000,
            ),
            None => (Phase::Through(Some("no node has room".into())), 8_000),
        };
        self.change_pod(uid, |pod| pod.phase = phase);
        self.pods.get_mut(uid).unwrap().1 = self.time + self.dice.milliseconds(1..longest);
    }

    fn milli_cpus_on(&self, name: &str) -> u64 {
        let is_there = |pod: &&Pod| matches!(&pod.phase, Phase::Bound { node, .. } if node == name);
        self.pods
            .values()
            .map(|(pod, _)| pod)
            .filter(is_there)
            .map(|pod| pod.needs.resources.get(CPU))
            .sum()
    }

    fn finish_turn(&mut self) {
        let decision = self.manager.finish_turn();
        if self.has_faults && !decision.records.is_empty() && self.dice.one_in(80) {
            return self.restart_controller();
        }
        self.manager.commit(&decision.records);
        // A restart replaces every job, so it is the store that is compared with the engine here.
        let live = self.manager.snapshot().jobs;
        let live: Vec<_> = live
            .iter()
            .map(|(&id, (progress, _))| (id, progress))
            .collect();
        assert_eq!(self.manager.store.unfinished().collect::<Vec<_>>(), live);
        for order in decision.to_kubernetes {
            self.manager.log(|| format!("{order:?}"));
            self.obey(order);
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Lift(uid, _) => self.lift(&uid),
            // A disruption budget refuses the eviction.
            Order::Evict(pods, _) if self.dice.one_in(3) => self.unheard.push(Change::Spared {
                obstacle: pods[0].clone(),
                pods,
            }),
            Order::Evict(pods, _) => pods.iter().for_each(|uid| self.delete_pod(uid)),
            Order::Tell(..) => {}
        }
    }
}

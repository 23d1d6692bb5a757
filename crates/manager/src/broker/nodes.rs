//! The broker's side of the agent protocol: nodes join, report and leave.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use weir_api::agent::{Exit, FromAgent, GrantId, GrantState, Hello, Launch, Outcome, ToAgent};
use weir_api::text::shorten;
use weir_api::{Code, Error, NodeState, Resources};
use weir_core::{Input, NodeId};

use super::{Broker, Event};
use crate::links::LinkId;
use crate::store::{NodeRow, Record};

#[derive(Debug)]
pub struct Node {
    row: NodeRow,
    link: Option<LinkId>,
    pub grants: BTreeSet<GrantId>,
}

pub type Joined = (NodeId, LinkId, mpsc::Receiver<Vec<ToAgent>>);

impl Broker {
    /// A node from the store is known, but down until its agent says otherwise.
    pub fn restore_node(&mut self, row: NodeRow) -> Result<(), Error> {
        self.set_node(row, false).map(drop)
    }

    fn set_node(&mut self, row: NodeRow, up: bool) -> Result<NodeId, Error> {
        let id = self.node_ids.get(&row.name).copied().unwrap_or(self.nodes.len() as NodeId);
        self.try_step(Input::Node { id, capacity: row.resources.0.clone(), labels: row.labels.clone(), up })?;
        match self.nodes.get_mut(id as usize) {
            Some(node) => node.row = row,
            None => {
                self.node_ids.insert(row.name.clone(), id);
                self.nodes.push(Node { row, link: None, grants: BTreeSet::new() });
            }
        }
        Ok(id)
    }

    /// Takes a node in, and makes its list of grants and ours the same (R8).
    pub fn join(&mut self, hello: Hello) -> Result<Joined, Error> {
        let Hello { name, incarnation, resources, labels, grants, .. } = hello;
        let remembers = self
            .node_ids
            .get(&name)
            .is_some_and(|&id| self.nodes[id as usize].row.incarnation == incarnation);
        let row = NodeRow { name, incarnation, resources, labels };
        let node = self.set_node(row.clone(), true)?;
        self.records.push(Record::Node(node, row));
        let (link, batches) = self.links.open(node);
        self.nodes[node as usize].link = Some(link);
        // Whatever was meant for the old connection is settled by the comparison below.
        self.outbox.insert(node, vec![ToAgent::Welcome(Ok(()))]);

        let mut theirs: FxHashMap<_, _> = grants.into_iter().map(|state| (state.grant, state)).collect();
        let ours = self.nodes[node as usize].grants.clone();
        theirs
            .keys()
            .filter(|grant| !ours.contains(grant))
            .for_each(|&grant| self.post(node, ToAgent::Release { grant }));
        for grant in ours {
            let state =
                theirs.remove(&grant).unwrap_or(GrantState { grant, exits: Vec::new(), running: None });
            self.reconcile(node, state, remembers);
            // An outside job manager keeps its grants, which the node may never have heard of.
            match self.grants[&grant].row.part.is_outside() {
                true => self.send_grant(grant),
                false => self.recall(grant),
            }
        }
        Ok((node, link, batches))
    }

    /// Its grants stay, as their tasks may well be running.
    pub fn leave(&mut self, id: NodeId, link: LinkId) {
        if self.nodes.get_mut(id as usize).is_some_and(|node| node.link.take_if(|own| *own == link).is_some())
        {
            self.links.close(id);
            self.set_node(self.nodes[id as usize].row.clone(), false).expect("the node was taken as it is");
        }
    }

    pub fn hear(&mut self, node: NodeId, link: LinkId, reports: Vec<FromAgent>) {
        if self.nodes.get(node as usize).is_none_or(|node| node.link != Some(link)) {
            return;
        }
        for report in reports {
            match report {
                FromAgent::Exit { grant, exit } => self.exited(node, grant, exit),
                FromAgent::Unstarted { grant, launches, refused } => {
                    self.unstarted(node, grant, |launch| launches.contains(&launch));
                    if refused && self.is_on(node, grant) {
                        self.recall(grant);
                    }
                }
                FromAgent::Broken(state) if self.is_on(node, state.grant) => {
                    self.recall(state.grant);
                    self.reconcile(node, state, true);
                }
                FromAgent::Broken(_) | FromAgent::Hello(_) | FromAgent::Answer { .. } => {}
            }
        }
    }

    fn is_on(&self, node: NodeId, grant: GrantId) -> bool {
        self.grants.get(&grant).is_some_and(|grant| grant.row.node == node)
    }

    /// A launch that the node knows nothing of never started, if the node `remembers`. If not, it may have.
    fn reconcile(&mut self, node: NodeId, state: GrantState, remembers: bool) {
        let GrantState { grant: id, exits, running } = state;
        exits.into_iter().for_each(|exit| self.exited(node, id, exit));
        let row = self.grants[&id].row.clone();
        for &(launch, _) in row.tasks.iter().filter(|&&(launch, _)| !remembers && Some(launch) != running) {
            self.exited(
                node,
                id,
                Exit {
                    launch,
                    started: row.since,
                    ended: self.now,
                    outcome: Outcome::Lost,
                    stopped: false,
                    output: None,
                },
            );
        }
        self.unstarted(node, id, |launch| Some(launch) != running);
        self.grants.entry(id).and_modify(|grant| grant.has_program = false);
        self.tell(id, Event::Reconnected);
    }

    /// An exit that was heard before matches no launch, so it is recorded once.
    fn exited(&mut self, node: NodeId, id: GrantId, exit: Exit) {
        let Some(grant) = self.grants.get_mut(&id).filter(|grant| grant.row.node == node) else { return };
        let place = grant.row.tasks.iter().position(|&(launch, _)| launch == exit.launch);
        if let Some((_, task)) = place.and_then(|place| grant.row.tasks.remove(place)) {
            grant.row.since = exit.ended;
            self.changed_grants.insert(id);
            self.tell(id, Event::Exited { task, node, exit });
        }
    }

    fn unstarted(&mut self, node: NodeId, id: GrantId, is_meant: impl Fn(Launch) -> bool) {
        let Some(grant) = self.grants.get_mut(&id).filter(|grant| grant.row.node == node) else { return };
        let tasks =
            grant.row.tasks.iter().filter(|&&(launch, _)| is_meant(launch)).map(|&(_, task)| task).collect();
        grant.row.tasks.retain(|&(launch, _)| !is_meant(launch));
        self.changed_grants.insert(id);
        self.tell(id, Event::Unstarted(tasks));
    }

    /// Tells this node from one of the same name in another cluster.
    pub fn node_incarnation(&self, id: NodeId) -> &str {
        &self.nodes[id as usize].row.incarnation
    }

    pub fn node_named(&self, name: &str) -> Result<NodeId, Error> {
        self.node_ids.get(name).copied().ok_or_else(|| {
            Error::new(
                Code::NotFound,
                format!("there is no node `{}`", shorten(name, 60)),
                "see `weir nodes` for the names",
            )
        })
    }

    pub fn node_name(&self, id: NodeId) -> &str {
        &self.nodes[id as usize].row.name
    }

    pub fn nodes(&self) -> Vec<weir_api::Node> {
        let view = |(id, node): (NodeId, &Node)| {
            let nothing = node.row.resources.0.keys().map(|name| (name.clone(), 0));
            weir_api::Node {
                name: node.row.name.clone(),
                state: if node.link.is_some() { NodeState::Up } else { NodeState::Down },
                resources: node.row.resources.clone(),
                held: Resources(nothing.chain(self.core.used(id)).collect()),
                labels: node.row.labels.clone(),
                grants: node.grants.len() as u64,
            }
        };
        (0..).zip(&self.nodes).map(view).collect()
    }
}

//! Nodes join, fall silent, are drained and are removed.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc;
use weir_core::{Ask, Input, NodeId, OWNER_LABEL, SECOND};
use weir_protocol::agent::{Condition, GrantId, GrantState, Hello, Outcome, Terms, ToAgent};
use weir_protocol::text::{count, shorten};
use weir_protocol::units::{GPU, Micros};
use weir_protocol::{Code, Error, JobId, NodeState, Reason, ReasonCode, Resources};

use super::Broker;
use super::avoidance::Trust;
use crate::links::LinkId;
use crate::store::{NodeRow, Record};

/// Time for SIGKILL to take effect, and for clocks that run at different speeds.
const FENCE_MARGIN: Micros = 2 * SECOND;
/// A task takes at least three process ids with its supervisor. So this leaves others over half of a node's ids when
/// one user runs all the tiny tasks and steps that they may.
const PROCESS_IDS_FOR_A_TINY_TASK: u64 = 16;
/// Fewer than this are more likely to be users' slips than a fault of the node.
const REFUSALS_WORTH_A_NOTE: u64 = 3;

#[derive(Debug)]
pub struct Node {
    pub row: NodeRow,
    pub link: Option<LinkId>,
    /// With no link, when its tasks that may run again are sure to be dead.
    fenced_at: Micros,
    pub grants: BTreeSet<GrantId>,
    pub trust: Trust,
    /// How many tasks it has had to pass on to other nodes since one last ran on it.
    pub refusals_in_a_row: u64,
    pub refusal_reported_at: Micros,
    /// These change too often to be stored with the rest of its condition.
    ports_in_use: Vec<u16>,
}

pub type Joined = (NodeId, LinkId, mpsc::Receiver<Vec<ToAgent>>);

impl Node {
    /// When it was last heard from, if it is down.
    pub fn down_since(&self) -> Option<Micros> {
        self.link
            .is_none()
            .then(|| self.fenced_at.saturating_sub(self.row.fence))
    }

    fn state(&self) -> NodeState {
        match self.link {
            None => NodeState::Down,
            _ if self.row.drained.is_some() && self.grants.is_empty() => NodeState::Drained,
            _ if self.row.drained.is_some() => NodeState::Draining,
            _ if self.row.condition.fault.is_some() => NodeState::SetAside,
            _ => NodeState::Up,
        }
    }
}

impl Broker {
    /// A node from the store is known, but down until its agent says otherwise.
    pub fn restore_node(&mut self, row: NodeRow) -> Result<(), Error> {
        if self.node_ids.contains_key(&row.name) {
            return Err(Error::new(
                Code::Conflict,
                "an earlier node has its name",
                "",
            ));
        }
        let id = self.set_node(
            NodeRow {
                fence: row.fence.max(self.fence()),
                ..row
            },
            None,
        )?;
        self.start_fence(id, self.now);
        Ok(())
    }

    fn set_node(&mut self, row: NodeRow, link: Option<LinkId>) -> Result<NodeId, Error> {
        let id = self
            .node_ids
            .get(&row.name)
            .copied()
            .unwrap_or(self.nodes.len() as NodeId);
        let mut labels = row.labels.clone();
        labels.extend(row.only_user.clone().map(|user| (OWNER_LABEL.into(), user)));
        self.new_owners.extend(
            labels
                .get(OWNER_LABEL)
                .filter(|&owner| self.owners.insert(owner.clone()))
                .cloned(),
        );
        let up = link.is_some() && row.drained.is_none() && row.condition.fault.is_none();
        self.try_step(Input::Node {
            id,
            capacity: row.condition.resources.0.clone(),
            labels,
            up,
        })?;
        match self.nodes.get_mut(id as usize) {
            Some(node) => (node.row, node.link) = (row, link),
            None => {
                self.node_ids.insert(row.name.clone(), id);
                self.nodes.push(Node {
                    row,
                    link,
                    fenced_at: 0,
                    grants: BTreeSet::new(),
                    trust: Trust::default(),
                    refusals_in_a_row: 0,
                    refusal_reported_at: 0,
                    ports_in_use: Vec::new(),
                });
            }
        }
        self.step(Input::LimitTinyTasks {
            node: id,
            most: self.task_limit_on(id),
        });
        Ok(id)
    }

    /// How many tiny tasks one user may run on a node, and how many steps besides (R10).
    pub fn task_limit_on(&self, id: NodeId) -> u64 {
        let process_ids = self.node(id).condition.process_ids.unwrap_or(u64::MAX);
        (process_ids / PROCESS_IDS_FOR_A_TINY_TASK).clamp(1, self.max_tasks_on_a_node.into())
    }

    pub fn set_max_tasks_on_a_node(&mut self, most: u32) {
        self.max_tasks_on_a_node = most;
        for node in 0..self.nodes.len() as NodeId {
            self.step(Input::LimitTinyTasks {
                node,
                most: self.task_limit_on(node),
            });
        }
    }

    pub(super) fn set_condition(&mut self, id: NodeId, mut condition: Condition) {
        self.nodes[id as usize].ports_in_use = std::mem::take(&mut condition.ports_in_use);
        let row = self.node(id);
        if let (Some(fault), None) = (&condition.fault, &row.condition.fault) {
            tracing::warn!(node = row.name, fault, "a node is set aside");
        }
        if condition != row.condition {
            self.change_node(id, |row| row.condition = condition);
        }
    }

    pub fn is_port_in_use(&self, id: NodeId, port: u16) -> bool {
        self.nodes[id as usize].ports_in_use.contains(&port)
    }

    /// For a node that has no agent.
    pub fn set_foreign_node(&mut self, row: NodeRow, is_ready: bool) -> Result<(), Error> {
        let (old, link) = (
            self.node_ever_named(&row.name)
                .map(|id| &self.nodes[id as usize]),
            is_ready.then_some(0),
        );
        if old.is_none_or(|old| (&old.row, old.link) != (&row, link)) {
            let id = self.set_node(row.clone(), link)?;
            self.records.push(Record::Node(id, row));
        }
        Ok(())
    }

    pub(super) fn change_node(&mut self, id: NodeId, change: impl FnOnce(&mut NodeRow)) {
        let Node { row, link, .. } = &self.nodes[id as usize];
        let (mut row, link) = (row.clone(), *link);
        change(&mut row);
        match self.set_node(row.clone(), link) {
            Ok(_) => self.records.push(Record::Node(id, row)),
            Err(refusal) => {
                tracing::error!(node = row.name, error = %refusal, "a node's change was refused")
            }
        }
    }

    /// Keeps a name for a machine that is joining. That of a removed node is free once its grants have gone, and
    /// one whose token was revoked can join again as it was.
    pub fn reserve_name(&mut self, wanted: &str, may_rename: bool) -> Result<String, Error> {
        let is_free = |name: &String| {
            self.node_ids
                .get(name)
                .map(|&id| &self.nodes[id as usize])
                .is_none_or(|node| node.row.revoked || (node.row.removed && node.grants.is_empty()))
        };
        let numbered = (2..)
            .take_while(|_| may_rename)
            .map(|number| format!("{wanted}-{number}"));
        let name = [wanted.to_owned()].into_iter().chain(numbered).find(is_free).ok_or_else(|| {
            let hint = format!(
                "choose another --name, or if this machine replaces it, run `weir node remove {wanted}`"
            );
            Error::new(Code::Conflict, format!("there is already a node `{wanted}`"), hint)
        })?;
        let old = self
            .node_ever_named(&name)
            .map(|id| self.node(id).clone())
            .filter(|old| old.revoked);
        let row = NodeRow {
            name: name.clone(),
            revoked: false,
            ..old.unwrap_or_default()
        };
        let id = self.set_node(row.clone(), None)?;
        self.records.push(Record::Node(id, row));
        Ok(name)
    }

    /// Takes a node in, and makes its list of grants and ours the same (R8).
    pub fn join(&mut self, hello: Hello, host: String) -> Result<Joined, Error> {
        let Hello {
            version,
            name,
            incarnation,
            labels,
            only_user,
            enforced,
            mut condition,
            grants,
            ..
        } = hello;
        condition.resources.check_names()?;
        let ports_in_use = std::mem::take(&mut condition.ports_in_use);
        let old = self.node_ids.get(&name).map(|&id| &self.nodes[id as usize]);
        let remembers = old.is_some_and(|old| old.row.incarnation == incarnation);
        let machine = |incarnation: &str| {
            incarnation
                .split('/')
                .next()
                .map(String::from)
                .filter(|machine| !machine.is_empty())
        };
        let may_still_run = |old: &Node| {
            let is_another = machine(&old.row.incarnation)
                .is_some_and(|known| Some(known) != machine(&incarnation));
            is_another
                && self.now < old.fenced_at
                && old
                    .grants
                    .iter()
                    .any(|id| !self.grants[id].row.fenced.is_empty())
        };
        if !remembers && old.is_some_and(|old| old.link.is_some() || may_still_run(old)) {
            // If it has only rebooted, its old connection soon times out.
            let message = format!("another machine is, or has just been, connected as node {name}");
            return Err(Error::new(
                Code::Busy,
                message,
                "if this is a copy of it, delete the home and join afresh",
            ));
        }
        let drained = old.and_then(|old| old.row.drained.clone());
        // Until it hears these terms, it may go by the last.
        let fence = old
            .filter(|old| !old.grants.is_empty())
            .map_or(0, |old| old.row.fence)
            .max(self.fence());
        let row = NodeRow {
            name,
            incarnation,
            condition,
            labels,
            only_user,
            enforced,
            version,
            host,
            fence,
            drained,
            removed: false,
            revoked: false,
        };
        let is_news = old.is_none_or(|old| old.row != row);
        let node = self.set_node(row.clone(), None)?;
        let (link, batches) = self.links.open(node);
        self.set_node(row.clone(), Some(link))?;
        let is_running_tasks = grants.iter().any(|grant| grant.running.is_some());
        self.nodes[node as usize].trust = if is_running_tasks {
            Trust::Everyone
        } else {
            Trust::Nobody
        };
        self.nodes[node as usize].ports_in_use = ports_in_use;
        // A node that brings nothing new can come back while the store's disk is full.
        self.records
            .extend(is_news.then_some(Record::Node(node, row)));
        // Whatever was meant for the old connection is settled by the comparison below.
        self.outbox
            .insert(node, vec![ToAgent::Welcome(Ok(self.terms))]);

        let mut theirs: FxHashMap<_, _> = grants
            .into_iter()
            .map(|state| (state.grant, state))
            .collect();
        let ours = self.nodes[node as usize].grants.clone();
        theirs
            .keys()
            .filter(|grant| !ours.contains(grant))
            .for_each(|&grant| self.post(node, ToAgent::Release { grant }));
        for grant in ours {
            let state = theirs
                .remove(&grant)
                .unwrap_or(GrantState::untouched(grant));
            self.reconcile(node, state, remembers);
            // An outside job manager keeps its grants, which the node may never have heard of.
            match self.grants[&grant].row.part.is_outside() {
                true => self.send_grant(grant),
                false => self.recall(grant),
            }
        }
        Ok((node, link, batches))
    }

    fn fence(&self) -> Micros {
        self.terms.lease + self.terms.lease / 1000 + self.terms.grace + FENCE_MARGIN
    }

    pub fn terms(&self) -> Terms {
        self.terms
    }

    pub fn set_terms(&mut self, terms: Terms) {
        if std::mem::replace(&mut self.terms, terms) != terms {
            for id in (0..self.nodes.len() as NodeId)
                .filter(|&id| self.nodes[id as usize].link.is_some())
                .collect::<Vec<_>>()
            {
                let fence = self.fence();
                self.change_node(id, |row| row.fence = row.fence.max(fence));
                self.post(id, ToAgent::Welcome(Ok(terms)));
            }
        }
    }

    /// Its grants stay, as their tasks may well be running.
    pub fn leave(&mut self, id: NodeId, link: LinkId, last_heard: Micros) {
        if self
            .nodes
            .get(id as usize)
            .is_some_and(|node| node.link == Some(link))
        {
            self.links.close(id);
            self.set_node(self.nodes[id as usize].row.clone(), None)
                .expect("the node was taken as it is");
            self.start_fence(id, last_heard);
        }
    }

    pub fn revoke(&mut self, id: NodeId) {
        self.disconnect(id);
        self.change_node(id, |row| row.revoked = true);
    }

    fn disconnect(&mut self, id: NodeId) {
        self.nodes[id as usize]
            .link
            .into_iter()
            .for_each(|link| self.leave(id, link, self.now));
    }

    fn start_fence(&mut self, id: NodeId, last_heard: Micros) {
        let node = &mut self.nodes[id as usize];
        self.fences.remove(&(node.fenced_at, id));
        node.fenced_at = last_heard + node.row.fence;
        self.fences.insert((node.fenced_at, id));
    }

    /// Writes off the tasks that silent nodes must by now have stopped, so that they can run elsewhere.
    pub fn pass_fences(&mut self) {
        while let Some(&(_, id)) = self.fences.first().filter(|&&(at, _)| at <= self.now) {
            self.fences.pop_first();
            let node = &self.nodes[id as usize];
            for grant in if node.link.is_none() {
                node.grants.clone()
            } else {
                BTreeSet::new()
            } {
                let fenced = self.grants[&grant].row.fenced.clone();
                self.recall(grant);
                self.write_off(grant, &Outcome::CutOff, |launch| fenced.contains(&launch));
            }
        }
    }

    /// With no reason, it resumes.
    pub fn drain(&mut self, id: NodeId, reason: Option<String>) {
        if reason.is_some() {
            self.nodes[id as usize]
                .grants
                .clone()
                .into_iter()
                .for_each(|grant| self.recall(grant));
        }
        self.change_node(id, |row| row.drained = reason);
    }

    pub fn check_removable(&self, id: NodeId) -> Result<(), Error> {
        let Node {
            row: NodeRow { name, .. },
            link,
            grants,
            ..
        } = &self.nodes[id as usize];
        if link.is_some() && !grants.is_empty() {
            let message = format!(
                "node {name} is connected, and has {}",
                count(grants.len() as u64, "grant")
            );
            return Err(Error::new(
                Code::Conflict,
                message,
                format!("run `weir node drain {name}`, and wait for its tasks"),
            ));
        }
        Ok(())
    }

    /// Tasks that may run again still wait for the fence, in case the node is only cut off.
    pub fn remove_node(&mut self, id: NodeId) {
        self.disconnect(id);
        self.change_node(id, |row| {
            (row.removed, row.revoked, row.drained, row.condition) =
                (true, false, None, Default::default())
        });
        for grant in self.nodes[id as usize].grants.clone() {
            let fenced = self.grants[&grant].row.fenced.clone();
            self.recall(grant);
            self.write_off(grant, &Outcome::Lost, |launch| !fenced.contains(&launch));
        }
    }

    /// A job is not refused because GPUs are in outside use for the moment.
    pub(super) fn would_fit_withheld_gpus(&self, ask: &Ask) -> bool {
        let fits = |row: &NodeRow| {
            let has = |name: &str| {
                row.condition.resources.get(name)
                    + if name == GPU {
                        row.condition.withheld_gpus * 1000
                    } else {
                        0
                    }
            };
            row.condition.withheld_gpus > 0
                && ask
                    .resources
                    .iter()
                    .all(|(name, &amount)| amount <= has(name))
                && ask
                    .labels
                    .iter()
                    .all(|(key, value)| row.labels.get(key) == Some(value))
        };
        ask.resources.contains_key(GPU) && self.nodes.iter().any(|node| fits(&node.row))
    }

    /// Why each job that has tasks on a node that is down may be long in ending (R7).
    pub fn absences(&self) -> FxHashMap<JobId, Reason> {
        let absent = self.nodes.iter().filter(|node| node.link.is_none());
        let reason = |NodeRow { name, removed, .. }: &NodeRow| {
            let remedy = if *removed {
                "its lease has yet to end".into()
            } else {
                format!("if it will not return, `weir node remove {name}`")
            };
            Reason::new(
                ReasonCode::NodeAway,
                format!("it has tasks on {name}, which is down; {remedy}"),
            )
        };
        absent
            .flat_map(|node| {
                node.grants
                    .iter()
                    .map(move |id| (self.grants[id].row.part.job, reason(&node.row)))
            })
            .collect()
    }

    pub fn node_named(&self, name: &str) -> Result<NodeId, Error> {
        self.node_ever_named(name)
            .filter(|&id| !self.node(id).removed)
            .ok_or_else(|| {
                Error::new(
                    Code::NotFound,
                    format!("there is no node `{}`", shorten(name, 60)),
                    "see `weir nodes` for the names",
                )
            })
    }

    pub fn node_ever_named(&self, name: &str) -> Option<NodeId> {
        self.node_ids.get(name).copied()
    }

    pub fn node(&self, id: NodeId) -> &NodeRow {
        &self.nodes[id as usize].row
    }

    pub fn count_nodes(&self) -> Vec<(NodeState, u64)> {
        let count = |state| {
            self.node_ids()
                .filter(|&id| self.node_state(id) == state)
                .count() as u64
        };
        [
            NodeState::Up,
            NodeState::Draining,
            NodeState::Drained,
            NodeState::SetAside,
            NodeState::Down,
        ]
        .map(|state| (state, count(state)))
        .into()
    }

    /// Those that have not been removed.
    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> {
        (0..)
            .zip(&self.nodes)
            .filter(|(_, node)| !node.row.removed)
            .map(|(id, _)| id)
    }

    pub fn node_state(&self, id: NodeId) -> NodeState {
        self.nodes[id as usize].state()
    }

    pub fn grants_on(&self, id: NodeId) -> impl Iterator<Item = (GrantId, JobId)> {
        self.nodes[id as usize]
            .grants
            .iter()
            .map(|&id| (id, self.grants[&id].row.part.job))
    }

    pub fn node_view(&self, id: NodeId) -> weir_protocol::Node {
        let node = &self.nodes[id as usize];
        let NodeRow {
            name,
            condition,
            mut labels,
            only_user,
            enforced,
            version,
            drained,
            ..
        } = node.row.clone();
        labels.retain(|key, _| !key.starts_with(crate::pods::SITE_LABEL));
        let nothing = condition.resources.0.keys().map(|name| (name.clone(), 0));
        let withheld = (condition.withheld_gpus > 0).then(|| {
            format!(
                "{} in use outside Weir",
                count(condition.withheld_gpus, "GPU")
            )
        });
        let refusing = (node.refusals_in_a_row >= REFUSALS_WORTH_A_NOTE).then(|| {
            format!(
                "it could not start its last {} tasks; the manager's log says why",
                node.refusals_in_a_row
            )
        });
        weir_protocol::Node {
            state: node.state(),
            held: Resources(nothing.chain(self.core.used(id)).collect()),
            grants: node.grants.len() as u64,
            reason: drained.or(condition.fault).or(withheld).or(refusing),
            resources: condition.resources,
            name,
            labels,
            enforced,
            only_user,
            version,
        }
    }

    /// With `one_of_each`, only the first of those that are alike.
    pub fn nodes(&self, one_of_each: bool) -> Vec<weir_protocol::Node> {
        let mut seen = FxHashSet::default();
        self.node_ids()
            .filter(|&id| !one_of_each || seen.insert(self.core.kind_of(id)))
            .map(|id| self.node_view(id))
            .collect()
    }
}

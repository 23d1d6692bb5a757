//! Nodes, and what runs on them.

use std::collections::BTreeMap;

use weir_core::NodeId;
use weir_protocol::agent::GrantId;
use weir_protocol::describe::show_labels;
use weir_protocol::{Error, JobId, Node, NodeState};
use weir_records::Storage;

use crate::engine::{Engine, Query};

pub struct Nodes {
    /// Only the first of those that are alike.
    pub one_of_each: bool,
}

impl Query for Nodes {
    type Answer = Vec<Node>;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<Vec<Node>, Error> {
        let broker = &engine.broker;
        let view = |id| broker.node_view(id);
        Ok(match self.one_of_each {
            true => broker.one_node_of_each_kind().map(view).collect(),
            false => broker.node_ids().map(view).collect(),
        })
    }
}

pub struct FindNode(pub String);

impl Query for FindNode {
    type Answer = NodeId;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<NodeId, Error> {
        engine.broker.node_named(&self.0)
    }
}

pub struct IsNodeRemoved(pub NodeId);

impl Query for IsNodeRemoved {
    type Answer = bool;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<bool, Error> {
        Ok(engine.broker.node(self.0).removed)
    }
}

/// The job of each grant, in order, or `None` for a grant that has gone.
pub struct JobsOfGrants(pub Vec<GrantId>);

impl Query for JobsOfGrants {
    type Answer = Vec<Option<JobId>>;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<Self::Answer, Error> {
        let job_of = |id| Some(engine.broker.find_grant(id)?.job());
        Ok(self.0.into_iter().map(job_of).collect())
    }
}

/// One page of the nodes that match, in the order of their names.
pub struct SearchNodes {
    /// Part of a name or a label, in any letter case.
    pub text: String,
    /// The name of a state.
    pub state: Option<String>,
    pub skip: usize,
    pub limit: usize,
}

pub struct NodePage {
    pub cards: Vec<NodeCard>,
    /// How many nodes match, on all pages.
    pub matching: usize,
    /// How many are in each state, whether or not they match.
    pub states: Vec<(NodeState, u64)>,
}

pub struct NodeCard {
    pub node: Node,
    /// The jobs that have grants on it, with their users.
    pub jobs: BTreeMap<JobId, String>,
}

impl Query for SearchNodes {
    type Answer = NodePage;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<NodePage, Error> {
        let broker = &engine.broker;
        let text = self.text.trim().to_lowercase();
        let has_state = |id| {
            self.state
                .as_ref()
                .is_none_or(|state| state == broker.node_state(id).name())
        };
        let has_text = |id| {
            let node = broker.node(id);
            text.is_empty()
                || format!("{} {}", node.name, show_labels(&node.labels))
                    .to_lowercase()
                    .contains(&text)
        };
        let mut ids: Vec<_> = broker
            .node_ids()
            .filter(|&id| has_state(id) && has_text(id))
            .collect();
        // With this key, n9 comes before n10.
        ids.sort_by_key(|&id| {
            let name = broker.node(id).name.as_str();
            (
                name.trim_end_matches(|c: char| c.is_ascii_digit()),
                name.len(),
                name,
            )
        });
        let card = |&id: &NodeId| {
            let jobs = broker
                .grants_on(id)
                .iter()
                .map(|&grant| broker.grant(grant).job());
            let jobs = jobs.map(|job| (job, engine.jobs[job].user.to_string()));
            NodeCard {
                node: broker.node_view(id),
                jobs: jobs.collect(),
            }
        };
        Ok(NodePage {
            cards: ids
                .iter()
                .skip(self.skip)
                .take(self.limit)
                .map(card)
                .collect(),
            matching: ids.len(),
            states: broker.count_nodes(),
        })
    }
}

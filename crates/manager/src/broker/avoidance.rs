//! What a job manager needs to know to keep a job off nodes that fail it.

use weir_core::{Input, NodeId, SECOND};
use weir_protocol::JobId;
use weir_protocol::units::Micros;

use super::Broker;
use super::nodes::Node;
use crate::store::Part;

/// A broken node may refuse thousands of jobs a second.
const REFUSALS_REPORTED_EVERY: Micros = 60 * SECOND;

/// For whose tasks a node's "I cannot start this" says something about the task, and not about the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trust {
    /// It has started nothing since it connected, or since it refused a second job.
    #[default]
    Nobody,
    /// It started tasks until it came to this job.
    Only(JobId),
    Everyone,
}

impl Trust {
    fn extends_to(self, job: JobId) -> bool {
        self == Self::Everyone || self == Self::Only(job)
    }

    pub fn after_refusing(self, job: JobId) -> Self {
        if self.extends_to(job) {
            Self::Only(job)
        } else {
            Self::Nobody
        }
    }
}

impl Broker {
    /// Keeps a request's next grants off these nodes, in place of any that it avoided before.
    pub fn avoid(&mut self, part: Part, nodes: Vec<NodeId>) {
        self.step(Input::Avoid {
            request: part.into(),
            nodes,
        });
    }

    pub fn could_run_without(&self, part: Part, nodes: &[NodeId]) -> bool {
        self.core.could_run_without(part.into(), nodes)
    }

    pub fn has_room_without(&mut self, part: Part, nodes: &[NodeId]) -> bool {
        self.core.has_room_without(part.into(), nodes)
    }

    pub fn trusts_refusal(&self, node: NodeId, job: JobId) -> bool {
        self.nodes[node as usize].trust.extends_to(job)
    }

    /// Tells the administrator, through the log, that a node may be broken.
    pub fn report_refusal(&mut self, id: NodeId, job: JobId, cause: &str) {
        let node = &mut self.nodes[id as usize];
        node.refusals_in_a_row += 1;
        if self.now >= node.refusal_reported_at + REFUSALS_REPORTED_EVERY {
            node.refusal_reported_at = self.now;
            tracing::warn!(
                node = node.row.name,
                job,
                cause,
                "a node cannot start a job, which will try others"
            );
        }
    }

    /// Whether nodes other than these could run the request once they are back. One that has been down for longer than
    /// the lease is not counted on.
    pub fn could_run_later_without(&self, part: Part, nodes: &[NodeId]) -> bool {
        let is_long_gone = |node: &Node| {
            node.down_since()
                .is_some_and(|since| since + self.terms.lease < self.now)
        };
        let long_gone = (0..)
            .zip(&self.nodes)
            .filter(|(_, node)| is_long_gone(node))
            .map(|(id, _)| id);
        let ruled_out: Vec<NodeId> = long_gone.chain(nodes.iter().copied()).collect();
        self.core.could_ever_run_without(part.into(), &ruled_out)
    }
}

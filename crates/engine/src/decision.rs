//! What comes out of a turn.

use std::collections::BTreeMap;

use weir_core::NodeId;
use weir_protocol::JobId;
use weir_protocol::agent::ToAgent;
use weir_records::Record;

use crate::broker::LinkId;
use crate::pods;

/// The records are committed first. The rest is delivered only if that succeeds, in this order.
#[derive(Debug, Default)]
pub struct Decision {
    pub records: Vec<Record>,
    pub link_changes: Vec<LinkChange>,
    /// What does not arrive is made good when the agent and the engine next compare their grants.
    pub to_agents: BTreeMap<NodeId, Vec<ToAgent>>,
    pub to_kubernetes: Vec<pods::Order>,
    /// The jobs that changed, and whether each has ended, for clients that wait on them.
    pub changed_jobs: Vec<(JobId, bool)>,
    /// The scheduler ran, so demand and quotas may have moved even if there are no records.
    pub has_scheduled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkChange {
    /// This connection is now the node's, in place of any other.
    Attach(NodeId, LinkId),
    /// The node's connection is to be closed.
    Close(NodeId),
}

//! Nodes that have no agent, and whose work something else places and runs.

use weir_core::{Input, NodeId};
use weir_protocol::agent::GrantId;
use weir_protocol::units::Micros;

use super::Broker;
use crate::store::{Part, TaskId};

impl Broker {
    /// Enters work that the scheduler did not start. With no node it takes any room that suits, if there is some.
    pub fn adopt(&mut self, part: Part, node: Option<NodeId>, since: Micros) -> Option<GrantId> {
        let node = node.or_else(|| self.core.room_for(part.into()))?;
        let grant = self.core.next_grant();
        self.step(Input::Adopt {
            grant,
            request: part.into(),
            node,
            since,
            safe_until: 0,
            evicted: false,
        });
        self.insert_grant(grant, self.new_row(part, node), false);
        Some(grant)
    }

    /// As [`Input::Move`].
    pub fn move_grant(&mut self, id: GrantId, node: Option<NodeId>) {
        self.step(Input::Move { grant: id, node });
        let to = self.core.node_of(id);
        let from = std::mem::replace(&mut self.held_mut(id).row.node, to);
        self.nodes[from as usize].grants.remove(&id);
        self.nodes[to as usize].grants.insert(id);
    }

    pub fn spare(&mut self, id: GrantId, until: Micros) {
        self.step(Input::Spare { grant: id, until });
        self.held_mut(id).row.evicted = false;
    }

    /// Says which task runs in a grant and since when, or that none does.
    pub fn set_task(&mut self, id: GrantId, task: Option<(TaskId, Micros)>) {
        let row = &mut self.held_mut(id).row;
        row.tasks = task.map(|(task, _)| (0, task)).into_iter().collect();
        row.since = task.map_or(row.since, |(_, since)| since);
        self.changed_grants.insert(id);
    }

    pub fn reserved_nodes(&self) -> impl Iterator<Item = String> {
        self.core
            .reserved_nodes()
            .into_iter()
            .map(|id| self.node(id).name.clone())
    }

    pub fn tick_again(&mut self) {
        self.must_tick = true;
    }
}

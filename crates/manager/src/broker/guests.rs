//! Grants inside other grants, in which steps run.

use weir_protocol::Resources;
use weir_protocol::agent::GrantId;

use super::Broker;
use crate::store::{Guest, Part};

impl Broker {
    /// What a grant has beyond what those inside it do, and what it has in all.
    pub fn room_in(&self, id: GrantId) -> (Resources, Resources) {
        let host = &self.grants[&id];
        let whole = self.resources_of(&host.row);
        let taken = |name| {
            host.guests
                .iter()
                .filter_map(|id| self.grants[id].row.guest.as_ref())
                .map(|guest| guest.resources.get(name))
                .sum()
        };
        let left = whole
            .0
            .iter()
            .map(|(name, amount)| (name.clone(), amount.saturating_sub(taken(name))))
            .collect();
        (Resources(left), whole)
    }

    /// The host then takes no more tasks, so that none runs beside an earlier one's steps.
    pub fn grant_inside(&mut self, part: Part, guest: Guest) {
        let (id, node) = (self.core.skip_grant(), self.grants[&guest.host].row.node);
        self.recall(guest.host);
        self.enter_grant(id, part, node, 0, Some(guest.into()));
    }

    pub fn number_step(&mut self, id: GrantId) -> u32 {
        self.recall(id);
        self.changed_grants.insert(id);
        let steps = &mut self.held_mut(id).row.steps;
        std::mem::replace(steps, steps.saturating_add(1))
    }
}

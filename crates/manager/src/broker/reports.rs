//! What agents report of their grants, and what is made of their silence.

use weir_core::{NodeId, SECOND};
use weir_protocol::agent::{Exit, FromAgent, GrantId, GrantState, Launch, Outcome};
use weir_protocol::text::shorten;
use weir_protocol::units::{self, Micros};

use super::avoidance::Trust;
use super::{Broker, Event};
use crate::clock;
use crate::links::LinkId;

/// A cause may quote a path of 128 KiB, and is stored for every task that fails.
const LONGEST_CAUSE: usize = 1_000;
/// Clocks that are kept by NTP agree far better than this.
const CLOCK_TOLERANCE: Micros = 60 * SECOND;

/// Brings what a node says within what the store can take and give back.
fn make_storable(exit: &mut Exit) {
    if let Outcome::Fault { cause, .. } = &mut exit.outcome {
        *cause = shorten(cause, LONGEST_CAUSE).into();
    }
    let usage = &mut exit.usage;
    usage.cpu_seconds = if usage.cpu_seconds.is_finite() {
        usage.cpu_seconds.max(0.0)
    } else {
        0.0
    };
    usage.peak_memory = usage.peak_memory.min(i64::MAX as u64);
    // A task that a node's clock puts in the future would be missing from all usage until then.
    let ahead = exit.ended.max(exit.started).saturating_sub(units::now());
    if ahead > CLOCK_TOLERANCE {
        exit.started = exit.started.saturating_sub(ahead);
        exit.ended = exit.ended.saturating_sub(ahead);
    }
}

impl Broker {
    pub fn hear(&mut self, node: NodeId, link: LinkId, reports: Vec<FromAgent>) {
        if self
            .nodes
            .get(node as usize)
            .is_none_or(|node| node.link != Some(link))
        {
            return;
        }
        for report in reports {
            match report {
                FromAgent::Exit { grant, exit } => self.exited(node, grant, exit),
                FromAgent::Unstarted {
                    grant,
                    launches,
                    refused,
                } => {
                    self.unstarted(node, grant, |launch| launches.contains(&launch));
                    if refused && self.is_on(node, grant) {
                        self.recall(grant);
                    }
                }
                FromAgent::Broken(state) if self.is_on(node, state.grant) => {
                    self.recall(state.grant);
                    self.reconcile(node, state, true);
                }
                FromAgent::Condition(condition) => self.set_condition(node, condition),
                FromAgent::Ping(_)
                | FromAgent::Stored(_)
                | FromAgent::Broken(_)
                | FromAgent::Hello(_)
                | FromAgent::Answer { .. } => {}
            }
        }
    }

    fn is_on(&self, node: NodeId, grant: GrantId) -> bool {
        self.grants
            .get(&grant)
            .is_some_and(|grant| grant.row.node == node)
    }

    /// A launch that the node knows nothing of never started, if the node `remembers`. If not, it may have.
    pub(super) fn reconcile(&mut self, node: NodeId, state: GrantState, remembers: bool) {
        let GrantState {
            grant: id,
            exits,
            running,
            is_stuck,
        } = state;
        exits
            .into_iter()
            .for_each(|exit| self.exited(node, id, exit));
        if is_stuck {
            self.recall(id);
            return self.tell(id, Event::Reconnected);
        }
        self.write_off(id, &Outcome::Lost, |launch| {
            !remembers && Some(launch) != running
        });
        self.unstarted(node, id, |launch| Some(launch) != running);
        self.grants
            .entry(id)
            .and_modify(|grant| grant.has_program = false);
        self.tell(id, Event::Reconnected);
    }

    /// An exit that was heard before matches no launch, so it is recorded once.
    fn exited(&mut self, node: NodeId, id: GrantId, mut exit: Exit) {
        let Some(grant) = self
            .grants
            .get_mut(&id)
            .filter(|grant| grant.row.node == node)
        else {
            return;
        };
        let place = grant
            .row
            .tasks
            .iter()
            .position(|&(launch, _)| launch == exit.launch);
        if let Some((_, task)) = place.and_then(|place| grant.row.tasks.remove(place)) {
            grant.row.since = self.now;
            grant.row.fenced.remove(&exit.launch);
            let books = &mut self.nodes[node as usize];
            if exit.unfit_node {
                books.trust = books.trust.after_refusing(grant.row.part.job);
            } else if !matches!(exit.outcome, Outcome::Lost | Outcome::CutOff) {
                books.trust = Trust::Everyone;
                books.refusals_in_a_row = 0;
            }
            make_storable(&mut exit);
            self.ended_managers.extend(self.managers.take(&id));
            self.changed_grants.insert(id);
            self.tell(id, Event::Exited { task, node, exit });
        }
    }

    fn unstarted(&mut self, node: NodeId, id: GrantId, is_meant: impl Fn(Launch) -> bool) {
        let Some(grant) = self
            .grants
            .get_mut(&id)
            .filter(|grant| grant.row.node == node)
        else {
            return;
        };
        let tasks = grant
            .row
            .tasks
            .iter()
            .filter(|&&(launch, _)| is_meant(launch))
            .map(|&(_, task)| task)
            .collect();
        grant.row.tasks.retain(|&(launch, _)| !is_meant(launch));
        grant.row.fenced.retain(|&launch| !is_meant(launch));
        self.changed_grants.insert(id);
        self.tell(id, Event::Unstarted(tasks));
    }

    /// Gives up those of a grant's launches that `is_meant` picks.
    pub(super) fn write_off(
        &mut self,
        id: GrantId,
        outcome: &Outcome,
        is_meant: impl Fn(Launch) -> bool,
    ) {
        let row = self.grants[&id].row.clone();
        // The grant's time is charged once, and not to each task that was queued in it.
        let mut started = Some(clock::on_the_wall(row.since));
        for &(launch, _) in row.tasks.iter().filter(|&&(launch, _)| is_meant(launch)) {
            self.exited(
                row.node,
                id,
                Exit::bare(
                    launch,
                    started.take().unwrap_or_else(units::now),
                    outcome.clone(),
                ),
            );
        }
    }
}

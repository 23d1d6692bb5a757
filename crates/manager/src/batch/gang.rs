//! Gangs (R5). Their tasks start together; if one fails or is evicted the rest are stopped, and they start
//! over together.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashSet};
use weir_protocol::agent::{GANG_PORTS, Gang};

use super::job::Job;
use crate::broker::Broker;
use crate::store::{Progress, Round, TaskId};

impl Job {
    /// Where the tasks meet: on the node of rank 0, at a port that goes by its grant, so that the gangs on a
    /// node differ, or the next that no other program there has.
    pub fn find_rendezvous(&self, broker: &Broker) -> Gang {
        let mut seen = FxHashSet::default();
        let ids: Vec<_> = self
            .grants
            .iter()
            .map(|&grant| broker.grant(grant).row.node)
            .filter(|&node| seen.insert(node))
            .collect();
        let nodes: Vec<_> = ids
            .iter()
            .map(|&node| broker.node(node).name.clone())
            .collect();
        let first_grant = self.grants.first().expect("a gang has grants");
        let number = FxBuildHasher
            .hash_one(&broker.node(ids[0]).incarnation)
            .wrapping_add(*first_grant);
        let count = GANG_PORTS.len() as u64;
        let port_at = |offset: u64| GANG_PORTS.start + ((number % count + offset) % count) as u16;
        let free_port = (0..count)
            .map(port_at)
            .find(|&port| !broker.is_port_in_use(ids[0], port));
        Gang {
            size: self.total,
            is_led: self.is_led,
            address: if nodes.len() == 1 {
                "127.0.0.1".into()
            } else {
                broker.node(ids[0]).host.clone()
            },
            port: free_port.unwrap_or(port_at(0)),
            nodes,
        }
    }

    /// A gang that had already failed gets no free attempt by being evicted as it stops.
    pub fn evict_gang(&mut self) {
        let round = &mut self.progress.round;
        if self.is_gang && !round.is_broken {
            (round.is_broken, round.restarts_freely) = (true, true);
        }
    }

    /// Queues a broken gang again once all its tasks have gone, if it may run again.
    pub fn restart_gang_if_due(&mut self) {
        let Round {
            earlier_attempts,
            has_run,
            is_broken,
            restarts_freely,
            has_lost_a_task,
            ..
        } = self.progress.round;
        if !is_broken
            || has_lost_a_task
            || !self.grants.is_empty()
            || self.progress.succeeded == self.total
            || self.progress.stop.is_some()
        {
            return;
        }
        if !has_run
            || self.may_run_again(
                TaskId {
                    position: 0,
                    attempt: earlier_attempts + 1,
                },
                restarts_freely,
            )
        {
            let Progress {
                held,
                held_by_admin,
                is_past_gate,
                evictions,
                started_at,
                usage,
                ..
            } = std::mem::take(&mut self.progress);
            let round = Round {
                earlier_attempts: earlier_attempts + u32::from(has_run),
                ..Round::default()
            };
            self.progress = Progress {
                held,
                held_by_admin,
                is_past_gate,
                evictions,
                started_at,
                usage,
                round,
                ..Progress::default()
            };
        }
    }
}

//! Gangs (R5). Their tasks start together; if one fails or is evicted the rest are stopped, and they start
//! over together.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashSet};
use weir_api::agent::Gang;

use super::job::Job;
use crate::broker::Broker;
use crate::store::{Progress, Round, TaskId};

/// Below the ports that Linux hands to outgoing connections.
const PORTS: std::ops::Range<u64> = 20_000..32_000;

impl Job {
    /// Where the tasks meet: on the node of rank 0, at a port that goes by its grant, so that the gangs on a
    /// node differ.
    pub fn find_rendezvous(&self, broker: &Broker) -> Gang {
        let mut seen = FxHashSet::default();
        let ids: Vec<_> = self
            .grants
            .iter()
            .map(|&grant| broker.grant(grant).row.node)
            .filter(|&node| seen.insert(node))
            .collect();
        let nodes: Vec<_> = ids.iter().map(|&node| broker.node(node).name.clone()).collect();
        let first_grant = self.grants.first().expect("a gang has grants");
        let number = FxBuildHasher.hash_one(&broker.node(ids[0]).incarnation).wrapping_add(*first_grant);
        Gang {
            size: self.total,
            is_led: self.is_led,
            address: if nodes.len() == 1 { "127.0.0.1".into() } else { broker.node(ids[0]).host.clone() },
            port: (PORTS.start + number % (PORTS.end - PORTS.start)) as u16,
            nodes,
        }
    }

    /// A gang that had already failed gets no free attempt by being evicted as it stops.
    pub fn evict_gang(&mut self) {
        let round = &mut self.progress.round;
        if self.is_gang && !round.is_broken {
            (round.is_broken, round.is_evicted) = (true, true);
        }
    }

    /// Queues a broken gang again once all its tasks have gone, if it may run again.
    pub fn restart_gang_if_due(&mut self) {
        let Round { earlier_attempts, has_run, is_broken, is_evicted, .. } = self.progress.round;
        if !is_broken
            || !self.grants.is_empty()
            || self.progress.succeeded == self.total
            || self.progress.stop.is_some()
        {
            return;
        }
        if !has_run || self.may_run_again(TaskId { position: 0, attempt: earlier_attempts + 1 }, is_evicted) {
            let Progress { held, is_past_gate, evictions, started_at, usage, .. } =
                std::mem::take(&mut self.progress);
            let round = Round { earlier_attempts: earlier_attempts + u32::from(has_run), ..Round::default() };
            self.progress =
                Progress { held, is_past_gate, evictions, started_at, usage, round, ..Progress::default() };
        }
    }
}

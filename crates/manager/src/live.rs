//! What only the engine knows about a job that has not ended, whoever manages it.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;
use tokio::sync::watch;
use weir_core::NodeId;
use weir_protocol::JobId;
use weir_protocol::agent::{GrantId, Launch};
use weir_protocol::units::Micros;

use crate::broker::Broker;
use crate::store::TaskId;

#[derive(Clone, Debug)]
pub struct Running {
    pub task: TaskId,
    pub node: NodeId,
    pub node_name: String,
    pub grant: GrantId,
    pub launch: Launch,
    pub since: Micros,
}

/// A job that has not ended, within a range of its tasks.
#[derive(Debug)]
pub struct Live {
    pub running: Vec<Running>,
    /// The first attempt that has not ended. All before it are in the store.
    pub frontier: Option<TaskId>,
    pub changes: watch::Receiver<bool>,
}

impl Live {
    /// `unlaunched` has the attempts that are still to be launched, or the first of each run of them.
    pub fn new(
        grants: impl Iterator<Item = GrantId> + Clone,
        unlaunched: impl Iterator<Item = TaskId>,
        positions: RangeInclusive<u32>,
        changes: watch::Receiver<bool>,
        broker: &Broker,
    ) -> Self {
        let in_range = |task: &TaskId| positions.contains(&task.position);
        let rows = grants.map(|grant| (grant, &broker.grant(grant).row));
        let running = rows.clone().filter_map(|(grant, row)| {
            let &(launch, task) = row.tasks.front().filter(|(_, task)| in_range(task))?;
            let node_name = broker.node(row.node).name.clone();
            Some(Running {
                task,
                node: row.node,
                node_name,
                grant,
                launch,
                since: crate::clock::on_the_wall(row.since),
            })
        });
        let launched = rows.flat_map(|(_, row)| row.tasks.iter().map(|&(_, task)| task));
        Self {
            running: running.collect(),
            frontier: launched.chain(unlaunched).filter(in_range).min(),
            changes,
        }
    }
}

/// Each watch says whether its job has ended, and wakes its receivers at every change.
#[derive(Default)]
pub struct Watches(FxHashMap<JobId, watch::Sender<bool>>);

impl Watches {
    pub fn subscribe(&mut self, id: JobId) -> watch::Receiver<bool> {
        self.0.entry(id).or_default().subscribe()
    }

    pub fn notify(&mut self, id: JobId, ended: bool) {
        if self
            .0
            .get(&id)
            .is_some_and(|watch| watch.send(ended).is_err() || ended)
        {
            self.0.remove(&id);
        }
    }
}

/// How far a job has got.
#[derive(Clone, Copy)]
pub struct Outline<'a> {
    pub user: &'a str,
    pub unfinished_tasks: u64,
    pub running_tasks: u64,
    /// It runs, or somebody follows it, so it cannot wait for the cluster's next start.
    pub is_active: bool,
}

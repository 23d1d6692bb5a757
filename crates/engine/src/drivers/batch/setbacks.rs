//! What has gone wrong for a job on which nodes. None of it is stored: after a restart the job
//! finds out again.
//!
//! A node *refuses* a task when it cannot start it, as when the folder is missing there. A task
//! *fails* on a node when it starts there and does not succeed. Either way the task then *shuns*
//! that node, and is not given to it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weir_core::{NodeId, SECOND};
use weir_protocol::units::Micros;

/// A node is avoided for this long at first, and four times as long after each further setback, up
/// to the longest.
pub const FIRST_AVOIDANCE: Micros = 30 * SECOND;
const LONGEST_AVOIDANCE: Micros = 3600 * SECOND;

#[derive(Debug, Default)]
pub struct Setbacks {
    /// By the task's position. A gang counts as one task, at 0.
    pub tasks: FxHashMap<u32, TaskSetbacks>,
    /// The nodes on which the scheduler grants the job nothing.
    pub avoided: BTreeMap<NodeId, Avoided>,
    pub refusers: FxHashMap<NodeId, Refuser>,
    /// The gist of the cause for which the whole job is taken to be at fault, and until when that
    /// holds.
    pub own_fault: Option<(String, Micros)>,
    /// Since when nodes have been refusing it for an outage, with no task starting.
    pub outage_since: Option<Micros>,
    /// What the last node that refused a task said.
    pub last_refusal: Option<String>,
}

#[derive(Debug, Default)]
pub struct TaskSetbacks {
    pub shuns: Vec<NodeId>,
    pub failures: u32,
    /// Every node that has refused it, whether or not it still shuns that node.
    pub refused_by: Vec<NodeId>,
    pub trusted_refusals: u32,
    /// The different things that those nodes said, in order, each with how many said it.
    pub complaints: Vec<(Refusal, usize)>,
}

/// What a node said when it could not start a task.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The exit code that the task has if it is given up on.
    pub code: i32,
    pub cause: String,
    /// The cause without what differs from node to node and from task to task.
    pub gist: String,
    /// A server that the node relies on has failed, which says nothing about the task.
    pub is_outage: bool,
}

/// A node that has refused some of the job's tasks.
#[derive(Debug, Default)]
pub struct Refuser {
    /// The task that it refused last, unless one has begun there since.
    pub last_task: Option<u32>,
    pub times_avoided: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Avoided {
    pub cause: Cause,
    /// The job has launched a task on another node since this began.
    pub has_launched_elsewhere: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Refusal,
    Failure,
}

/// How long a node is avoided after this many setbacks.
pub fn avoidance_period(setbacks: u32) -> Micros {
    FIRST_AVOIDANCE
        .saturating_mul(4u64.saturating_pow(setbacks.saturating_sub(1)))
        .min(LONGEST_AVOIDANCE)
}

impl Refusal {
    pub fn new(code: i32, cause: &str, is_outage: bool, node: &str) -> Self {
        // Digits are left out because a path may have the task's index in it.
        let gist = cause
            .replace(&format!(" on {node}"), "")
            .replace(|c: char| c.is_ascii_digit(), "");
        Self {
            code,
            cause: cause.into(),
            gist,
            is_outage,
        }
    }
}

impl TaskSetbacks {
    pub fn note_refusal(&mut self, node: NodeId, refusal: &Refusal, is_trusted: bool) {
        if self.refused_by.contains(&node) {
            return;
        }
        self.refused_by.push(node);
        self.trusted_refusals += u32::from(is_trusted);
        match self
            .complaints
            .iter_mut()
            .find(|(known, _)| known.gist == refusal.gist)
        {
            Some((_, nodes)) => *nodes += 1,
            None => self.complaints.push((refusal.clone(), 1)),
        }
    }

    /// What most nodes said, followed by what one of the others did. A mistyped program must not be
    /// blamed on the one node that also lacks the folder.
    pub fn summary(mut self) -> Refusal {
        self.complaints
            .sort_by_key(|(refusal, nodes)| Reverse((*nodes, refusal.code)));
        let mut complaints = self.complaints.into_iter().map(|(refusal, _)| refusal);
        let mut summary = complaints.next().expect("a node has refused it");
        if self.refused_by.len() > 1 {
            let other = complaints
                .next()
                .map(|other| format!("; elsewhere: {}", other.cause));
            summary.cause += &format!(
                " (tried on {} nodes{})",
                self.refused_by.len(),
                other.unwrap_or_default()
            );
        }
        summary
    }

    pub fn shun(&mut self, node: NodeId) {
        self.shuns.retain(|&other| other != node);
        self.shuns.push(node);
    }
}

impl Setbacks {
    pub fn avoided_nodes(&self) -> Vec<NodeId> {
        self.avoided.keys().copied().collect()
    }

    pub fn avoided_nodes_and(&self, node: NodeId) -> Vec<NodeId> {
        self.avoided.keys().copied().chain([node]).collect()
    }

    pub fn shuns(&self, position: u32, node: NodeId) -> bool {
        self.tasks
            .get(&position)
            .is_some_and(|task| task.shuns.contains(&node))
    }

    /// Lets every task go to the node again.
    pub fn forgive(&mut self, node: NodeId) {
        self.tasks
            .values_mut()
            .for_each(|task| task.shuns.retain(|&other| other != node));
    }

    /// A task has begun on the node, so neither the node nor the job is wholly at fault.
    pub fn note_start(&mut self, node: NodeId) {
        self.own_fault = None;
        self.outage_since = None;
        self.refusers
            .entry(node)
            .and_modify(|refuser| refuser.last_task = None);
    }
}

//! The queues that Weir replaces. They know nothing of groups, bounds or priorities.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use weir_config::ScenarioNode;
use weir_core::{Ask, GrantId, Labels, NodeId, RequestId, Time};

/// An amount of each resource on the first node, then on the second, and so on.
type Room = Vec<u64>;

/// What one task needs, and the nodes that have its labels.
struct Shape {
    need: Vec<u64>,
    nodes: Vec<usize>,
}

/// An entry of the queue: some tasks of one request.
#[derive(Clone, Copy)]
struct Waiting {
    request: RequestId,
    shape: usize,
    /// How many tasks start at once.
    size: u64,
    most_on_a_node: usize,
    tasks: u64,
    /// `Time::MAX` stands for no time limit.
    limit: Time,
}

pub struct Baseline<'a> {
    backfills: bool,
    nodes: &'a [ScenarioNode],
    names: Vec<&'a str>,
    free: Room,
    shapes: Vec<Shape>,
    shape_ids: FxHashMap<(Vec<u64>, Labels), usize>,
    /// In order of arrival.
    queue: VecDeque<Waiting>,
    /// By when their time limits end: each task's node and shape.
    running: BTreeMap<(Time, GrantId), (usize, usize)>,
    ends: FxHashMap<GrantId, Time>,
    next_grant: GrantId,
}

impl<'a> Baseline<'a> {
    pub fn new(nodes: &'a [ScenarioNode], backfills: bool) -> Self {
        let mut names: Vec<_> = nodes
            .iter()
            .flat_map(|node| node.resources.keys().map(String::as_str))
            .collect();
        names.sort_unstable();
        names.dedup();

        let free = vec![0; nodes.len() * names.len()];
        Self {
            backfills,
            nodes,
            names,
            free,
            shapes: Vec::new(),
            shape_ids: FxHashMap::default(),
            queue: VecDeque::new(),
            running: BTreeMap::new(),
            ends: FxHashMap::default(),
            next_grant: 0,
        }
    }

    /// Brings a node up or down. The node must have no tasks.
    pub fn set_node(&mut self, node: NodeId, up: bool) {
        let resources = &self.nodes[node as usize].resources;
        for (place, &name) in self.names.iter().enumerate() {
            let amount = resources.get(name).filter(|_| up);
            self.free[node as usize * self.names.len() + place] = amount.copied().unwrap_or(0);
        }
    }

    /// Queues tasks of a request. Those that are queued again keep their place.
    pub fn enqueue(&mut self, request: RequestId, ask: &Ask, tasks: u64) {
        let need: Vec<_> = self
            .names
            .iter()
            .map(|&name| ask.resources.get(name).copied().unwrap_or(0))
            .collect();
        let key = (need, ask.labels.clone());
        let shape = *self.shape_ids.entry(key).or_insert_with_key(|(need, _)| {
            let has_labels = |&node: &usize| {
                ask.labels
                    .iter()
                    .all(|(key, value)| self.nodes[node].labels.get(key) == Some(value))
            };
            self.shapes.push(Shape {
                need: need.clone(),
                nodes: (0..self.nodes.len()).filter(has_labels).collect(),
            });
            self.shapes.len() - 1
        });
        let waiting = Waiting {
            request,
            shape,
            size: ask.gang.map_or(1, u64::from),
            most_on_a_node: if ask.apart { 1 } else { usize::MAX },
            tasks,
            limit: ask.time_limit.unwrap_or(Time::MAX),
        };
        let index = self.queue.partition_point(|other| other.request <= request);
        self.queue.insert(index, waiting);
    }

    pub fn release(&mut self, grant: GrantId) {
        let ends = self.ends.remove(&grant).expect("the grant is running");
        let (node, shape) = self
            .running
            .remove(&(ends, grant))
            .expect("the grant is running");
        shift(&mut self.free, node, &self.shapes[shape].need, 1);
    }

    /// Starts what can start, and returns each new grant with its request and node.
    pub fn decide(&mut self, now: Time) -> Vec<(GrantId, RequestId, NodeId)> {
        let mut started = Vec::new();
        while let Some(&first) = self.queue.front() {
            let Some(nodes) = self.place(&first, &self.free) else {
                break;
            };
            if self.start(0, now, &nodes, &mut started) {
                self.queue.pop_front();
            }
        }
        if self.backfills && self.queue.len() > 1 {
            self.backfill(now, &mut started);
        }
        started
    }

    /// A later job may start if it ends before the first can start, or leaves it enough room then.
    fn backfill(&mut self, now: Time, started: &mut Vec<(GrantId, RequestId, NodeId)>) {
        // Whether one task of each shape fits, as far as that has been asked since the last start.
        let mut fits: Vec<Option<bool>> = vec![None; self.shapes.len()];
        let mut reservation = None;
        let mut index = 1;
        while let Some(&waiting) = self.queue.get(index) {
            let one = Waiting { size: 1, ..waiting };
            let one_fits =
                *fits[waiting.shape].get_or_insert_with(|| self.place(&one, &self.free).is_some());
            if !one_fits {
                index += 1;
                continue;
            }
            let (first_starts_at, surplus) = reservation.get_or_insert_with(|| self.reserve());
            let has_limit = waiting.limit != Time::MAX;
            let ends_first = has_limit && now.saturating_add(waiting.limit) <= *first_starts_at;
            let allowed = if ends_first { &self.free } else { &*surplus };
            let Some(nodes) = self.place_within(&waiting, &self.free, allowed) else {
                index += 1;
                continue;
            };
            if !ends_first {
                for &node in &nodes {
                    shift(surplus, node, &self.shapes[waiting.shape].need, -1);
                }
            }
            fits.fill(None);
            if self.start(index, now, &nodes, started) {
                self.queue.remove(index);
            }
        }
    }

    /// When the first job can start by the time limits, and what will be free beside it then.
    fn reserve(&self) -> (Time, Room) {
        let first = self.queue[0];
        let mut room = self.free.clone();
        let mut running = self.running.iter().peekable();
        while let Some((&(ends, _), &(node, shape))) = running.next() {
            shift(&mut room, node, &self.shapes[shape].need, 1);
            if running.peek().is_some_and(|&(&(next, _), _)| next == ends) {
                continue;
            }
            if let Some(nodes) = self.place(&first, &room) {
                for node in nodes {
                    shift(&mut room, node, &self.shapes[first.shape].need, -1);
                }
                // With no limits to go by, no job can be said to end first.
                return (if ends == Time::MAX { 0 } else { ends }, room);
            }
        }
        // The first job waits for a node that is down, so nothing here can delay it.
        (Time::MAX, room)
    }

    fn place(&self, waiting: &Waiting, room: &Room) -> Option<Vec<usize>> {
        self.place_within(waiting, room, room)
    }

    /// A node for each task of one start, first fit, within both rooms.
    fn place_within(&self, waiting: &Waiting, room: &Room, other: &Room) -> Option<Vec<usize>> {
        let Shape { need, nodes } = &self.shapes[waiting.shape];
        let count = |node: usize| {
            let at =
                |(place, &amount): (usize, &u64)| room[place].min(other[place]).checked_div(amount);
            (node * need.len()..)
                .zip(need)
                .filter_map(at)
                .min()
                .unwrap_or(0) as usize
        };
        let slots = nodes
            .iter()
            .flat_map(|&node| std::iter::repeat_n(node, count(node).min(waiting.most_on_a_node)));
        let nodes: Vec<_> = slots.take(waiting.size as usize).collect();
        (nodes.len() as u64 == waiting.size).then_some(nodes)
    }

    /// Starts tasks of the queue's entry at `index`, and says whether they were its last.
    fn start(
        &mut self,
        index: usize,
        now: Time,
        nodes: &[usize],
        started: &mut Vec<(GrantId, RequestId, NodeId)>,
    ) -> bool {
        let waiting = &mut self.queue[index];
        for &node in nodes {
            let ends = now.saturating_add(waiting.limit);
            shift(&mut self.free, node, &self.shapes[waiting.shape].need, -1);
            self.running
                .insert((ends, self.next_grant), (node, waiting.shape));
            self.ends.insert(self.next_grant, ends);
            started.push((self.next_grant, waiting.request, node as NodeId));
            self.next_grant += 1;
        }
        waiting.tasks -= waiting.size;
        waiting.tasks == 0
    }
}

/// Adds one task's resources to a node's room (1), or takes them away (-1).
fn shift(room: &mut Room, node: usize, need: &[u64], sign: i64) {
    for (free, &amount) in room[node * need.len()..].iter_mut().zip(need) {
        *free = free.strict_add_signed(amount as i64 * sign);
    }
}

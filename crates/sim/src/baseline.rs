//! The queues that Weir replaces. They know nothing of groups, bounds or priorities.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use weir_config::ScenarioNode;
use weir_core::{Ask, GrantId, Labels, NodeId, RequestId, Time};

/// An amount of each resource, for each node in turn.
type Room = Vec<u64>;

struct Shape {
    need: Vec<u64>,
    nodes: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Waiting {
    request: RequestId,
    shape: usize,
    /// How many tasks start at once.
    size: u64,
    most_on_a_node: usize,
    tasks: u64,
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
        let (shapes, shape_ids, queue, running, ends) = Default::default();
        let free = vec![0; nodes.len() * names.len()];
        Self {
            backfills,
            nodes,
            names,
            free,
            shapes,
            shape_ids,
            queue,
            running,
            ends,
            next_grant: 0,
        }
    }

    /// The node must have no tasks.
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
        let (size, limit) = (
            ask.gang.map_or(1, u64::from),
            ask.time_limit.unwrap_or(Time::MAX),
        );
        let most_on_a_node = if ask.apart { 1 } else { usize::MAX };
        let place = self
            .queue
            .partition_point(|waiting| waiting.request <= request);
        self.queue.insert(
            place,
            Waiting {
                request,
                shape,
                size,
                most_on_a_node,
                tasks,
                limit,
            },
        );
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
        let mut fits: Vec<Option<bool>> = vec![None; self.shapes.len()];
        let mut reservation = None;
        let mut place = 1;
        while let Some(&waiting) = self.queue.get(place) {
            let one = Waiting { size: 1, ..waiting };
            if !*fits[waiting.shape].get_or_insert_with(|| self.place(&one, &self.free).is_some()) {
                place += 1;
                continue;
            }
            let (shadow, spare) = reservation.get_or_insert_with(|| self.reserve());
            let ends_first =
                now.saturating_add(waiting.limit) <= *shadow && waiting.limit != Time::MAX;
            let Some(nodes) = self.place_within(
                &waiting,
                &self.free,
                if ends_first { &self.free } else { spare },
            ) else {
                place += 1;
                continue;
            };
            nodes
                .iter()
                .filter(|_| !ends_first)
                .for_each(|&node| shift(spare, node, &self.shapes[waiting.shape].need, -1));
            fits.fill(None);
            if self.start(place, now, &nodes, started) {
                self.queue.remove(place);
            }
        }
    }

    /// When the first job can start by the time limits, and what will be free beside it then.
    fn reserve(&self) -> (Time, Room) {
        let (first, mut room) = (self.queue[0], self.free.clone());
        let mut running = self.running.iter().peekable();
        while let Some((&(ends, _), &(node, shape))) = running.next() {
            shift(&mut room, node, &self.shapes[shape].need, 1);
            if running.peek().is_some_and(|&(&(next, _), _)| next == ends) {
                continue;
            }
            if let Some(nodes) = self.place(&first, &room) {
                nodes
                    .iter()
                    .for_each(|&node| shift(&mut room, node, &self.shapes[first.shape].need, -1));
                // With no limits to go by, no job can be said to end first.
                return (if ends == Time::MAX { 0 } else { ends }, room);
            }
        }
        // It waits for a node that is down, so nothing here can delay it.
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
        Some(slots.take(waiting.size as usize).collect::<Vec<_>>())
            .filter(|nodes| nodes.len() as u64 == waiting.size)
    }

    /// Says whether that was the last of the entry's tasks.
    fn start(
        &mut self,
        place: usize,
        now: Time,
        nodes: &[usize],
        started: &mut Vec<(GrantId, RequestId, NodeId)>,
    ) -> bool {
        let waiting = &mut self.queue[place];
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

fn shift(room: &mut Room, node: usize, need: &[u64], sign: i64) {
    for (free, &amount) in room[node * need.len()..].iter_mut().zip(need) {
        *free = free.strict_add_signed(amount as i64 * sign);
    }
}

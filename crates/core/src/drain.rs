//! Which nodes would soonest have room for a job, if nothing else started there (R5).

use crate::place::Placement;
use crate::queue::ClassId;
use crate::room::Memo;
use crate::vector::Vector;
use crate::{NodeId, Role, Scheduler, Time};

/// How many nodes to compare beyond those that a job needs, so that choosing does not scan a large cluster.
const NODES_COMPARED: usize = 64;
/// Where every task in the way should end soon, one node is nearly as good as another.
const NODES_COMPARED_IF_SOON: usize = 4;

impl Scheduler {
    /// The best nodes for one start of a class among those that `may_use` allows, waiting for no task that has more than
    /// `within` left of its time limit, or with none has run for longer. It also gives the cost of waiting for them.
    pub(crate) fn choose_room(
        &self,
        id: ClassId,
        within: Option<Time>,
        may_use: impl Fn(NodeId) -> bool,
    ) -> Option<(Placement, Time)> {
        if let Some(placement) = self.room_on_its_way_back(id, &may_use) {
            return Some((placement, 0));
        }
        let class = &self.classes[id];
        let shape = &self.shapes[class.shape];
        let size = class.terms.size as usize;
        let count = self.nodes.list.len();
        let first = if count > NODES_COMPARED {
            self.reservations.next_node.get()
        } else {
            0
        };
        self.reservations.next_node.set(first + NODES_COMPARED);
        // New tasks fill the nodes from the front, so those at the back are the cheaper to keep empty.
        let nodes = (0..count)
            .rev()
            .map(|offset| ((first + offset) % count) as NodeId);
        let nodes = nodes
            .filter(|&node| self.nodes.suits(node, &shape.resources, &shape.site) && may_use(node));
        // A job manager may not end until its tasks have had the room, so no reservation waits for one.
        let managers = self.only_managers();
        let mut slots = Vec::new();
        for (seen, node) in nodes.enumerate() {
            self.pass.spend(1);
            let has_enough = slots.len() >= size;
            let is_done = match within {
                Some(_) => {
                    seen >= 2 * size
                        + if has_enough {
                            NODES_COMPARED_IF_SOON
                        } else {
                            NODES_COMPARED
                        }
                }
                None => has_enough && seen >= 2 * size + NODES_COMPARED,
            };
            if is_done {
                break;
            }
            let is_far = self.now < self.nodes.list[node as usize].far_from_free_until;
            let within = within
                .or(is_far.then_some(self.tree.policy.turn_after))
                .unwrap_or(Time::MAX);
            let most = class.terms.size.min(class.terms.most_on_a_node);
            let most = shape
                .resources
                .count_in(&managers.room(node))
                .min(most.into());
            slots.extend(
                self.drain_costs(node, &shape.resources, most, within)
                    .into_iter()
                    .map(|it| (it, node)),
            );
        }
        slots.sort_by_key(|&(cost, _)| cost);
        let chosen = slots.get_mut(..size)?;
        chosen.sort_by_key(|&(_, node)| node);
        let cost = chosen
            .iter()
            .fold(0, |sum: Time, &(cost, _)| sum.saturating_add(cost));
        let placement = chosen
            .chunk_by(|a, b| a.1 == b.1)
            .map(|same| (same[0].1, same.len() as u64));
        Some((placement.collect(), cost))
    }

    /// Room for one start of a class that lacks nothing but lasting grants which are already on
    /// their way back. Reserving any other nodes would have the grants there recalled as well.
    fn room_on_its_way_back(
        &self,
        id: ClassId,
        may_use: impl Fn(NodeId) -> bool,
    ) -> Option<Placement> {
        let leaving = &self.lasting.leaving_by_node;
        if leaving.is_empty() {
            return None;
        }
        let class = &self.classes[id];
        let shape = &self.shapes[class.shape];
        let mut placement = Placement::new();
        let mut left = u64::from(class.terms.size);
        // Puts as many tasks on a node as will fit, and says whether all now have a place.
        let mut fill = |node: NodeId| {
            self.pass.spend(1);
            if !self.nodes.suits(node, &shape.resources, &shape.site) || !may_use(node) {
                return false;
            }
            let mut room = self.at_hand(node);
            if let Some(leaving) = leaving.get(&node) {
                room += leaving;
            }
            let most = left.min(class.terms.most_on_a_node.into());
            let count = shape.resources.count_in(&room).min(most);
            if count > 0 {
                placement.push((node, count));
                left -= count;
            }
            left == 0
        };
        // The room that has come back already is used first.
        let nodes = &self.nodes;
        let is_reserved = |node: NodeId| nodes.list[node as usize].reserved.is_some();
        let is_enough = [(&nodes.reserved_index, true), (&nodes.index, false)]
            .into_iter()
            .any(|(index, reserved)| {
                let accepts = |node| {
                    is_reserved(node) == reserved && !leaving.contains_key(&node) && fill(node)
                };
                nodes
                    .find(index, shape.key(), &mut Memo::default(), accepts)
                    .is_some()
            });
        if !is_enough && !leaving.keys().any(|&node| fill(node)) {
            return None;
        }
        placement.sort_unstable();
        Some(placement)
    }

    /// What it costs to wait for room on a node for one task, for two, and so on up to `most`: the sum of how long the
    /// tasks in the way should yet run. One with no time limit counts for `turn_after` more, as any such task may
    /// prove long, and a node with few of them is the better bet.
    fn drain_costs(&self, node: NodeId, each: &Vector, most: u64, within: Time) -> Vec<Time> {
        let books = &self.nodes.list[node as usize];
        let limited = books
            .ending
            .iter()
            .map(|(&ends, freed)| (ends.saturating_sub(self.now), false, freed));
        let open_ended = books.open_ended.iter().rev().filter_map(|id| {
            let grant = &self.grants[id];
            let freed = self.resources_of(grant.class);
            // A lasting grant is recalled, however old it is.
            let is_lasting = self.classes[grant.class].terms.role == Role::Lasting;
            let age = if is_lasting {
                0
            } else {
                self.now.saturating_sub(grant.since)
            };
            let is_worth_waiting_for =
                is_lasting || grant.since >= self.reservations.outlasted_before;
            is_worth_waiting_for.then_some((age, true, freed))
        });
        let (mut limited, mut open_ended) = (limited.peekable(), open_ended.peekable());
        let mut free = self.at_hand(node);
        let mut cost: Time = 0;
        let mut costs = Vec::new();
        while (costs.len() as u64) < most {
            let lacking = each.times(costs.len() as u64 + 1).less(&free);
            if lacking.is_zero() {
                costs.push(cost);
                continue;
            }
            let sooner =
                limited.next_if(|next| open_ended.peek().is_none_or(|other| next.0 <= other.0));
            let next = sooner.or_else(|| open_ended.next());
            let Some((span, is_open_ended, freed)) = next.filter(|&(span, ..)| span <= within)
            else {
                break;
            };
            if freed.overlaps(&lacking) {
                let guess =
                    || self.reservations.runs.left_after(span) + self.tree.policy.turn_after;
                cost = cost.saturating_add(if is_open_ended { guess() } else { span });
            }
            free += freed;
        }
        costs
    }

    /// What is free on a node, or can be made so at once.
    pub(crate) fn at_hand(&self, node: NodeId) -> Vector {
        let books = &self.nodes.list[node as usize];
        self.nodes
            .kind(node)
            .capacity
            .less(&books.used_soon())
            .plus(&books.borrowed)
    }

    /// When time limits will have freed the room for a placement, if they ever will.
    pub(crate) fn known_start(&self, id: ClassId, placement: &Placement) -> Option<Time> {
        let mut start = self.now;
        for &(node, tasks) in placement {
            let need = self.resources_of(id).times(tasks);
            let mut free = self.at_hand(node);
            let mut ending = self.nodes.list[node as usize].ending.iter();
            while !need.fits_in(&free) {
                let (&ends, freed) = ending.next()?;
                free += freed;
                start = start.max(ends);
            }
        }
        Some(start)
    }
}

//! Held room (R5). A hold names the nodes on which a class will start, and keeps out whatever could delay it.
//! It stays on those nodes until the class starts: choosing afresh at every event would drain the cluster for
//! one job and then give the room to another.

use crate::admit::Blocked;
use crate::grants::Standing;
use crate::nodes::HeldRoom;
use crate::place::Placement;
use crate::queue::ClassId;
use crate::turns::Due;
use crate::vector::Vector;
use crate::{Effects, NodeId, SECOND, Scheduler, Time};

pub const MAX_HOLDS: usize = 16;
/// How many nodes to compare for each task of a hold, so that choosing does not scan a large cluster.
const NODES_COMPARED: usize = 64;

#[derive(Debug)]
pub struct Hold {
    pub placement: Placement,
    pub start: Option<Time>,
    /// Set if it is a turn, which other holds give way to.
    pub turn: Option<Due>,
    /// Other work may run until this, even if the holder could start sooner.
    not_before: Time,
    /// It has kept work out or let work in. Until then it has cost nothing, and lasts only for one pass.
    pub is_felt: bool,
    pub since: Time,
    /// The fraction of the cluster that it has kept idle, and since when.
    idle: (f64, Time),
}

impl Scheduler {
    /// Holds room for a class, if nodes can be found that are not held for another.
    pub(crate) fn hold(&mut self, id: ClassId) -> bool {
        if !self.may_hold(id) {
            return false;
        }
        let Some((placement, _)) =
            self.soonest_room(id, |node| self.nodes.list[node as usize].held.is_none())
        else {
            return false;
        };
        self.hold_on(id, placement, None);
        true
    }

    pub(crate) fn may_hold(&self, id: ClassId) -> bool {
        let held_nodes: usize = self.holds.values().map(|hold| hold.placement.len()).sum();
        held_nodes < self.nodes.up
            && self.classes[id].listed.is_some()
            && self.holds.len() < MAX_HOLDS
            && !self.holds.contains_key(&id)
    }

    pub(crate) fn hold_on(&mut self, id: ClassId, placement: Placement, turn: Option<Due>) {
        self.pass.next_node += NODES_COMPARED;
        let carried = self.classes[id].last_hold.filter(|&(_, ended)| ended == self.now);
        let (since, idle) = (carried.map_or(self.now, |(since, _)| since), (0.0, self.now));
        self.holds.insert(
            id,
            Hold { placement, start: None, turn, not_before: 0, is_felt: turn.is_some(), since, idle },
        );
        self.forecast(id);
    }

    pub(crate) fn hold_until(&mut self, id: ClassId, at: Time) {
        self.holds.get_mut(&id).expect("the class has a hold").not_before = at;
        self.forecast(id);
    }

    /// The nodes on which the class could start soonest if nothing else started, and when if that is known.
    pub(crate) fn soonest_room(
        &self,
        id: ClassId,
        may_use: impl Fn(NodeId) -> bool,
    ) -> Option<(Placement, Option<Time>)> {
        let class = &self.classes[id];
        let (shape, size, count) =
            (&self.shapes[class.shape], class.terms.size as usize, self.nodes.list.len());
        let first = if count > NODES_COMPARED { self.pass.next_node } else { 0 };
        let mut slots = Vec::new();
        // A job manager may not end until its tasks have had the held room, so no hold waits for one.
        let crowd = self.crowd();
        let nodes = (0..count).map(|offset| ((first + offset) % count) as NodeId);
        for (seen, node) in
            nodes.filter(|&n| self.nodes.suits(n, &shape.resources, &shape.site) && may_use(n)).enumerate()
        {
            if seen >= NODES_COMPARED + 2 * size && slots.len() >= size {
                break;
            }
            let free = self.nodes.free_soon(node);
            for tasks in 1..=shape
                .resources
                .count_in(&crowd.leaves_on(node))
                .min(class.terms.size.min(class.terms.most_on_a_node).into())
            {
                let need = shape.resources.times(tasks);
                let ready = self.ready_at(node, &need);
                if ready.is_some() || self.nodes.list[node as usize].rests_until <= self.now {
                    let lacking = need.less(&free).dominant_share(&shape.resources);
                    slots.push((ready.unwrap_or(Time::MAX), lacking.to_bits(), node));
                }
            }
        }
        slots.sort_unstable();
        let start = slots.get(size - 1)?.0;
        let mut nodes: Vec<_> = slots[..size].iter().map(|&(_, _, node)| node).collect();
        nodes.sort_unstable();
        let placement = nodes.chunk_by(|a, b| a == b).map(|same| (same[0], same.len() as u64)).collect();
        Some((placement, (start != Time::MAX).then_some(start)))
    }

    /// What is free on a node or can be made so at once.
    fn at_hand(&self, node: NodeId) -> Vector {
        self.nodes.free_soon(node).plus(&self.nodes.list[node as usize].let_in)
    }

    /// When the time limits on a node will have freed `need`.
    fn ready_at(&self, node: NodeId, need: &Vector) -> Option<Time> {
        let mut free = self.at_hand(node);
        if need.fits_in(&free) {
            return Some(self.now);
        }
        let enough = self.nodes.list[node as usize].ending.iter().find(|(_, ending)| {
            free += ending;
            need.fits_in(&free)
        });
        enough.map(|(&ends, _)| ends.max(self.now))
    }

    /// Works out when the holder can start, and what will be to spare on each of its nodes then.
    pub(crate) fn forecast(&mut self, class: ClassId) {
        let resources = &self.shapes[self.classes[class].shape].resources;
        let needs: Vec<_> = self.holds[&class]
            .placement
            .iter()
            .map(|&(node, tasks)| (node, resources.times(tasks)))
            .collect();
        let start = needs.iter().try_fold(self.holds[&class].not_before, |start: Time, (node, need)| {
            Some(start.max(self.ready_at(*node, need)?))
        });
        for (node, need) in needs {
            let ended =
                start.into_iter().flat_map(|start| self.nodes.list[node as usize].ending.range(..=start));
            let spare = ended.fold(self.at_hand(node), |free, (_, ending)| free.plus(ending)).less(&need);
            self.nodes
                .update(node, true, |node| node.held = Some(HeldRoom { class, need, spare, start }.into()));
        }
        self.holds.get_mut(&class).expect("the class has a hold").start = start;
    }

    /// Lifts a class's hold, if it has one. What was let in is then as safe as any other work.
    pub(crate) fn end_hold(&mut self, class: ClassId) {
        if !self.holds.contains_key(&class) {
            return;
        }
        self.charge_idle_room(class);
        let hold = self.holds.remove(&class).expect("the class has a hold");
        self.classes[class].last_hold = Some((hold.since, self.now));
        for (node, _) in hold.placement {
            let books = &self.nodes.list[node as usize];
            let targets = books.preemptible.iter().copied().filter(|_| !books.let_in.is_zero());
            for grant in targets.filter(|id| self.grants[id].standing == Standing::LetIn).collect::<Vec<_>>()
            {
                self.set_standing(grant, Standing::Plain);
            }
            self.nodes.update(node, true, |node| node.held = None);
        }
        self.pass.begin_again();
    }

    /// Idle held room counts as its holder's recent use.
    fn charge_idle_room(&mut self, class: ClassId) {
        let hold = self.holds.get_mut(&class).expect("the class has a hold");
        let (fraction, since) = std::mem::replace(&mut hold.idle, (0.0, self.now));
        let seconds = fraction * (self.now - since) as f64 / SECOND as f64;
        if seconds > 0.0 {
            for share in self.tree.path(self.classes[class].user).collect::<Vec<_>>() {
                self.tree.account_use(self.now, share, seconds);
            }
        }
    }

    /// Before the pass: starts the holders that can start, and lifts the holds that no longer stand.
    pub(crate) fn review_holds(&mut self, out: &mut Effects) {
        let ids: Vec<_> = self.holds.keys().copied().collect();
        for &id in &ids {
            self.charge_idle_room(id);
            self.forecast(id);
            self.give_up_if_overdue(id);
        }
        for id in ids {
            if !self.holds.contains_key(&id) {
                continue;
            } else if self.within_bounds(&self.classes[id]).is_ok() && self.keeps_hold(id) {
                self.start_holder(id, out);
            } else {
                self.end_hold(id);
            }
        }
    }

    /// Starts a holder, or evicts for it, if that can be done now. Says whether its hold is over.
    pub(crate) fn start_holder(&mut self, id: ClassId, out: &mut Effects) -> bool {
        if self.holds[&id].not_before > self.now {
            self.backfill(out);
        }
        if self.within_bounds(&self.classes[id]).is_err() {
            self.end_hold(id);
        } else if let Some(placement) = self.place(id, |held| held.class == id) {
            self.start(id, &placement, out);
        } else if let Some(plan) = self.find_victims(id) {
            self.claim(id, plan, out);
        }
        self.tree.settle_order(self.now);
        !self.holds.contains_key(&id)
    }

    /// When a hold with no known start is given up. Each one in a row lasts twice as long.
    fn gives_up_at(&self, id: ClassId) -> Option<Time> {
        let hold = &self.holds[&id];
        let patience = self
            .tree
            .policy
            .turn_after
            .max(SECOND)
            .saturating_mul(1 << self.classes[id].failed_holds.min(32));
        hold.start.is_none().then(|| hold.since.saturating_add(patience))
    }

    fn give_up_if_overdue(&mut self, id: ClassId) {
        if self.gives_up_at(id).is_some_and(|at| at <= self.now) {
            let hold = &self.holds[&id];
            for &(node, _) in &hold.placement {
                self.nodes.list[node as usize].rests_until = self.now + (self.now - hold.since);
            }
            self.classes[id].failed_holds += 1;
            self.end_hold(id);
            self.classes[id].last_hold = None;
        }
    }

    /// The pass may have used up a bound that a holder needs, or lifted a hold that was in its way.
    pub(crate) fn recheck_holders(&mut self, out: &mut Effects) {
        while let Some(&id) = self.holds.keys().find(|&&id| self.admit(id) != Err(Blocked::NoRoom)) {
            match self.admit(id) {
                Ok(placement) => self.start(id, &placement, out),
                Err(_) => self.end_hold(id),
            }
        }
    }

    /// After the pass: lifts the holds that made no difference, and notes what the others keep idle.
    pub(crate) fn close_holds(&mut self) {
        for id in self.holds.keys().copied().collect::<Vec<_>>() {
            if !self.holds[&id].is_felt && !self.keeps_work_out(id) {
                self.end_hold(id);
                continue;
            }
            let nodes = self.holds[&id].placement.iter().map(|&(node, _)| node);
            let idle = nodes.fold(Vector::default(), |sum, node| {
                sum.plus(&self.nodes.free(node).less(&self.nodes.open(node)))
            });
            let hold = self.holds.get_mut(&id).expect("the class has a hold");
            (hold.is_felt, hold.idle) = (true, (idle.dominant_share(&self.tree.whole), self.now));
            let lets_in_at = self.may_reclaim_at(id);
            self.gives_up_at(id).into_iter().chain([lets_in_at]).for_each(|at| self.wake_at(at));
        }
    }

    fn keeps_work_out(&self, id: ClassId) -> bool {
        let mut waiting = self.shapes.iter().map(|(_, shape)| shape).filter(|shape| shape.waiting > 0);
        let rooms: Vec<_> =
            self.holds[&id].placement.iter().map(|&(node, _)| (node, self.nodes.free(node))).collect();
        waiting.any(|shape| {
            rooms.iter().any(|(node, free)| {
                shape.resources.fits_in(free) && self.nodes.suits(*node, &shape.resources, &shape.site)
            })
        })
    }
}

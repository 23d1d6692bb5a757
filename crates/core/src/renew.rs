//! Whether a grant may be used again: would R3 give its room back to the same request if it were returned?
//! In doubt the answer is no, which costs a round trip and no fairness, as the next pass then decides.

use std::cmp::Reverse;

use crate::queue::{Class, ClassId};
use crate::scheduler::Grant;
use crate::tree::{Kind, ShareId};
use crate::vector::Vector;
use crate::{GrantId, Scheduler};

/// How many waiting classes to look at before giving up.
const MAX_RIVALS: usize = 32;

struct Contest<'a> {
    scheduler: &'a Scheduler,
    grant: &'a Grant,
    room: &'a Vector,
    rivals_seen: usize,
}

impl Scheduler {
    pub(crate) fn may_keep(&self, id: GrantId) -> bool {
        let grant = &self.grants[&id];
        let request = &self.requests[&grant.request];
        let class = &self.classes[request.class];
        let shape = &self.shapes[class.shape];
        let (node, kind) = (&self.nodes.list[grant.node as usize], self.nodes.kind(grant.node));
        let still_suits = node.up && kind.has(&shape.labels) && node.used.fits_in(&kind.capacity);
        if !still_suits || self.within_bounds(class, &shape.resources).is_err() {
            return false;
        }
        let mut contest = Contest { scheduler: self, grant, room: &shape.resources, rivals_seen: 0 };
        let turn = (Reverse(request.priority), grant.request);
        let mut earlier = self.lanes[class.user].iter().take_while(|&&(other, _)| other < turn);
        !earlier.any(|&(_, rival)| contest.could_use_room(rival))
            && !self.tree.path(class.user).any(|share| contest.is_outranked(share))
    }
}

impl Contest<'_> {
    fn is_outranked(&mut self, id: ShareId) -> bool {
        let tree = &self.scheduler.tree;
        let share = &tree.shares[id];
        let line = &tree.shares[share.parent].line;
        if line.iter().all(|&(_, other)| other == id) {
            return false;
        }
        let mut asks = share.asks.clone();
        asks += self.room;
        let rank = tree.rank_with(self.scheduler.now, id, &share.held.less(self.room), &asks);
        let mut ahead = line.iter().take_while(|&&other| other < (rank, id));
        ahead.any(|&(_, other)| other != id && self.wants_room(other))
    }

    fn wants_room(&mut self, id: ShareId) -> bool {
        let share = &self.scheduler.tree.shares[id];
        match share.kind {
            Kind::User => self.scheduler.lanes[id].iter().any(|&(_, class)| self.could_use_room(class)),
            Kind::Group | Kind::Own => share.line.iter().any(|&(_, child)| self.wants_room(child)),
        }
    }

    fn could_use_room(&mut self, class: ClassId) -> bool {
        self.rivals_seen += 1;
        self.rivals_seen > MAX_RIVALS || self.competes(&self.scheduler.classes[class])
    }

    fn competes(&self, rival: &Class) -> bool {
        let scheduler = self.scheduler;
        let shape = &scheduler.shapes[rival.shape];
        if !shape.resources.overlaps(self.room) {
            return false;
        }
        let holder = scheduler.classes[scheduler.requests[&self.grant.request].class].user;
        match scheduler.within_bounds(rival, &Vector::default()) {
            // Under a shared `max`, the grant is in the rival's way wherever it runs.
            Err(crate::admit::Blocked::AtMax { group, .. }) => {
                scheduler.tree.path(holder).any(|id| id == group)
            }
            _ => {
                let mut room = scheduler.nodes.free(self.grant.node);
                room += self.room;
                scheduler.nodes.kind(self.grant.node).has(&shape.labels) && shape.resources.fits_in(&room)
            }
        }
    }
}

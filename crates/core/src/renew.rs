//! Whether a grant may be used again: would R3 give its room back to the same request if it were returned?
//! In doubt the answer is no, which costs a round trip and no fairness, as the next pass then decides.

use rustc_hash::FxHashMap;

use crate::admit::Blocked;
use crate::grants::{Grant, Standing};
use crate::queue::{Class, ClassId};
use crate::tree::{Kind, ShareId};
use crate::vector::Vector;
use crate::{Effect, Effects, GrantId, Role, SECOND, Scheduler};

/// How many waiting classes to look at before giving up.
const MAX_RIVALS: usize = 32;

/// What each share is giving up.
type Refused = FxHashMap<ShareId, Vector>;

struct Contest<'a> {
    scheduler: &'a Scheduler,
    grant: &'a Grant,
    room: &'a Vector,
    refused: &'a Refused,
    rivals_seen: usize,
}

impl Scheduler {
    /// Its node may have changed since it was granted.
    pub(crate) fn still_suits(&self, grant: &Grant) -> bool {
        let shape = &self.shapes[self.classes[grant.class].shape];
        self.nodes.suits(grant.node, &shape.resources, &shape.site)
            && self.nodes.list[grant.node as usize].used.fits_in(&self.nodes.kind(grant.node).capacity)
    }

    /// A group that has had some refused is judged by what it will hold without those. Otherwise one rival that is
    /// a grant short would cost every other group all of its renewals.
    pub(crate) fn renew(&mut self, grants: Vec<GrantId>, out: &mut Effects) {
        self.settle();
        let mut refused = Refused::default();
        for id in grants {
            if self.may_keep(id, &refused) {
                self.restart_clock(id);
                continue;
            }
            let &Grant { request, class, .. } = &self.grants[&id];
            for share in self.tree.path(self.classes[class].user) {
                *refused.entry(share).or_default() += &self.shapes[self.classes[class].shape].resources;
            }
            out.list.push(Effect::Recalled { grant: id, request });
        }
    }

    fn may_keep(&self, id: GrantId, refused: &Refused) -> bool {
        let grant = &self.grants[&id];
        let request = &self.requests[&grant.request];
        let class = &self.classes[request.class];
        let shape = &self.shapes[class.shape];
        let node = &self.nodes.list[grant.node as usize];

        let is_wanted = grant.standing != Standing::Plain
            || !node.claimed.is_zero()
            // Only a pass can tell whether there is room for another job manager.
            || class.terms.role == Role::Manager
            // Victims are already stopping for the tasks that it has left.
            || (request.claimed > 0 && request.unclaimed() == 0)
            || node.held.as_ref().is_some_and(|held| held.need.overlaps(&shape.resources))
            // Only a pass can give a large job its turn.
            || (self.now > grant.granted_at + SECOND && self.a_turn_may_be_due());
        if is_wanted || !self.still_suits(grant) || self.is_over_a_bound(class) {
            return false;
        }
        let mut contest = Contest { scheduler: self, grant, room: &shape.resources, refused, rivals_seen: 0 };
        let turn = request.turn;
        let mut earlier = self.lanes[class.user].iter().take_while(|&&(other, ..)| other < turn);
        !earlier.any(|&(_, rival, _)| contest.could_use_room(rival))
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
        let without = self.refused.get(&id).cloned().unwrap_or_default().plus(self.room);
        let rank = tree.rank_with(self.scheduler.now, id, &share.held.less(&without), &asks);
        let mut ahead = line.iter().take_while(|&&other| other < (rank, id));
        ahead.any(|&(_, other)| other != id && self.wants_room(other))
    }

    fn wants_room(&mut self, id: ShareId) -> bool {
        let share = &self.scheduler.tree.shares[id];
        match share.kind {
            Kind::User => self.scheduler.lanes[id].iter().any(|&(_, class, _)| self.could_use_room(class)),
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
        let holder = scheduler.classes[self.grant.class].user;
        match scheduler.within_bounds(rival) {
            // Under a shared bound, the grant is in the rival's way wherever it runs.
            Err(Blocked::AtMax { share, .. } | Blocked::AtTaskLimit { share }) => {
                scheduler.tree.path(holder).any(|id| id == share)
            }
            Err(_) => false,
            // It could start here, or this room would bring it nearer.
            Ok(()) => {
                let lacks = shape.resources.less(&scheduler.nodes.free(self.grant.node));
                scheduler.nodes.suits(self.grant.node, &shape.resources, &shape.site)
                    && (lacks.is_zero() || lacks.overlaps(self.room))
            }
        }
    }
}

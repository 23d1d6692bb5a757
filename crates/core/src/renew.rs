//! Whether a grant may be used again: would R3 give its room back to the same request if it were returned?
//! In doubt the answer is no, which costs a round trip and no fairness, as the next pass then decides.

use crate::admit::Blocked;
use crate::grants::{Grant, Standing};
use crate::queue::{Class, ClassId};
use crate::snapshot::Snapshot;
use crate::tree::{Kind, ShareId};
use crate::vector::Vector;
use crate::{Effect, Effects, GrantId, Role, SECOND, Scheduler};

/// How many waiting classes to look at before giving up.
const MAX_RIVALS: usize = 32;

/// The search for waiting work that has a better claim to one grant's room.
struct Rivals<'a> {
    scheduler: &'a Scheduler,
    snapshot: &'a Snapshot<'a>,
    grant: &'a Grant,
    room: &'a Vector,
    seen: usize,
}

impl Scheduler {
    /// Its node may have changed since it was granted.
    pub(crate) fn still_suits(&self, grant: &Grant) -> bool {
        let shape = &self.shapes[self.classes[grant.class].shape];
        self.nodes.suits(grant.node, &shape.resources, &shape.site)
            && self.nodes.list[grant.node as usize]
                .used
                .fits_in(&self.nodes.kind(grant.node).capacity)
    }

    /// A group that has had some refused is judged by what it will hold without those. Otherwise one rival that is
    /// a grant short would cost every other group all of its renewals.
    pub(crate) fn renew(&mut self, grants: Vec<GrantId>, out: &mut Effects) {
        self.settle();
        let mut snapshot = Snapshot::live(self);
        let mut kept = Vec::with_capacity(grants.len());
        for id in grants {
            if self.may_keep(id, &snapshot) {
                kept.push(id);
            } else {
                snapshot.shift_grant(id, -1);
                out.list.push(Effect::Recalled {
                    grant: id,
                    request: self.grants[&id].request,
                });
            }
        }
        kept.into_iter().for_each(|id| self.restart_clock(id));
    }

    fn may_keep(&self, id: GrantId, snapshot: &Snapshot) -> bool {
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
            || node.reserved.as_ref().is_some_and(|reserved| reserved.need.overlaps(&shape.resources))
            // Only a pass can serve an overdue job.
            || (self.now > grant.granted_at + SECOND && self.has_overdue_work());
        if is_wanted || !self.still_suits(grant) || self.is_over_a_bound(class) {
            return false;
        }
        let mut rivals = Rivals {
            scheduler: self,
            snapshot,
            grant,
            room: &shape.resources,
            seen: 0,
        };
        let mut earlier = self.lanes[class.user]
            .iter()
            .take_while(|&&(other, ..)| other < request.position);
        !earlier.any(|&(_, rival, _)| rivals.could_use_room(rival))
            && !self
                .tree
                .path(class.user)
                .any(|share| rivals.is_outranked(share))
    }
}

impl Rivals<'_> {
    fn is_outranked(&mut self, id: ShareId) -> bool {
        let tree = &self.scheduler.tree;
        let share = &tree.shares[id];
        let line = &tree.shares[share.parent].line;
        if line.iter().all(|&(_, other)| other == id) {
            return false;
        }
        let rank = self.snapshot.rank(id, self.room, self.room);
        let mut ahead = line.iter().take_while(|&&other| other < (rank, id));
        ahead.any(|&(_, other)| other != id && self.wants_room(other))
    }

    fn wants_room(&mut self, id: ShareId) -> bool {
        let share = &self.scheduler.tree.shares[id];
        match share.kind {
            Kind::User => self.scheduler.lanes[id]
                .iter()
                .any(|&(_, class, _)| self.could_use_room(class)),
            Kind::Group | Kind::Own => share.line.iter().any(|&(_, child)| self.wants_room(child)),
        }
    }

    fn could_use_room(&mut self, class: ClassId) -> bool {
        self.seen += 1;
        self.seen > MAX_RIVALS || self.competes(&self.scheduler.classes[class])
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
                scheduler
                    .nodes
                    .suits(self.grant.node, &shape.resources, &shape.site)
                    && (lacks.is_zero() || lacks.overlaps(self.room))
            }
        }
    }
}

//! Claims (R6): room that is promised to a request while its victims stop.

use crate::grants::Standing;
use crate::place::Placement;
use crate::queue::ClassId;
use crate::victims::Plan;
use crate::{Effect, Effects, NodeId, RequestId, Scheduler, Time};

#[derive(Debug)]
pub struct Claim {
    pub request: RequestId,
    pub placement: Placement,
    safe_until: Time,
}

impl Scheduler {
    pub(crate) fn may_reclaim_at(&self, class: ClassId) -> Time {
        self.classes[class].waiting_since() + self.tree.policy.reclaim_after
    }

    /// Evicts a plan's victims, and keeps the room for the class's first request.
    pub(crate) fn claim(&mut self, class: ClassId, plan: Plan, out: &mut Effects) {
        let claimant = self.classes[class].first();
        for grant in plan.victims {
            self.set_standing(grant, Standing::Stopping);
            out.list.push(Effect::Evicted { grant, request: self.grants[&grant].request, claimant });
        }
        let claim =
            Claim { request: claimant, placement: plan.placement, safe_until: self.begin_turn(class) };
        self.charge(class, self.classes[class].terms.size.into());
        self.promise(&claim, 1);
        self.claims.push(claim);
    }

    /// Enters a claim with its nodes and its request (1), or takes it out (-1).
    fn promise(&mut self, claim: &Claim, sign: i64) {
        let class = &self.classes[self.requests[&claim.request].class];
        let (resources, tasks) = (&self.shapes[class.shape].resources, i64::from(class.terms.size) * sign);
        for &(node, count) in &claim.placement {
            self.nodes.update(node, sign < 0, |node| node.claimed.shift(resources, count as i64 * sign));
        }
        self.update_request(claim.request, |request| {
            request.claimed = request.claimed.strict_add_signed(tasks)
        });
    }

    /// Starts the claimants whose victims have gone.
    pub(crate) fn start_claimants(&mut self, out: &mut Effects) {
        for claim in std::mem::take(&mut self.claims) {
            if self.is_ready(&claim) {
                self.promise(&claim, -1);
                self.issue(claim.request, &claim.placement, claim.safe_until, out);
            } else {
                self.claims.push(claim);
            }
        }
    }

    fn is_ready(&self, claim: &Claim) -> bool {
        let class = &self.classes[self.requests[&claim.request].class];
        let resources = &self.shapes[class.shape].resources;
        let has_room = |&(node, count): &(NodeId, u64)| {
            let unused = self.nodes.kind(node).capacity.less(&self.nodes.list[node as usize].used);
            resources.times(count).fits_in(&unused)
        };
        // A claim is counted as held, so a group is past its `max` for as long as its victims stay.
        let with_victims = |share: usize, r| match &self.tree.shares[share] {
            share if share.stopping.get(r) > 0 => share.held.get(r),
            _ => 0,
        };
        claim.placement.iter().all(has_room) && self.over_max(class.user, with_victims).is_none()
    }

    /// Withdraws a request's claims, the newest first, until they are for no more than `most` tasks.
    pub(crate) fn withdraw_claims(&mut self, request: RequestId, most: u64) {
        while self.requests[&request].claimed > most {
            self.withdraw(
                self.claims.iter().rposition(|claim| claim.request == request).expect("it has a claim"),
            );
        }
    }

    /// A node is about to change, so nothing can count on it.
    pub(crate) fn withdraw_from(&mut self, id: NodeId) {
        let Some(node) = self.nodes.list.get(id as usize) else { return };
        node.held.as_ref().map(|held| held.class).into_iter().for_each(|class| self.end_hold(class));
        while let Some(place) =
            self.claims.iter().position(|claim| claim.placement.iter().any(|&(node, _)| node == id))
        {
            self.withdraw(place);
        }
    }

    fn withdraw(&mut self, place: usize) {
        let claim = self.claims.remove(place);
        let class = self.requests[&claim.request].class;
        self.promise(&claim, -1);
        self.charge(class, -i64::from(self.classes[class].terms.size));
    }

    /// Takes the claims out of what the groups hold (-1), or puts them back (1).
    pub(crate) fn shift_claimed(&mut self, sign: i64) {
        for claim in &self.claims {
            let class = &self.classes[self.requests[&claim.request].class];
            self.tree.update_path(class.user, |share| share.held.shift(&class.need, sign));
        }
    }
}

//! Claims (R6): room that is promised to a request while its victims stop.

use crate::grants::{Standing, Start};
use crate::place::Placement;
use crate::queue::ClassId;
use crate::vector::Vector;
use crate::victims::Plan;
use crate::{Effect, Effects, GrantId, NodeId, RequestId, Scheduler, Time};

#[derive(Debug)]
pub struct Claim {
    pub request: RequestId,
    pub placement: Placement,
    victims: Vec<GrantId>,
    safe_until: Time,
}

impl Scheduler {
    /// Evicts a plan's victims, and keeps the room for the class's first request.
    pub(crate) fn claim(&mut self, class: ClassId, plan: Plan, out: &mut Effects) {
        let claimant = self.classes[class].first();
        for &grant in &plan.victims {
            self.set_standing(grant, Standing::Stopping);
            out.list.push(Effect::Evicted {
                grant,
                request: self.grants[&grant].request,
                claimant,
            });
        }
        let claim = Claim {
            request: claimant,
            placement: plan.placement,
            victims: plan.victims,
            safe_until: self.note_start(class, Start::InFairOrder),
        };
        self.charge(class, self.classes[class].terms.size.into());
        self.promise(&claim, 1);
        for &(node, _) in &claim.placement {
            let Some(reserving) = self.nodes.list[node as usize].reserved_for() else {
                continue;
            };
            self.forecast(reserving);
            self.pass.begin_again();
        }
        if self.is_ready(&claim) {
            self.fulfil(&claim, out)
        } else {
            self.claims.push(claim)
        }
    }

    fn fulfil(&mut self, claim: &Claim, out: &mut Effects) {
        self.promise(claim, -1);
        // Any reservation on its nodes has already made way for it.
        self.issue(
            claim.request,
            &claim.placement,
            claim.safe_until,
            |_, _, _| Standing::Plain,
            out,
        );
    }

    /// Enters a claim with its nodes and its request (1), or takes it out (-1).
    fn promise(&mut self, claim: &Claim, sign: i64) {
        let class = &self.classes[self.requests[&claim.request].class];
        let (resources, tasks) = (
            &self.shapes[class.shape].resources,
            i64::from(class.terms.size) * sign,
        );
        for &(node, count) in &claim.placement {
            self.nodes.update(node, sign < 0, |node| {
                node.claimed.shift(resources, count as i64 * sign)
            });
        }
        self.tree
            .update_path(class.user, |share| share.claimed.shift(&class.need, sign));
        self.update_request(claim.request, |request| {
            request.claimed = request.claimed.strict_add_signed(tasks)
        });
    }

    /// Starts the claimants whose victims have gone.
    pub(crate) fn start_claimants(&mut self, out: &mut Effects) {
        for claim in std::mem::take(&mut self.claims) {
            if self.is_ready(&claim) {
                self.fulfil(&claim, out);
            } else {
                self.claims.push(claim);
            }
        }
    }

    fn is_ready(&self, claim: &Claim) -> bool {
        let class = &self.classes[self.requests[&claim.request].class];
        let resources = &self.shapes[class.shape].resources;
        let has_room = |&(node, count): &(NodeId, u64)| {
            let unused = self
                .nodes
                .kind(node)
                .capacity
                .less(&self.nodes.list[node as usize].used);
            // It must leave earlier claimants what their own victims will not.
            let left = || {
                self.claims.iter().fold(unused.clone(), |room, earlier| {
                    room.less(&self.uncovered(earlier, node))
                })
            };
            let need = resources.times(count);
            need.fits_in(&unused)
                && (self.nodes.list[node as usize].claimed.fits_in(&unused)
                    || need.fits_in(&left()))
        };
        // A group must stay within its `max` while victims of its own are still stopping.
        let earlier = self
            .claims
            .iter()
            .map(|earlier| &self.classes[self.requests[&earlier.request].class]);
        let with_victims = |id: usize, r| match &self.tree.shares[id] {
            share if share.stopping.get(r) > 0 && class.need.get(r) > 0 => {
                let below = earlier
                    .clone()
                    .filter(|other| self.tree.path(other.user).any(|above| above == id));
                let promised: u64 = below.chain([class]).map(|class| class.need.get(r)).sum();
                share.allocated.get(r) - share.claimed.get(r) + promised
            }
            _ => 0,
        };
        claim.placement.iter().all(has_room) && self.over_max(class.user, with_victims).is_none()
    }

    /// What a claim needs on a node beyond what its victims there still have.
    fn uncovered(&self, claim: &Claim, node: NodeId) -> Vector {
        let Some(&(_, count)) = claim.placement.iter().find(|&&(own, _)| own == node) else {
            return Vector::default();
        };
        let resources = |class| self.resources_of(class);
        let victims = claim
            .victims
            .iter()
            .filter_map(|id| self.grants.get(id))
            .filter(|victim| victim.node == node);
        victims.fold(
            resources(self.requests[&claim.request].class).times(count),
            |need, victim| need.less(resources(victim.class)),
        )
    }

    /// Withdraws a request's claims, the newest first, until they are for no more than `most` tasks.
    pub(crate) fn withdraw_claims(&mut self, request: RequestId, most: u64) {
        while self.requests[&request].claimed > most {
            self.withdraw(
                self.claims
                    .iter()
                    .rposition(|claim| claim.request == request)
                    .expect("it has a claim"),
            );
        }
    }

    /// Withdraws the claims that count on a victim, or on its node.
    pub(crate) fn withdraw_claims_on(&mut self, victim: GrantId) {
        while let Some(place) = self
            .claims
            .iter()
            .position(|claim| claim.victims.contains(&victim))
        {
            self.withdraw(place);
        }
        self.withdraw_from(self.grants[&victim].node);
    }

    /// A grant is about to appear on a node, so nothing can count on its room.
    pub(crate) fn withdraw_from(&mut self, id: NodeId) {
        if let Some(class) = self.nodes.list[id as usize].reserved_for() {
            self.cancel_reservation(class);
        }
        self.withdraw_claims_from(id);
    }

    pub(crate) fn withdraw_claims_from(&mut self, id: NodeId) {
        while let Some(place) = self
            .claims
            .iter()
            .position(|claim| claim.placement.iter().any(|&(node, _)| node == id))
        {
            self.withdraw(place);
        }
    }

    /// The rules have changed, and may no longer allow what was promised.
    pub(crate) fn withdraw_past_bounds(&mut self) {
        let is_past = |this: &Self, claim: &Claim| {
            this.is_over_a_bound(&this.classes[this.requests[&claim.request].class])
        };
        while let Some(place) = self.claims.iter().rposition(|claim| is_past(self, claim)) {
            self.withdraw(place);
        }
    }

    fn withdraw(&mut self, place: usize) {
        let claim = self.claims.remove(place);
        let class = self.requests[&claim.request].class;
        self.promise(&claim, -1);
        self.charge(class, -i64::from(self.classes[class].terms.size));
    }
}

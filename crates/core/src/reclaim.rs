//! Reclaim (R6): which preemptible grants a waiting class may have evicted.

use crate::candidates::Cohort;
use crate::grants::{Grant, Standing};
use crate::queue::{Class, ClassId};
use crate::snapshot::Snapshot;
use crate::tree::{Kind, ShareId};
use crate::vector::{Resource, Vector};
use crate::victims::{Plan, Purpose, find_victims};
use crate::{Scheduler, Time};

/// The greatest goes first. The numbers are the bits of floats that are not negative, which sort as they do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Excess {
    AllocatedOverQuota(u32),
    AllocatedWithNoQuota(u32),
    BorrowsReservedRoom,
}

struct Reclaim<'a> {
    id: ClassId,
    class: &'a Class,
}

impl Scheduler {
    pub(crate) fn may_reclaim_at(&self, class: ClassId) -> Time {
        let since = self.classes[class]
            .listed
            .map_or(self.now, |listing| listing.since);
        since + self.tree.policy.reclaim_after
    }

    pub(crate) fn has_anything_to_reclaim(&self) -> bool {
        !(self.preemptible.all.is_empty() && self.claims.is_empty())
    }

    /// The fewest and cheapest evictions that would start a class that does not fit.
    pub(crate) fn plan_evictions(&self, id: ClassId) -> Option<Plan> {
        let class = &self.classes[id];
        let reservation = self.reservations.by_class.get(&id);
        let has_claim = reservation.is_some() || self.own_share(class).has_quota_for(&class.need);
        let is_too_early = self.pass.awaits_nodes || self.now < self.may_reclaim_at(id);
        if !has_claim || is_too_early || !self.has_anything_to_reclaim() {
            return None;
        }
        let reserved = reservation
            .into_iter()
            .flat_map(|reservation| &reservation.placement);
        // The victims of the latest claims may leave more room than their claimants need.
        let claimed = self
            .claims
            .iter()
            .rev()
            .take(Reclaim::NODES_COMPARED / 2)
            .flat_map(|it| &it.placement);
        let likely = reserved.chain(claimed).map(|&(node, _)| node);
        find_victims(
            &mut Snapshot::live(self),
            id,
            &self.preemptible,
            &Reclaim { id, class },
            Vec::new(),
            likely,
        )
    }
}

impl Reclaim<'_> {
    /// Below where their paths part, the claimant must stay within its quota, and the victim must be above its
    /// own in something that is lacking, and be left no worse off than the claimant is now.
    fn fair_excess(&self, snapshot: &Snapshot, victim: &Class, lacking: &Vector) -> Option<Excess> {
        let tree = &snapshot.scheduler.tree;
        let (ours, theirs) = tree.parting(self.class.user, victim.user)?;
        let side = |user: ShareId, top| {
            tree.path(tree.shares[user].parent)
                .take_while(move |&id| id >= top)
        };
        let is_within =
            side(self.class.user, ours).all(|id| tree.shares[id].has_quota_for(&self.class.need));
        if tree.shares[ours].kind == Kind::User || !is_within {
            return None;
        }
        let in_resource = |(resource, loss): (Resource, u64)| {
            let quota = |id: ShareId| tree.shares[id].exact_quota.get(resource);
            let allocated = |id| snapshot.share(id).0.get(resource) as f64;
            let ours_is = (tree.shares[ours].staying(resource) as f64 / quota(ours)) as f32;
            // With no quota the ratio is not a number, and nothing is worse than what the group has.
            let is_worse_off =
                |id| (((allocated(id) - loss as f64).max(0.0) / quota(id)) as f32) < ours_is;
            let is_fair =
                side(victim.user, theirs).all(|id| allocated(id) > quota(id) && !is_worse_off(id));
            (is_fair && lacking.get(resource) > 0).then(|| match quota(theirs) {
                0.0 => Excess::AllocatedWithNoQuota((allocated(theirs) as f32).to_bits()),
                quota => Excess::AllocatedOverQuota(((allocated(theirs) / quota) as f32).to_bits()),
            })
        };
        victim.need.iter().filter_map(in_resource).max()
    }
}

impl Purpose for Reclaim<'_> {
    type Excess = Excess;
    const NODES_COMPARED: usize = 24;

    fn excess(&self, snapshot: &Snapshot, cohort: Cohort, lacking: &Vector) -> Option<Excess> {
        if cohort.is_borrowing
            && snapshot
                .scheduler
                .reservations
                .by_class
                .contains_key(&self.id)
        {
            return Some(Excess::BorrowsReservedRoom);
        }
        self.fair_excess(snapshot, &snapshot.scheduler.classes[cohort.class], lacking)
    }

    fn may_take(&self, snapshot: &Snapshot, grant: &Grant) -> bool {
        let scheduler = snapshot.scheduler;
        if grant.standing == Standing::Borrowing
            && scheduler.reservations.by_class.contains_key(&self.id)
        {
            return scheduler.nodes.list[grant.node as usize].reserved_for() == Some(self.id);
        }
        !scheduler.is_safe_from(grant, self.class)
    }
}

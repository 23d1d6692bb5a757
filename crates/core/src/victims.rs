//! The search for victims (R6): the fewest and cheapest grants whose room would start a class. Reclaim and recall differ
//! only in their [`Purpose`], which says who may be a victim.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use crate::candidates::{Candidates, Cohort, Members};
use crate::grants::{Grant, Standing};
use crate::place::Placement;
use crate::queue::{Class, ClassId};
use crate::room::Memo;
use crate::shapes::Shape;
use crate::snapshot::Snapshot;
use crate::vector::Vector;
use crate::{GrantId, NodeId, Scheduler};

pub trait Purpose {
    /// How far a victim's group is above its quota. The furthest goes first.
    type Excess: Copy + Ord;
    /// How many workable nodes are compared for each task.
    const NODES_COMPARED: usize;

    /// `None` if the shares allow none of a cohort to be taken for what is lacking.
    fn excess(&self, snapshot: &Snapshot, cohort: Cohort, lacking: &Vector)
    -> Option<Self::Excess>;
    /// Whether one grant of such a cohort may be taken now.
    fn may_take(&self, snapshot: &Snapshot, grant: &Grant) -> bool;
}

#[derive(Debug)]
pub struct Plan {
    pub placement: Placement,
    pub victims: Vec<GrantId>,
}

/// What is taken as one: a grant, or all of a gang's.
#[derive(Clone, Copy)]
struct Victim<Excess> {
    grant: GrantId,
    excess: Excess,
    /// Its part of the cluster, and that times how long it has run.
    size: f64,
    lost_work: f64,
}

/// Orders sets of victims, the least harmful first. The bits of floats that are not negative sort as the floats do.
fn harm<E: Copy + Ord>(victims: &[Victim<E>]) -> (bool, Reverse<Option<E>>, usize, u64, u64) {
    let mildest = victims.iter().map(|victim| victim.excess).min();
    let lost_work = victims
        .iter()
        .fold(0.0, |sum, victim| sum + victim.lost_work);
    let size = victims.iter().fold(0.0, |sum, victim| sum + victim.size);
    (
        !victims.is_empty(),
        Reverse(mildest),
        victims.len(),
        lost_work.to_bits(),
        size.to_bits(),
    )
}

/// Finds room for one start of a class. The nodes in `with_room` are used before any victim is
/// taken, and victims are sought on the nodes in `likely` first. On success the victims are left
/// out of the snapshot. Otherwise the snapshot is as it was.
pub fn find_victims<P: Purpose>(
    snapshot: &mut Snapshot,
    id: ClassId,
    candidates: &Candidates,
    purpose: &P,
    with_room: Vec<NodeId>,
    likely: impl Iterator<Item = NodeId>,
) -> Option<Plan> {
    let checkpoint = snapshot.checkpoint();
    let scheduler = snapshot.scheduler;
    let class = &scheduler.classes[id];
    let shape = &scheduler.shapes[class.shape];
    let mut search = Search {
        scheduler,
        snapshot,
        candidates,
        purpose,
        id,
        class,
        shape,
        victims: Vec::new(),
        placed: BTreeMap::new(),
        cleared: with_room,
    };
    let plan = search.run(likely);
    if plan.is_none() {
        snapshot.undo(checkpoint);
    }
    plan
}

struct Search<'a, 's, P: Purpose> {
    scheduler: &'a Scheduler,
    snapshot: &'a mut Snapshot<'s>,
    candidates: &'a Candidates,
    purpose: &'a P,
    id: ClassId,
    class: &'a Class,
    shape: &'a Shape,
    victims: Vec<Victim<P::Excess>>,
    /// The claimant's tasks stay out of the snapshot, as its groups are judged by what they had before.
    placed: BTreeMap<NodeId, u64>,
    /// Where victims were, for as long as another task may fit there.
    cleared: Vec<NodeId>,
}

impl<'a, P: Purpose> Search<'a, '_, P> {
    fn run(&mut self, likely: impl Iterator<Item = NodeId>) -> Option<Plan> {
        self.get_under_bounds()?;
        self.place_tasks(likely)?;
        let mut nodes: BTreeSet<_> = self.placed.keys().copied().collect();
        nodes.extend(
            self.victims
                .iter()
                .flat_map(|victim| self.nodes_of(victim.grant)),
        );
        self.spare_the_needless(&nodes);

        // A later victim may have left room for a task that was placed earlier, so all are placed afresh.
        let mut placement = Placement::new();
        let mut left = u64::from(self.class.terms.size);
        for node in nodes {
            let count = self.slots(node).min(left);
            placement.extend((count > 0).then_some((node, count)));
            left -= count;
        }
        let victims = self
            .victims
            .iter()
            .flat_map(|victim| self.grants_of(victim.grant))
            .collect();
        (left == 0).then_some(Plan { placement, victims })
    }

    fn grants_of(&self, grant: GrantId) -> SmallVec<[GrantId; 1]> {
        let grants = &self.scheduler.grants;
        let Some(gang) = self.scheduler.gangs.get(&grants[&grant].request) else {
            return smallvec![grant];
        };
        self.scheduler.pass.spend(gang.len());
        let stays = |id: &GrantId| {
            grants
                .get(id)
                .is_some_and(|grant| grant.standing != Standing::Stopping)
        };
        gang.iter().copied().filter(stays).collect()
    }

    fn nodes_of(&self, grant: GrantId) -> BTreeSet<NodeId> {
        self.grants_of(grant)
            .iter()
            .map(|id| self.scheduler.grants[id].node)
            .collect()
    }

    fn take(&mut self, victim: Victim<P::Excess>) {
        self.grants_of(victim.grant)
            .into_iter()
            .for_each(|id| self.snapshot.shift_grant(id, -1));
        self.victims.push(victim);
    }

    /// Spares a victim if the rest are enough.
    fn spare_if(&mut self, place: usize, is_enough: impl Fn(&Self) -> bool) -> bool {
        let checkpoint = self.snapshot.checkpoint();
        let victim = self.victims.remove(place);
        self.grants_of(victim.grant)
            .into_iter()
            .for_each(|id| self.snapshot.shift_grant(id, 1));
        let is_spared = is_enough(self) && self.snapshot.bound_passed(self.class, 1).is_none();
        if !is_spared {
            self.snapshot.undo(checkpoint);
            self.victims.insert(place, victim);
        }
        is_spared
    }

    /// Room that is reserved for another job is taken only in exchange for a victim that the job was waiting behind.
    fn room(&self, node: NodeId) -> Vector {
        let scheduler = self.scheduler;
        let room = self.snapshot.room(node);
        let reserved = scheduler.nodes.list[node as usize].reserved.as_ref();
        let Some(reserved) = reserved.filter(|reserved| !scheduler.may_pass(self.id, reserved))
        else {
            return room;
        };
        let mut most = reserved.spare.clone();
        for id in self
            .victims
            .iter()
            .flat_map(|victim| self.grants_of(victim.grant))
        {
            let grant = &scheduler.grants[&id];
            if grant.node == node && !scheduler.leaves_in_time(grant, reserved) {
                most += scheduler.resources_of(grant.class);
            }
        }
        room.capped(&most)
    }

    fn suits(&self, node: NodeId) -> bool {
        self.scheduler
            .nodes
            .suits(node, &self.shape.resources, &self.shape.site)
    }

    /// How many of the claimant's tasks a node would hold.
    fn slots(&self, node: NodeId) -> u64 {
        let most = if self.suits(node) {
            self.class.terms.most_on_a_node.into()
        } else {
            0
        };
        self.shape.resources.count_in(&self.room(node)).min(most)
    }

    fn placed_on(&self, node: NodeId) -> u64 {
        self.placed.get(&node).copied().unwrap_or(0)
    }

    /// What a node lacks for one more task.
    fn lacking(&self, node: NodeId) -> Vector {
        self.shape
            .resources
            .times(self.placed_on(node) + 1)
            .less(&self.room(node))
    }

    fn excess(&self, cohort: Cohort, lacking: &Vector) -> Option<P::Excess> {
        self.scheduler.pass.spend(1);
        let has_some = self.scheduler.resources_of(cohort.class).overlaps(lacking);
        has_some.then(|| self.purpose.excess(self.snapshot, cohort, lacking))?
    }

    fn may_take(&self, id: GrantId) -> bool {
        self.scheduler.pass.spend(1);
        !self.snapshot.has_removed(id)
            && self
                .purpose
                .may_take(self.snapshot, &self.scheduler.grants[&id])
    }

    /// From the group furthest above its quota, the victim that frees most of what is lacking, and loses least work.
    fn best_of(
        &self,
        cohorts: impl Iterator<Item = (&'a Cohort, &'a Members)>,
        lacking: &Vector,
        accepts: impl Fn(GrantId) -> bool,
    ) -> Option<Victim<P::Excess>> {
        let scheduler = self.scheduler;
        let ranked = cohorts.filter_map(|(&cohort, members)| {
            let excess = self.excess(cohort, lacking)?;
            let &(since, grant) = members
                .iter()
                .rfind(|&&(_, id)| accepts(id) && self.may_take(id))?;
            let size = scheduler.size(&scheduler.classes[cohort.class]);
            let lost_work = size * scheduler.now.saturating_sub(since) as f64;
            let freed = scheduler.resources_of(cohort.class).capped(lacking);
            let part: f64 = freed
                .iter()
                .map(|(r, amount)| amount as f64 / lacking.get(r) as f64)
                .sum();
            let rank = (
                excess,
                part.to_bits(),
                Reverse((lost_work.to_bits(), size.to_bits())),
                grant,
            );
            Some((
                rank,
                Victim {
                    grant,
                    excess,
                    size,
                    lost_work,
                },
            ))
        });
        ranked
            .max_by_key(|&(rank, _)| rank)
            .map(|(_, victim)| victim)
    }

    /// A sibling may have filled a `max` or a task limit that it shares with the claimant.
    fn get_under_bounds(&mut self) -> Option<()> {
        let scheduler = self.scheduler;
        while let Some((bound, lacking)) = self.snapshot.bound_passed(self.class, 1) {
            let below = self.candidates.all.iter().filter(|(cohort, _)| {
                scheduler
                    .tree
                    .path(scheduler.classes[cohort.class].user)
                    .any(|share| share == bound)
            });
            // A victim on a node that the claimant can use frees room for it as well.
            let useful = self.best_of(below.clone(), &lacking, |id| {
                self.suits(scheduler.grants[&id].node)
            });
            let victim = useful.or_else(|| self.best_of(below, &lacking, |_| true))?;
            self.cleared.extend(self.nodes_of(victim.grant));
            self.take(victim);
        }
        Some(())
    }

    /// Places each task where that hurts least. The nodes that are compared for one task stay in the running for the
    /// next, so that a gang's search does not begin again at each.
    fn place_tasks(&mut self, likely: impl Iterator<Item = NodeId>) -> Option<()> {
        let mut cohorts: Vec<_> = self.candidates.all.iter().collect();
        cohorts.retain(|&(&cohort, _)| self.excess(cohort, &self.class.need).is_some());
        cohorts.sort_by_cached_key(|&(&cohort, members)| {
            Reverse((self.excess(cohort, &self.class.need), members.last()))
        });
        let grants = &self.scheduler.grants;
        let newest_first = cohorts
            .into_iter()
            .flat_map(|(_, members)| members.iter().rev());
        let mut seen = FxHashSet::default();
        let leads = self.cleared.clone().into_iter().chain(likely);
        let mut leads = leads
            .chain(newest_first.map(|(_, id)| grants[id].node))
            .filter(|&n| seen.insert(n));

        let mut memo = Memo::default();
        let mut compared = Vec::new();
        for _ in 0..self.class.terms.size {
            if let Some(node) = self.find_room(&mut memo) {
                *self.placed.entry(node).or_default() += 1;
                continue;
            }
            let nodes = std::mem::take(&mut compared).into_iter().chain(&mut leads);
            let ways = nodes.filter_map(|node| Some((node, self.try_node(node)?)));
            let ways: Vec<_> = ways.take(P::NODES_COMPARED).collect();
            compared.extend(ways.iter().map(|&(node, _)| node));
            let (node, victims) = ways.into_iter().min_by_key(|(_, victims)| harm(victims))?;
            *self.placed.entry(node).or_default() += 1;
            for victim in victims {
                self.cleared.extend(self.nodes_of(victim.grant));
                self.take(victim);
            }
        }
        Some(())
    }

    /// A node where one more task takes no further victim.
    fn find_room(&mut self, memo: &mut Memo) -> Option<NodeId> {
        let nodes = &self.scheduler.nodes;
        let has_room = |search: &Self, node| search.slots(node) > search.placed_on(node);
        if let Some(node) = nodes.find(&nodes.index, self.shape.key(), memo, |node| {
            has_room(self, node)
        }) {
            return Some(node);
        }
        while !has_room(self, *self.cleared.last()?) {
            self.cleared.pop();
        }
        self.cleared.last().copied()
    }

    /// The further victims that one more task on a node would take. It leaves the search as it was.
    fn try_node(&mut self, node: NodeId) -> Option<Vec<Victim<P::Excess>>> {
        self.scheduler.pass.spend(1);
        if !self.suits(node) || self.placed_on(node) == self.class.terms.most_on_a_node.into() {
            return None;
        }
        let checkpoint = self.snapshot.checkpoint();
        let first = self.victims.len();
        while let Some(victim) =
            self.best_of(self.candidates.on(node), &self.lacking(node), |_| true)
        {
            self.take(victim);
        }
        let fits = self.lacking(node).is_zero();
        if fits && self.victims.len() > first + 1 {
            for place in (first..self.victims.len()).rev() {
                self.spare_if(place, |search| search.lacking(node).is_zero());
            }
            self.swap_for_cheaper(first, node);
        }
        self.snapshot.undo(checkpoint);
        Some(self.victims.split_off(first)).filter(|_| fits)
    }

    /// The largest victim was taken first, but with the others chosen a smaller one of the same user may do.
    fn swap_for_cheaper(&mut self, first: usize, node: NodeId) {
        let largest = self.victims[first];
        let checkpoint = self.snapshot.checkpoint();
        if !self.spare_if(first, |_| true) {
            return;
        }
        let lacking = self.lacking(node);
        let user_of = |class: ClassId| self.scheduler.classes[class].user;
        let enough = self.candidates.on(node).filter(|(cohort, _)| {
            user_of(cohort.class) == user_of(self.scheduler.grants[&largest.grant].class)
                && lacking.fits_in(self.scheduler.resources_of(cohort.class))
        });
        let best = self.best_of(enough, &lacking, |_| true);
        if let Some(cheaper) =
            best.filter(|it| (it.lost_work, it.size) < (largest.lost_work, largest.size))
        {
            self.take(cheaper);
            if self.lacking(node).is_zero() {
                return;
            }
            self.victims.pop();
        }
        self.snapshot.undo(checkpoint);
        self.victims.insert(first, largest);
    }

    /// Spares the victims without whom the tasks would still fit somewhere on these nodes.
    fn spare_the_needless(&mut self, nodes: &BTreeSet<NodeId>) {
        let mut slots: u64 = nodes.iter().map(|&node| self.slots(node)).sum();
        let wanted = u64::from(self.class.terms.size);
        for place in (0..self.victims.len()).rev() {
            let own_nodes = self.nodes_of(self.victims[place].grant);
            let slots_there = |search: &Self| {
                own_nodes
                    .iter()
                    .map(|&node| search.slots(node))
                    .sum::<u64>()
            };
            let elsewhere = slots - slots_there(self);
            self.spare_if(place, |search| elsewhere + slots_there(search) >= wanted);
            slots = elsewhere + slots_there(self);
        }
    }
}

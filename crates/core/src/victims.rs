//! Choosing victims (R6). All of it is tried on paper, so nothing dies unless the claimant then starts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use crate::grants::Standing;
use crate::place::Placement;
use crate::queue::{Class, ClassId};
use crate::room::Memo;
use crate::shapes::Shape;
use crate::tree::{Kind, Share, ShareId};
use crate::vector::{Resource, Vector};
use crate::{GrantId, NodeId, Scheduler};

/// How many workable nodes to compare for each task.
const NODES_COMPARED: usize = 16;

#[derive(Debug)]
pub struct Plan {
    pub placement: Placement,
    pub victims: Vec<GrantId>,
}

/// What is evicted as one: a grant, or all of a gang's.
#[derive(Clone, Copy, Debug)]
struct Victim {
    grant: GrantId,
    /// How far its group was above its quota when it was chosen.
    excess: Excess,
    /// The work that would be lost, and then its size: as bits of floats that are not negative.
    cost: (u64, u64),
}

/// Work that was let in goes first, then that of groups with no quota, then the rest by held over quota.
type Excess = (u8, u32);
const LET_IN: Excess = (2, 0);

/// The books as they would be after some evictions and placements.
struct Trial<'a> {
    scheduler: &'a Scheduler,
    id: ClassId,
    class: &'a Class,
    shape: &'a Shape,
    victims: Vec<Victim>,
    evicted: BTreeSet<GrantId>,
    placed: BTreeMap<NodeId, u64>,
    taken: FxHashMap<ShareId, Vector>,
    /// On each node: all that is freed, and the part of it that a holder there was not counting on.
    freed: FxHashMap<NodeId, (Vector, Vector)>,
    /// Where victims were, for as long as another task may fit there.
    cleared: Vec<NodeId>,
}

/// Where to look for victims, in order: on some nodes, and then among each group's grants, the newest first.
struct Leads<'a> {
    nodes: std::vec::IntoIter<NodeId>,
    groups: std::vec::IntoIter<ShareId>,
    grants: std::collections::btree_set::Iter<'a, GrantId>,
    seen: FxHashSet<NodeId>,
}

/// The lowest is the least.
fn harm(victims: &[Victim]) -> impl Ord + use<> {
    let mildest = victims.iter().map(|victim| victim.excess).min().unwrap_or((u8::MAX, 0));
    let lost: f64 = victims.iter().map(|victim| f64::from_bits(victim.cost.0)).sum();
    let size: f64 = victims.iter().map(|victim| f64::from_bits(victim.cost.1)).sum();
    (Reverse(mildest), victims.len(), lost.to_bits(), size.to_bits())
}

impl Scheduler {
    /// The fewest and cheapest evictions that would start a class that does not fit.
    pub(crate) fn find_victims(&self, id: ClassId) -> Option<Plan> {
        let class = &self.classes[id];
        let has_quota = self.own_share(class).has_quota_for(&class.need);
        let has_targets = !(self.pass.is_calm || (self.preemptible.is_empty() && self.claims.is_empty()));
        if !has_targets || self.now < self.may_reclaim_at(id) || !(has_quota || self.holds.contains_key(&id))
        {
            return None;
        }
        let (victims, evicted, placed, taken, freed, cleared) = Default::default();
        let mut trial = Trial {
            scheduler: self,
            id,
            class,
            shape: &self.shapes[class.shape],
            victims,
            evicted,
            placed,
            taken,
            freed,
            cleared,
        };
        trial.get_under_max()?;
        trial.place_tasks(has_quota)?;
        trial.spare_the_needless();
        Some(Plan { placement: trial.repack()?, victims: trial.evicted.into_iter().collect() })
    }

    /// The groups' own jobs that have preemptible work and are above their quota, the furthest first.
    fn groups_above_quota(&self, need: &Vector) -> Vec<ShareId> {
        let excess_of = |own: ShareId| {
            let share = &self.tree.shares[own];
            need.iter().filter_map(|(resource, _)| excess(share, resource, share.staying(resource))).max()
        };
        let mut above: Vec<_> =
            self.preemptible.keys().filter_map(|&own| Some((Reverse(excess_of(own)?), own))).collect();
        above.sort_unstable();
        self.pass.spend(self.preemptible.len());
        above.into_iter().map(|(_, own)| own).collect()
    }
}

/// `None` if holding this much is not above the quota.
fn excess(share: &Share, resource: Resource, held: u64) -> Option<Excess> {
    let (held, quota) = (held as f64, share.exact_quota.get(resource));
    (held > quota).then(|| {
        if quota == 0.0 { (1, (held as f32).to_bits()) } else { (0, ((held / quota) as f32).to_bits()) }
    })
}

impl<'a> Trial<'a> {
    fn grants_of(&self, grant: GrantId) -> SmallVec<[GrantId; 1]> {
        let scheduler = self.scheduler;
        let Some(gang) = scheduler.gangs.get(&scheduler.grants[&grant].request) else {
            return smallvec![grant];
        };
        scheduler.pass.spend(gang.len());
        let is_staying =
            |id: &GrantId| scheduler.grants.get(id).is_some_and(|grant| grant.standing != Standing::Stopping);
        gang.iter().copied().filter(is_staying).collect()
    }

    fn resources_of(&self, grant: GrantId) -> &Vector {
        let scheduler = self.scheduler;
        &scheduler.shapes[scheduler.classes[scheduler.grants[&grant].class].shape].resources
    }

    /// Evicts a victim on paper (1), or spares it again (-1).
    fn shift(&mut self, victim: Victim, sign: i64) {
        let scheduler = self.scheduler;
        for id in self.grants_of(victim.grant) {
            let (grant, resources) = (&scheduler.grants[&id], self.resources_of(id).clone());
            _ = if sign > 0 { self.evicted.insert(id) } else { self.evicted.remove(&id) };
            for share in scheduler.tree.path(scheduler.classes[grant.class].user) {
                self.taken.entry(share).or_default().shift(&resources, sign);
            }
            let start = scheduler.nodes.list[grant.node as usize].held.as_ref().and_then(|held| held.start);
            let ends_first = scheduler.ends(grant).zip(start).is_some_and(|(ends, start)| ends <= start);
            let (all, unexpected) = self.freed.entry(grant.node).or_default();
            all.shift(&resources, sign);
            unexpected
                .shift(&resources, if ends_first || grant.standing == Standing::LetIn { 0 } else { sign });
        }
    }

    fn push(&mut self, victim: Victim) {
        self.shift(victim, 1);
        self.victims.push(victim);
    }

    /// Settles on a victim.
    fn choose(&mut self, victim: Victim) {
        let grants = self.grants_of(victim.grant);
        self.cleared.extend(grants.iter().rev().map(|id| self.scheduler.grants[id].node));
        self.push(victim);
    }

    fn remove(&mut self, place: usize) -> Victim {
        let victim = self.victims.remove(place);
        self.shift(victim, -1);
        victim
    }

    fn staying(&self, share: ShareId, resource: Resource) -> u64 {
        self.scheduler.tree.shares[share].staying(resource)
            - self.taken.get(&share).map_or(0, |taken| taken.get(resource))
    }

    /// What a node lacks for the tasks placed on it.
    fn lacking(&self, node: NodeId) -> Vector {
        self.shape.resources.times(self.placed[&node]).less(&self.room(node))
    }

    /// Room that is held for another is taken only in exchange for a victim's.
    fn room(&self, node: NodeId) -> Vector {
        let scheduler = self.scheduler;
        let (freed, unexpected) = self.freed.get(&node).cloned().unwrap_or_default();
        let mut room = scheduler.nodes.free_soon(node).plus(&freed);
        if let Some(held) = scheduler.nodes.list[node as usize]
            .held
            .as_ref()
            .filter(|held| held.class != self.id && !scheduler.ends_first(self.class, held))
        {
            room = room.capped(&unexpected.plus(&held.spare));
        }
        room
    }

    /// A group, and what it would hold above its `max` with the claimant.
    fn over_max(&self) -> Option<(ShareId, Vector)> {
        let need = &self.class.need;
        let after = |share, r| if need.get(r) == 0 { 0 } else { self.staying(share, r) + need.get(r) };
        let (share, resource, max) = self.scheduler.over_max(self.class.user, after)?;
        Some((share, [(resource, after(share, resource) - max)].into_iter().collect()))
    }

    fn is_enough_on(&self, node: NodeId) -> bool {
        self.lacking(node).is_zero() && self.over_max().is_none()
    }

    /// How many tasks a node would hold.
    fn slots(&self, node: NodeId) -> u64 {
        let suits = self.scheduler.nodes.suits(node, &self.shape.resources, &self.shape.site);
        if suits {
            self.shape.resources.count_in(&self.room(node)).min(self.class.terms.most_on_a_node.into())
        } else {
            0
        }
    }

    fn touched(&self) -> BTreeSet<NodeId> {
        self.placed.keys().chain(self.freed.keys()).copied().collect()
    }

    /// Spares the victims without whom the tasks would still fit somehow.
    fn spare_the_needless(&mut self) {
        let mut slots: u64 = self.touched().into_iter().map(|node| self.slots(node)).sum();
        for place in (0..self.victims.len()).rev() {
            let nodes: BTreeSet<_> = self
                .grants_of(self.victims[place].grant)
                .iter()
                .map(|id| self.scheduler.grants[id].node)
                .collect();
            let slots_there = |trial: &Self| nodes.iter().map(|&node| trial.slots(node)).sum::<u64>();
            let elsewhere = slots - slots_there(self);
            self.spare_if(place, |trial| {
                elsewhere + slots_there(trial) >= trial.class.terms.size.into() && trial.over_max().is_none()
            });
            slots = elsewhere + slots_there(self);
        }
    }

    /// Places all the tasks afresh, as a later victim may have left room for those that were placed earlier.
    fn repack(&self) -> Option<Placement> {
        let mut left = u64::from(self.class.terms.size);
        let placement = self.touched().into_iter().filter_map(|node| {
            let count = self.slots(node).min(left);
            left -= count;
            (count > 0).then_some((node, count))
        });
        Some(placement.collect()).filter(|_| left == 0 && self.over_max().is_none())
    }

    /// The grant as a victim, if it may be one and has some of what is lacking.
    fn consider(&self, id: GrantId, lacking: &Vector) -> Option<Victim> {
        let (scheduler, resources) = (self.scheduler, self.resources_of(id));
        let grant = &scheduler.grants[&id];
        scheduler.pass.spend(1);
        if self.evicted.contains(&id) || !resources.overlaps(lacking) {
            return None;
        }
        let is_own_hold =
            scheduler.nodes.list[grant.node as usize].held.as_ref().is_some_and(|held| held.class == self.id);
        let all = resources.times(self.grants_of(id).len() as u64);
        let excess = if grant.standing == Standing::LetIn && is_own_hold {
            LET_IN
        } else if grant.safe_until > scheduler.now {
            scheduler.wake_at(grant.safe_until);
            return None;
        } else {
            self.fair_excess(scheduler.classes[grant.class].user, &all, lacking)?
        };
        let size = all.dominant_share(&scheduler.tree.whole);
        Some(Victim {
            grant: id,
            excess,
            cost: ((size * scheduler.now.saturating_sub(grant.since) as f64).to_bits(), size.to_bits()),
        })
    }

    /// Below where their paths part, the claimant must stay within its quota, and the victim must be above its
    /// own in something that is lacking, and be left no worse off than the claimant is now.
    fn fair_excess(&self, user: ShareId, loss: &Vector, lacking: &Vector) -> Option<Excess> {
        let tree = &self.scheduler.tree;
        let (ours, theirs) =
            tree.parting(self.class.user, user).filter(|&(ours, _)| tree.shares[ours].kind != Kind::User)?;
        let side = |user: ShareId, top: ShareId| {
            tree.path(tree.shares[user].parent).take_while(move |&id| id >= top)
        };
        if !side(self.class.user, ours).all(|id| tree.shares[id].has_quota_for(&self.class.need)) {
            return None;
        }
        let in_resource = |(resource, _): (Resource, u64)| {
            let fullness =
                |id: ShareId, held: u64| (held as f64 / tree.shares[id].exact_quota.get(resource)) as f32;
            let ours_was = fullness(ours, tree.shares[ours].staying(resource));
            let is_fair = |id| {
                let held = self.staying(id, resource);
                // With no quota, nothing is worse than what it has.
                let is_worse_off = fullness(id, held.saturating_sub(loss.get(resource))) < ours_was;
                excess(&tree.shares[id], resource, held).is_some() && !is_worse_off
            };
            let is_fair = loss.get(resource) > 0 && side(user, theirs).all(is_fair);
            excess(&tree.shares[theirs], resource, self.staying(theirs, resource)).filter(|_| is_fair)
        };
        lacking.iter().filter_map(in_resource).max()
    }

    /// From the group furthest above its quota, the victim that frees most of what is lacking, at least cost.
    fn best_of(&self, grants: impl Iterator<Item = GrantId>, lacking: &Vector) -> Option<Victim> {
        let frees = |victim: &Victim| {
            let resources = self.resources_of(victim.grant);
            let part: f64 =
                lacking.iter().map(|(r, amount)| resources.get(r).min(amount) as f64 / amount as f64).sum();
            part.to_bits()
        };
        let victims = grants.filter_map(|grant| self.consider(grant, lacking));
        victims.max_by_key(|victim| (victim.excess, frees(victim), Reverse(victim.cost), victim.grant))
    }

    /// A sibling may have filled a `max` that they share.
    fn get_under_max(&mut self) -> Option<()> {
        let scheduler = self.scheduler;
        while let Some((group, lacking)) = self.over_max() {
            let below = scheduler
                .preemptible
                .iter()
                .filter(|&(&own, _)| scheduler.tree.path(own).any(|id| id == group));
            let mut grants: Vec<_> = below.flat_map(|(_, grants)| grants.iter().copied()).collect();
            // Those on nodes that the claimant can use free its room as well.
            let suits = |id: &GrantId| {
                scheduler.nodes.suits(scheduler.grants[id].node, &self.shape.resources, &self.shape.site)
            };
            let others: Vec<_> = grants.extract_if(.., |id| !suits(id)).collect();
            self.choose(
                self.best_of(grants.into_iter(), &lacking)
                    .or_else(|| self.best_of(others.into_iter(), &lacking))?,
            );
        }
        Some(())
    }

    /// Places each task where that hurts least. The nodes that are compared for one task stay in the running for the
    /// next, so that a gang's search does not begin again at each.
    fn place_tasks(&mut self, has_quota: bool) -> Option<()> {
        let scheduler = self.scheduler;
        let own_hold = scheduler.holds.get(&self.id).into_iter().flat_map(|hold| &hold.placement);
        // Others' victims may leave more room than their claimants need.
        let surplus = scheduler.claims.iter().rev().take(NODES_COMPARED).flat_map(|claim| &claim.placement);
        let clearing: Vec<_> =
            self.cleared.iter().copied().chain(own_hold.chain(surplus).map(|&(node, _)| node)).collect();
        let width = NODES_COMPARED + clearing.len().min(NODES_COMPARED);
        let groups = if has_quota { scheduler.groups_above_quota(&self.class.need) } else { Vec::new() };
        let mut leads = Leads {
            nodes: clearing.into_iter(),
            groups: groups.into_iter(),
            grants: Default::default(),
            seen: FxHashSet::default(),
        };
        let (mut memo, mut running) = (Memo::default(), Vec::new());
        for _ in 0..self.class.terms.size {
            let (node, victims) = match self.find_room(&mut memo) {
                Some(node) => (node, Vec::new()),
                None => {
                    let mut earlier = std::mem::take(&mut running).into_iter();
                    let mut ways = Vec::new();
                    while ways.len() < width
                        && let Some(node) = earlier.next().or_else(|| self.next_lead(&mut leads))
                    {
                        ways.extend(self.try_node(node).map(|victims| (node, victims)));
                    }
                    running.extend(ways.iter().map(|&(node, _)| node));
                    ways.into_iter().min_by_key(|(_, victims)| harm(victims))?
                }
            };
            *self.placed.entry(node).or_default() += 1;
            victims.into_iter().for_each(|victim| self.choose(victim));
        }
        Some(())
    }

    /// A node where one more task takes no further victim.
    fn find_room(&mut self, memo: &mut Memo) -> Option<NodeId> {
        let nodes = &self.scheduler.nodes;
        let has_room = |trial: &Self, node| trial.slots(node) > trial.placed.get(&node).copied().unwrap_or(0);
        nodes.find(&nodes.index, self.shape.key(), memo, |node| has_room(self, node)).or_else(|| {
            while !has_room(self, *self.cleared.last()?) {
                self.cleared.pop();
            }
            self.cleared.last().copied()
        })
    }

    /// The next node that is being cleared already, or has a grant that may be a victim.
    fn next_lead(&self, leads: &mut Leads<'a>) -> Option<NodeId> {
        let (scheduler, need) = (self.scheduler, &self.class.need);
        loop {
            scheduler.pass.spend(1);
            let node = match leads.nodes.next() {
                Some(node) => node,
                None => match leads.grants.next_back() {
                    Some(&id) if self.consider(id, need).is_some() => scheduler.grants[&id].node,
                    Some(_) => continue,
                    None => {
                        // Any of its users stands for all. If it could not spare the least amount, it can spare no grant.
                        let own = leads.groups.next()?;
                        let (user, least) = (
                            scheduler.tree.shares[own].children[0],
                            need.iter().map(|(r, _)| (r, 1)).collect(),
                        );
                        if self.fair_excess(user, &least, need).is_some() {
                            leads.grants = scheduler.preemptible[&own].iter();
                        }
                        continue;
                    }
                },
            };
            if leads.seen.insert(node) && scheduler.nodes.suits(node, &self.shape.resources, &self.shape.site)
            {
                return Some(node);
            }
        }
    }

    /// The further victims that one more task on a node would take. It leaves the trial as it was.
    fn try_node(&mut self, node: NodeId) -> Option<Vec<Victim>> {
        if self.placed.get(&node) == Some(&self.class.terms.most_on_a_node.into()) {
            return None;
        }
        let before = self.victims.len();
        *self.placed.entry(node).or_default() += 1;
        let targets = self.scheduler.nodes.list[node as usize].preemptible.iter().copied();
        while let Some(victim) =
            Some(self.lacking(node)).filter(|l| !l.is_zero()).and_then(|l| self.best_of(targets.clone(), &l))
        {
            self.push(victim);
        }
        let fits = self.lacking(node).is_zero();
        if fits && self.victims.len() > before + 1 {
            for place in (before..self.victims.len()).rev() {
                self.spare_if(place, |trial| trial.is_enough_on(node));
            }
            self.swap_for_cheaper(before, node);
        }
        let mut victims: Vec<_> =
            (before..self.victims.len()).rev().map(|place| self.remove(place)).collect();
        victims.reverse();
        match self.placed[&node] {
            1 => self.placed.remove(&node),
            count => self.placed.insert(node, count - 1),
        };
        fits.then_some(victims)
    }

    fn spare_if(&mut self, place: usize, is_enough: impl Fn(&Self) -> bool) {
        let victim = self.remove(place);
        if !is_enough(self) {
            self.shift(victim, 1);
            self.victims.insert(place, victim);
        }
    }

    /// The largest was taken first, but with the others chosen a smaller one may do in its place.
    fn swap_for_cheaper(&mut self, first: usize, node: NodeId) {
        if self.victims.len() < first + 2 {
            return;
        }
        let largest = self.remove(first);
        let (lacking, targets) = (self.lacking(node), &self.scheduler.nodes.list[node as usize].preemptible);
        let enough = targets.iter().copied().filter(|&grant| lacking.fits_in(self.resources_of(grant)));
        let same_group = |victim: &Victim| {
            let user = |grant| self.scheduler.classes[self.scheduler.grants[&grant].class].user;
            user(victim.grant) == user(largest.grant)
                && (victim.excess == LET_IN) == (largest.excess == LET_IN)
        };
        let cheapest = enough
            .filter_map(|grant| self.consider(grant, &lacking))
            .filter(same_group)
            .min_by_key(|v| v.cost);
        if let Some(cheaper) = cheapest.filter(|victim| victim.cost < largest.cost) {
            self.push(cheaper);
            if self.is_enough_on(node) {
                return;
            }
            self.remove(self.victims.len() - 1);
        }
        self.push(largest);
    }
}

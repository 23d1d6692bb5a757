//! The tree of shares. Below each group stand its subgroups and one share for the jobs submitted to the
//! group itself, and below that one share for each user.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::fill::Basin;
use crate::order::Rank;
use crate::queue::{Arrivals, ClassId};
use crate::shapes::ShapeSet;
use crate::usage::{RunTimes, Usage};
use crate::vector::{Catalog, Resource, Vector};
use crate::{GroupStatus, MAX_AMOUNT, Policy, Rules, Time, UNIT_WEIGHT, parent_name};

pub type ShareId = usize;
pub const ROOT: ShareId = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Group,
    Own,
    User,
}

/// The fields are in the order of how often a grant touches them, as its cost is mostly that of missing the cache.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Share {
    pub parent: ShareId,
    pub kind: Kind,
    pub has_siblings: bool,
    pub must_rank: bool,
    pub must_sort: bool,
    pub is_demanding: bool,
    pub must_divide: bool,
    /// With the room that it has claimed, and with its victims that are still stopping.
    pub allocated: Vector,
    pub running: u64,
    pub usage: Usage,
    pub max_running: Option<u64>,
    pub max: Vec<(Resource, u64)>,

    /// The shapes of the waiting work below it, and perhaps of some that waits no more.
    pub waiting_shapes: ShapeSet,
    /// The children with waiting work, whoever is next first.
    pub line: Vec<(Rank, ShareId)>,
    /// The last pass in which nothing below this share could start.
    pub blocked_in: u64,
    /// A pass, and how many at the front of the line are blocked in it.
    pub blocked_front: (u64, usize),

    /// Where this share stands in its parent's line.
    pub rank: Option<Rank>,
    /// For each resource, how many classes of waiting work below this share need it.
    pub asks: Vector,
    pub exact_quota: Vector<f64>,
    pub min: Vector,
    pub quota: Vector,
    pub demand: Vector<u128>,

    pub name: String,
    pub children: Vec<ShareId>,
    /// The children that have demand, or had it when quotas were last divided.
    pub demanding: Vec<ShareId>,
    /// As configured, and as past use has scaled it.
    pub stated_weight: u64,
    pub weight: u64,
    pub max_running_per_user: Option<u64>,
    pub claimed: Vector,
    pub stopping: Vector,
    /// What is kept available for it, what its firm work holds, and the sum of its children's commitments.
    pub guard: Vector,
    pub firm: Vector,
    pub committed: Vector<u128>,
    pub run_times: RunTimes,
    pub arrivals: Arrivals,
    /// The classes below it that have anything allocated.
    pub running_classes: BTreeSet<ClassId>,
    /// Until then, this user's jobs that are larger than their quota do not go ahead of the fair order (R5).
    pub rests_until: Time,
    /// `guard_shares` counts this group: it has been named, and has not left the rules since.
    pub is_known: bool,
}

impl Share {
    pub fn max_of(&self, resource: Resource) -> Option<u64> {
        self.max
            .iter()
            .find(|&&(capped, _)| capped == resource)
            .map(|&(_, max)| max)
    }

    pub fn capped_demand(&self, resource: Resource) -> u64 {
        self.demand
            .get(resource)
            .min(self.max_of(resource).unwrap_or(MAX_AMOUNT).into()) as u64
    }

    /// Whether it would be within its quota with `more`, once its victims have gone.
    pub fn has_quota_for(&self, more: &Vector) -> bool {
        more.iter()
            .all(|(r, amount)| (self.staying(r) + amount) as f64 <= self.exact_quota.get(r))
    }

    pub fn staying(&self, resource: Resource) -> u64 {
        self.allocated.get(resource) - self.stopping.get(resource)
    }
}

#[derive(Debug)]
pub struct Tree {
    pub shares: Vec<Share>,
    pub policy: Policy,
    /// What all known nodes offer: the measure of use.
    pub whole: Vector,
    pub must_guard: bool,
    /// With none, no commitments are kept.
    pub has_guards: bool,
    /// With none, a grant need not read the shares above it for them.
    pub has_task_limits: bool,
    pub use_changed: Vec<ShareId>,
    pub to_divide: Vec<ShareId>,
    pub to_rank: Vec<ShareId>,
    pub to_sort: Vec<ShareId>,
    pub sorted_at: Time,
    pub basin: Basin,
    groups: BTreeMap<String, ShareId>,
    /// Those that the rules name.
    configured: Vec<ShareId>,
    users: FxHashMap<(ShareId, String), ShareId>,
}

impl Tree {
    pub fn new(rules: &Rules, catalog: &mut Catalog) -> Self {
        let mut tree = Self {
            shares: vec![Share::default()],
            policy: Policy::default(),
            whole: Vector::default(),
            must_guard: true,
            use_changed: Vec::new(),
            has_guards: false,
            has_task_limits: false,
            to_divide: Vec::new(),
            to_rank: Vec::new(),
            to_sort: Vec::new(),
            sorted_at: 0,
            basin: Basin::default(),
            groups: BTreeMap::new(),
            configured: Vec::new(),
            users: FxHashMap::default(),
        };
        tree.configure(rules, catalog);
        tree
    }

    /// A group that the rules no longer name keeps its work, with weight 1 and no bounds.
    pub fn configure(&mut self, rules: &Rules, catalog: &mut Catalog) {
        (self.policy, self.must_guard) = (rules.policy.clone(), true);
        for share in &mut self.shares {
            (share.weight, share.min, share.max) = (UNIT_WEIGHT, Vector::default(), Vec::new());
            (share.max_running, share.max_running_per_user) = (None, None);
        }
        for id in std::mem::take(&mut self.configured) {
            self.shares[id].is_known = false;
        }
        for (name, group) in rules.groups() {
            let id = self.group(name);
            self.configured.push(id);
            let share = &mut self.shares[id];
            share.is_known = true;
            share.weight = group.weight;
            (share.max_running, share.max_running_per_user) =
                (group.max_running, group.max_running_per_user);
            share.min = catalog.vector(&group.min);
            share.max = group
                .max
                .iter()
                .map(|(resource, &max)| (catalog.intern(resource), max))
                .collect();
        }
        for id in 0..self.shares.len() {
            self.shares[id].stated_weight = self.shares[id].weight;
            self.inherit_user_limit(id);
        }
        let has_limit = |share: &Share| share.max_running.or(share.max_running_per_user).is_some();
        self.has_task_limits = self.shares.iter().any(has_limit);
        self.resum_demand();
    }

    fn inherit_user_limit(&mut self, id: ShareId) {
        let parent = &self.shares[self.shares[id].parent];
        let inherited = if id == ROOT {
            self.policy.max_running_per_user
        } else {
            parent.max_running_per_user
        };
        let share = &mut self.shares[id];
        share.max_running_per_user = share.max_running_per_user.or(inherited);
        if share.kind == Kind::User {
            share.max_running = share.max_running_per_user;
        }
    }

    /// Applies a change to a share and to each above it.
    pub fn update_path(&mut self, mut id: ShareId, mut change: impl FnMut(&mut Share)) {
        while id != ROOT {
            change(&mut self.shares[id]);
            id = self.shares[id].parent;
        }
    }

    /// The name of the group that a share is, or is in.
    pub fn group_name(&self, id: ShareId) -> String {
        let share = &self.shares[id];
        if share.kind == Kind::User {
            self.shares[share.parent].name.clone()
        } else {
            share.name.clone()
        }
    }

    pub fn capacity(&self) -> &Vector {
        &self.shares[ROOT].quota
    }

    /// The share and its ancestors, short of the root.
    pub fn path(&self, from: ShareId) -> impl Iterator<Item = ShareId> + Clone + '_ {
        std::iter::successors(Some(from), |&id| Some(self.shares[id].parent))
            .take_while(|&id| id != ROOT)
    }

    /// The two children of their lowest common ancestor that two users are below, if they are not the same.
    pub fn parting(&self, mut a: ShareId, mut b: ShareId) -> Option<(ShareId, ShareId)> {
        while self.shares[a].parent != self.shares[b].parent {
            // Ids grow downwards, so the one with the later parent cannot be at the parting yet.
            let lower = if self.shares[a].parent > self.shares[b].parent {
                &mut a
            } else {
                &mut b
            };
            *lower = self.shares[*lower].parent;
        }
        (a != b).then_some((a, b))
    }

    /// The group itself, or if it does not exist yet, the nearest ancestor that does.
    pub fn nearest_group(&self, name: &str) -> ShareId {
        let mut names = std::iter::successors(Some(name), |name| parent_name(name));
        names
            .find_map(|name| self.groups.get(name).copied())
            .unwrap_or(ROOT)
    }

    pub fn group(&mut self, name: &str) -> ShareId {
        if let Some(&id) = self.groups.get(name) {
            return id;
        }
        let parent = parent_name(name).map_or(ROOT, |parent| self.group(parent));
        let id = self.add(parent, Kind::Group, name);
        self.add(id, Kind::Own, name);
        self.groups.insert(name.to_owned(), id);
        id
    }

    pub fn make_known(&mut self, group: &str) {
        let id = self.group(group);
        self.must_guard |= self.policy.guard_shares && !self.shares[id].is_known;
        self.update_path(id, |share| share.is_known = true);
    }

    /// The share of the jobs submitted to the group itself.
    pub fn own(&mut self, group: &str) -> ShareId {
        let group = self.group(group);
        self.shares[group].children[0]
    }

    pub fn user(&mut self, group: &str, user: &str) -> ShareId {
        let key = (self.own(group), user.to_owned());
        if let Some(&id) = self.users.get(&key) {
            return id;
        }
        let id = self.add(key.0, Kind::User, user);
        self.users.insert(key, id);
        id
    }

    /// A child's id is always above its parent's.
    fn add(&mut self, parent: ShareId, kind: Kind, name: &str) -> ShareId {
        let id = self.shares.len();
        self.shares.push(Share {
            kind,
            name: name.into(),
            parent,
            weight: UNIT_WEIGHT,
            stated_weight: UNIT_WEIGHT,
            ..Share::default()
        });
        self.shares[parent].children.push(id);
        if let [first, .., _] = self.shares[parent].children[..] {
            (
                self.shares[first].has_siblings,
                self.shares[id].has_siblings,
            ) = (true, true);
        }
        self.inherit_user_limit(id);
        self.mark_line(parent);
        id
    }

    /// Every group, each followed by those below it. Quotas must be settled.
    pub fn statuses(&self, catalog: &Catalog) -> Vec<GroupStatus> {
        let status = |share: &Share| {
            let demand = share
                .demand
                .iter()
                .map(|(r, amount)| (r, amount.min(u64::MAX.into()) as u64));
            let unmet = share
                .min
                .iter()
                .filter(|&(r, min)| share.quota.get(r) < min.min(share.capped_demand(r)));
            GroupStatus {
                name: share.name.clone(),
                demand: catalog.amounts(&demand.collect()),
                quota: catalog.amounts(&share.quota),
                allocated: catalog.amounts(&share.allocated.less(&share.claimed)),
                unmet_min: unmet.map(|(resource, _)| catalog.name(resource)).collect(),
            }
        };
        let mut statuses: Vec<_> = self
            .groups
            .values()
            .map(|&id| status(&self.shares[id]))
            .collect();
        statuses.sort_by(|a, b| a.name.split('/').cmp(b.name.split('/')));
        statuses
    }
}

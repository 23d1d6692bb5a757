//! The tree of shares. Below each group stand its subgroups and one share for the jobs submitted to the
//! group itself, and below that one share for each user.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::fill::Basin;
use crate::order::{Rank, Usage};
use crate::vector::{Catalog, Resource, Vector};
use crate::{GroupStatus, MAX_AMOUNT, Rules, Time, UNIT_WEIGHT, parent_name};

pub type ShareId = usize;
pub const ROOT: ShareId = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Group,
    Own,
    User,
}

#[derive(Debug, Default)]
pub struct Share {
    pub kind: Kind,
    pub name: String,
    pub parent: ShareId,
    pub children: Vec<ShareId>,
    pub weight: u64,
    pub min: Vector,
    pub max: Vec<(Resource, u64)>,

    pub demand: Vector<u128>,
    pub quota: Vector,
    pub exact_quota: Vector<f64>,
    pub held: Vector,
    /// The children that have demand, or had it when quotas were last divided.
    pub demanding: Vec<ShareId>,
    pub is_demanding: bool,
    pub must_divide: bool,

    /// For each resource, how many classes of waiting work below this share need it.
    pub asks: Vector,
    pub usage: Usage,
    /// The children with waiting work, whoever is next first.
    pub line: Vec<(Rank, ShareId)>,
    /// Where this share stands in its parent's line.
    pub rank: Option<Rank>,
    pub must_rank: bool,
    pub must_sort: bool,
    /// The last pass in which nothing below this share could start.
    pub blocked_in: u64,
    /// A pass, and how many at the front of the line are blocked in it.
    pub blocked_front: (u64, usize),
}

impl Share {
    pub fn capped_demand(&self, resource: Resource) -> u64 {
        let max = self.max.iter().find(|&&(capped, _)| capped == resource).map_or(MAX_AMOUNT, |max| max.1);
        self.demand.get(resource).min(max.into()) as u64
    }
}

#[derive(Debug)]
pub struct Tree {
    pub shares: Vec<Share>,
    pub half_life: Time,
    pub to_divide: Vec<ShareId>,
    pub to_rank: Vec<ShareId>,
    pub to_sort: Vec<ShareId>,
    pub sorted_at: Time,
    pub basin: Basin,
    groups: BTreeMap<String, ShareId>,
    users: FxHashMap<(ShareId, String), ShareId>,
}

impl Tree {
    pub fn new(rules: &Rules, catalog: &mut Catalog) -> Self {
        let mut tree = Self {
            shares: vec![Share::default()],
            half_life: 0,
            to_divide: Vec::new(),
            to_rank: Vec::new(),
            to_sort: Vec::new(),
            sorted_at: 0,
            basin: Basin::default(),
            groups: BTreeMap::new(),
            users: FxHashMap::default(),
        };
        tree.configure(rules, catalog);
        tree
    }

    /// A group that the rules no longer name keeps its work, with weight 1 and no bounds.
    pub fn configure(&mut self, rules: &Rules, catalog: &mut Catalog) {
        self.half_life = rules.policy.half_life;
        for share in &mut self.shares {
            (share.weight, share.min, share.max) = (UNIT_WEIGHT, Vector::default(), Vec::new());
        }
        for (name, group) in rules.groups() {
            let id = self.group(name);
            let share = &mut self.shares[id];
            share.weight = group.weight;
            share.min = catalog.vector(&group.min);
            share.max = group.max.iter().map(|(resource, &max)| (catalog.intern(resource), max)).collect();
        }
        self.resum_demand();
    }

    pub fn capacity(&self) -> &Vector {
        &self.shares[ROOT].quota
    }

    /// The share and its ancestors, short of the root.
    pub fn path(&self, from: ShareId) -> impl Iterator<Item = ShareId> + '_ {
        std::iter::successors(Some(from), |&id| Some(self.shares[id].parent)).take_while(|&id| id != ROOT)
    }

    /// The group itself, or if it does not exist yet, the nearest ancestor that does.
    pub fn nearest_group(&self, name: &str) -> ShareId {
        let mut names = std::iter::successors(Some(name), |name| parent_name(name));
        names.find_map(|name| self.groups.get(name).copied()).unwrap_or(ROOT)
    }

    fn group(&mut self, name: &str) -> ShareId {
        if let Some(&id) = self.groups.get(name) {
            return id;
        }
        let parent = parent_name(name).map_or(ROOT, |parent| self.group(parent));
        let id = self.add(parent, Kind::Group, name);
        self.add(id, Kind::Own, name);
        self.groups.insert(name.to_owned(), id);
        id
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
        self.shares.push(Share { kind, name: name.into(), parent, weight: UNIT_WEIGHT, ..Share::default() });
        self.shares[parent].children.push(id);
        self.mark_line(parent);
        id
    }

    /// Every group, each followed by those below it. Quotas must be settled.
    pub fn statuses(&self, catalog: &Catalog) -> Vec<GroupStatus> {
        let status = |share: &Share| {
            let demand = share.demand.iter().map(|(r, amount)| (r, amount.min(u64::MAX.into()) as u64));
            let unmet =
                share.min.iter().filter(|&(r, min)| share.quota.get(r) < min.min(share.capped_demand(r)));
            GroupStatus {
                name: share.name.clone(),
                demand: catalog.amounts(&demand.collect()),
                quota: catalog.amounts(&share.quota),
                held: catalog.amounts(&share.held),
                unmet_min: unmet.map(|(resource, _)| catalog.name(resource)).collect(),
            }
        };
        let mut statuses: Vec<_> = self.groups.values().map(|&id| status(&self.shares[id])).collect();
        statuses.sort_by(|a, b| a.name.split('/').cmp(b.name.split('/')));
        statuses
    }
}

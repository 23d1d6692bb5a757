//! The scheduler's state, and its one way in.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::ageing::Ageing;
use crate::candidates::Candidates;
use crate::claims::Claim;
use crate::demand::Demand;
use crate::grants::{Grant, Standing};
use crate::managers::Manager;
use crate::nodes::Nodes;
use crate::pass::Pass;
use crate::queue::{Class, Lane, Request, Terms};
use crate::recall::Lasting;
use crate::reservations::Reservations;
use crate::shapes::{Pool, Shape, ShapeId, Site};
use crate::tree::{ShareId, Tree};
use crate::vector::{Catalog, Vector};
use crate::waits::Waits;
use crate::*;

#[derive(Debug)]
pub struct Scheduler {
    pub(crate) now: Time,
    pub(crate) catalog: Catalog,
    pub(crate) tree: Tree,
    pub(crate) nodes: Nodes,
    pub(crate) shapes: Pool<(Vector, Site), Shape>,
    pub(crate) classes: Pool<(ShareId, ShapeId, Terms), Class>,
    /// By the id of the user's share.
    pub(crate) lanes: Vec<Lane>,
    pub(crate) requests: FxHashMap<RequestId, Request>,
    pub(crate) grants: FxHashMap<GrantId, Grant>,
    pub(crate) next_grant: GrantId,
    pub(crate) demand: Demand,
    pub(crate) ageing: Ageing,
    pub(crate) reservations: Reservations,
    pub(crate) waits: Waits,
    pub(crate) claims: Vec<Claim>,
    /// The grants that may be reclaimed.
    pub(crate) preemptible: Candidates,
    pub(crate) gangs: FxHashMap<RequestId, Vec<GrantId>>,
    pub(crate) lasting: Lasting,
    pub(crate) managers: BTreeMap<GrantId, Manager>,
    pub(crate) pass: Pass,
}

impl Scheduler {
    /// Grant ids count up from `first_grant`, so that none is used again after a restart.
    pub fn new(rules: &Rules, first_grant: GrantId) -> Self {
        let mut catalog = Catalog::default();
        Self {
            now: 0,
            tree: Tree::new(rules, &mut catalog),
            catalog,
            nodes: Nodes::new(),
            shapes: Pool::default(),
            classes: Pool::default(),
            lanes: Vec::new(),
            requests: FxHashMap::default(),
            grants: FxHashMap::default(),
            next_grant: first_grant,
            demand: Demand::default(),
            ageing: Ageing::default(),
            reservations: Reservations::default(),
            waits: Waits::default(),
            claims: Vec::new(),
            preemptible: Candidates::default(),
            gangs: FxHashMap::default(),
            lasting: Lasting::default(),
            managers: BTreeMap::new(),
            pass: Pass::default(),
        }
    }

    /// Applies one input and appends its effects to `out`. Only `Open`, `Manage` and `Node` can be refused.
    ///
    /// # Panics
    /// If the input names a request or node that the caller never opened.
    pub fn step(&mut self, now: Time, input: Input, out: &mut Effects) -> Result<(), Refusal> {
        self.advance_clock(now);
        let known_resources = self.catalog.len();
        match input {
            Input::Configure(rules) => {
                self.tree.configure(&rules, &mut self.catalog);
                self.demand.touched_limits.clear();
                self.settle_guards();
                self.withdraw_past_bounds();
                self.judge_all_classes();
            }
            Input::Group(name) => self.tree.make_known(&name),
            Input::Node {
                id,
                capacity,
                labels,
                up,
            } => {
                self.check_capacity(id, &capacity)?;
                self.withdraw_claims_from(id);
                self.nodes
                    .set(id, self.catalog.vector(&capacity), labels, up);
                self.tree.whole = self.nodes.known_capacity.clone();
            }
            Input::LimitTinyTasks { node, most } => {
                self.nodes.list[node as usize].tiny_tasks.limit = Some(most)
            }
            Input::Open { request, ask, park } => {
                self.check_ask(&ask, park)?;
                self.open(request, ask);
            }
            Input::Want { request, count } => {
                self.withdraw_claims(request, count);
                self.set_want(request, count);
            }
            Input::Avoid { request, nodes } => self.avoid(request, &nodes),
            Input::Close(request) => self.close(request),
            Input::Return(grant) => self.remove_grant(grant),
            Input::Renew(grants) => self.renew(grants, out),
            Input::Leaving { grant, leaving } => self.set_leaving(grant, leaving),
            Input::Manage {
                request,
                from,
                force,
            } => self.manage(request, from, force)?,
            Input::Adopt {
                grant,
                request,
                node,
                since,
                safe_until,
                evicted,
            } => {
                let standing = if evicted {
                    Standing::Stopping
                } else {
                    Standing::Plain
                };
                self.withdraw_from(node);
                self.charge(self.requests[&request].class, 1);
                self.enter_grant(grant, request, node, (since, safe_until), standing);
                self.nodes.list[node as usize].shrunk = true;
            }
            Input::Move { grant, node } => self.move_grant(grant, node),
            Input::Spare { grant, until } => self.spare(grant, until),
            Input::PastUse(past) => self.tree.restore_use(self.now, past),
            Input::RestoreWaits(saved) => self.restore_waits(saved),
            Input::Tick => self.tick(out),
        }
        if self.catalog.len() > known_resources {
            self.resolve_undeclared();
        }
        Ok(())
    }

    /// Tells the scheduler the time, and decides nothing. Queries answer as of the latest time that
    /// the scheduler was told, which on a quiet cluster may be long past. So call this before
    /// [`Self::explain`], or the times to come in its answer may already have gone by.
    pub fn advance_clock(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// Every group that has rules or has had work, each followed by those below it.
    pub fn groups(&mut self) -> Vec<GroupStatus> {
        self.settle();
        self.tree.statuses(&self.catalog)
    }

    /// The use that has changed since the last call, for the caller to keep across restarts.
    pub fn take_changed_use(&mut self) -> Vec<PastUse> {
        self.tree.take_changed_use()
    }

    pub fn next_grant(&self) -> GrantId {
        self.next_grant
    }

    /// An id that no grant will have, for the caller's own use.
    pub fn skip_grant(&mut self) -> GrantId {
        self.next_grant += 1;
        self.next_grant - 1
    }

    pub fn node_of(&self, grant: GrantId) -> NodeId {
        self.grants[&grant].node
    }

    pub fn user_of(&self, request: RequestId) -> &str {
        &self.tree.shares[self.classes[self.requests[&request].class].user].name
    }

    /// What each of a request's grants has.
    pub fn resources(&self, request: RequestId) -> Amounts {
        let shape = self.shape_of(request);
        let mut amounts = self.catalog.amounts(&shape.resources);
        amounts.extend(shape.site.undeclared.clone());
        amounts
    }

    /// What the nodes that are up offer together.
    pub fn capacity(&self) -> Amounts {
        self.catalog.amounts(&self.nodes.live_capacity())
    }

    /// Nodes that offer the same and have the same labels share a number.
    pub fn kind_of(&self, node: NodeId) -> usize {
        self.nodes.list[node as usize].kind
    }

    /// The nodes with room that is reserved or claimed.
    pub fn reserved_nodes(&self) -> BTreeSet<NodeId> {
        let claimed = self.claims.iter().flat_map(|claim| &claim.placement);
        let reserved = self
            .reservations
            .by_class
            .values()
            .flat_map(|reservation| &reservation.placement);
        reserved.chain(claimed).map(|&(node, _)| node).collect()
    }

    /// A node with open room for one more of a request's grants.
    pub fn room_for(&mut self, request: RequestId) -> Option<NodeId> {
        self.settle();
        self.shape_of(request).find_node(&self.nodes)
    }

    /// What the grants on a node add up to.
    pub fn used(&self, node: NodeId) -> Amounts {
        self.catalog.amounts(&self.nodes.list[node as usize].used)
    }

    /// Brings everything that is derived up to date: placement, demand, quotas, order.
    pub(crate) fn settle(&mut self) {
        if self.nodes.settle() {
            self.tree.set_capacity(self.nodes.live_capacity());
            for id in self.shapes.ids() {
                let shape = &mut self.shapes[id];
                shape.slots = self.nodes.slots(&shape.resources, &shape.site, u64::MAX);
            }
            self.judge_all_classes();
            self.demand
                .accounts
                .ids()
                .into_iter()
                .for_each(|id| self.recount(id));
        }
        self.settle_demand();
        self.tree.settle_clock(self.now);
        self.settle_guards();
        self.tree.settle_quotas(self.catalog.len());
        self.tree.settle_order(self.now);
    }

    /// Quotas are too small while nodes are yet to report in, so nothing is taken back on their account.
    pub(crate) fn awaits_nodes(&self) -> bool {
        self.is_restoring()
            && self
                .nodes
                .list
                .iter()
                .any(|node| !node.up && !node.used.is_zero())
    }

    pub(crate) fn judge_all_classes(&mut self) {
        for id in self.classes.ids() {
            self.classes[id].allowance = u64::MAX;
            self.judge_class(id);
            self.set_due(id);
        }
    }

    fn check_ask(&self, ask: &Ask, park: bool) -> Result<(), Refusal> {
        if ask.resources.values().all(|&amount| amount == 0) {
            return Err(Refusal::AsksForNothing);
        }
        if !park {
            self.could_ever_run(
                self.tree.nearest_group(&ask.group),
                &ask.resources,
                &Site::of(ask),
                (ask.gang.unwrap_or(1), ask.most_on_a_node()),
            )?;
            self.check_tiny_gang(ask)?;
        }
        Ok(())
    }

    fn check_capacity(&self, id: NodeId, capacity: &Amounts) -> Result<(), Refusal> {
        let mut others = self.nodes.known_capacity.clone();
        if (id as usize) < self.nodes.list.len() {
            others -= &self.nodes.kind(id).capacity;
        }
        for (name, &amount) in capacity {
            if amount > MAX_AMOUNT - self.catalog.amount_of(&others, name) {
                return Err(Refusal::TooMuchCapacity {
                    resource: name.clone(),
                });
            }
        }
        self.catalog
            .has_room_for(capacity)
            .then_some(())
            .ok_or(Refusal::TooManyResourceNames)
    }
}

//! Entering grants in the books, and taking them out.

use crate::place::Placement;
use crate::queue::ClassId;
use crate::{Effect, Effects, GrantId, NodeId, RequestId, Role, Scheduler, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Plain,
    /// It runs in held room, and goes as soon as that lets the holder start.
    LetIn,
    /// It has been evicted.
    Stopping,
}

#[derive(Debug)]
pub struct Grant {
    pub request: RequestId,
    pub class: ClassId,
    pub node: NodeId,
    pub granted_at: Time,
    /// When its present task began.
    pub since: Time,
    pub safe_until: Time,
    pub standing: Standing,
    /// Its request had just had another recalled.
    pub follows_recall: bool,
}

impl Scheduler {
    /// Starts a class's first request in free room.
    pub(crate) fn start(&mut self, class: ClassId, placement: &Placement, out: &mut Effects) {
        let (request, safe_until) = (self.classes[class].first(), self.note_start(class));
        self.charge(class, self.classes[class].terms.size.into());
        self.issue(request, placement, safe_until, Self::enter_held_room, out);
    }

    /// Makes the grants of one start, which has been charged to the groups.
    pub(crate) fn issue(
        &mut self,
        request: RequestId,
        placement: &Placement,
        safe_until: Time,
        enter: impl Fn(&mut Self, ClassId, NodeId) -> Standing,
        out: &mut Effects,
    ) {
        let class = self.requests[&request].class;
        for &(node, count) in placement {
            for _ in 0..count {
                let (grant, standing) = (self.next_grant, enter(self, class, node));
                self.enter_grant(grant, request, node, (self.now, safe_until), standing);
                out.list.push(Effect::Granted { grant, request, node, safe_until });
            }
        }
        let size = u64::from(self.classes[class].terms.size);
        self.set_want(request, self.requests[&request].want - size);
    }

    /// Counts tasks of a class as held by its groups, or with a negative count as held no longer.
    pub(crate) fn charge(&mut self, id: ClassId, tasks: i64) {
        let class = &self.classes[id];
        let (resources, user) = (&self.shapes[class.shape].resources, class.user);
        self.tree.shift_held(self.now, user, resources, tasks);
        if self.is_firm(class) {
            self.tree.commit(user, resources, tasks);
        }
        self.touch_account(class.account, |account| account.held = account.held.strict_add_signed(tasks));
        self.touch_limits(user);
    }

    pub(crate) fn enter_grant(
        &mut self,
        id: GrantId,
        request_id: RequestId,
        node: NodeId,
        (since, safe_until): (Time, Time),
        standing: Standing,
    ) {
        let request = self.requests.get_mut(&request_id).expect("the request is open");
        request.granted += 1;
        let (class, recalled_at) = (request.class, request.recalled_at);
        let follows_recall = recalled_at.is_some_and(|at| since < at + self.turn_length());
        if self.classes[class].terms.size > 1 {
            self.gangs.entry(request_id).or_default().push(id);
        }
        self.grants.insert(
            id,
            Grant {
                request: request_id,
                class,
                node,
                granted_at: since,
                since,
                safe_until,
                standing,
                follows_recall,
            },
        );
        self.next_grant = self.next_grant.max(id + 1);
        match self.classes[class].terms.role {
            Role::Task => {}
            Role::Manager => self.enter_manager(id, since),
            Role::Lasting => _ = self.lasting.leaving.insert(id, false),
        }
        self.book(id, 1);
    }

    pub(crate) fn remove_grant(&mut self, id: GrantId) {
        let Some(&Grant { request, class, since, standing, .. }) = self.grants.get(&id) else { return };
        self.book(id, -1);
        self.charge(class, -1);
        self.grants.remove(&id);
        self.lasting.leaving.remove(&id);
        self.remove_manager(id);
        let request_books = self.requests.get_mut(&request).expect("a grant's request is open");
        request_books.granted -= 1;
        if request_books.granted == 0 {
            self.gangs.remove(&request);
        }
        let class = &self.classes[class];
        if let Some(limit) = class.terms.time_limit.filter(|_| standing != Standing::Stopping) {
            self.tree.shares[class.user].run_times.record(limit, self.now.saturating_sub(since));
        }
    }

    pub(crate) fn set_standing(&mut self, id: GrantId, standing: Standing) {
        self.amend(id, |grant| grant.standing = standing);
    }

    pub(crate) fn move_grant(&mut self, id: GrantId, to: Option<NodeId>) {
        let &Grant { request, node: from, .. } = &self.grants[&id];
        let is_crowded = !self.nodes.list[from as usize].used.fits_in(&self.nodes.kind(from).capacity);
        let Some(node) = to.or_else(|| is_crowded.then(|| self.room_for(request))?) else { return };
        // Whoever counted on that room must look again.
        if node != from {
            self.withdraw_from(node);
        }
        self.amend(id, |grant| {
            grant.node = node;
            if grant.standing == Standing::LetIn && node != from {
                grant.standing = Standing::Plain;
            }
        });
        self.nodes.list[node as usize].shrunk = true;
    }

    pub(crate) fn spare(&mut self, id: GrantId, until: Time) {
        self.withdraw_claims_on(id);
        self.amend(id, |grant| (grant.standing, grant.safe_until) = (Standing::Plain, until));
    }

    /// The grant has begun another task, so its time limit starts again.
    pub(crate) fn restart_clock(&mut self, id: GrantId) {
        let (now, grant) = (self.now, self.grants.get_mut(&id).expect("the grant exists"));
        match self.classes[grant.class].terms.time_limit {
            Some(_) => self.amend(id, |grant| grant.since = now),
            None => grant.since = now,
        }
    }

    pub(crate) fn amend(&mut self, id: GrantId, change: impl FnOnce(&mut Grant)) {
        self.book(id, -1);
        change(self.grants.get_mut(&id).expect("the grant exists"));
        self.book(id, 1);
    }

    pub(crate) fn ends(&self, grant: &Grant) -> Option<Time> {
        self.classes[grant.class].terms.time_limit.map(|limit| grant.since + limit)
    }

    /// Puts a grant into its node's books and the indexes (1), or takes it out (-1).
    fn book(&mut self, id: GrantId, sign: i64) {
        let grant = &self.grants[&id];
        let (class, ends) = (&self.classes[grant.class], self.ends(grant));
        let resources = &self.shapes[class.shape].resources;
        let is_target = class.terms.preemptible && grant.standing != Standing::Stopping;
        let list = |set: &mut std::collections::BTreeSet<GrantId>| {
            if sign > 0 { set.insert(id) } else { set.remove(&id) }
        };
        self.nodes.update(grant.node, sign < 0, |node| {
            node.used.shift(resources, sign);
            if class.is_tiny {
                node.tiny_tasks.shift(class.user, sign);
            }
            match (grant.standing, ends) {
                (Standing::Stopping, _) => node.stopping.shift(resources, sign),
                (Standing::LetIn, _) => node.let_in.shift(resources, sign),
                (Standing::Plain, Some(ends)) => {
                    let ending = node.ending.entry(ends).or_default();
                    ending.shift(resources, sign);
                    if ending.is_zero() {
                        node.ending.remove(&ends);
                    }
                }
                (Standing::Plain, None) => {}
            }
            if is_target {
                list(&mut node.preemptible);
            }
        });
        if is_target {
            let own = self.tree.shares[class.user].parent;
            let targets = self.preemptible.entry(own).or_default();
            list(targets);
            if targets.is_empty() {
                self.preemptible.remove(&own);
            }
        } else if grant.standing == Standing::Stopping {
            self.tree.update_path(class.user, |share| share.stopping.shift(resources, sign));
        }
    }
}

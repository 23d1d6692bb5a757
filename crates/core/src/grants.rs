//! Entering grants in the books, and taking them out.

use crate::place::Placement;
use crate::queue::{Class, ClassId};
use crate::{Effect, Effects, GrantId, NodeId, RequestId, Role, Scheduler, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Plain,
    /// It runs in reserved room, and is evicted as soon as that lets the job start for which the room is reserved.
    Borrowing,
    /// It has been evicted.
    Stopping,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    InFairOrder,
    /// By its age, or by its reservation (R5).
    Ahead,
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
    /// The grant is a lasting one that is on its way back.
    pub is_leaving: bool,
}

impl Scheduler {
    /// Starts a class's first request in free room.
    pub(crate) fn start(
        &mut self,
        class: ClassId,
        placement: &Placement,
        by: Start,
        out: &mut Effects,
    ) {
        let safe_until = self.note_start(class, by);
        self.issue(
            self.classes[class].first(),
            placement,
            safe_until,
            Self::enter_reserved_room,
            out,
        );
        self.charge(class, self.classes[class].terms.size.into());
    }

    /// Makes the grants of one start. The caller charges them to the groups.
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
                out.list.push(Effect::Granted {
                    grant,
                    request,
                    node,
                    safe_until,
                });
            }
        }
        let size = u64::from(self.classes[class].terms.size);
        self.set_want(request, self.requests[&request].want - size);
    }

    /// Allocates tasks of a class to its groups, or with a negative count takes them away.
    pub(crate) fn charge(&mut self, id: ClassId, tasks: i64) {
        let class = &mut self.classes[id];
        let before = class.allocated;
        class.allocated = before.strict_add_signed(tasks);
        if before == 0 {
            self.tree
                .update_path(class.user, |share| _ = share.running_classes.insert(id));
        } else if class.allocated == 0 {
            self.tree
                .update_path(class.user, |share| _ = share.running_classes.remove(&id));
        }
        let class = &self.classes[id];
        let (resources, user) = (&self.shapes[class.shape].resources, class.user);
        self.tree.shift_allocated(self.now, user, resources, tasks);
        if self.is_firm(class) {
            self.tree.commit(user, resources, tasks);
        }
        self.touch_account(class.account, |account| {
            account.allocated = account.allocated.strict_add_signed(tasks)
        });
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
        let request = self.request_mut(request_id);
        request.granted += 1;
        let (class, recalled_at) = (request.class, request.recalled_at);
        let follows_recall = recalled_at.is_some_and(|at| self.is_recent(at));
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
                is_leaving: false,
            },
        );
        self.next_grant = self.next_grant.max(id + 1);
        match self.classes[class].terms.role {
            Role::Task => {}
            Role::Manager => self.enter_manager(id, since),
            Role::Lasting => _ = self.lasting.grants.insert(id),
        }
        self.book(id, 1);
    }

    pub(crate) fn remove_grant(&mut self, id: GrantId) {
        let Some(&Grant {
            request,
            class,
            since,
            granted_at,
            safe_until,
            standing,
            ..
        }) = self.grants.get(&id)
        else {
            return;
        };
        self.book(id, -1);
        self.charge(class, -1);
        self.grants.remove(&id);
        self.lasting.grants.remove(&id);
        self.remove_manager(id);
        let Class { user, terms, .. } = self.classes[class];
        let request_books = self.request_mut(request);
        request_books.granted -= 1;
        let was_last = request_books.granted == 0;
        if was_last {
            self.gangs.remove(&request);
        }
        if safe_until > 0 && (was_last || terms.size == 1) {
            self.note_end_of_turn(class, granted_at);
        }
        let took = self.now.saturating_sub(since);
        match terms.time_limit {
            _ if standing == Standing::Stopping => {}
            None => self.reservations.runs.record(took),
            Some(limit) => {
                self.tree.shares[user].run_times.record(limit, took);
                self.set_due(class);
            }
        }
    }

    pub(crate) fn set_standing(&mut self, id: GrantId, standing: Standing) {
        self.amend(id, |grant| grant.standing = standing);
    }

    pub(crate) fn move_grant(&mut self, id: GrantId, to: Option<NodeId>) {
        let &Grant {
            request,
            node: from,
            ..
        } = &self.grants[&id];
        let is_crowded = !self.nodes.list[from as usize]
            .used
            .fits_in(&self.nodes.kind(from).capacity);
        let Some(node) = to.or_else(|| is_crowded.then(|| self.room_for(request))?) else {
            return;
        };
        // Whoever counted on that room must look again.
        if node != from {
            self.withdraw_from(node);
        }
        self.amend(id, |grant| {
            grant.node = node;
            if grant.standing == Standing::Borrowing && node != from {
                grant.standing = Standing::Plain;
            }
        });
        self.nodes.list[node as usize].shrunk = true;
    }

    pub(crate) fn spare(&mut self, id: GrantId, until: Time) {
        self.withdraw_claims_on(id);
        self.amend(id, |grant| {
            (grant.standing, grant.safe_until) = (Standing::Plain, until)
        });
    }

    /// The grant has begun another task, so its time limit starts again.
    pub(crate) fn restart_clock(&mut self, id: GrantId) {
        let (now, grant) = (
            self.now,
            self.grants.get_mut(&id).expect("the grant exists"),
        );
        let terms = self.classes[grant.class].terms;
        let is_indexed_by_time = terms.time_limit.is_some() || terms.preemptible;
        if is_indexed_by_time {
            self.amend(id, |grant| grant.since = now)
        } else {
            grant.since = now
        }
    }

    pub(crate) fn amend(&mut self, id: GrantId, change: impl FnOnce(&mut Grant)) {
        self.book(id, -1);
        change(self.grants.get_mut(&id).expect("the grant exists"));
        self.book(id, 1);
    }

    pub(crate) fn ends(&self, grant: &Grant) -> Option<Time> {
        self.classes[grant.class]
            .terms
            .time_limit
            .map(|limit| grant.since + limit)
    }

    /// Puts a grant into its node's books and the indexes (1), or takes it out (-1).
    fn book(&mut self, id: GrantId, sign: i64) {
        let grant = &self.grants[&id];
        let (class, ends) = (&self.classes[grant.class], self.ends(grant));
        let resources = &self.shapes[class.shape].resources;
        self.nodes.update(grant.node, sign < 0, |node| {
            node.used.shift(resources, sign);
            if class.is_tiny {
                node.tiny_tasks.shift(class.user, sign);
            }
            match (grant.standing, ends) {
                (Standing::Stopping, _) => node.stopping.shift(resources, sign),
                (Standing::Borrowing, _) => node.borrowed.shift(resources, sign),
                (Standing::Plain, Some(ends)) => {
                    let ending = node.ending.entry(ends).or_default();
                    ending.shift(resources, sign);
                    if ending.is_zero() {
                        node.ending.remove(&ends);
                    }
                }
                (Standing::Plain, None) => match node.open_ended.binary_search(&id) {
                    Ok(place) => _ = node.open_ended.remove(place),
                    Err(place) => node.open_ended.insert(place, id),
                },
            }
        });
        if grant.is_leaving {
            self.lasting.shift_leaving(grant, resources, sign);
        }
        if grant.standing == Standing::Stopping {
            self.tree
                .update_path(class.user, |share| share.stopping.shift(resources, sign));
        } else if class.terms.preemptible {
            let cohort = self.cohort_of(grant);
            self.preemptible.shift(id, grant, cohort, sign);
        }
    }
}

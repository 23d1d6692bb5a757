//! Waiting work. One user's requests of one shape and on the same terms form a class: if the first cannot
//! start, none can, so a pass looks at each class once however long the queue is.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::demand::{Account, AccountId};
use crate::shapes::{Shape, ShapeId, ShapeSet, Site};
use crate::tree::ShareId;
use crate::vector::{Catalog, Vector};
use crate::{Ask, GrantId, NodeId, RequestId, Role, Scheduler, TINY_BELOW_CPU, Time};

pub type ClassId = usize;

/// A request's place among its user's: the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub priority: Reverse<i32>,
    due: Time,
    pub request: RequestId,
}

impl Position {
    /// The place of work that belongs to a job that was queued earlier.
    pub fn as_early_as(self, other: Self) -> Self {
        Self {
            due: other.due,
            ..self
        }
    }
}

/// Orders one user's jobs of one priority.
#[derive(Debug, Default)]
pub struct Arrivals {
    latest: Time,
    latest_without_limit: Time,
}

impl Arrivals {
    /// Each goes by when it would have ended had it started at once, so short jobs go first and yet none is
    /// passed for ever. A job with no time limit neither passes nor is passed.
    fn place(&mut self, submitted_at: Time, time_limit: Option<Time>) -> Time {
        let due = submitted_at.saturating_add(time_limit.unwrap_or(0));
        self.latest = self.latest.max(due);
        if time_limit.is_none() {
            self.latest_without_limit = self.latest;
        }
        due.max(self.latest_without_limit)
    }
}

#[derive(Debug)]
pub struct Request {
    pub class: ClassId,
    pub position: Position,
    pub want: u64,
    /// How much of `want` has room promised to it.
    pub claimed: u64,
    pub granted: u64,
    pub submitted_at: Time,
    pub waiting_since: Time,
    /// It was submitted before a restart, so its first wait after that may be one that began before.
    pub keeps_age: bool,
    /// How many of its reservations have lapsed since it began to wait.
    pub lapses: u32,
    pub recalled_at: Option<Time>,
    pub preferred: Box<[NodeId]>,
    /// The grant in which its job manager runs.
    pub manager: Option<GrantId>,
}

impl Request {
    pub fn unclaimed(&self) -> u64 {
        self.want - self.claimed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Terms {
    /// How many grants come at once.
    pub size: u32,
    /// How many of those may be on one node.
    pub most_on_a_node: u32,
    pub time_limit: Option<Time>,
    pub preemptible: bool,
    pub role: Role,
}

/// A waiting class's first request, and when that began to wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listing {
    pub position: Position,
    pub since: Time,
}

/// What every grant touches comes first, to share lines of the cache.
#[derive(Debug)]
#[repr(C)]
pub struct Class {
    pub user: ShareId,
    pub shape: ShapeId,
    pub account: AccountId,
    /// How many of its tasks have grants or claims.
    pub allocated: u64,
    pub terms: Terms,
    /// Its tasks count towards the limit on tiny tasks.
    pub is_tiny: bool,
    /// Whether it could run if the cluster were empty. If not, it is no demand and stands in no line (R2).
    pub possible: bool,
    /// Its last start was ahead of the fair order.
    pub went_ahead: bool,
    pub blocked_in: u64,
    /// What one start takes: the shape, times the size.
    pub need: Vector,
    pub listed: Option<Listing>,
    pub requests: BTreeSet<Position>,
    pub want: u64,
    /// How many more tasks the task limits leave it, and how many its account counts as waiting.
    pub allowance: u64,
    pub counted: u64,
    pub next_search_at: Time,
    /// While it waits: how long it should run, and when it is overdue (R5).
    pub expected_run: Time,
    pub overdue_at: Time,
}

impl Class {
    pub fn first(&self) -> RequestId {
        self.listed.expect("the class is waiting").position.request
    }

    pub fn waiting_since(&self) -> Time {
        self.listed.expect("the class is waiting").since
    }
}

/// One user's classes that have waiting work, in order. With their shapes, a pass skips most of them unread.
pub type Lane = BTreeSet<(Position, ClassId, ShapeId)>;

impl Scheduler {
    pub(crate) fn open(&mut self, id: RequestId, ask: Ask) {
        self.tree.make_known(&ask.group);
        let user = self.tree.user(&ask.group, &ask.user);
        self.lanes.resize_with(self.tree.shares.len(), Lane::new);
        let (resources, undeclared) = self.catalog.split(&ask.resources);
        let site = Site {
            undeclared,
            ..Site::of(&ask)
        };
        let terms = Terms {
            size: ask.gang.unwrap_or(1).max(1),
            most_on_a_node: ask.most_on_a_node(),
            time_limit: ask.time_limit,
            preemptible: ask.preemptible,
            role: ask.role,
        };
        let class = self.acquire_class(user, resources, site, terms);
        let due = self.tree.shares[user]
            .arrivals
            .place(ask.submitted_at, ask.time_limit);
        let position = Position {
            priority: Reverse(ask.priority),
            due,
            request: id,
        };
        let request = Request {
            class,
            position,
            want: 0,
            claimed: 0,
            granted: 0,
            submitted_at: ask.submitted_at,
            waiting_since: ask.submitted_at.min(self.now),
            keeps_age: self.is_restoring() && ask.submitted_at < self.waits.restored_at,
            lapses: 0,
            preferred: ask.preferred.into(),
            manager: None,
            recalled_at: None,
        };
        assert!(
            self.requests.insert(id, request).is_none(),
            "request {id} is already open"
        );
    }

    /// Finds or makes a class, and keeps it until the matching `release_class`.
    pub(crate) fn acquire_class(
        &mut self,
        user: ShareId,
        resources: Vector,
        site: Site,
        terms: Terms,
    ) -> ClassId {
        let own = self.tree.shares[user].parent;
        let shape = self
            .shapes
            .acquire((resources, site), |(resources, site)| Shape {
                resources: resources.clone(),
                site: site.clone(),
                slots: self.nodes.slots(resources, site, u64::MAX),
                waiting: 0,
                preemptible: 0,
                limited: BTreeSet::new(),
                memo: <_>::default(),
            });
        let account = self
            .demand
            .accounts
            .acquire((own, shape), |_| Account::new(own, shape));
        let class = self.classes.acquire((user, shape, terms), |_| Class {
            user,
            shape,
            terms,
            need: self.shapes[shape].resources.times(terms.size.into()),
            is_tiny: self.shapes[shape].resources.get(Catalog::CPU) < TINY_BELOW_CPU,
            account,
            requests: BTreeSet::new(),
            want: 0,
            allowance: u64::MAX,
            counted: 0,
            possible: false,
            listed: None,
            blocked_in: 0,
            next_search_at: 0,
            allocated: 0,
            expected_run: 0,
            overdue_at: 0,
            went_ahead: false,
        });
        self.judge_class(class);
        class
    }

    pub(crate) fn release_class(&mut self, id: ClassId) {
        let &Class { shape, account, .. } = &self.classes[id];
        self.recount(account);
        self.classes.release(id);
        self.demand.accounts.release(account);
        self.shapes.release(shape);
    }

    pub(crate) fn close(&mut self, id: RequestId) {
        self.withdraw_claims(id, 0);
        self.set_want(id, 0);
        self.unmanage(id);
        self.cancel_reservation_of(id);
        let request = self.requests.remove(&id).expect("the request is open");
        assert_eq!(request.granted, 0, "request {id} still has grants");
        self.release_class(request.class);
    }

    pub(crate) fn request_mut(&mut self, id: RequestId) -> &mut Request {
        self.requests.get_mut(&id).expect("the request is open")
    }

    /// What each task of a class takes.
    pub(crate) fn resources_of(&self, class: ClassId) -> &Vector {
        &self.shapes[self.classes[class].shape].resources
    }

    pub(crate) fn set_want(&mut self, id: RequestId, want: u64) {
        let now = self.now;
        let request = &self.requests[&id];
        let waited = request.want > 0;
        let goes_on = self.waits.is_before_first_tick || (request.keeps_age && self.is_restoring());
        self.update_request(id, |request| {
            request.want = want;
            request.keeps_age &= want == 0;
            if !waited && want > 0 && !goes_on {
                request.waiting_since = now;
                request.lapses = 0;
            }
        });
        if waited != (want > 0) {
            self.waits.note_change(id);
        }
    }

    /// Changes what a request wants or has claimed.
    pub(crate) fn update_request(&mut self, id: RequestId, change: impl FnOnce(&mut Request)) {
        let request = self.requests.get_mut(&id).expect("the request is open");
        let before = request.unclaimed();
        change(request);
        let (after, class_id) = (request.unclaimed(), request.class);
        if before == after {
            return;
        }
        let class = &mut self.classes[class_id];
        class.want = class.want - before + after;
        if before == 0 {
            class.requests.insert(request.position);
        } else if after == 0 {
            class.requests.remove(&request.position);
        }
        self.relist(class_id);
    }

    /// Decides afresh whether the class could ever run on the live nodes, under the present rules.
    pub(crate) fn judge_class(&mut self, id: ClassId) {
        let class = &self.classes[id];
        let (
            shape,
            Terms {
                size,
                most_on_a_node,
                ..
            },
        ) = (&self.shapes[class.shape], class.terms);
        let slots = if most_on_a_node < size {
            self.nodes
                .slots(&shape.resources, &shape.site, most_on_a_node.into())
        } else {
            shape.slots
        };
        let packs = slots >= size.into();
        self.classes[id].possible = packs && self.fits_empty_bounds(class);
        self.relist(id);
    }

    /// Brings the account, the lane, the lines and the indexes into step with the class.
    fn relist(&mut self, id: ClassId) {
        self.count_waiting(id);
        self.touch_limits(self.classes[id].user);
        let class = &mut self.classes[id];
        let first = class.requests.first().filter(|_| class.possible);
        let new = first.map(|&position| Listing {
            position,
            since: self.requests[&position.request].waiting_since,
        });
        let old = std::mem::replace(&mut class.listed, new);
        if old == new {
            return;
        }
        if let Some(old) = old {
            self.lanes[class.user].remove(&(old.position, id, class.shape));
        }
        self.lanes[class.user].extend(new.map(|new| (new.position, id, class.shape)));
        self.set_due(id);
        if let Some(new) = new
            && let Some(reservation) = self.reservations.by_class.get_mut(&id)
        {
            // The class's first request starts next, so the reservation is now that one's.
            self.waits.note_change(std::mem::replace(
                &mut reservation.request,
                new.position.request,
            ));
            self.waits.note_change(new.position.request);
        }
        let class = &self.classes[id];
        if old.is_some() == new.is_some() {
            return;
        }
        let (shape, change) = (
            &mut self.shapes[class.shape],
            if new.is_some() { 1 } else { -1 },
        );
        shape.waiting = shape.waiting.strict_add_signed(change);
        shape.preemptible = shape
            .preemptible
            .strict_add_signed(change * i64::from(class.terms.preemptible));
        self.tree.shift_asks(class.user, &shape.resources, change);
        let entry = class.terms.time_limit.map(|limit| (limit, id));
        if new.is_some() {
            shape.limited.extend(entry);
            self.tree.update_path(class.user, |share| {
                share.waiting_shapes |= ShapeSet::of(class.shape)
            });
        } else {
            entry.map(|entry| shape.limited.remove(&entry));
            self.cancel_reservation(id);
        }
    }
}

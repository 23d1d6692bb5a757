//! Waiting work. One user's requests of one shape form a class: if the first cannot start, none can, so a
//! pass looks at each class once however long the queue is.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::demand::{Account, AccountId};
use crate::shapes::{Shape, ShapeId};
use crate::tree::ShareId;
use crate::{Ask, RequestId, Scheduler};

pub type ClassId = usize;

/// A request's place among its user's: the lowest goes first.
pub type Turn = (Reverse<i32>, RequestId);

#[derive(Debug)]
pub struct Request {
    pub class: ClassId,
    pub priority: i32,
    pub want: u64,
    pub granted: u64,
}

#[derive(Debug)]
pub struct Class {
    pub user: ShareId,
    pub shape: ShapeId,
    pub account: AccountId,
    pub requests: BTreeSet<Turn>,
    pub want: u64,
    /// Whether it could run if the cluster were empty. If not, it is no demand and stands in no line (R2).
    pub possible: bool,
    /// The turn under which it stands in its user's lane, and the want that its account knows of.
    pub listed: Option<(Turn, u64)>,
}

/// One user's classes that have waiting work, in order.
pub type Lane = BTreeSet<(Turn, ClassId)>;

impl Scheduler {
    pub(crate) fn open(&mut self, id: RequestId, ask: Ask) {
        let user = self.tree.user(&ask.group, &ask.user);
        self.lanes.resize_with(self.tree.shares.len(), Lane::new);
        let own = self.tree.shares[user].parent;
        let shape =
            self.shapes.acquire((self.catalog.vector(&ask.resources), ask.labels), |(resources, labels)| {
                let slots = self.nodes.slots(resources, labels);
                Shape {
                    resources: resources.clone(),
                    labels: labels.clone(),
                    slots,
                    waiting: 0,
                    memo: <_>::default(),
                }
            });
        let account = self.accounts.acquire((own, shape), |_| Account::new(own, shape));
        let class = self.classes.acquire((user, shape), |_| Class {
            user,
            shape,
            account,
            requests: BTreeSet::new(),
            want: 0,
            possible: false,
            listed: None,
        });
        self.judge_class(class);
        let replaced =
            self.requests.insert(id, Request { class, priority: ask.priority, want: 0, granted: 0 });
        assert!(replaced.is_none(), "request {id} is already open");
    }

    pub(crate) fn close(&mut self, id: RequestId) {
        self.set_want(id, 0);
        let request = self.requests.remove(&id).expect("the request is open");
        assert_eq!(request.granted, 0, "request {id} still has grants");
        let &Class { shape, account, .. } = &self.classes[request.class];
        self.recount(account);
        self.classes.release(request.class);
        self.accounts.release(account);
        self.shapes.release(shape);
    }

    pub(crate) fn set_want(&mut self, id: RequestId, want: u64) {
        let request = self.requests.get_mut(&id).expect("the request is open");
        let before = std::mem::replace(&mut request.want, want);
        if before == want {
            return;
        }
        let (class_id, turn) = (request.class, (Reverse(request.priority), id));
        let class = &mut self.classes[class_id];
        class.want = class.want - before + want;
        if before == 0 {
            class.requests.insert(turn);
        } else if want == 0 {
            class.requests.remove(&turn);
        }
        self.relist(class_id);
    }

    /// Decides afresh whether the class could ever run on the live nodes, under the present rules.
    pub(crate) fn judge_class(&mut self, id: ClassId) {
        let class = &self.classes[id];
        let shape = &self.shapes[class.shape];
        self.classes[id].possible = shape.slots > 0 && !self.exceeds_a_max(class.user, &shape.resources);
        self.relist(id);
    }

    /// Brings the lane, the lines and the account into step with the class.
    fn relist(&mut self, id: ClassId) {
        let class = &mut self.classes[id];
        let new = class.requests.first().filter(|_| class.possible).map(|&turn| (turn, class.want));
        let old = std::mem::replace(&mut class.listed, new);
        if old == new {
            return;
        }
        if old.map(|(turn, _)| turn) != new.map(|(turn, _)| turn) {
            let lane = &mut self.lanes[class.user];
            if let Some((turn, _)) = old {
                lane.remove(&(turn, id));
            }
            lane.extend(new.map(|(turn, _)| (turn, id)));
        }
        let change = i64::from(new.is_some()) - i64::from(old.is_some());
        if change != 0 {
            let shape = &mut self.shapes[class.shape];
            shape.waiting = shape.waiting.strict_add_signed(change);
            self.tree.shift_asks(class.user, &shape.resources, change);
        }
        let want = |listed: Option<(Turn, u64)>| listed.map_or(0, |(_, want)| want);
        let account = class.account;
        self.touch_account(account, |account| account.waiting = account.waiting - want(old) + want(new));
    }
}

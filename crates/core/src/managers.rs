//! Job managers that run as tasks. Each holds room until its own tasks have run, so they could fill the cluster
//! and wait for ever. Two rules prevent it. One that is known for a job manager starts only if it leaves room.
//! And a request is taken only if there is an order in which they can all finish, as in the banker's algorithm.

use std::collections::{BTreeMap, BTreeSet};

use crate::queue::{Class, ClassId};
use crate::snapshot::Snapshot;
use crate::tree::ROOT;
use crate::vector::Vector;
use crate::{GrantId, Refusal, RequestId, Role, SECOND, Scheduler, Time};

/// How long a job manager is given to say what its tasks need, before the next may take the room beside it.
const TIME_TO_ASK: Time = 10 * SECOND;
/// How many of the longest waiting classes to look at for one that job managers keep out.
const OLDEST_SEEN: usize = 32;

#[derive(Debug, Default)]
pub struct Manager {
    requests: BTreeSet<RequestId>,
    may_ask_until: Time,
}

impl Scheduler {
    pub(crate) fn enter_manager(&mut self, grant: GrantId, since: Time) {
        self.managers.entry(grant).or_default().may_ask_until = since + TIME_TO_ASK;
    }

    pub(crate) fn remove_manager(&mut self, grant: GrantId) {
        for id in self
            .managers
            .remove(&grant)
            .into_iter()
            .flat_map(|manager| manager.requests)
        {
            self.request_mut(id).manager = None;
        }
    }

    pub(crate) fn manage(
        &mut self,
        id: RequestId,
        from: GrantId,
        force: bool,
    ) -> Result<(), Refusal> {
        self.settle();
        let own = self
            .grants
            .get(&from)
            .map(|grant| (grant.node, self.requests[&grant.request].position));
        let Some((node, position)) = own.filter(|_| self.requests[&id].manager != Some(from))
        else {
            return Ok(());
        };
        self.unmanage(id);
        self.managers.entry(from).or_default().requests.insert(id);
        self.request_mut(id).manager = Some(from);
        if let Some(managers) = (!force).then(|| self.deadlocked(from)).flatten() {
            self.unmanage(id);
            return Err(Refusal::Deadlock { managers });
        }
        self.enter_manager(from, 0);
        let request = self.request_mut(id);
        if request.want == 0 {
            request.position = request.position.as_early_as(position);
        }
        // The reservation may have been waiting for this very task to end.
        let reserved = self.nodes.list[node as usize].reserved.as_ref();
        let blocked =
            reserved.filter(|reserved| !reserved.need.fits_in(&self.only_managers().room(node)));
        if let Some(class) = blocked.map(|reserved| reserved.class) {
            self.cancel_reservation(class);
        }
        Ok(())
    }

    pub(crate) fn unmanage(&mut self, id: RequestId) {
        let Some(grant) = self
            .requests
            .get_mut(&id)
            .and_then(|request| request.manager.take())
        else {
            return;
        };
        let requests = &mut self
            .managers
            .get_mut(&grant)
            .expect("the manager is known")
            .requests;
        requests.remove(&id);
        if requests.is_empty()
            && self.classes[self.grants[&grant].class].terms.role != Role::Manager
        {
            self.managers.remove(&grant);
        }
    }

    /// The cluster with nothing but the job managers that run, or have room promised.
    pub(crate) fn only_managers(&self) -> Snapshot<'_> {
        let mut snapshot = Snapshot::empty(self);
        for grant in self.managers.keys().map(|id| &self.grants[id]) {
            snapshot.add(grant.class, Some(grant.node), 1);
        }
        for claim in &self.claims {
            let class = self.requests[&claim.request].class;
            for &(node, count) in claim
                .placement
                .iter()
                .filter(|_| self.classes[class].terms.role == Role::Manager)
            {
                snapshot.add(class, Some(node), count as i64);
            }
        }
        snapshot
    }

    /// The classes that a manager waits for, short of those that no cluster of these nodes could run.
    fn awaited<'a>(&'a self, manager: &'a Manager) -> impl Iterator<Item = ClassId> + 'a {
        manager
            .requests
            .iter()
            .map(|id| self.requests[id].class)
            .filter(|&class| self.classes[class].possible)
    }

    /// Lets finish, on a snapshot, each manager whose tasks fit beside the rest. Says how many are left if `asker`
    /// never can.
    fn deadlocked(&self, asker: GrantId) -> Option<u64> {
        let mut managers = self.only_managers();
        let mut left: Vec<_> = self.managers.keys().copied().collect();
        loop {
            let mut fits = BTreeMap::new();
            let can_finish = |id: &mut GrantId| {
                self.awaited(&self.managers[id]).all(|class| {
                    *fits
                        .entry(class)
                        .or_insert_with(|| managers.leaves_room(&self.classes[class], None))
                })
            };
            let finished: Vec<_> = left.extract_if(.., can_finish).collect();
            if finished.contains(&asker) {
                return None;
            } else if finished.is_empty() {
                return Some(left.len() as u64);
            }
            for grant in finished.iter().map(|id| &self.grants[id]) {
                managers.add(grant.class, Some(grant.node), -1);
            }
        }
    }

    pub(crate) fn may_start_manager(&self, class: &Class) -> bool {
        let mut managers = self.only_managers();
        if managers.used.is_empty() {
            return true;
        } else if !managers.would_keep_to_half(class) || self.owes_a_turn(&managers) {
            return false;
        }
        let may_ask_until = self
            .managers
            .values()
            .map(|manager| manager.may_ask_until)
            .max()
            .unwrap_or(0);
        if may_ask_until > self.now && managers.used.len() >= self.nodes.up {
            self.wake_at(may_ask_until);
            return false;
        }
        managers.add(
            self.classes.id_of(&(class.user, class.shape, class.terms)),
            None,
            class.terms.size.into(),
        );
        let awaited: BTreeSet<_> = self
            .managers
            .values()
            .flat_map(|manager| self.awaited(manager))
            .collect();
        awaited
            .into_iter()
            .all(|id| managers.leaves_room(&self.classes[id], Some(class)))
    }

    /// Room is not reserved under job managers, so a job that needs theirs gets its turn by no more starting (R5).
    /// As with a reservation, that is given up for every other `turn_after`, in case one of them never ends.
    fn owes_a_turn(&self, managers: &Snapshot) -> bool {
        let period = self.tree.policy.turn_after.max(SECOND);
        self.ageing.by_due.iter().take(OLDEST_SEEN).any(|&(_, id)| {
            let since = self.classes[id].waiting_since();
            let (class, periods) = (&self.classes[id], (self.now - since) / period);
            let is_kept_out =
                class.terms.role != Role::Manager && !managers.leaves_room(class, None);
            if is_kept_out {
                self.wake_at(since + (periods + 1) * period);
            }
            is_kept_out && periods % 2 == 1
        })
    }
}

/// Questions about a snapshot that has only job managers.
impl Snapshot<'_> {
    /// Whether a class could start if only they ran, with any `newcomer` wherever it is most in the way.
    fn leaves_room(&self, class: &Class, newcomer: Option<&Class>) -> bool {
        let (scheduler, nodes) = (self.scheduler, &self.scheduler.nodes);
        let shape = &scheduler.shapes[class.shape];
        let count = |room: &Vector| shape.resources.count_in(room);
        let shared = self
            .used
            .keys()
            .filter(|&&node| nodes.suits(node, &shape.resources, &shape.site));
        let taken: u64 = shared
            .clone()
            .map(|&node| count(&nodes.kind(node).capacity) - count(&self.room(node)))
            .sum();
        let at_risk = newcomer.map_or(0, |newcomer| {
            let empty = nodes
                .kinds_at(&shape.site)
                .map(|(kind, ..)| kind.capacity.clone());
            let rooms = shared.map(|&node| self.room(node)).chain(empty);
            let size = &scheduler.shapes[newcomer.shape].resources;
            let most = rooms
                .map(|room| count(&room) - count(&room.less(size)))
                .max()
                .unwrap_or(0);
            most * u64::from(newcomer.terms.size)
        });
        shape.slots >= taken + at_risk + u64::from(class.terms.size)
            && self.bound_passed(class, 1).is_none()
    }

    /// Whether with one more they would have at most half of the cluster, of each `max` and task limit, and of
    /// what the guarantees leave their group. The first under any of those is always let in.
    fn would_keep_to_half(&self, class: &Class) -> bool {
        let (scheduler, tree) = (self.scheduler, &self.scheduler.tree);
        let with_one_more = |allocated: u64, more: u64| {
            if allocated.min(more) > 0 {
                2 * (allocated + more)
            } else {
                0
            }
        };
        let amount = |share, r| with_one_more(self.share(share).0.get(r), class.need.get(r));
        let tasks = |share| with_one_more(self.share(share).1, class.terms.size.into());
        let all = self
            .used
            .values()
            .fold(Vector::default(), |sum, used| sum.plus(used));
        let top = tree.path(class.user).last().expect("a user is in a group");
        let is_within = |(r, need)| {
            let others = tree.shares[ROOT]
                .children
                .iter()
                .filter(|&&other| other != top);
            let guarded = others.fold(0u64, |sum, &other| {
                sum.saturating_add(tree.shares[other].guard.get(r))
            });
            let capacity = tree.capacity().get(r);
            with_one_more(all.get(r), need) <= capacity
                && (!scheduler.is_firm(class) || amount(top, r) <= capacity.saturating_sub(guarded))
        };
        class.need.iter().all(is_within)
            && scheduler.over_max(class.user, amount).is_none()
            && scheduler.over_task_limit(class.user, tasks).is_none()
    }
}

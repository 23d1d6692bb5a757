//! Why a request waits (R7).

use std::collections::BTreeMap;

use crate::admit::Blocked;
use crate::grants::Standing;
use crate::queue::ClassId;
use crate::reservations::Reservation;
use crate::shapes::Site;
use crate::tree::Kind;
use crate::{Amounts, RequestId, Scheduler, Time, Wait};

/// A request that has some of what a waiting one lacks, on the nodes that it may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    pub request: RequestId,
    pub group: String,
    pub user: String,
    pub grants: u64,
    pub resources: Amounts,
    /// When the last of their time limits ends.
    pub ends: Option<Time>,
    /// It is not preemptible, or is in the safe time of its turn.
    pub protected: bool,
    pub stopping: bool,
}

/// Why it has not reclaimed the room (R6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reclaim {
    /// Something other than room is in its way, or it is reclaiming already.
    BesideThePoint,
    /// Starting would take its group above its quota.
    AboveQuota,
    /// It has not yet waited `reclaim_after`. The time is later than the scheduler's clock, which
    /// [`Scheduler::advance_clock`] brings up to date.
    NotBefore(Time),
    /// The work that may be stopped would not free enough.
    NoVictims,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    pub wait: Wait,
    /// The protected first, and then the largest.
    pub holders: Vec<Holder>,
    /// When time limits will have freed enough room. Unless that is reserved for it, others may go first.
    pub room_at: Option<Time>,
    pub reclaim: Reclaim,
    /// When it is overdue (R5), if it lacks room and has no reservation.
    pub overdue_at: Option<Time>,
    /// How many of its reservations have lapsed.
    pub lapses: u32,
    /// The longest time limit that would let it into reserved room now.
    pub backfill_within: Option<Time>,
    /// The groups that come before its own, and the same user's requests that come before it.
    pub groups_ahead: Vec<String>,
    pub own_ahead: u64,
}

impl Scheduler {
    /// Why the request's next grant is not being made.
    pub fn why(&mut self, request: RequestId) -> Wait {
        self.settle();
        let books = &self.requests[&request];
        let (id, class) = (books.class, &self.classes[books.class]);
        let shape = &self.shapes[class.shape];
        if books.claimed > 0 {
            return Wait::Reclaiming;
        } else if !class.possible {
            let need = self.resources(request);
            let ever = self.could_ever_run(
                class.user,
                &need,
                &Site {
                    undeclared: Amounts::new(),
                    ..shape.site.clone()
                },
                (class.terms.size, class.terms.most_on_a_node),
            );
            return ever.map_or_else(Wait::Impossible, |()| Wait::NodesDown);
        }
        let (shares, name) = (&self.tree.shares, |resource| self.catalog.name(resource));
        match self.admit(id) {
            Ok(_) => Wait::Next,
            Err(Blocked::AtMax {
                share,
                resource,
                max,
            }) => {
                let allocated = shares[share].allocated.get(resource);
                Wait::AtMax {
                    group: self.tree.group_name(share),
                    resource: name(resource),
                    allocated,
                    max,
                }
            }
            Err(Blocked::AtTaskLimit { share }) => Wait::AtTaskLimit {
                group: self.tree.group_name(share),
                user: (shares[share].kind == Kind::User).then(|| shares[share].name.clone()),
                limit: shares[share].max_running.unwrap_or(0),
            },
            Err(Blocked::Guaranteed(resource)) => Wait::Guaranteed {
                resource: name(resource),
            },
            Err(Blocked::AtTinyTaskLimit) => Wait::AtTinyTaskLimit,
            Err(Blocked::Managers) => Wait::Managers,
            Err(Blocked::NoRoom) => {
                match (
                    self.reservations.by_class.get(&id),
                    self.reservation_in_the_way(id),
                ) {
                    (Some(own), _) if own.request == request => Wait::Reserved { start: own.start },
                    (Some(other), _) | (None, Some(other)) => Wait::ReservedFor(other.request),
                    (None, None) => {
                        let most = self
                            .nodes
                            .index
                            .most_free()
                            .raised_to(self.nodes.reserved_index.most_free());
                        let short = shape
                            .resources
                            .iter()
                            .filter(|&(resource, amount)| amount > most.get(resource));
                        Wait::NoRoom {
                            short_of: short.map(|(resource, _)| name(resource)).collect(),
                        }
                    }
                }
            }
        }
    }

    /// The reservation but for which the class would fit.
    fn reservation_in_the_way(&self, id: ClassId) -> Option<&Reservation> {
        let placement = self.place(id, |_| true)?;
        let class = placement
            .iter()
            .find_map(|&(node, _)| self.nodes.list[node as usize].reserved_for())?;
        self.reservations.by_class.get(&class)
    }

    /// All that is known of why a request that wants grants waits. It reads every grant.
    pub fn explain(&mut self, request: RequestId) -> Explanation {
        let wait = self.why(request);
        let books = &self.requests[&request];
        let (id, class) = (books.class, &self.classes[books.class]);
        let (shares, policy) = (&self.tree.shares, &self.tree.policy);
        let lacks_room = matches!(
            wait,
            Wait::NoRoom { .. } | Wait::Reserved { .. } | Wait::ReservedFor(_)
        );
        let reclaim = match books.waiting_since + policy.reclaim_after {
            _ if !lacks_room => Reclaim::BesideThePoint,
            _ if !self.own_share(class).has_quota_for(&class.need) => Reclaim::AboveQuota,
            at if at > self.now => Reclaim::NotBefore(at),
            _ => Reclaim::NoVictims,
        };
        let ahead = self
            .tree
            .path(class.user)
            .filter(|&id| shares[id].kind != Kind::User && class.possible)
            .flat_map(|id| {
                shares[shares[id].parent]
                    .line
                    .iter()
                    .take_while(move |&&(_, other)| other != id && shares[id].rank.is_some())
            });
        let earlier = self.lanes[class.user]
            .iter()
            .map(|&(_, other, _)| self.classes[other].requests.range(..books.position).count());
        Explanation {
            holders: if lacks_room || wait == Wait::Reclaiming {
                self.holders(id)
            } else {
                Vec::new()
            },
            room_at: match wait {
                Wait::Reserved { start } => start,
                _ if lacks_room => {
                    let room = self.choose_room(id, None, |_| true);
                    room.and_then(|(nodes, _)| self.known_start(id, &nodes))
                        .filter(|&at| at > self.now)
                }
                _ => None,
            },
            reclaim,
            lapses: books.lapses,
            overdue_at: (lacks_room
                && class.listed.is_some()
                && !matches!(wait, Wait::Reserved { .. }))
            .then(|| books.waiting_since + class.overdue_at - class.waiting_since()),
            backfill_within: self
                .reservation_in_the_way(id)
                .filter(|_| lacks_room)
                .and_then(|reservation| reservation.start?.checked_sub(self.now)),
            groups_ahead: ahead
                .map(|&(_, other)| self.tree.group_name(other))
                .collect(),
            own_ahead: earlier.sum::<usize>() as u64,
            wait,
        }
    }

    fn holders(&self, id: ClassId) -> Vec<Holder> {
        let shape = &self.shapes[self.classes[id].shape];
        let mut holders = BTreeMap::new();
        for grant in self
            .grants
            .values()
            .filter(|grant| self.nodes.suits(grant.node, &shape.resources, &shape.site))
        {
            let class = &self.classes[grant.class];
            let lacking = self.classes[id].need.less(&self.nodes.open(grant.node));
            if !self.shapes[class.shape].resources.overlaps(&lacking) {
                continue;
            }
            let holder = holders.entry(grant.request).or_insert_with(|| Holder {
                request: grant.request,
                group: self.tree.group_name(class.user),
                user: self.tree.shares[class.user].name.clone(),
                ..Holder::default()
            });
            holder.grants += 1;
            holder.ends = holder.ends.max(self.ends(grant));
            holder.protected |= !class.terms.preemptible || grant.safe_until > self.now;
            holder.stopping |= grant.standing == Standing::Stopping;
        }
        let sized = holders.into_values().map(|holder| {
            let all = self.shape_of(holder.request).resources.times(holder.grants);
            (
                all.dominant_share(&self.tree.whole),
                Holder {
                    resources: self.catalog.amounts(&all),
                    ..holder
                },
            )
        });
        let mut sized: Vec<_> = sized.collect();
        sized.sort_by(|(a_size, a), (b_size, b)| {
            b.protected.cmp(&a.protected).then(b_size.total_cmp(a_size))
        });
        sized.into_iter().map(|(_, holder)| holder).collect()
    }
}

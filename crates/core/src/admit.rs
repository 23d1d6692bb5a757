//! Whether the groups' bounds let work start, now or ever. The pass and the explanations ask the same
//! functions, so a reason is always the one that decided (R7).

use crate::queue::Class;
use crate::shapes::Site;
use crate::tree::ShareId;
use crate::vector::{Resource, Vector};
use crate::{Amounts, Ask, Refusal, Role, Scheduler, TINY_BELOW_CPU};

/// A [`crate::Wait`] without the names, which is cheap enough for the pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    AtMax {
        share: ShareId,
        resource: Resource,
        max: u64,
    },
    AtTaskLimit {
        share: ShareId,
    },
    AtTinyTaskLimit,
    Guaranteed(Resource),
    Managers,
    NoRoom,
}

impl Scheduler {
    /// Whether the task limits, the guarantees, the job managers and each `max` allow the class one more start,
    /// in that order: only the last can be mended by reclaiming.
    pub(crate) fn within_bounds(&self, class: &Class) -> Result<(), Blocked> {
        if let Some(share) = self.over_task_limit(class.user, |share| {
            self.tree.shares[share].running + u64::from(class.terms.size)
        }) {
            return Err(Blocked::AtTaskLimit { share });
        }
        if let Some(resource) = self
            .is_firm(class)
            .then(|| self.tree.breaks_guard(class.user, &class.need))
            .flatten()
        {
            return Err(Blocked::Guaranteed(resource));
        }
        if class.terms.role == Role::Manager && !self.may_start_manager(class) {
            return Err(Blocked::Managers);
        }
        let after = |share: ShareId, resource| match class.need.get(resource) {
            0 => 0,
            need => self.tree.shares[share]
                .allocated
                .get(resource)
                .saturating_add(need),
        };
        self.over_max(class.user, after)
            .map_or(Ok(()), |(share, resource, max)| {
                Err(Blocked::AtMax {
                    share,
                    resource,
                    max,
                })
            })
    }

    /// Whether what the class's groups hold is past a bound, as after the rules have been tightened.
    pub(crate) fn is_over_a_bound(&self, class: &Class) -> bool {
        let shares = &self.tree.shares;
        self.over_task_limit(class.user, |share| shares[share].running)
            .is_some()
            || self
                .over_max(class.user, |share, resource| {
                    shares[share].allocated.get(resource)
                })
                .is_some()
            || (self.is_firm(class) && self.tree.is_overcommitted(&class.need))
    }

    pub(crate) fn fits_empty_bounds(&self, class: &Class) -> bool {
        self.over_task_limit(class.user, |_| class.terms.size.into())
            .is_none()
            && self
                .over_max(class.user, |_, resource| class.need.get(resource))
                .is_none()
    }

    pub(crate) fn over_task_limit(
        &self,
        from: ShareId,
        tasks: impl Fn(ShareId) -> u64,
    ) -> Option<ShareId> {
        self.tree
            .path(from)
            .take_while(|_| self.tree.has_task_limits)
            .find(|&id| {
                self.tree.shares[id]
                    .max_running
                    .is_some_and(|limit| tasks(id) > limit)
            })
    }

    pub(crate) fn over_max(
        &self,
        from: ShareId,
        amount: impl Fn(ShareId, Resource) -> u64,
    ) -> Option<(ShareId, Resource, u64)> {
        self.tree.path(from).find_map(|id| {
            let over = self.tree.shares[id]
                .max
                .iter()
                .find(|&&(resource, max)| amount(id, resource) > max);
            over.map(|&(resource, max)| (id, resource, max))
        })
    }

    /// Refuses what no known node, or the group's bounds, could ever hold (R2).
    pub(crate) fn could_ever_run(
        &self,
        share: ShareId,
        need: &Amounts,
        site: &Site,
        (tasks, most_on_a_node): (u32, u32),
    ) -> Result<(), Refusal> {
        self.nodes_could_hold(need, site, tasks, most_on_a_node)?;
        let asked = |resource| {
            need.get(&self.catalog.name(resource))
                .map_or(0, |each| each.saturating_mul(tasks.into()))
        };
        if let Some((group, resource, max)) = self.over_max(share, |_, resource| asked(resource)) {
            let (group, asked) = (self.tree.group_name(group), asked(resource));
            return Err(Refusal::OverMax {
                group,
                resource: self.catalog.name(resource),
                asked,
                max,
            });
        }
        let limits = self
            .tree
            .path(share)
            .map(|id| (id, self.tree.shares[id].max_running));
        let mut limits = limits.chain([(share, self.tree.shares[share].max_running_per_user)]);
        match limits
            .find_map(|(id, limit)| Some((id, limit.filter(|&limit| limit < tasks.into())?)))
        {
            Some((id, limit)) => Err(Refusal::OverTaskLimit {
                group: self.tree.group_name(id),
                tasks,
                limit,
            }),
            None => Ok(()),
        }
    }

    /// Refuses a gang of more tiny tasks than one user may run on all the nodes together.
    pub(crate) fn check_tiny_gang(&self, ask: &Ask) -> Result<(), Refusal> {
        let is_tiny = ask
            .resources
            .get("cpu")
            .is_none_or(|&cpu| cpu < TINY_BELOW_CPU);
        let Some(tasks) = ask.gang.filter(|_| is_tiny) else {
            return Ok(());
        };
        let limits = self
            .nodes
            .list
            .iter()
            .map(|node| node.tiny_tasks.limit.unwrap_or(u64::MAX));
        match limits.fold(0, u64::saturating_add) {
            slots if slots < tasks.into() => Err(Refusal::GangDoesNotPack { tasks, slots }),
            _ => Ok(()),
        }
    }

    fn nodes_could_hold(
        &self,
        need: &Amounts,
        site: &Site,
        tasks: u32,
        most_on_a_node: u32,
    ) -> Result<(), Refusal> {
        let usable = self.nodes.kinds_at(site);
        let count_in = |capacity: &Vector| {
            need.iter()
                .filter_map(|(name, &asked)| {
                    self.catalog.amount_of(capacity, name).checked_div(asked)
                })
                .min()
        };
        match usable
            .clone()
            .map(|(kind, known, _)| {
                count_in(&kind.capacity)
                    .unwrap_or(0)
                    .min(most_on_a_node.into())
                    * known
            })
            .sum()
        {
            0 => {}
            slots if slots < tasks.into() => return Err(Refusal::GangDoesNotPack { tasks, slots }),
            _ => return Ok(()),
        }
        if self.nodes.list.is_empty() {
            return Err(Refusal::NoNodes);
        }
        for (name, &asked) in need {
            let sizes = usable
                .clone()
                .map(|(kind, ..)| self.catalog.amount_of(&kind.capacity, name));
            let largest = sizes
                .max()
                .ok_or_else(|| Refusal::NoNodeHasLabels(site.labels.clone()))?;
            if asked > largest {
                return Err(Refusal::FitsNoNode {
                    resource: name.clone(),
                    asked,
                    largest,
                });
            }
        }
        Err(Refusal::FitsNoNodeAtOnce(need.clone()))
    }
}

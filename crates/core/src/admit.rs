//! Whether work may start, now or ever. The pass and the explanations ask the same functions, so a reason
//! is always the one that decided (R7).

use crate::queue::Class;
use crate::tree::ShareId;
use crate::vector::{Resource, Vector};
use crate::{Amounts, Labels, NodeId, Refusal, RequestId, Scheduler, Wait};

/// A [`Wait`] without the names, which is cheap enough for the pass.
#[derive(Clone, Copy, Debug)]
pub enum Blocked {
    AtMax { group: ShareId, resource: Resource, max: u64 },
    NoRoom,
}

impl Scheduler {
    /// The node on which the class's next grant would go.
    pub(crate) fn admit(&self, class: &Class) -> Result<NodeId, Blocked> {
        let shape = &self.shapes[class.shape];
        let node = shape.find_node(&self.nodes).ok_or(Blocked::NoRoom);
        self.within_bounds(class, &Vector::default()).and(node)
    }

    /// Whether the groups' own bounds allow one more grant, if `freed` were taken off what they hold.
    pub(crate) fn within_bounds(&self, class: &Class, freed: &Vector) -> Result<(), Blocked> {
        let need = &self.shapes[class.shape].resources;
        for group in self.tree.path(class.user) {
            let share = &self.tree.shares[group];
            for &(resource, max) in &share.max {
                let after = share.held.get(resource).saturating_sub(freed.get(resource)) + need.get(resource);
                if need.get(resource) > 0 && after > max {
                    return Err(Blocked::AtMax { group, resource, max });
                }
            }
        }
        Ok(())
    }

    pub(crate) fn exceeds_a_max(&self, share: ShareId, need: &Vector) -> bool {
        self.first_max_below(share, |resource| need.get(resource)).is_some()
    }

    fn first_max_below(
        &self,
        share: ShareId,
        need: impl Fn(Resource) -> u64,
    ) -> Option<(ShareId, Resource, u64)> {
        let mut bounds = self.tree.path(share).flat_map(|group| {
            self.tree.shares[group].max.iter().map(move |&(resource, max)| (group, resource, max))
        });
        bounds.find(|&(_, resource, max)| need(resource) > max)
    }

    /// Refuses what no known node, or the group's `max`, could ever hold (R2).
    pub(crate) fn could_ever_run(
        &self,
        share: ShareId,
        need: &Amounts,
        labels: &Labels,
    ) -> Result<(), Refusal> {
        let known = self.nodes.kinds.iter().filter(|kind| kind.known > 0);
        let usable = known.clone().filter(|kind| kind.has(labels));
        let holds =
            |capacity| need.iter().all(|(name, &asked)| asked <= self.catalog.amount_of(capacity, name));
        if !usable.clone().any(|kind| holds(&kind.capacity)) {
            if known.count() == 0 {
                return Err(Refusal::NoNodes);
            }
            for (name, &asked) in need {
                let sizes = usable.clone().map(|kind| self.catalog.amount_of(&kind.capacity, name));
                let largest = sizes.max().ok_or_else(|| Refusal::NoNodeHasLabels(labels.clone()))?;
                if asked > largest {
                    return Err(Refusal::FitsNoNode { resource: name.clone(), asked, largest });
                }
            }
            return Err(Refusal::FitsNoNodeAtOnce(need.clone()));
        }
        let asked = |resource| need.get(&self.catalog.name(resource)).copied().unwrap_or(0);
        match self.first_max_below(share, asked) {
            None => Ok(()),
            Some((group, resource, max)) => Err(Refusal::OverMax {
                group: self.tree.shares[group].name.clone(),
                resource: self.catalog.name(resource),
                asked: asked(resource),
                max,
            }),
        }
    }

    /// Why the request's next grant is not being made.
    pub fn why(&mut self, request: RequestId) -> Wait {
        self.settle();
        let class = &self.classes[self.requests[&request].class];
        let shape = &self.shapes[class.shape];
        if !class.possible {
            let ever =
                self.could_ever_run(class.user, &self.catalog.amounts(&shape.resources), &shape.labels);
            return ever.map_or_else(Wait::Impossible, |()| Wait::NodesDown);
        }
        match self.admit(class) {
            Ok(_) => Wait::Next,
            Err(Blocked::AtMax { group, resource, max }) => Wait::AtMax {
                group: self.tree.shares[group].name.clone(),
                resource: self.catalog.name(resource),
                held: self.tree.shares[group].held.get(resource),
                max,
            },
            Err(Blocked::NoRoom) => {
                let short =
                    shape.resources.iter().filter(|&(r, amount)| amount > self.nodes.index.most_free(r));
                Wait::NoRoom { short_of: short.map(|(resource, _)| self.catalog.name(resource)).collect() }
            }
        }
    }
}

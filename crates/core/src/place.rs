//! Where a class's next start would go.

use smallvec::{SmallVec, smallvec};

use crate::nodes::ReservedRoom;
use crate::queue::{Class, ClassId};
use crate::room::Memo;
use crate::{NodeId, Scheduler};

/// How many tasks on each node.
pub type Placement = SmallVec<[(NodeId, u64); 1]>;

impl Scheduler {
    /// Open room if that is enough, and else with the reserved room that `may_enter` allows.
    pub(crate) fn place(
        &self,
        id: ClassId,
        may_enter: impl Fn(&ReservedRoom) -> bool,
    ) -> Option<Placement> {
        let has_reserved_room = !self.reservations.by_class.is_empty();
        self.place_in_the_open(id)
            .or_else(|| has_reserved_room.then(|| self.gather(id, may_enter))?)
    }

    pub(crate) fn place_in_the_open(&self, id: ClassId) -> Option<Placement> {
        let class = &self.classes[id];
        let shape = &self.shapes[class.shape];
        let node = shape.find_node(&self.nodes)?;
        if class.terms.size > 1 || self.most_on(class, node) == 0 {
            return self.gather(id, |_| false);
        }
        let preferred = class
            .listed
            .iter()
            .flat_map(|it| &self.requests[&it.position.request].preferred);
        let has_room = |&node: &NodeId| {
            self.nodes.suits(node, &shape.resources, &shape.site)
                && shape.resources.fits_in(&self.nodes.open(node))
                && self.most_on(class, node) > 0
        };
        Some(smallvec![(
            preferred.copied().find(has_room).unwrap_or(node),
            1
        )])
    }

    /// How many tasks one start of the class may put on a node, room aside.
    fn most_on(&self, class: &Class, node: NodeId) -> u64 {
        let most = u64::from(class.terms.most_on_a_node);
        match class.is_tiny {
            true => most.min(
                self.nodes.list[node as usize]
                    .tiny_tasks
                    .left_for(class.user),
            ),
            false => most,
        }
    }

    /// Whether some node has open room that the limit on tiny tasks keeps the class from using.
    pub(crate) fn has_room_past_tiny_task_limit(&self, class: &Class) -> bool {
        if !class.is_tiny {
            return false;
        }
        let shape = &self.shapes[class.shape];
        let is_limited = |node: NodeId| {
            let fitting = shape.resources.count_in(&self.nodes.open(node));
            let wanted = class.terms.size.min(class.terms.most_on_a_node);
            self.most_on(class, node) < fitting.min(wanted.into())
        };
        self.nodes
            .find(
                &self.nodes.index,
                shape.key(),
                &mut shape.memo.get(),
                is_limited,
            )
            .is_some()
    }

    fn gather(&self, id: ClassId, may_enter: impl Fn(&ReservedRoom) -> bool) -> Option<Placement> {
        let (class, nodes) = (&self.classes[id], &self.nodes);
        let shape = &self.shapes[class.shape];
        let (mut placement, mut left) = (Placement::new(), u64::from(class.terms.size));
        let is_entered = |node: NodeId| {
            nodes.list[node as usize]
                .reserved
                .as_deref()
                .is_some_and(&may_enter)
        };
        for (index, entered) in [(&nodes.reserved_index, true), (&nodes.index, false)] {
            let take = |node| {
                if is_entered(node) == entered {
                    let room = if entered {
                        nodes.free(node)
                    } else {
                        nodes.open(node)
                    };
                    let count = shape
                        .resources
                        .count_in(&room)
                        .min(left)
                        .min(self.most_on(class, node));
                    placement.extend((count > 0).then_some((node, count)));
                    left -= count;
                }
                left == 0
            };
            let mut memo = if entered {
                Memo::default()
            } else {
                shape.memo.get()
            };
            if nodes.find(index, shape.key(), &mut memo, take).is_some() {
                return Some(placement);
            }
        }
        None
    }
}

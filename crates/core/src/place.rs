//! Where a class's next start would go.

use smallvec::{SmallVec, smallvec};

use crate::nodes::HeldRoom;
use crate::queue::ClassId;
use crate::room::Memo;
use crate::{NodeId, Scheduler};

/// How many tasks on each node.
pub type Placement = SmallVec<[(NodeId, u64); 1]>;

impl Scheduler {
    /// Open room if that is enough, and else with the held room that `may_enter` allows.
    pub(crate) fn place(&self, id: ClassId, may_enter: impl Fn(&HeldRoom) -> bool) -> Option<Placement> {
        self.place_in_the_open(id)
            .or_else(|| if self.holds.is_empty() { None } else { self.gather(id, may_enter) })
    }

    pub(crate) fn place_in_the_open(&self, id: ClassId) -> Option<Placement> {
        let class = &self.classes[id];
        let shape = &self.shapes[class.shape];
        let node = shape.find_node(&self.nodes)?;
        if class.terms.size > 1 {
            return self.gather(id, |_| false);
        }
        let preferred = class.listed.iter().flat_map(|(turn, _)| &self.requests[&turn.request].preferred);
        let has_room = |&node: &NodeId| {
            self.nodes.suits(node, &shape.resources, &shape.site)
                && shape.resources.fits_in(&self.nodes.open(node))
        };
        Some(smallvec![(preferred.copied().find(has_room).unwrap_or(node), 1)])
    }

    fn gather(&self, id: ClassId, may_enter: impl Fn(&HeldRoom) -> bool) -> Option<Placement> {
        let (class, nodes) = (&self.classes[id], &self.nodes);
        let shape = &self.shapes[class.shape];
        let (mut placement, mut left) = (Placement::new(), u64::from(class.terms.size));
        let is_entered = |node: NodeId| nodes.list[node as usize].held.as_deref().is_some_and(&may_enter);
        for (index, entered) in [(&nodes.held_index, true), (&nodes.index, false)] {
            let take = |node| {
                if is_entered(node) == entered {
                    let room = if entered { nodes.free(node) } else { nodes.open(node) };
                    let count =
                        shape.resources.count_in(&room).min(left).min(class.terms.most_on_a_node.into());
                    placement.push((node, count));
                    left -= count;
                }
                left == 0
            };
            let mut memo = if entered { Memo::default() } else { shape.memo.get() };
            if nodes.find(index, shape.key(), &mut memo, take).is_some() {
                return Some(placement);
            }
        }
        None
    }
}

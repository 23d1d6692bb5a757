//! Work that may use held room because it cannot delay the holder (R5).

use crate::grants::Standing;
use crate::nodes::HeldRoom;
use crate::queue::{Class, ClassId};
use crate::room::Memo;
use crate::{Effects, NodeId, Scheduler};

/// How many classes of one shape to compare, shortest limit first.
const CLASSES_COMPARED: usize = 64;

impl Scheduler {
    pub(crate) fn ends_first(&self, class: &Class, held: &HeldRoom) -> bool {
        class.terms.time_limit.zip(held.start).is_some_and(|(limit, start)| self.now + limit <= start)
    }

    /// Preemptible work is let in only once the holder could put it out again.
    pub(crate) fn is_let_in(&self, class: &Class, held: &HeldRoom) -> bool {
        class.terms.preemptible && self.may_reclaim_at(held.class) <= self.now
    }

    /// Accounts for one task of a class that is about to start on a node, which may be held.
    pub(crate) fn enter_held_room(&mut self, id: ClassId, node: NodeId) -> Standing {
        let class = &self.classes[id];
        let Some(held) = &self.nodes.list[node as usize].held else { return Standing::Plain };
        let (resources, holder) = (&self.shapes[class.shape].resources, held.class);
        let standing = if self.ends_first(class, held) {
            Standing::Plain
        } else if resources.fits_in(&held.spare) || !class.terms.preemptible {
            self.nodes.update(node, false, |node| {
                node.held.iter_mut().for_each(|held| held.spare = held.spare.less(resources))
            });
            return Standing::Plain;
        } else {
            Standing::LetIn
        };
        self.holds.get_mut(&holder).expect("a held node has a hold").is_felt = true;
        standing
    }

    /// Starts work whose time limit ends before the holder starts, that which should take least room and time first.
    pub(crate) fn backfill(&mut self, out: &mut Effects) {
        if self.backfill_below_quota(out) {
            self.backfill_if(|_, _| true, out);
        }
    }

    /// Being short gives no claim on another group's share, so groups below their quota come first. Says
    /// whether any other work might fit.
    pub(crate) fn backfill_below_quota(&mut self, out: &mut Effects) -> bool {
        self.backfill_if(Self::is_below_quota, out)
    }

    /// Says whether `admits` turned any class away.
    fn backfill_if(&mut self, admits: impl Fn(&Self, &Class) -> bool, out: &mut Effects) -> bool {
        let mut turned_away = false;
        let Some(latest) = self.holds.values().filter_map(|hold| hold.start).max() else { return false };

        let mut candidates = Vec::new();
        for (_, shape) in self.shapes.iter().filter(|(_, shape)| !shape.limited.is_empty()) {
            if self.nodes.find(&self.nodes.held_index, shape.key(), &mut Memo::default(), |_| true).is_some()
            {
                let short = shape.limited.iter().take_while(|&&(limit, _)| self.now + limit <= latest);
                candidates.extend(short.take(CLASSES_COMPARED).map(|&(_, id)| {
                    let class = &self.classes[id];
                    let area = self.predicted_run(class) as f64 * class.need.dominant_share(&self.tree.whole);
                    (area.log2() as i32, id)
                }));
            }
        }
        candidates.sort_unstable();
        // Predictions within a factor of two are alike, and there the fair order decides.
        for alike in candidates.chunk_by(|a, b| a.0 == b.0) {
            let mut classes: Vec<_> = alike.iter().map(|&(_, id)| id).collect();
            while let Some(next) = (0..classes.len()).min_by(|&a, &b| self.fair_order(classes[a], classes[b]))
            {
                let (id, class) = (classes[next], &self.classes[classes[next]]);
                let has_turn = self.holds.get(&id).is_some_and(|hold| hold.turn.is_some());
                let is_admitted = admits(self, class);
                turned_away |= !is_admitted;
                let may_start =
                    is_admitted && !has_turn && class.listed.is_some() && self.within_bounds(class).is_ok();
                match may_start
                    .then(|| self.place(id, |held| held.class == id || self.ends_first(class, held)))
                    .flatten()
                {
                    Some(placement) => {
                        self.start(id, &placement, out);
                        self.tree.settle_order(self.now);
                    }
                    None => drop(classes.swap_remove(next)),
                }
            }
        }
        turned_away
    }

    /// Compares two classes as R3 does: by the ranks of the shares at which their paths part.
    pub(crate) fn fair_order(&self, a: ClassId, b: ClassId) -> std::cmp::Ordering {
        let (a, b) = (&self.classes[a], &self.classes[b]);
        let rank = |share: usize| (self.tree.shares[share].rank, share);
        match self.tree.parting(a.user, b.user) {
            Some((a, b)) => rank(a).cmp(&rank(b)),
            None => a.listed.cmp(&b.listed),
        }
    }
}

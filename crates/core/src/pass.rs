//! One scheduling pass: grant in fair order (R3) until nothing that waits can start (R4).

use crate::queue::ClassId;
use crate::tree::{Kind, ROOT, ShareId};
use crate::{Effect, Effects, NodeId, Scheduler};

/// Bounds one tick, so that the caller can commit, send and listen in between.
const MAX_GRANTS_PER_TICK: usize = 20_000;

/// Room only shrinks during a pass, so whatever it once finds blocked stays blocked.
#[derive(Debug, Default)]
pub struct Pass {
    number: u64,
    /// No waiting shape with a lower id fits anywhere.
    first_hopeful_shape: usize,
}

impl Scheduler {
    pub(crate) fn tick(&mut self, out: &mut Effects) {
        self.settle();
        self.pass = Pass { number: self.pass.number + 1, first_hopeful_shape: 0 };
        out.wake_at = None;
        for _ in 0..MAX_GRANTS_PER_TICK {
            let Some((class, node)) = self.next_below(ROOT) else { return };
            let &(_, request) = self.classes[class].requests.first().expect("a listed class has a request");
            let grant = self.next_grant;
            self.set_want(request, self.requests[&request].want - 1);
            self.enter_grant(grant, request, node);
            out.list.push(Effect::Granted { grant, request, node });
            // A grant turns waiting into held and leaves demand as it was, so only the order moves.
            self.tree.settle_order(self.now);
        }
        out.wake_at = Some(self.now);
    }

    /// The first class in fair order below a share that can start, and where.
    fn next_below(&mut self, id: ShareId) -> Option<(ClassId, NodeId)> {
        if self.tree.shares[id].kind == Kind::User {
            let mut classes = self.lanes[id].iter().map(|&(_, class)| class);
            return classes.find_map(|class| Some((class, self.admit(&self.classes[class]).ok()?)));
        }
        let pass = self.pass.number;
        if self.tree.shares[id].blocked_front.0 != pass {
            self.tree.shares[id].blocked_front = (pass, 0);
        }
        loop {
            let share = &self.tree.shares[id];
            let &(_, child) = share.line.get(share.blocked_front.1)?;
            if self.tree.shares[child].blocked_in != pass {
                if let Some(found) = self.next_below(child) {
                    return Some(found);
                }
                self.tree.shares[child].blocked_in = pass;
                if !self.some_shape_fits() {
                    return None;
                }
            }
            self.tree.shares[id].blocked_front.1 += 1;
        }
    }

    /// Lets a pass over a full cluster end without asking every group.
    fn some_shape_fits(&mut self) -> bool {
        let fits =
            |id| self.shapes.get(id).is_some_and(|s| s.waiting > 0 && s.find_node(&self.nodes).is_some());
        let bound = self.shapes.id_bound();
        let first = (self.pass.first_hopeful_shape..bound).find(|&id| fits(id));
        self.pass.first_hopeful_shape = first.unwrap_or(bound);
        first.is_some()
    }
}

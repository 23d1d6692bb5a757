//! The connections to the agents, shared by the engine and by the requests that relay input and output.

use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use weir_core::NodeId;
use weir_protocol::agent::{CallId, ToAgent};

/// An agent that is this many batches behind is cut off, and must dial again and catch up.
const MAX_UNSENT_BATCHES: usize = 4096;

/// Tells one connection of a node from the next.
pub type LinkId = u64;
type Answer = Result<Bytes, String>;

struct Link {
    id: LinkId,
    batches: mpsc::Sender<Vec<ToAgent>>,
    calls: FxHashMap<CallId, oneshot::Sender<Answer>>,
}

#[derive(Default)]
struct Table {
    links: FxHashMap<NodeId, Link>,
    last_id: u64,
}

#[derive(Default)]
pub struct Links(Mutex<Table>);

impl Links {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("no holder panics")
    }

    /// Replaces any earlier connection of the node.
    pub fn open(&self, node: NodeId) -> (LinkId, mpsc::Receiver<Vec<ToAgent>>) {
        let (batches, receiver) = mpsc::channel(MAX_UNSENT_BATCHES);
        let mut table = self.table();
        table.last_id += 1;
        let id = table.last_id;
        table.links.insert(
            node,
            Link {
                id,
                batches,
                calls: FxHashMap::default(),
            },
        );
        (id, receiver)
    }

    pub fn close(&self, node: NodeId) {
        self.table().links.remove(&node);
    }

    pub fn close_all(&self) {
        self.table().links.clear();
    }

    /// What does not arrive is made good when the two sides next compare their grants.
    pub fn send(&self, node: NodeId, batch: Vec<ToAgent>) {
        let mut table = self.table();
        if table
            .links
            .get(&node)
            .is_some_and(|link| link.batches.try_send(batch).is_err())
        {
            table.links.remove(&node);
        }
    }

    pub fn send_to_all(&self, message: impl Fn() -> ToAgent) {
        let nodes: Vec<_> = self.table().links.keys().copied().collect();
        nodes
            .into_iter()
            .for_each(|node| self.send(node, vec![message()]));
    }

    /// Asks an agent a question.
    pub async fn call(&self, node: NodeId, question: impl FnOnce(CallId) -> ToAgent) -> Answer {
        let (sender, answer) = oneshot::channel();
        let call = {
            let table = &mut *self.table();
            table.last_id += 1;
            if let Some(link) = table.links.get_mut(&node) {
                link.calls.retain(|_, asker| !asker.is_closed());
                link.calls.insert(table.last_id, sender);
            } else {
                drop(sender);
            }
            table.last_id
        };
        self.send(node, vec![question(call)]);
        answer
            .await
            .unwrap_or_else(|_| Err("it is not connected".into()))
    }

    pub fn answer(&self, node: NodeId, link: LinkId, call: CallId, answer: Answer) {
        let mut table = self.table();
        let asker = table
            .links
            .get_mut(&node)
            .filter(|own| own.id == link)
            .and_then(|own| own.calls.remove(&call));
        // The asker may have gone.
        let _ = asker.map(|asker| asker.send(answer));
    }
}

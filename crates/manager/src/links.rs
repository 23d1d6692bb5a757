//! The connections to the agents, shared by the engine's thread and by the requests that relay
//! input and output.

use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use weir_core::NodeId;
use weir_engine::{LinkChange, LinkId};
use weir_protocol::agent::{CallId, ToAgent};

/// An agent that is this many batches behind is cut off, and must dial again and catch up.
const MAX_UNSENT_BATCHES: usize = 4096;

type Answer = Result<Bytes, String>;

struct Link {
    id: LinkId,
    batches: mpsc::Sender<Vec<ToAgent>>,
    calls: FxHashMap<CallId, oneshot::Sender<Answer>>,
}

#[derive(Default)]
struct Table {
    /// The connections that the engine has yet to take or refuse.
    offered: FxHashMap<LinkId, Link>,
    of_nodes: FxHashMap<NodeId, Link>,
    /// Links and calls are numbered together.
    last_id: u64,
}

#[derive(Default)]
pub struct Links(Mutex<Table>);

impl Links {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("no holder panics")
    }

    /// Numbers a connection. This must be done before the agent can send anything on it.
    pub fn next_id(&self) -> LinkId {
        let mut table = self.table();
        table.last_id += 1;
        table.last_id
    }

    /// Returns what gives the messages to send on the connection, once the engine has taken it.
    pub fn offer(&self, id: LinkId) -> mpsc::Receiver<Vec<ToAgent>> {
        let (batches, receiver) = mpsc::channel(MAX_UNSENT_BATCHES);
        let mut table = self.table();
        table.offered.insert(
            id,
            Link {
                id,
                batches,
                calls: FxHashMap::default(),
            },
        );
        receiver
    }

    /// For a connection that the engine did not take.
    pub fn withdraw(&self, link: LinkId) {
        self.table().offered.remove(&link);
    }

    pub fn change(&self, change: LinkChange) {
        let mut table = self.table();
        match change {
            LinkChange::Attach(node, link) => {
                let link = table
                    .offered
                    .remove(&link)
                    .expect("a link is offered until the engine replies");
                table.of_nodes.insert(node, link);
            }
            LinkChange::Close(node) => {
                table.of_nodes.remove(&node);
            }
        }
    }

    pub fn close_all(&self) {
        self.table().of_nodes.clear();
    }

    /// What does not arrive is made good when the two sides next compare their grants.
    pub fn send(&self, node: NodeId, batch: Vec<ToAgent>) {
        let mut table = self.table();
        let Some(link) = table.of_nodes.get(&node) else {
            return;
        };
        if link.batches.try_send(batch).is_err() {
            table.of_nodes.remove(&node);
        }
    }

    pub fn send_to_all(&self, message: impl Fn() -> ToAgent) {
        let nodes: Vec<_> = self.table().of_nodes.keys().copied().collect();
        for node in nodes {
            self.send(node, vec![message()]);
        }
    }

    /// Asks an agent a question.
    pub async fn call(&self, node: NodeId, question: impl FnOnce(CallId) -> ToAgent) -> Answer {
        let (asker, answer) = oneshot::channel();
        let call = self.register(node, asker);
        self.send(node, vec![question(call)]);
        answer
            .await
            .unwrap_or_else(|_| Err("it is not connected".into()))
    }

    /// If the node is not connected the asker is dropped, which tells it so.
    fn register(&self, node: NodeId, asker: oneshot::Sender<Answer>) -> CallId {
        let mut table = self.table();
        table.last_id += 1;
        let call = table.last_id;
        if let Some(link) = table.of_nodes.get_mut(&node) {
            link.calls.retain(|_, asker| !asker.is_closed());
            link.calls.insert(call, asker);
        }
        call
    }

    pub fn answer(&self, node: NodeId, link: LinkId, call: CallId, answer: Answer) {
        let mut table = self.table();
        let link = table.of_nodes.get_mut(&node).filter(|own| own.id == link);
        if let Some(asker) = link.and_then(|link| link.calls.remove(&call)) {
            // The asker may have gone.
            let _ = asker.send(answer);
        }
    }
}

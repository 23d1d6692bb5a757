//! What agents say, and what administrators do to nodes.

use std::collections::BTreeSet;

use weir_core::NodeId;
use weir_protocol::admin::{NodeAction, NodeChange, TokenKind};
use weir_protocol::agent::{FromAgent, Hello};
use weir_protocol::units::Micros;
use weir_protocol::{Error, Node};
use weir_records::Storage;

use crate::broker::LinkId;
use crate::engine::{Command, Engine};

/// An agent has dialled in. The reply has the node's id and name.
pub struct Connect {
    pub hello: Hello,
    /// Where other nodes reach it.
    pub host: String,
    /// The caller numbers connections from 1, as they are made and before it reads from them.
    pub link: LinkId,
    /// The digest of its token, unless it is the manager's own agent.
    pub token: Option<String>,
}

impl Command for Connect {
    type Reply = (NodeId, String);

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<Self::Reply, Error> {
        let mut hello = self.hello;
        // The token may have been revoked since the connection was made. A node is who its token
        // says, whatever it calls itself.
        if let Some(digest) = self.token {
            let token = engine
                .tokens
                .check(&digest, TokenKind::Node, engine.broker.now.wall)?;
            hello.name = token.node.unwrap_or_default();
            hello.only_user = token.user.or(hello.only_user);
        }
        let name = hello.name.clone();
        let node = engine.broker.connect(hello, self.host, self.link)?;
        Ok((node, name))
    }
}

/// Reports that come late, twice or by an earlier connection do no harm.
pub struct Report {
    pub node: NodeId,
    pub link: LinkId,
    pub reports: Vec<FromAgent>,
}

impl Command for Report {
    type Reply = ();

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<(), Error> {
        engine.broker.hear(self.node, self.link, self.reports);
        Ok(())
    }
}

pub struct Disconnect {
    pub node: NodeId,
    pub link: LinkId,
    /// The node's lease cannot have been renewed later than this.
    pub last_heard: Micros,
}

impl Command for Disconnect {
    type Reply = ();

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<(), Error> {
        engine.broker.leave(self.node, self.link, self.last_heard);
        Ok(())
    }
}

/// Drains, resumes or removes nodes. The reply has those of them that are left.
pub struct ChangeNodes {
    pub by: String,
    pub change: NodeChange,
}

impl Command for ChangeNodes {
    type Reply = Vec<Node>;

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<Vec<Node>, Error> {
        let Self {
            by,
            change:
                NodeChange {
                    nodes,
                    action,
                    reason,
                },
        } = self;
        let ids = nodes.iter().map(|name| engine.broker.node_named(name));
        let ids = ids.collect::<Result<Vec<_>, _>>()?;
        if action == NodeAction::Remove {
            for &id in &ids {
                engine.broker.check_removable(id)?;
            }
        }
        let why = reason
            .as_ref()
            .map_or(String::new(), |reason| format!(": {reason}"));
        for (&id, name) in ids.iter().zip(&nodes) {
            let verb = match action {
                NodeAction::Drain => {
                    engine
                        .broker
                        .drain(id, reason.clone().unwrap_or(format!("drained by {by}")));
                    "drained"
                }
                NodeAction::Resume => {
                    engine.broker.resume(id);
                    "resumed"
                }
                NodeAction::Remove => {
                    engine.broker.remove_node(id);
                    engine.tokens.expire_token_of(name, engine.broker.now.wall);
                    "removed"
                }
            };
            engine.audit(&by, format!("{verb} node {name}{why}"));
        }
        let left = BTreeSet::from_iter(ids)
            .into_iter()
            .filter(|&id| !engine.broker.node(id).removed);
        Ok(left.map(|id| engine.broker.node_view(id)).collect())
    }
}

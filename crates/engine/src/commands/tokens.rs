//! Issuing and revoking tokens. The caller makes the secrets, and the engine sees only their
//! digests.

use std::collections::BTreeMap;
use std::net::IpAddr;

use weir_protocol::admin::{Join, Joined, Token, TokenKind};
use weir_protocol::text::shorten;
use weir_protocol::units::seconds;
use weir_protocol::{Code, Error};
use weir_records::Storage;

use crate::engine::{Command, Engine};

fn describe(token: &Token) -> String {
    let holder = token.node.as_ref().or(token.user.as_ref());
    let holder = holder.map_or(String::new(), |name| format!(" for {name}"));
    format!("{} token {}{holder}", token.kind.name(), token.id)
}

/// The reply is the token with its id.
pub struct IssueToken {
    pub digest: String,
    pub token: Token,
}

impl Command for IssueToken {
    type Reply = Token;

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<Token, Error> {
        let token = engine
            .tokens
            .insert(self.digest, self.token, engine.broker.now.wall);
        engine.audit(&token.issued_by, format!("issued {}", describe(&token)));
        Ok(token)
    }
}

/// If the token is a node's, the node is cut off at once.
pub struct RevokeToken {
    pub by: String,
    pub id: String,
}

impl Command for RevokeToken {
    type Reply = Token;

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<Token, Error> {
        // A removed node's token stays, so that the node can be told to stop its tasks.
        let is_of_removed_node = |token: &Token| token.node.is_some() && token.expires_at.is_some();
        let mut revoked = engine
            .tokens
            .revoke(|token| token.id == self.id && !is_of_removed_node(token));
        let Some(token) = revoked.pop() else {
            let message = format!("there is no token {}", shorten(&self.id, 16));
            return Err(Error::new(
                Code::NotFound,
                message,
                "see `weir token list` for the ids",
            ));
        };
        if let Some(node) = token
            .node
            .as_ref()
            .and_then(|name| engine.broker.node_ever_named(name))
        {
            engine.broker.revoke(node);
        }
        engine.audit(&self.by, format!("revoked {}", describe(&token)));
        Ok(token)
    }
}

/// A machine exchanges a join token for a name and a token of its own. A repeat gets the same name.
pub struct Enroll {
    pub join: Join,
    pub invitation: Token,
    pub address: Option<IpAddr>,
}

impl Command for Enroll {
    type Reply = Joined;

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<Joined, Error> {
        let Self {
            join,
            invitation,
            address,
        } = self;
        let name = match engine.tokens.stored.get(&join.digest) {
            Some(Token {
                node: Some(name), ..
            }) => return Ok(Joined { name: name.clone() }),
            Some(_) => {
                return Err(Error::new(
                    Code::Conflict,
                    "that secret is in use",
                    "make a new one",
                ));
            }
            None => engine.broker.reserve_name(&join.name, join.may_rename)?,
        };
        let from = address.map_or(String::new(), |address| format!(" from {address}"));
        engine.audit(
            &invitation.issued_by,
            format!("let node {name} join{from}, by token {}", invitation.id),
        );
        let wall = engine.broker.now.wall;
        let token = Token {
            kind: TokenKind::Node,
            user: invitation.user.or(join.only_user),
            node: Some(name.clone()),
            issued_at: seconds(wall),
            expires_at: None,
            ..invitation
        };
        engine.tokens.insert(join.digest, token, wall);
        Ok(Joined { name })
    }
}

/// Sets the tokens of the other managers, by their digests.
pub struct TrustManagers(pub BTreeMap<String, Token>);

impl Command for TrustManagers {
    type Reply = ();

    fn apply(self, engine: &mut Engine, _: &dyn Storage) -> Result<(), Error> {
        engine.tokens.of_managers = self.0;
        Ok(())
    }
}

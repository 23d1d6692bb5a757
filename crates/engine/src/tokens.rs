//! Tokens. Of those for users and nodes only a digest is stored. A task's token names its grant and
//! is signed, so nothing is stored for it, and it is void once the grant is.

use std::collections::BTreeMap;

use ring::hmac;
use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::GrantId;
use weir_protocol::units::{Micros, seconds};
use weir_protocol::{Code, Error};
use weir_records::Record;

pub const TASK_TOKEN_PREFIX: &str = "weir-task.";
/// A token's id is this much of its digest, which is short to type and all but sure to be unique.
const ID_DIGITS: usize = 12;
/// An expired token is remembered this long, so that its holder can be told why it fails.
const REMEMBERED_SECONDS: f64 = 30.0 * 86_400.0;
/// No token is forgotten while there are fewer than this. They are small, and a clock that is wrong
/// makes all of them look expired.
const ALWAYS_REMEMBERED: usize = 10_000;

/// Makes and checks the tokens of tasks.
pub struct Signer(hmac::Key);

impl Signer {
    pub fn new(key: [u8; 32]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &key))
    }

    pub fn token(&self, grant: GrantId) -> String {
        let signature = hmac::sign(&self.0, &grant.to_be_bytes());
        format!("{TASK_TOKEN_PREFIX}{grant}.{}", hex::encode(signature))
    }

    pub fn grant_in(&self, token: &str) -> Option<GrantId> {
        let (grant, signature) = token.strip_prefix(TASK_TOKEN_PREFIX)?.split_once('.')?;
        let grant: GrantId = grant.parse().ok()?;
        let signature = hex::decode(signature).ok()?;
        hmac::verify(&self.0, &grant.to_be_bytes(), &signature).ok()?;
        Some(grant)
    }
}

/// By the digests of their secrets. Tokens expire by the time of day.
#[derive(Default)]
pub struct Tokens {
    pub stored: BTreeMap<String, Token>,
    /// The other managers' tokens follow from the key that they share, so are not stored or listed.
    pub of_managers: BTreeMap<String, Token>,
    records: Vec<Record>,
}

impl Tokens {
    pub fn check(&self, digest: &str, kind: TokenKind, wall: Micros) -> Result<Token, Error> {
        let hint = match kind {
            TokenKind::User => "ask an administrator for one from `weir token issue`",
            TokenKind::Join | TokenKind::Node => "join with the line that `weir token join` prints",
        };
        let fault = match self.stored.get(digest).or(self.of_managers.get(digest)) {
            None => "has been revoked, or is not of this cluster".into(),
            Some(token) if token.kind != kind => format!("is a {} token", token.kind.name()),
            Some(Token {
                node: Some(name),
                expires_at: Some(_),
                ..
            }) => {
                return Err(Error::new(
                    Code::NodeRemoved,
                    format!("node {name} has been removed"),
                    hint,
                ));
            }
            Some(token) if has_expired(token, seconds(wall)) => "has expired".into(),
            Some(token) => return Ok(token.clone()),
        };
        let what = if kind == TokenKind::Node {
            "this node's token"
        } else {
            "the token"
        };
        Err(Error::new(
            Code::Unauthorized,
            format!("{what} {fault}"),
            hint,
        ))
    }

    /// Returns the token with its id.
    pub fn insert(&mut self, digest: String, mut token: Token, wall: Micros) -> Token {
        token.id = digest[..ID_DIGITS].into();
        if token.kind != TokenKind::Node && self.stored.len() >= ALWAYS_REMEMBERED {
            self.revoke(|old| has_expired(old, seconds(wall) - REMEMBERED_SECONDS));
        }
        self.stored.insert(digest.clone(), token.clone());
        self.records
            .push(Record::Token(digest, Some(token.clone())));
        token
    }

    /// The token is remembered, so that the node can be told to stop its tasks if it turns up.
    pub fn expire_token_of(&mut self, node: &str, wall: Micros) {
        for (digest, token) in &mut self.stored {
            if token.node.as_deref() == Some(node) {
                token.expires_at.get_or_insert(seconds(wall));
                self.records
                    .push(Record::Token(digest.clone(), Some(token.clone())));
            }
        }
    }

    pub fn revoke(&mut self, is_meant: impl Fn(&Token) -> bool) -> Vec<Token> {
        let mut revoked = Vec::new();
        for (digest, token) in self.stored.extract_if(.., |_, token| is_meant(token)) {
            self.records.push(Record::Token(digest, None));
            revoked.push(token);
        }
        revoked
    }

    /// Oldest first.
    pub fn valid(&self, wall: Micros) -> Vec<Token> {
        let valid = self
            .stored
            .values()
            .filter(|token| !has_expired(token, seconds(wall)));
        let mut tokens: Vec<_> = valid.cloned().collect();
        tokens.sort_by(|a, b| a.issued_at.total_cmp(&b.issued_at));
        tokens
    }

    pub fn take_records(&mut self, records: &mut Vec<Record>) {
        records.append(&mut self.records);
    }
}

fn has_expired(token: &Token, by_seconds: f64) -> bool {
    token.expires_at.is_some_and(|at| at <= by_seconds)
}

//! Tokens. Of those for users and nodes only a digest is stored. A task's names its grant and is signed, so nothing is
//! stored for it, and it is void once the grant is.

use std::collections::HashMap;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::GrantId;
use weir_protocol::units::{self, seconds};
use weir_protocol::{Code, Error};

use crate::store::Record;

pub const PREFIX: &str = "weir-task.";
const ID_DIGITS: usize = 12;
/// An expired token is remembered this long, so that its holder can be told why it fails.
const REMEMBERED_SECONDS: f64 = 30.0 * 86_400.0;
/// None is forgotten while there are fewer than this. They are small, and a clock that is wrong makes all look expired.
const ALWAYS_REMEMBERED: usize = 10_000;

#[derive(Clone)]
pub struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(key: [u8; 32]) -> Self {
        Self(Hmac::new_from_slice(&key).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, grant: GrantId) -> Hmac<Sha256> {
        self.0.clone().chain_update(grant.to_be_bytes())
    }

    pub fn token(&self, grant: GrantId) -> String {
        format!(
            "{PREFIX}{grant}.{}",
            hex::encode(self.mac(grant).finalize().into_bytes())
        )
    }

    pub fn grant_in(&self, token: &str) -> Option<GrantId> {
        let (grant, signature) = token.strip_prefix(PREFIX)?.split_once('.')?;
        let grant = grant.parse().ok()?;
        self.mac(grant)
            .verify_slice(&hex::decode(signature).ok()?)
            .ok()
            .map(|()| grant)
    }
}

/// By the digests of their secrets.
pub struct Tokens {
    all: HashMap<String, Token>,
    /// The other managers'. They follow from the key that those share, and are neither stored nor listed.
    pub of_managers: HashMap<String, Token>,
    pub records: Vec<Record>,
}

impl Tokens {
    pub fn new(all: HashMap<String, Token>) -> Self {
        Self {
            all,
            of_managers: HashMap::new(),
            records: Vec::new(),
        }
    }

    pub fn find(&self, digest: &str) -> Option<&Token> {
        self.all.get(digest)
    }

    pub fn check(&self, digest: &str, kind: TokenKind) -> Result<Token, Error> {
        let hint = match kind {
            TokenKind::User => "ask an administrator for one from `weir token issue`",
            TokenKind::Join | TokenKind::Node => "join with the line that `weir token join` prints",
        };
        let fault = match self.all.get(digest).or(self.of_managers.get(digest)) {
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
            Some(token) if has_expired(token, 0.0) => "has expired".into(),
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

    /// Gives it its id.
    pub fn insert(&mut self, digest: String, mut token: Token) -> Token {
        token.id = digest[..ID_DIGITS].into();
        if token.kind != TokenKind::Node && self.all.len() >= ALWAYS_REMEMBERED {
            self.revoke(|old| has_expired(old, REMEMBERED_SECONDS));
        }
        self.all.insert(digest.clone(), token.clone());
        self.records
            .push(Record::Token(digest, Some(token.clone())));
        token
    }

    /// It is remembered for a while, so that the node can be told to stop its tasks if it turns up.
    pub fn expire_that_of(&mut self, node: &str) {
        for (digest, token) in self
            .all
            .iter_mut()
            .filter(|(_, token)| token.node.as_deref() == Some(node))
        {
            token.expires_at.get_or_insert(seconds(units::now()));
            self.records
                .push(Record::Token(digest.clone(), Some(token.clone())));
        }
    }

    pub fn revoke(&mut self, is_meant: impl Fn(&Token) -> bool) -> Vec<Token> {
        let (digests, tokens): (Vec<_>, _) =
            self.all.extract_if(|_, token| is_meant(token)).unzip();
        self.records.extend(
            digests
                .into_iter()
                .map(|digest| Record::Token(digest, None)),
        );
        tokens
    }

    /// Those that are valid, oldest first.
    pub fn list(&self) -> Vec<Token> {
        let mut tokens: Vec<_> = self
            .all
            .values()
            .filter(|token| !has_expired(token, 0.0))
            .cloned()
            .collect();
        tokens.sort_by(|a, b| a.issued_at.total_cmp(&b.issued_at));
        tokens
    }
}

fn has_expired(token: &Token, for_seconds: f64) -> bool {
    token
        .expires_at
        .is_some_and(|at| at + for_seconds <= seconds(units::now()))
}

//! What administrators say and hear. Times are seconds, and instants are seconds since the Unix
//! epoch.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TokenKind {
    /// Lets machines join.
    Join,
    User,
    /// What a machine got for a join token.
    Node,
}

impl TokenKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Join => "join",
            Self::User => "user",
            Self::Node => "node",
        }
    }
}

/// All that the cluster keeps of a token, but for the digest of its secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: String,
    pub kind: TokenKind,
    /// Whom it logs in. A node with one may vouch for, and run the tasks of, only that user.
    pub user: Option<String>,
    pub node: Option<String>,
    pub issued_by: String,
    pub issued_at: f64,
    pub expires_at: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Issue {
    /// It lets machines join, and is not for a login.
    pub join: bool,
    /// Whom it logs in, or the only user that its machines may serve.
    pub user: Option<String>,
    /// The default is a day for a join token, and 90 days for a user's.
    #[schema(minimum = 0)]
    pub valid_for: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Issued {
    /// It cannot be shown again.
    pub token: String,
    pub about: Token,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Join {
    pub name: String,
    /// If the name is taken, add a number to it.
    #[serde(default)]
    pub may_rename: bool,
    /// Its agent is not root, and asks to be trusted with only this user.
    pub only_user: Option<String>,
    /// The SHA-256, in hexadecimal, of a secret that the node has made and keeps.
    #[schema(pattern = "^[0-9a-f]{64}$")]
    pub digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Joined {
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeAction {
    /// Its tasks finish, and it gets no more.
    Drain,
    Resume,
    /// Revokes its credentials, and gives its tasks up for lost.
    Remove,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeChange {
    pub nodes: Vec<String>,
    pub action: NodeAction,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub number: u64,
    pub at: f64,
    pub user: String,
    pub action: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditQuery {
    /// Only entries with a higher number.
    pub after: Option<u64>,
}

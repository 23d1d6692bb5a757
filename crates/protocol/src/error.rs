//! The one error type, which reads the same over HTTP and on the command line.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// It is not JSON, or its path, query or headers cannot be read.
    Malformed,
    Invalid,
    TooLarge,
    /// No node, or the group's `max`, could ever hold the job.
    CannotFit,
    NotFound,
    WrongMethod,
    /// The token is not valid.
    Unauthorized,
    /// The other end is not the manager that the token names. Only a client says this.
    WrongCertificate,
    Forbidden,
    /// The job does not hold that grant.
    NoGrant,
    /// The grant is on its way back, and takes no new task.
    Recalled,
    JobEnded,
    /// Only an agent is told this.
    NodeRemoved,
    /// The tasks would wait for ever for room that job managers hold.
    Deadlock,
    /// The idempotency key was used for a different request.
    KeyReused,
    /// Too many requests are waiting.
    Busy,
    /// The user has as much of something as one user may. Trying again does not help until some of
    /// it has gone.
    OverLimit,
    /// The request is sound, but not in the present state.
    Conflict,
    /// No cluster is running.
    NoCluster,
    /// The cluster cannot answer just now.
    Unavailable,
    /// The operating system refused something.
    System,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, ToSchema)]
#[error("{message}{}{hint}", if hint.is_empty() { "" } else { "; " })]
pub struct Error {
    pub code: Code,
    /// The cause.
    pub message: String,
    /// The remedy.
    pub hint: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            hint: hint.into(),
        }
    }

    pub fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::Invalid, message, hint)
    }

    /// For a file that could not be used: "cannot {action} {path}: {cause}".
    pub fn file(action: &str, path: impl AsRef<std::path::Path>, cause: impl Display) -> Self {
        let message = format!("cannot {action} {}: {cause}", path.as_ref().display());
        Self::new(
            Code::System,
            message,
            "check the path, its permissions and the free space there",
        )
    }

    pub fn system(action: &str, cause: impl Display) -> Self {
        Self::new(Code::System, format!("cannot {action}: {cause}"), "")
    }
}

//! Whose a token is.

use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::GrantId;
use weir_protocol::{Error, JobId};
use weir_records::Storage;

use crate::engine::{Engine, Query};

/// Fails unless the token with this digest is of this kind, and is valid.
pub struct CheckToken {
    pub digest: String,
    pub kind: TokenKind,
}

impl Query for CheckToken {
    type Answer = Token;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<Token, Error> {
        engine
            .tokens
            .check(&self.digest, self.kind, engine.broker.now.wall)
    }
}

/// Oldest first.
pub struct ValidTokens;

impl Query for ValidTokens {
    type Answer = Vec<Token>;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<Vec<Token>, Error> {
        Ok(engine.tokens.valid(engine.broker.now.wall))
    }
}

/// Finds the task that has this token, if the token is of this cluster and its grant has not gone.
pub struct FindTask(pub String);

pub struct TaskCaller {
    pub job: JobId,
    pub grant: GrantId,
    pub user: String,
}

impl Query for FindTask {
    type Answer = Option<TaskCaller>;

    fn answer(self, engine: &mut Engine, _: &dyn Storage) -> Result<Self::Answer, Error> {
        let Some(grant) = engine.broker.grant_with_token(&self.0) else {
            return Ok(None);
        };
        let job = engine.broker.grant(grant).job();
        Ok(Some(TaskCaller {
            job,
            grant,
            user: engine.jobs[job].user.to_string(),
        }))
    }
}

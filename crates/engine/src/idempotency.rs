//! Idempotency keys. The answer to a write is stored in the commit that has its effects, so a
//! repeat finds both or neither.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_protocol::{Code, Error};
use weir_records::{Record, Reply, Storage};

use crate::engine::{Command, Engine};

#[derive(Clone, Debug)]
pub struct IdempotencyKey {
    /// The caller's name on a line of its own, so that callers cannot collide, and then their key.
    pub text: String,
    /// Of the request's method, path and body.
    pub digest: [u8; 32],
}

/// Applies a command, unless its key shows that it has been applied. A refusal leaves the key
/// unused.
pub struct Once<C> {
    pub key: Option<IdempotencyKey>,
    pub command: C,
}

impl<C: Command<Reply: Serialize + DeserializeOwned>> Command for Once<C> {
    type Reply = C::Reply;

    fn apply(self, engine: &mut Engine, storage: &dyn Storage) -> Result<C::Reply, Error> {
        if let Some(reply) = engine.first_reply(self.key.as_ref(), storage)? {
            return Ok(reply);
        }
        let reply = self.command.apply(engine, storage)?;
        engine.keep_reply(self.key, &reply);
        Ok(reply)
    }
}

/// The answers that are not on disk yet.
#[derive(Default)]
pub struct Replies(BTreeMap<String, Reply>);

impl Replies {
    pub fn take_records(&mut self, records: &mut Vec<Record>) {
        let replies = std::mem::take(&mut self.0).into_iter();
        records.extend(replies.map(|(key, reply)| Record::Reply(key, reply)));
    }
}

impl Engine {
    pub(crate) fn first_reply<T: DeserializeOwned>(
        &self,
        key: Option<&IdempotencyKey>,
        storage: &dyn Storage,
    ) -> Result<Option<T>, Error> {
        let Some(key) = key else { return Ok(None) };
        let reply = match self.replies.0.get(&key.text) {
            Some(reply) => Some(reply.clone()),
            None => storage.reply(&key.text)?,
        };
        let Some(reply) = reply else { return Ok(None) };
        if reply.digest != key.digest {
            return Err(Error::new(
                Code::KeyReused,
                "the idempotency key was used for a different request",
                "repeat that request exactly, or use a new key",
            ));
        }
        serde_json::from_str(&reply.json)
            .map(Some)
            .map_err(|cause| Error::system("read the first answer", cause))
    }

    /// A user who has stored too much can still stop and cancel their work, which does no harm when
    /// repeated. Their keys are not kept, or a loop of such calls would fill the disk after all.
    pub(crate) fn keep_reply(&mut self, key: Option<IdempotencyKey>, reply: &impl Serialize) {
        let Some(IdempotencyKey { text, digest }) = key else {
            return;
        };
        let user = text.lines().next().unwrap_or_default();
        if self.storage_limits.stopped_by(user).is_none() {
            let json = serde_json::to_string(reply).expect("wire types always encode");
            self.replies.0.insert(
                text,
                Reply {
                    digest,
                    at: self.now(),
                    json,
                },
            );
        }
    }
}

//! Idempotency keys. The answer to a write is stored in the commit that has its effects, so a repeat finds both
//! or neither.

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_protocol::{Code, Error};

use crate::cluster::Cluster;
use crate::store::{Record, Reply, Store};

pub struct Key {
    /// With whose it is, so that callers cannot collide.
    pub text: String,
    /// Of the method, the path and the body.
    pub digest: [u8; 32],
}

/// The answers that are not on disk yet.
#[derive(Default)]
pub struct Replies(FxHashMap<String, Reply>);

impl Replies {
    pub fn take_records(&mut self, records: &mut Vec<Record>) {
        records.extend(self.0.drain().map(|(key, reply)| Record::Reply(key, reply)));
    }
}

impl Cluster {
    /// A write that is refused changes nothing, so its key stays unused.
    pub fn once<T: Serialize + DeserializeOwned>(
        &mut self,
        key: Option<Key>,
        store: &Store,
        write: impl FnOnce(&mut Self, &Store) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if let Some(answer) = self.first_answer(key.as_ref(), store)? {
            return Ok(answer);
        }
        write(self, store).inspect(|answer| self.keep_answer(key, answer))
    }

    pub fn first_answer<T: DeserializeOwned>(
        &self,
        key: Option<&Key>,
        store: &Store,
    ) -> Result<Option<T>, Error> {
        let Some(Key { text, digest }) = key else {
            return Ok(None);
        };
        match self
            .replies
            .0
            .get(text)
            .cloned()
            .map_or_else(|| store.reply(text), |reply| Ok(Some(reply)))?
        {
            Some(reply) if reply.digest == *digest => serde_json::from_str(&reply.json)
                .map(Some)
                .map_err(|cause| Error::system("read the first answer", cause)),
            Some(_) => Err(Error::new(
                Code::KeyReused,
                "the idempotency key was used for a different request",
                "repeat that request exactly, or use a new key",
            )),
            None => Ok(None),
        }
    }

    /// A user who has stored too much can still stop and cancel their work, which does no harm when repeated. Their
    /// keys are not kept, or a loop of such calls would fill the disk after all.
    pub fn keep_answer(&mut self, key: Option<Key>, answer: &impl Serialize) {
        let may_store = |key: &Key| {
            self.storage
                .stopped_by(key.text.lines().next().unwrap_or_default())
                .is_none()
        };
        if let Some(Key { text, digest }) = key.filter(may_store) {
            let json = serde_json::to_string(answer).expect("wire types always encode");
            self.replies.0.insert(
                text,
                Reply {
                    digest,
                    at: self.broker.now,
                    json,
                },
            );
        }
    }
}

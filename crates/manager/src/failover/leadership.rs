//! One spell of leading, and the journal through which the leader's store commits.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use weir_protocol::{Code, Error};
use weir_store::Journal;

use super::compaction::Quota;
use super::etcd::TIMEOUT;
use super::keyspace::Keyspace;
use super::lease::Lease;

/// The engine does nothing else while it appends, so a leader that has tried this long steps down.
const LONGEST_APPEND: Duration = Duration::from_secs(15);
/// After a failure the next member of etcd is tried almost at once.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
pub const TAKEN_OVER: &str = "another manager has taken over";

pub struct Leadership {
    pub lease: Arc<Lease>,
    /// The first cause that was given for its end.
    pub ended_by: OnceLock<String>,
    /// The leader's own store has the journal at least this far.
    pub stored: AtomicU64,
    /// How many bytes of the journal etcd has, with those that were trimmed but have not been
    /// compacted.
    pub uncompacted: AtomicU64,
}

impl Leadership {
    pub fn new(lease: Arc<Lease>) -> Self {
        Self {
            lease,
            ended_by: OnceLock::new(),
            stored: 0.into(),
            uncompacted: 0.into(),
        }
    }

    /// Ends the leadership, and returns the error for whoever it fails.
    pub fn end(&self, cause: &str) -> Error {
        self.lease.end();
        let message = format!(
            "this manager has stopped leading: {}",
            self.ended_by.get_or_init(|| cause.into())
        );
        Error::new(
            Code::Unavailable,
            message,
            "try again; while etcd has no quorum, no manager leads and running tasks go on",
        )
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.lease.is_alive() {
            Ok(())
        } else {
            Err(self.end("it could not renew its lease on etcd"))
        }
    }
}

pub struct JournalWriter {
    pub keyspace: Arc<Keyspace>,
    pub leadership: Arc<Leadership>,
    pub runtime: Handle,
    pub position: Cell<u64>,
    pub quota: Quota,
    /// This is dropped with the store, which tells the standby that the store's file is free.
    pub _in_use: oneshot::Sender<()>,
}

impl JournalWriter {
    /// Returns the next position. A failure ends the leadership.
    async fn append_entry(&self, entry: Vec<u8>) -> Result<u64, Error> {
        let began = Instant::now();
        let lease = self.leadership.lease.id;
        let position = self.position.get();
        loop {
            self.leadership.check()?;
            // Each try gets longer than the last, in case etcd is only slow.
            let timeout = TIMEOUT + began.elapsed() / 4;
            match self
                .keyspace
                .append(lease, position, entry.clone(), timeout)
                .await
            {
                Ok(Some(next)) => return Ok(next),
                Ok(None) => return Err(self.leadership.end(TAKEN_OVER)),
                // Only an administrator can mend a full etcd, so there is no use in trying again.
                Err(cause) if cause.is_full() || began.elapsed() > LONGEST_APPEND => {
                    let cause = Error::from(cause);
                    let mut error = self.leadership.end(&cause.message);
                    error.hint = cause.hint;
                    return Err(error);
                }
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }
}

impl Journal for JournalWriter {
    fn append(&self, commit: Vec<u8>) -> Result<u64, Error> {
        self.leadership.stored.store(self.position.get(), Relaxed);
        for entry in self.keyspace.entries(self.position.get(), commit) {
            let next = self.runtime.block_on(self.append_entry(entry))?;
            self.position.set(next);
        }
        Ok(self.position.get())
    }

    fn check_leading(&self) -> Result<(), Error> {
        self.leadership.check()
    }

    fn check_room(&self) -> Result<(), Error> {
        self.quota
            .check_room(self.leadership.uncompacted.load(Relaxed))
    }

    fn resign(&self, cause: &str) -> Error {
        self.leadership.end(cause)
    }
}

//! Leading: writing the journal, keeping it short, and knowing when to stop.

use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use weir_engine::commands::TrustManagers;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use weir_client::digest;
use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::{FAILOVER_SILENCE, ToAgent};
use weir_protocol::{Code, Error};

use super::etcd::is_full;
use super::history::{HOW_TO_COMPACT, Oldest, Quota};
use super::lease::Lease;
use super::shelf::{LeaseId, PATIENCE, Shelf};
use super::{Peer, RELAY_SECRET, SNAPSHOT_SECRET};
use crate::{Manager, clock};
use weir_store::Journal;

const TIME_TO_OPEN_A_SNAPSHOT: Duration = Duration::from_secs(3);
/// How soon a compaction is noticed. It takes one read while there has been none.
const MEASURE_HISTORY_EVERY: Duration = Duration::from_secs(2);
/// Often enough to be seen in the log's last day, and seldom enough not to fill it.
const WARN_EVERY: Duration = Duration::from_secs(3600);
pub const LOOK_EVERY: Duration = Duration::from_millis(250);
const LONGEST_APPEND: Duration = Duration::from_secs(15);

/// One spell of leading.
pub struct Reign {
    pub lease: Arc<Lease>,
    pub ended_by: OnceLock<String>,
    /// The leader's own store has the journal at least this far.
    pub stored: AtomicU64,
    /// How many bytes of the journal etcd has, with those that were trimmed but have not been compacted.
    uncompacted: AtomicU64,
}

impl Reign {
    pub fn new(lease: Arc<Lease>) -> Self {
        Self {
            lease,
            ended_by: OnceLock::new(),
            stored: 0.into(),
            uncompacted: 0.into(),
        }
    }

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

    fn check(&self) -> Result<(), Error> {
        if self.lease.is_alive() {
            Ok(())
        } else {
            Err(self.end("it could not renew its lease on etcd"))
        }
    }
}

pub struct Writer {
    pub shelf: Arc<Shelf>,
    pub reign: Arc<Reign>,
    pub runtime: Handle,
    pub position: Cell<u64>,
    pub quota: Quota,
    /// Dropped with the store, after which the file is free for the standby.
    pub _in_use: oneshot::Sender<()>,
}

impl Writer {
    async fn append_entry(&self, entry: Vec<u8>) -> Result<u64, Error> {
        let (began, reign) = (Instant::now(), &self.reign);
        loop {
            reign.check()?;
            match self
                .shelf
                .append(
                    reign.lease.id,
                    self.position.get(),
                    entry.clone(),
                    PATIENCE + began.elapsed() / 4,
                )
                .await
            {
                Ok(next) => return next.ok_or_else(|| reign.end("another manager has taken over")),
                // Only an administrator can mend a full etcd, so there is no use in trying again.
                Err(error) if is_full(&error) || began.elapsed() > LONGEST_APPEND => {
                    return Err(Error {
                        hint: error.hint,
                        ..reign.end(&error.message)
                    });
                }
                Err(_) => tokio::time::sleep(PATIENCE / 20).await,
            }
        }
    }
}

impl Journal for Writer {
    fn append(&self, commit: Vec<u8>) -> Result<u64, Error> {
        self.reign.stored.store(self.position.get(), Relaxed);
        for entry in self.shelf.entries(self.position.get(), commit) {
            self.position
                .set(self.runtime.block_on(self.append_entry(entry))?);
        }
        Ok(self.position.get())
    }

    fn check_leading(&self) -> Result<(), Error> {
        self.reign.check()
    }

    fn check_room(&self) -> Result<(), Error> {
        self.quota.check(self.reign.uncompacted.load(Relaxed))
    }

    fn resign(&self, cause: &str) -> Error {
        self.reign.end(cause)
    }
}

/// Lets standbys fetch a snapshot, and vouch for their machines' users.
pub async fn admit_standbys(manager: &Manager, shelf: &Shelf) {
    let tokens = [
        (RELAY_SECRET, TokenKind::Node, None),
        (SNAPSHOT_SECRET, TokenKind::User, Some("root".into())),
    ]
    .map(|(purpose, kind, user)| {
        let (id, node, issued_by, issued_at, expires_at) = Default::default();
        (
            digest(shelf.key.secret(purpose)),
            Token {
                id,
                kind,
                user,
                node,
                issued_by,
                issued_at,
                expires_at,
            },
        )
    });
    manager.engine.tell(TrustManagers(tokens.into())).await;
}

async fn trim(shelf: Arc<Shelf>, home: &Path, lease: LeaseId, before: u64) -> Result<(), Error> {
    // Commits are not synced here while etcd has them.
    let log = home.join(format!("{}-wal", weir_store::FILE));
    let synced = async { tokio::fs::File::open(&log).await?.sync_data().await };
    synced
        .await
        .map_err(|cause| Error::file("sync", &log, cause))?;
    shelf.trim(lease, before).await
}

/// Keeps count of how much of the journal etcd has yet to compact. It never returns.
pub async fn measure_history(peer: &Peer, reign: &Reign) -> std::convert::Infallible {
    let mut oldest = Oldest::default();
    let mut warn_from = Instant::now();
    loop {
        if let Ok(view) = peer.shelf.view(None, PATIENCE).await
            && let Ok(found) = peer.shelf.find_oldest(oldest, view.revision).await
        {
            oldest = found;
            // A compaction leaves what the journal had at that revision.
            let uncompacted = view
                .head
                .saturating_sub(oldest.position.saturating_sub(peer.quota.kept()));
            reign.uncompacted.store(uncompacted, Relaxed);
            if peer.quota.is_worth_a_warning(uncompacted) && Instant::now() >= warn_from {
                tracing::warn!(
                    bytes = uncompacted,
                    hint = HOW_TO_COMPACT,
                    "old commits are filling etcd"
                );
                warn_from = Instant::now() + WARN_EVERY;
            }
        }
        tokio::time::sleep(MEASURE_HISTORY_EVERY).await;
    }
}

/// Returns when the reign has ended, and says whether that was to make way for a standby.
pub async fn watch(peer: &Peer, manager: &Manager, reign: &Reign) -> bool {
    let (mut trimmed, mut held_until) = (0, Instant::now());
    while reign.check().is_ok() {
        if let Ok(view) = peer.shelf.view(None, PATIENCE / 2).await {
            if peer.note_members(&view) {
                let addresses = peer.managers.borrow().concat();
                manager
                    .links
                    .send_to_all(|| ToAgent::Managers(addresses.clone()));
            }
            let silence = Duration::from_micros(
                clock::steady().saturating_sub(manager.heard_from_a_node.load(Relaxed)),
            );
            let is_cut_off = silence > FAILOVER_SILENCE && !manager.engine.is_backed_up();
            let stored = reign.stored.load(Relaxed);
            if Arc::strong_count(&manager.backups_under_way) > 1 {
                held_until = Instant::now() + TIME_TO_OPEN_A_SNAPSHOT;
            }
            if view.leader != Some(reign.lease.id) {
                reign.end("another manager has taken over");
            } else if is_cut_off
                && view
                    .members
                    .iter()
                    .any(|(lease, member)| *lease != reign.lease.id && member.is_sought)
                && manager
                    .node_names()
                    .await
                    .is_ok_and(|nodes| !nodes.is_empty())
            {
                reign.end("the nodes reach a standby, and not this manager");
                return true;
            } else if stored > trimmed + peer.quota.longest_journal(Instant::now() < held_until) {
                trimmed = stored - peer.quota.kept();
                let (shelf, home, lease) = (peer.shelf.clone(), peer.home.clone(), reign.lease.id);
                tokio::spawn(async move {
                    trim(shelf, &home, lease, trimmed).await.unwrap_or_else(
                        |error| tracing::warn!(%error, "the journal was not trimmed"),
                    );
                });
            }
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    false
}

//! The space that old commits take in etcd.
//!
//! etcd keeps a deleted key until it is compacted, and a compaction drops the earlier revisions of
//! every client's keys. So Weir compacts only an etcd that it has to itself. Any other is its
//! administrator's to compact, and the leader takes no new jobs before the old commits would fill
//! it.

use weir_protocol::units::show_size;
use weir_protocol::{Code, Error};

use super::etcd::{EtcdError, TIMEOUT};
use super::keyspace::{Keyspace, position_in};
use super::messages::{NumberRequest, RangeRequest, RangeResponse};

/// etcd's own default for `--quota-backend-bytes`.
const DEFAULT_QUOTA: u64 = 2 << 30;
/// A trim leaves at most this much of the journal, which is several thousand jobs. A standby that
/// is further behind needs a snapshot.
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// In a range, this stands for the first key and for the end of all keys.
const OPEN_END: &str = "\0";

/// The size at which etcd takes no more writes, from which the sizes of the journal follow.
#[derive(Clone, Copy, Debug)]
pub struct Quota(u64);

impl Quota {
    /// As with etcd, 0 means the default.
    pub fn new(bytes: Option<u64>) -> Self {
        Self(bytes.filter(|&bytes| bytes > 0).unwrap_or(DEFAULT_QUOTA))
    }

    /// How much of the journal is left by a trim.
    pub fn kept(self) -> u64 {
        MAX_KEPT_BYTES.min(self.0 / 32)
    }

    /// How long the journal grows before it is trimmed. While a standby fetches a snapshot it grows
    /// longer, so that the snapshot is not out of date on arrival.
    pub fn longest_journal(self, is_snapshot_under_way: bool) -> u64 {
        if is_snapshot_under_way {
            self.kept() * 8
        } else {
            self.kept() + self.kept() / 4
        }
    }

    /// The log warns from here, which leaves an administrator time to act.
    pub fn is_worth_a_warning(self, uncompacted: u64) -> bool {
        uncompacted > self.0 / 4 + self.kept()
    }

    /// Refuses new jobs once old commits fill half the quota. The other half is left for the jobs
    /// that were accepted, and for other clients.
    pub fn check_room(self, uncompacted: u64) -> Result<(), Error> {
        if uncompacted <= self.0 / 2 {
            return Ok(());
        }
        let message = format!(
            "no new job is taken until etcd is compacted, \
             as old commits fill {} of its quota of {}",
            show_size(uncompacted),
            show_size(self.0)
        );
        Err(Error::new(Code::System, message, HOW_TO_COMPACT))
    }
}

pub const HOW_TO_COMPACT: &str = "have etcd's administrator run `etcdctl compact`, \
    and start etcd with --auto-compaction-retention=5m; \
    Weir compacts only an etcd that it may see has no other keys";

/// The oldest revision that etcd is known to have, and where the journal ended then.
#[derive(Clone, Copy, Default)]
pub struct OldestRevision {
    revision: i64,
    pub position: u64,
}

impl Keyspace {
    /// Whether etcd has no keys but the cluster's. A user who may read only the prefix cannot tell,
    /// and gets `false`.
    async fn has_etcd_to_itself(&self) -> Result<bool, EtcdError> {
        let own = self.prefix.trim_end_matches('/');
        // `0` is the character that follows `/`.
        let before = (OPEN_END.into(), format!("{own}/"));
        let after = (format!("{own}0"), OPEN_END.into());
        for (first, end) in [before, after] {
            let range = RangeRequest {
                first,
                end,
                count_only: true,
                ..RangeRequest::default()
            };
            match self.read(range).await {
                Ok(RangeResponse { count: 0, .. }) => {}
                Err(error) if error.code() != Code::Forbidden => return Err(error),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Compacts etcd up to a revision, if that drops nothing of another client's and etcd allows
    /// it. Since 3.4.42, 3.5.28 and 3.6.9 it allows only the role root.
    pub async fn compact_if_alone(&self, revision: i64) -> Result<(), EtcdError> {
        if !self.has_etcd_to_itself().await? {
            return Ok(());
        }
        let path = "/etcdserverpb.KV/Compact";
        let request = NumberRequest { value: revision };
        match self.etcd.call(path, request, TIMEOUT * 10).await {
            Err(error) if matches!(error.code(), Code::Forbidden | Code::NotFound) => Ok(()),
            result => result,
        }
    }

    async fn read(&self, range: RangeRequest) -> Result<RangeResponse, EtcdError> {
        self.etcd
            .call("/etcdserverpb.KV/Range", range, TIMEOUT * 10)
            .await
    }

    /// Where the journal ended at a revision, or `None` if that revision has been compacted.
    async fn head_at(&self, revision: i64) -> Result<Option<OldestRevision>, EtcdError> {
        let range = RangeRequest {
            first: self.path("head"),
            revision,
            ..RangeRequest::default()
        };
        match self.read(range).await {
            Ok(found) => Ok(Some(OldestRevision {
                revision,
                position: position_in(&found.pairs),
            })),
            Err(error) if error.code() == Code::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// etcd does not tell an ordinary user how far it has been compacted, but refuses to read
    /// before that point. This finds the point by bisection, and takes one read if it has not moved
    /// since `known`.
    pub async fn find_oldest(
        &self,
        known: OldestRevision,
        latest_revision: i64,
    ) -> Result<OldestRevision, EtcdError> {
        // Revision 0 would mean the latest.
        let mut compacted = known.revision.max(1);
        if let Some(oldest) = self.head_at(compacted).await? {
            return Ok(oldest);
        }
        let Some(mut oldest) = self.head_at(latest_revision).await? else {
            return Ok(known);
        };
        while oldest.revision - compacted > 1 {
            let middle = compacted.midpoint(oldest.revision);
            match self.head_at(middle).await? {
                Some(older) => oldest = older,
                None => compacted = middle,
            }
        }
        Ok(oldest)
    }
}

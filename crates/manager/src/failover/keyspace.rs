//! What a cluster keeps in etcd, under its prefix:
//!
//! - `cluster` names the cluster, by a secret that follows from its key;
//! - `leader` is on the leader's lease, and every write to the journal is made only while it is;
//! - `managers/LEASE` says where each manager is;
//! - `journal/POSITION` has a commit or a part of one, and `head` is the next position.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weir_protocol::agent::{decode, encode};
use weir_protocol::{Code, Error};

use super::etcd::{Etcd, EtcdError, TIMEOUT};
use super::key::Key;
use super::messages::{Compare, Expected, KeyRange, KeyValue, PutRequest, Request};

/// A commit is split into parts of this size, as etcd takes only 1.5 MiB in a request.
const PART_BYTES: usize = 1 << 20;
/// Positions count bytes, with about this much for what etcd adds to each entry.
const ENTRY_OVERHEAD_BYTES: u64 = 300;
/// A key that is put on this lease stays until it is deleted.
const NO_LEASE: LeaseId = 0;
/// A folder's keys end before its name followed by `0`, the character after `/`.
const JOURNAL_END: &str = "journal0";

pub type LeaseId = i64;
type Commit = Vec<u8>;

/// What a manager says of itself in `managers/LEASE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub addresses: Vec<String>,
    /// The digest of the cluster's own certificate.
    pub pin: String,
    /// Callers keep coming to this standby in search of the leader.
    pub is_sought: bool,
    pub config_digest: String,
}

/// The cluster's keys, as of one revision.
pub struct View {
    pub cluster: Option<String>,
    pub leader: Option<LeaseId>,
    /// The leader is first.
    pub members: Vec<(LeaseId, Member)>,
    /// The position at which the journal ends.
    pub head: u64,
    /// etcd's revision.
    pub revision: i64,
    /// The journal's entries, if they were asked for.
    entries: Vec<KeyValue>,
}

pub struct Keyspace {
    pub etcd: Etcd,
    pub key: Key,
    pub prefix: String,
}

fn member_name(lease: LeaseId) -> String {
    format!("managers/{lease}")
}

/// The position is padded, so that etcd keeps the entries in order.
fn entry_name(position: u64) -> String {
    format!("journal/{position:020}")
}

/// What a read of the key `head` has found.
pub fn position_in(head: &[KeyValue]) -> u64 {
    head.first()
        .and_then(|pair| String::from_utf8_lossy(&pair.value).parse().ok())
        .unwrap_or(0)
}

impl Keyspace {
    /// The cluster's name, which is also that of its journal.
    pub fn name(&self) -> String {
        self.key.secret("name")
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix.trim_end_matches('/'))
    }

    fn one_key(&self, name: &str) -> KeyRange {
        KeyRange {
            first: self.path(name),
            end: String::new(),
        }
    }

    /// The keys from `first`, up to but without `end`.
    fn range(&self, first: &str, end: &str) -> KeyRange {
        KeyRange {
            first: self.path(first),
            end: self.path(end),
        }
    }

    fn journal_from(&self, position: u64) -> KeyRange {
        self.range(&entry_name(position), JOURNAL_END)
    }

    fn put(&self, name: &str, value: impl Into<Vec<u8>>, lease: LeaseId) -> Request {
        Request::Put(PutRequest {
            key: self.path(name),
            value: value.into(),
            lease,
        })
    }

    fn put_head(&self, position: u64) -> Request {
        self.put("head", position.to_string(), NO_LEASE)
    }

    fn is_absent(&self, name: &str) -> Compare {
        Compare::new(self.path(name), Expected::Version(0))
    }

    fn leader_is(&self, lease: LeaseId) -> Compare {
        Compare::new(self.path("leader"), Expected::Lease(lease))
    }

    fn head_is(&self, position: u64) -> Compare {
        Compare::new(
            self.path("head"),
            Expected::Value(position.to_string().into()),
        )
    }

    /// The conditions that nobody leads, and that nobody has written since the view.
    fn is_idle_since(&self, view: &View) -> Vec<Compare> {
        vec![self.is_absent("leader"), self.head_is(view.head)]
    }

    /// Reads the cluster's keys, with the journal from a position on if one is given.
    pub async fn view(&self, from: Option<u64>, timeout: Duration) -> Result<View, EtcdError> {
        let mut reads = vec![
            Request::Read(self.one_key("cluster")),
            Request::Read(self.one_key("leader")),
            Request::Read(self.one_key("head")),
            Request::Read(self.range("managers/", "managers0")),
        ];
        if let Some(position) = from {
            reads.push(Request::Read(self.journal_from(position)));
        }
        let response = self.etcd.transact(Vec::new(), reads, timeout).await?;
        let mut results = response.responses.into_iter();
        let mut next_result = || {
            let range = results.next().and_then(|result| result.range);
            range.unwrap_or_default().pairs
        };
        let cluster = next_result().pop();
        let leader = next_result().first().map(|pair| pair.lease);
        let head = position_in(&next_result());
        let mut members: Vec<_> = next_result()
            .into_iter()
            .filter_map(|pair| self.open_member(pair))
            .collect();
        let entries = next_result();
        members.sort_by_key(|&(lease, _)| Some(lease) != leader);
        Ok(View {
            cluster: cluster.map(|pair| String::from_utf8_lossy(&pair.value).into_owned()),
            leader,
            members,
            head,
            revision: response.header.unwrap_or_default().revision,
            entries,
        })
    }

    /// `None` if the value was not sealed with the cluster's key.
    fn open_member(&self, pair: KeyValue) -> Option<(LeaseId, Member)> {
        let bytes = self.key.open(&member_name(pair.lease), pair.value)?;
        Some((pair.lease, decode(&bytes).ok()?))
    }

    /// Takes from a view the whole commits from a position on, and says where they end. Returns
    /// `None` if the journal no longer goes back that far.
    pub fn commits(
        &self,
        view: &mut View,
        mut position: u64,
    ) -> Result<Option<(Vec<Commit>, u64)>, Error> {
        let first_key = self.path(&entry_name(position));
        let has_first = view
            .entries
            .first()
            .is_some_and(|entry| entry.key == first_key);
        if view.head > position && !has_first {
            return Ok(None);
        }
        let mut commits = Vec::new();
        let mut sealed = Vec::new();
        let mut next = position;
        for KeyValue { mut value, .. } in view.entries.drain(..) {
            next += value.len() as u64 + ENTRY_OVERHEAD_BYTES;
            let is_last_part = value.pop() == Some(1);
            sealed.append(&mut value);
            if is_last_part {
                let commit = self
                    .key
                    .open(&entry_name(position), std::mem::take(&mut sealed));
                commits.push(commit.ok_or_else(|| damaged_at(position))?);
                position = next;
            }
        }
        Ok(Some((commits, position)))
    }

    /// Creates the cluster, unless one is there already.
    pub async fn create(&self) -> Result<(), EtcdError> {
        let conditions = vec![self.is_absent("cluster")];
        let writes = vec![self.put("cluster", self.name(), NO_LEASE), self.put_head(0)];
        self.etcd.transact(conditions, writes, TIMEOUT).await?;
        Ok(())
    }

    /// Deletes the cluster unless somebody has led since the view, and says whether it did.
    pub async fn clear(&self, view: &View) -> Result<bool, EtcdError> {
        let conditions = self.is_idle_since(view);
        let deletions = vec![
            Request::Delete(self.one_key("cluster")),
            Request::Delete(self.one_key("head")),
            Request::Delete(self.range("journal/", JOURNAL_END)),
        ];
        let response = self
            .etcd
            .transact(conditions, deletions, TIMEOUT * 20)
            .await?;
        Ok(response.succeeded)
    }

    pub async fn announce(&self, lease: LeaseId, member: &Member) -> Result<(), EtcdError> {
        let name = member_name(lease);
        let sealed = self.key.seal(&name, encode(member));
        let writes = vec![self.put(&name, sealed, lease)];
        self.etcd.transact(Vec::new(), writes, TIMEOUT).await?;
        Ok(())
    }

    /// Tries to become the leader, and says whether it did. The manager has every whole commit, up
    /// to `position`. Any parts beyond that were never acknowledged, and are dropped.
    pub async fn campaign(
        &self,
        lease: LeaseId,
        view: &View,
        position: u64,
    ) -> Result<bool, EtcdError> {
        let conditions = self.is_idle_since(view);
        let writes = vec![
            self.put("leader", "", lease),
            Request::Delete(self.journal_from(position)),
            self.put_head(position),
        ];
        let response = self.etcd.transact(conditions, writes, TIMEOUT).await?;
        Ok(response.succeeded)
    }

    /// Seals a commit and splits it into entries. Each ends with a byte that says whether it is the
    /// last.
    pub fn entries(&self, position: u64, commit: Vec<u8>) -> Vec<Vec<u8>> {
        let sealed = self.key.seal(&entry_name(position), commit);
        let last = sealed.len().div_ceil(PART_BYTES) - 1;
        sealed
            .chunks(PART_BYTES)
            .enumerate()
            .map(|(number, part)| [part, &[u8::from(number == last)]].concat())
            .collect()
    }

    /// Appends an entry and returns the next position, or `None` if the lease is not the leader's.
    /// It is safe to repeat.
    pub async fn append(
        &self,
        lease: LeaseId,
        position: u64,
        entry: Vec<u8>,
        timeout: Duration,
    ) -> Result<Option<u64>, EtcdError> {
        let next = position + entry.len() as u64 + ENTRY_OVERHEAD_BYTES;
        let fence = |head| vec![self.leader_is(lease), self.head_is(head)];
        let writes = vec![
            self.put(&entry_name(position), entry, NO_LEASE),
            self.put_head(next),
        ];
        let write = self.etcd.transact(fence(position), writes, timeout).await?;
        if write.succeeded {
            return Ok(Some(next));
        }
        // An earlier try may have been done, though its answer was lost.
        let check = self.etcd.transact(fence(next), Vec::new(), timeout).await?;
        Ok(check.succeeded.then_some(next))
    }

    /// Deletes the journal before a position, and returns etcd's revision.
    pub async fn trim(&self, lease: LeaseId, before: u64) -> Result<i64, EtcdError> {
        let conditions = vec![self.leader_is(lease)];
        let deletions = vec![Request::Delete(self.range("journal/", &entry_name(before)))];
        let response = self
            .etcd
            .transact(conditions, deletions, TIMEOUT * 10)
            .await?;
        Ok(response.header.unwrap_or_default().revision)
    }
}

fn damaged_at(position: u64) -> Error {
    let message = format!("the journal on etcd is damaged at {position}");
    let hint = "see that no other program writes under its prefix";
    Error::new(Code::System, message, hint)
}

//! What a cluster keeps in etcd, under its prefix:
//!
//! - `cluster` names it, by a secret that follows from its key;
//! - `leader` is on the leader's lease, and every write to the journal is made only while it is;
//! - `managers/LEASE` says where each manager is;
//! - `journal/POSITION` has a commit or a part of one, and `head` is the next position.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weir_protocol::agent::{decode, encode};
use weir_protocol::{Code, Error};

use super::etcd::Etcd;
use super::key::Key;
use super::messages::{Compare, Expected, Keys, Pair, Put, Verb};

/// etcd takes 1.5 MiB in a request.
const PART_BYTES: usize = 1 << 20;
/// Positions count bytes, with about this much for what etcd adds to each entry.
const ENTRY_BYTES: u64 = 300;
pub const PATIENCE: Duration = Duration::from_secs(1);

pub type LeaseId = i64;
type Commit = Vec<u8>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub addresses: Vec<String>,
    /// Of the cluster's own certificate.
    pub pin: String,
    /// Callers keep asking it for the leader.
    pub is_sought: bool,
    pub config_digest: String,
}

/// Everything, as of one moment.
pub struct View {
    pub cluster: Option<String>,
    pub leader: Option<LeaseId>,
    /// The leader is first.
    pub members: Vec<(LeaseId, Member)>,
    pub head: u64,
    /// etcd's own.
    pub revision: i64,
    entries: Vec<Pair>,
}

pub struct Shelf {
    pub etcd: Etcd,
    pub key: Key,
    pub prefix: String,
}

fn place(position: u64) -> String {
    format!("journal/{position:020}")
}

/// What a read of the key `head` has found.
pub fn position_in(head: &[Pair]) -> u64 {
    head.first()
        .and_then(|pair| String::from_utf8_lossy(&pair.value).parse().ok())
        .unwrap_or(0)
}

impl Shelf {
    pub fn name(&self) -> String {
        self.key.secret("name")
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix.trim_end_matches('/'))
    }

    /// With an empty `end`, one key. A folder ends at its name and `0`, which follows `/`.
    fn keys(&self, first: &str, end: &str) -> Keys {
        Keys {
            first: self.path(first),
            end: if end.is_empty() {
                String::new()
            } else {
                self.path(end)
            },
        }
    }

    fn put(&self, name: &str, value: impl Into<Vec<u8>>, lease: LeaseId) -> Verb {
        Verb::Put(Put {
            key: self.path(name),
            value: value.into(),
            lease,
        })
    }

    fn is(&self, name: &str, expected: Expected) -> Compare {
        Compare::new(self.path(name), expected)
    }

    fn head_is(&self, position: u64) -> Compare {
        self.is("head", Expected::Value(position.to_string().into()))
    }

    /// With the journal from a position on, if one is given.
    pub async fn view(&self, from: Option<u64>, patience: Duration) -> Result<View, Error> {
        let ranges = [
            ("cluster", ""),
            ("leader", ""),
            ("head", ""),
            ("managers/", "managers0"),
        ]
        .map(|(first, end)| self.keys(first, end));
        let reads = ranges
            .into_iter()
            .chain(from.map(|from| self.keys(&place(from), "journal0")))
            .map(Verb::Read)
            .collect();
        let outcome = self.etcd.transact(Vec::new(), reads, patience).await?;
        let revision = outcome.header.unwrap_or_default().revision;
        let mut found = outcome.responses.into_iter();
        let [mut cluster, leader, head, members, entries] = [(); 5].map(|()| {
            found
                .next()
                .and_then(|read| read.found)
                .unwrap_or_default()
                .pairs
        });
        let (text, leader) = (
            |pair: Pair| String::from_utf8_lossy(&pair.value).into_owned(),
            leader.first().map(|pair| pair.lease),
        );
        let member = |pair: Pair| {
            Some((
                pair.lease,
                decode(
                    &self
                        .key
                        .open(&format!("managers/{}", pair.lease), pair.value)?,
                )
                .ok()?,
            ))
        };
        let mut members: Vec<_> = members.into_iter().filter_map(member).collect();
        members.sort_by_key(|&(lease, _)| Some(lease) != leader);
        let head = position_in(&head);
        Ok(View {
            cluster: cluster.pop().map(text),
            leader,
            members,
            head,
            revision,
            entries,
        })
    }

    /// The whole commits from a position on, and where they end. `None` if the journal no longer goes back that far.
    pub fn commits(
        &self,
        view: &mut View,
        mut position: u64,
    ) -> Result<Option<(Vec<Commit>, u64)>, Error> {
        if view.head > position
            && view
                .entries
                .first()
                .is_none_or(|entry| entry.key != self.path(&place(position)))
        {
            return Ok(None);
        }
        let (mut commits, mut sealed, mut next) = (Vec::new(), Vec::new(), position);
        for Pair { mut value, .. } in view.entries.drain(..) {
            next += value.len() as u64 + ENTRY_BYTES;
            let is_last = value.pop() == Some(1);
            sealed.append(&mut value);
            if is_last {
                let damaged = || {
                    Error::new(
                        Code::System,
                        format!("the journal on etcd is damaged at {position}"),
                        "see that no other program writes under its prefix",
                    )
                };
                commits.push(
                    self.key
                        .open(&place(position), std::mem::take(&mut sealed))
                        .ok_or_else(damaged)?,
                );
                position = next;
            }
        }
        Ok(Some((commits, position)))
    }

    /// Does nothing if a cluster is there already.
    pub async fn found(&self) -> Result<(), Error> {
        let writes = vec![
            self.put("cluster", self.name(), 0),
            self.put("head", "0", 0),
        ];
        self.etcd
            .transact(
                vec![self.is("cluster", Expected::Version(0))],
                writes,
                PATIENCE,
            )
            .await
            .map(drop)
    }

    /// Says whether it was done, which it is only if nobody has led since the view.
    pub async fn clear(&self, view: &View) -> Result<bool, Error> {
        let all = [("cluster", ""), ("head", ""), ("journal/", "journal0")]
            .map(|(first, end)| Verb::Delete(self.keys(first, end)));
        let unchanged = vec![
            self.is("leader", Expected::Version(0)),
            self.head_is(view.head),
        ];
        Ok(self
            .etcd
            .transact(unchanged, all.into(), PATIENCE * 20)
            .await?
            .succeeded)
    }

    pub async fn announce(&self, lease: LeaseId, member: &Member) -> Result<(), Error> {
        let name = format!("managers/{lease}");
        self.etcd
            .transact(
                Vec::new(),
                vec![self.put(&name, self.key.seal(&name, encode(member)), lease)],
                PATIENCE,
            )
            .await
            .map(drop)
    }

    /// For a manager that has every whole commit, up to `position`. Any parts beyond that were never acknowledged.
    pub async fn claim(&self, lease: LeaseId, view: &View, position: u64) -> Result<bool, Error> {
        let writes = vec![
            self.put("leader", "", lease),
            Verb::Delete(self.keys(&place(position), "journal0")),
            self.put("head", position.to_string(), 0),
        ];
        let unchanged = vec![
            self.is("leader", Expected::Version(0)),
            self.head_is(view.head),
        ];
        Ok(self
            .etcd
            .transact(unchanged, writes, PATIENCE)
            .await?
            .succeeded)
    }

    /// A commit as entries. Each ends with a byte that says whether it is the last.
    pub fn entries(&self, position: u64, commit: Vec<u8>) -> Vec<Vec<u8>> {
        let sealed = self.key.seal(&place(position), commit);
        let last = sealed.len().div_ceil(PART_BYTES) - 1;
        sealed
            .chunks(PART_BYTES)
            .enumerate()
            .map(|(number, part)| [part, &[u8::from(number == last)]].concat())
            .collect()
    }

    /// Returns the next position, or `None` if the lease does not lead. It is safe to repeat.
    pub async fn append(
        &self,
        lease: LeaseId,
        position: u64,
        entry: Vec<u8>,
        patience: Duration,
    ) -> Result<Option<u64>, Error> {
        let next = position + entry.len() as u64 + ENTRY_BYTES;
        let writes = vec![
            self.put(&place(position), entry, 0),
            self.put("head", next.to_string(), 0),
        ];
        let fence = |head| {
            vec![
                self.is("leader", Expected::Lease(lease)),
                self.head_is(head),
            ]
        };
        let is_there = self
            .etcd
            .transact(fence(position), writes, patience)
            .await?
            .succeeded
            || self
                .etcd
                .transact(fence(next), Vec::new(), patience)
                .await?
                .succeeded;
        Ok(is_there.then_some(next))
    }

    /// Drops the journal before a position, and has etcd forget it if that harms nobody.
    pub async fn trim(&self, lease: LeaseId, before: u64) -> Result<(), Error> {
        let old = vec![Verb::Delete(self.keys("journal/", &place(before)))];
        let outcome = self
            .etcd
            .transact(
                vec![self.is("leader", Expected::Lease(lease))],
                old,
                PATIENCE * 10,
            )
            .await?;
        self.compact_if_alone(outcome.header.unwrap_or_default().revision)
            .await
    }
}

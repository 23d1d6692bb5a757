//! The changes that a commit is made of.

use std::sync::Arc;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, params};
use serde::{Deserialize, Serialize};
use weir_api::JobId;
use weir_api::admin::Token;
use weir_api::agent::{GrantId, KeptOutput};
use weir_api::grants::Event;
use weir_api::limits::KEYS_KEPT_SECONDS;
use weir_api::units::Micros;
use weir_core::{NodeId, PastUse, SECOND, UseOf};

use super::{
    Attempt, Counters, Facts, GrantRow, Json, Lines, ListId, NodeRow, Packed, Part, Progress, Reading, Reply,
    RequestRow, Size, Work,
};

#[derive(Serialize, Deserialize)]
#[serde(remote = "PastUse")]
struct PastUseFields {
    group: String,
    #[serde(with = "UseOfKinds")]
    of: UseOf,
    seconds: f64,
    at: Micros,
    rate: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "UseOf")]
enum UseOfKinds {
    Group,
    OwnJobs,
    User(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Record {
    Term(u64),
    Counters(Counters),
    Group(String),
    Use(#[serde(with = "PastUseFields")] PastUse),
    Node(NodeId, NodeRow),
    Lines(ListId, Lines),
    /// Always followed, in the same commit, by the job's progress.
    Submitted(JobId, Arc<Facts>, Arc<Work>),
    Progress(JobId, Progress),
    Grant(GrantId, GrantRow),
    GrantReturned(GrantId),
    Attempt(JobId, Attempt, Size),
    Reading(Reading),
    Request(Part, Option<RequestRow>),
    Event(JobId, u64, Event),
    Reply(String, Reply),
    /// By the digest of its secret. `None` revokes it.
    Token(String, Option<Token>),
    Audit {
        at: Micros,
        user: String,
        action: String,
    },
}

pub(super) fn run(database: &Connection, sql: &str, values: impl Params) -> rusqlite::Result<()> {
    database.prepare_cached(sql)?.execute(values).map(drop)
}

impl Record {
    pub(super) fn write(&self, db: &Connection) -> rusqlite::Result<()> {
        match self {
            Self::Counters(next) => {
                run(db, "UPDATE counters SET next_job = ?, next_grant = ?", (next.next_job, next.next_grant))
            }
            Self::Term(term) => run(db, "UPDATE standing SET term = ?", [term]),
            Self::Group(name) => run(db, "INSERT OR IGNORE INTO made_groups VALUES (?)", [name]),
            Self::Use(PastUse { group, of, seconds, at, rate }) => {
                let (kind, user) = match of {
                    UseOf::Group => ("group", ""),
                    UseOf::OwnJobs => ("own", ""),
                    UseOf::User(user) => ("user", user.as_str()),
                };
                run(
                    db,
                    "REPLACE INTO past_use VALUES (?, ?, ?, ?, ?, ?)",
                    (group, kind, user, seconds, at, rate),
                )
            }
            Self::Node(id, node) => run(db, "REPLACE INTO nodes VALUES (?, ?)", (id, Json(node))),
            Self::Submitted(id, facts, work) => {
                let Work { environment, lines } = &**work;
                let queued = (facts.within.is_none() && !facts.is_opened()).then_some(facts.submitted_at);
                lines
                    .iter()
                    .try_for_each(|list| run(db, "DELETE FROM loose_lists WHERE list = ?", [list]))?;
                run(
                    db,
                    "INSERT OR IGNORE INTO environments VALUES (?, ?)",
                    (environment.digest, &environment.block[..]),
                )?;
                run(
                    db,
                    "INSERT INTO submissions VALUES (?, ?, ?, ?)",
                    (id, Json(facts), environment.digest, lines),
                )?;
                run(
                    db,
                    "INSERT INTO jobs VALUES (?, ?, ?, 'waiting', '', NULL, TRUE, ?, ?, ?)",
                    (
                        id,
                        &facts.user,
                        &facts.group,
                        facts.within.map(|within| within.job),
                        &facts.name,
                        queued,
                    ),
                )
            }
            Self::Lines(list, Lines { first, text }) => {
                run(db, "REPLACE INTO loose_lists VALUES (?, ?)", (list, crate::clock::now()))?;
                run(db, "INSERT INTO lines VALUES (?, ?, ?)", (list, first, text))
            }
            Self::Progress(id, progress) => {
                run(db, "UPDATE jobs SET progress = ? WHERE id = ?", (Json(progress), id))?;
                // Apart, so that the index is written only when the state changes.
                run(
                    db,
                    "UPDATE jobs SET state = ?1, ended = ?3 WHERE id = ?2 AND state != ?1",
                    (progress.state.name(), id, progress.ended_at),
                )
            }
            Self::Grant(id, grant) => run(db, "REPLACE INTO grants VALUES (?, ?)", (id, Json(grant))),
            Self::GrantReturned(id) => run(db, "DELETE FROM grants WHERE id = ?", [id]),
            Self::Request(part, Some(row)) => {
                run(db, "REPLACE INTO requests VALUES (?, ?, ?)", (part.job, part.number, Json(row)))
            }
            Self::Request(part, None) => {
                run(db, "DELETE FROM requests WHERE job = ? AND part = ?", (part.job, part.number))
            }
            Self::Token(digest, Some(token)) => {
                run(db, "REPLACE INTO tokens VALUES (?, ?)", (digest, Json(token)))
            }
            Self::Token(digest, None) => run(db, "DELETE FROM tokens WHERE digest = ?", [digest]),
            Self::Audit { at, user, action } => {
                run(db, "INSERT INTO audit VALUES (NULL, ?, ?, ?)", (at, user, action))
            }
            Self::Event(job, number, event) => {
                run(db, "INSERT INTO events VALUES (?, ?, ?)", (job, number, Json(event)))
            }
            Self::Reply(key, Reply { digest, at, json }) => {
                // Each new one clears two old ones, so there is no sweep.
                let sql =
                    "DELETE FROM replies WHERE rowid <= (SELECT min(rowid) + 1 FROM replies) AND +at < ?";
                run(db, sql, [at.saturating_sub(KEYS_KEPT_SECONDS * SECOND)])?;
                run(db, "INSERT OR IGNORE INTO replies VALUES (?, ?, ?, ?)", (key, digest, at, json))
            }
            Self::Reading(Reading { at, groups, users }) => {
                run(db, "REPLACE INTO readings VALUES (?, ?, ?)", (at, Packed(groups), Packed(users)))
            }
            Self::Attempt(
                job,
                Attempt { task, node, started, ended, state, outcome, output, usage },
                [cpu, mem, gpu],
            ) => {
                let output = match output {
                    None => ValueRef::Null,
                    Some(KeptOutput::Inline(frames)) => ValueRef::Blob(frames),
                    Some(KeptOutput::File(bytes)) => ValueRef::Integer(*bytes as i64),
                };
                let values = params![
                    job,
                    task.position,
                    task.attempt,
                    node,
                    started,
                    ended,
                    state.name(),
                    Json(outcome),
                    output,
                    usage.cpu_seconds,
                    usage.peak_memory,
                    usage.output_cut,
                    cpu,
                    mem,
                    gpu
                ];
                run(db, "INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
            }
        }
    }
}

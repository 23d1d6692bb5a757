//! The changes that a commit is made of.

use std::sync::Arc;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, params};
use serde::{Deserialize, Serialize};
use weir_core::{NodeId, PastUse, SECOND, UseOf};
use weir_protocol::JobId;
use weir_protocol::admin::Token;
use weir_protocol::agent::{GrantId, KeptOutput, Outcome};
use weir_protocol::grants::Event;
use weir_protocol::units::Micros;

use super::charges::{ATTEMPT_BYTES, Charges, EVENT_BYTES, JOB_BYTES};
use super::listing::IDS_IN_A_BLOCK;
use super::{
    Attempt, Counters, Facts, GrantRow, Json, Lines, ListId, NodeRow, Packed, Part, Progress,
    Reading, Reply, RequestRow, Size, WaitRow, Work,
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
    /// These jobs, which have ended, are to lose their output, and with `whole` their records too.
    Purge {
        jobs: Vec<JobId>,
        whole: bool,
    },
    /// The submission that a list of lines came ahead of was refused.
    LinesAbandoned(ListId),
    Wait(Part, Option<WaitRow>),
}

pub(super) fn run(database: &Connection, sql: &str, values: impl Params) -> rusqlite::Result<()> {
    database.prepare_cached(sql)?.execute(values).map(drop)
}

impl Record {
    /// `now` is by the retention clock.
    pub(super) fn write(
        &self,
        db: &Connection,
        now: Micros,
        charges: &mut Charges,
    ) -> rusqlite::Result<()> {
        match self {
            Self::Counters(next) => run(
                db,
                "UPDATE counters SET next_job = ?, next_grant = ?",
                (next.next_job, next.next_grant),
            ),
            Self::Term(term) => run(db, "UPDATE standing SET term = ?", [term]),
            Self::Group(name) => run(db, "INSERT OR IGNORE INTO made_groups VALUES (?)", [name]),
            Self::Use(PastUse {
                group,
                of,
                seconds,
                at,
                rate,
            }) => {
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
            Self::Submitted(id, facts, work) => write_submission(db, *id, facts, work, charges),
            Self::Lines(list, Lines { first, text }) => {
                run(db, "REPLACE INTO loose_lists VALUES (?, ?)", (list, now))?;
                run(
                    db,
                    "INSERT INTO lines VALUES (?, ?, ?)",
                    (list, first, text),
                )
            }
            Self::LinesAbandoned(list) => run(
                db,
                "UPDATE loose_lists SET since = 0 WHERE list = ?",
                [list],
            ),
            Self::Progress(id, progress) => write_progress(db, *id, progress, now),
            Self::Purge { jobs, whole } => {
                let sql = "INSERT INTO purges SELECT value, ?2 FROM json_each(?1) WHERE TRUE
                           ON CONFLICT DO UPDATE SET whole = max(whole, ?2)";
                run(db, sql, (Json(jobs), whole))
            }
            Self::Grant(id, grant) => {
                run(db, "REPLACE INTO grants VALUES (?, ?)", (id, Json(grant)))
            }
            Self::GrantReturned(id) => run(db, "DELETE FROM grants WHERE id = ?", [id]),
            Self::Request(part, Some(row)) => run(
                db,
                "REPLACE INTO requests VALUES (?, ?, ?)",
                (part.job, part.number, Json(row)),
            ),
            Self::Request(part, None) => run(
                db,
                "DELETE FROM requests WHERE job = ? AND part = ?",
                (part.job, part.number),
            ),
            Self::Wait(part, Some(row)) => run(
                db,
                "REPLACE INTO waits VALUES (?, ?, ?)",
                (part.job, part.number, Json(row)),
            ),
            Self::Wait(part, None) => run(
                db,
                "DELETE FROM waits WHERE job = ? AND part = ?",
                (part.job, part.number),
            ),
            Self::Token(digest, Some(token)) => run(
                db,
                "REPLACE INTO tokens VALUES (?, ?)",
                (digest, Json(token)),
            ),
            Self::Token(digest, None) => run(db, "DELETE FROM tokens WHERE digest = ?", [digest]),
            Self::Audit { at, user, action } => run(
                db,
                "INSERT INTO audit VALUES (NULL, ?, ?, ?)",
                (at, user, action),
            ),
            Self::Event(job, number, event) => {
                let event = Json(event).text()?;
                charges.add_to_job(*job, 0, EVENT_BYTES + event.len());
                run(
                    db,
                    "INSERT INTO events VALUES (?, ?, ?)",
                    (job, number, event),
                )
            }
            Self::Reply(key, Reply { digest, json, .. }) => {
                let sql = "INSERT OR IGNORE INTO replies VALUES (?, ?, ?, ?)";
                if db.prepare_cached(sql)?.execute((key, digest, now, json))? > 0 {
                    charges.shift_reply(key, json.len(), 1);
                }
                Ok(())
            }
            Self::Reading(Reading { at, groups, users }) => {
                run(
                    db,
                    "REPLACE INTO readings VALUES (?, ?, ?)",
                    (at, Packed(groups), Packed(users)),
                )?;
                run(db, "UPDATE clocks SET latest_reading = ?", [at])
            }
            Self::Attempt(job, attempt, size) => write_attempt(db, *job, attempt, *size, charges),
        }
    }
}

fn write_submission(
    db: &Connection,
    id: JobId,
    facts: &Facts,
    work: &Work,
    charges: &mut Charges,
) -> rusqlite::Result<()> {
    let Work { environment, lines } = work;
    let text = Json(facts).text()?;
    let mut bytes = JOB_BYTES + text.len();
    if let Some(list) = lines {
        run(db, "DELETE FROM loose_lists WHERE list = ?", [list])?;
        let sql = "SELECT coalesce(sum(octet_length(text)), 0) FROM lines WHERE list = ?";
        bytes += db
            .prepare_cached(sql)?
            .query_row([list], |row| row.get::<_, usize>(0))?;
    }
    // An environment is charged to the first job that has it.
    let sql = "INSERT OR IGNORE INTO environments VALUES (?, ?)";
    if db
        .prepare_cached(sql)?
        .execute((environment.digest, &environment.block[..]))?
        > 0
    {
        bytes += environment.block.len();
    }
    charges.shift_user(&facts.user, bytes as i64);
    run(
        db,
        "INSERT INTO submissions VALUES (?, ?, ?, ?)",
        (id, text, environment.digest, lines),
    )?;

    let within = facts.within.map(|within| within.job);
    let queued = (within.is_none() && !facts.is_opened()).then_some(facts.submitted_at);
    let sql =
        "INSERT INTO jobs (id, user, group_name, state, progress, has_output, within, name, queued, bytes)
               VALUES (?, ?, ?, 'waiting', '', TRUE, ?, ?, ?, ?)";
    run(
        db,
        sql,
        (
            id,
            &facts.user,
            &facts.group,
            within,
            &facts.name,
            queued,
            bytes,
        ),
    )
}

fn write_progress(
    db: &Connection,
    id: JobId,
    progress: &Progress,
    now: Micros,
) -> rusqlite::Result<()> {
    run(
        db,
        "UPDATE jobs SET progress = ? WHERE id = ?",
        (Json(progress), id),
    )?;
    // This is a statement of its own, so that the indexes are written only when the state changes.
    let sql =
        "UPDATE jobs SET state = ?1, ended = ?3, kept_since = ?4 WHERE id = ?2 AND state != ?1";
    run(
        db,
        sql,
        (
            progress.state.name(),
            id,
            progress.ended_at,
            progress.ended_at.and(Some(now)),
        ),
    )?;
    let Some(ended_at) = progress.ended_at else {
        return Ok(());
    };
    // The instant is rounded up, so that the row is written once an hour and not for each job.
    let ended_by = ended_at.next_multiple_of(3600 * SECOND);
    let sql = "INSERT INTO job_blocks VALUES (?1, ?2) ON CONFLICT DO UPDATE SET ended_by = ?2 WHERE ended_by < ?2";
    run(db, sql, (id / IDS_IN_A_BLOCK as u64, ended_by))
}

fn write_attempt(
    db: &Connection,
    job: JobId,
    attempt: &Attempt,
    [cpu, mem, gpu]: Size,
    charges: &mut Charges,
) -> rusqlite::Result<()> {
    let Attempt {
        task,
        node,
        started,
        ended,
        state,
        outcome,
        output,
        usage,
    } = attempt;
    let (output, output_bytes) = match output {
        None => (ValueRef::Null, 0),
        Some(KeptOutput::Inline(frames)) => (ValueRef::Blob(frames), frames.len()),
        Some(KeptOutput::File(bytes)) => (ValueRef::Integer(*bytes as i64), 0),
    };
    let cause_bytes = if let Outcome::Fault { cause, .. } = outcome {
        cause.len()
    } else {
        0
    };
    charges.add_to_job(job, ATTEMPT_BYTES + cause_bytes, output_bytes);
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
    run(
        db,
        "INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values,
    )
}

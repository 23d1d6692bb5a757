//! What the engine reads back. None of it grows with the history.

use std::collections::BTreeSet;

use rusqlite::{OptionalExtension, Row};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_core::{PastUse, UseOf};
use weir_protocol::admin::Token;
use weir_protocol::agent::GrantId;
use weir_protocol::{Error, JobId};

use super::{
    Counters, Environment, Facts, GrantRow, Json, Lines, ListId, NodeRow, Part, Progress, Reply,
    RequestRow, Store, WaitRow, Work, job_rows, json,
};

/// A record that cannot be used.
#[derive(Debug)]
pub struct Unreadable {
    pub cause: String,
    /// What the store has for it.
    pub text: String,
}

impl Unreadable {
    pub fn because(cause: String, record: &impl Serialize) -> Self {
        Self {
            cause,
            text: Json(record).text().unwrap_or_default(),
        }
    }

    /// A field of text, if the record is still JSON and has it.
    pub fn field(&self, name: &str) -> Option<String> {
        let record: serde_json::Value = serde_json::from_str(&self.text).ok()?;
        record[name].as_str().map(String::from)
    }
}

type Stored<T> = Result<T, Unreadable>;

fn text_of(row: &Row, column: usize) -> String {
    let bytes = row
        .get_ref(column)
        .ok()
        .and_then(|value| value.as_bytes().ok());
    String::from_utf8_lossy(bytes.unwrap_or_default()).into()
}

fn stored<T: DeserializeOwned>(row: &Row, column: usize) -> Stored<T> {
    json(row, column).map_err(|cause| Unreadable {
        cause: cause.to_string(),
        text: text_of(row, column),
    })
}

impl Store {
    fn rows<T, C: FromIterator<T>>(
        &self,
        sql: &str,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<C, Error> {
        self.read(|db| db.prepare_cached(sql)?.query_map([], read)?.collect())
    }

    pub fn counters(&self) -> Result<Counters, Error> {
        let read = |row: &Row| {
            Ok(Counters {
                next_job: row.get(0)?,
                next_grant: row.get(1)?,
            })
        };
        self.read(|db| db.query_row("SELECT next_job, next_grant FROM counters", [], read))
    }

    pub fn signing_key(&self) -> Result<[u8; 32], Error> {
        self.read(|db| db.query_row("SELECT signing_key FROM secrets", [], |row| row.get(0)))
    }

    /// The manager's certificate and key, which `make` provides the first time.
    pub fn identity(&self, make: impl FnOnce() -> Result<String, Error>) -> Result<String, Error> {
        if let Some(pem) =
            self.read(|db| db.query_row("SELECT identity FROM secrets", [], |row| row.get(0)))?
        {
            return Ok(pem);
        }
        let pem = make()?;
        self.read(|db| db.execute("UPDATE secrets SET identity = ?", [&pem]))
            .map(|_| pem)
    }

    pub fn tokens(&self) -> Result<Vec<(String, Stored<Token>)>, Error> {
        self.rows("SELECT digest, token FROM tokens", |row| {
            Ok((text_of(row, 0), stored(row, 1)))
        })
    }

    pub fn bytes_by_user(&self) -> Result<FxHashMap<String, u64>, Error> {
        self.rows("SELECT user, max(bytes, 0) FROM stored", |row| {
            Ok((text_of(row, 0), row.get(1)?))
        })
    }

    pub fn reply(&self, key: &str) -> Result<Option<Reply>, Error> {
        let read = |row: &Row| {
            Ok(Reply {
                digest: row.get(0)?,
                at: row.get(1)?,
                json: row.get(2)?,
            })
        };
        self.read(|db| {
            db.prepare_cached("SELECT digest, at, reply FROM replies WHERE key = ?")?
                .query_row([key], read)
                .optional()
        })
    }

    pub fn requests(&self, job: JobId) -> Result<Vec<(u16, Stored<RequestRow>)>, Error> {
        let read = |row: &Row| Ok((row.get(0)?, stored(row, 1)));
        self.read(|db| {
            db.prepare_cached("SELECT part, request FROM requests WHERE job = ?")?
                .query_map([job], read)?
                .collect()
        })
    }

    pub fn groups(&self) -> Result<BTreeSet<String>, Error> {
        self.rows("SELECT name FROM made_groups", |row| Ok(text_of(row, 0)))
    }

    pub fn past_use(&self) -> Result<Vec<PastUse>, Error> {
        self.rows(
            "SELECT group_name, kind, user, seconds, max(at, 0), rate FROM past_use",
            |row| {
                let of = match row.get_ref(1)?.as_str()? {
                    "group" => UseOf::Group,
                    "own" => UseOf::OwnJobs,
                    _ => UseOf::User(text_of(row, 2)),
                };
                Ok(PastUse {
                    group: text_of(row, 0),
                    of,
                    seconds: row.get(3)?,
                    at: row.get(4)?,
                    rate: row.get(5)?,
                })
            },
        )
    }

    pub fn waits(&self) -> Result<Vec<(Part, Stored<WaitRow>)>, Error> {
        self.rows("SELECT job, part, wait FROM waits", |row| {
            Ok((
                Part {
                    job: row.get(0)?,
                    number: row.get(1)?,
                },
                stored(row, 2),
            ))
        })
    }

    /// Each is at the place that its id names.
    pub fn nodes(&self) -> Result<Vec<Stored<NodeRow>>, Error> {
        let rows: Vec<(usize, _)> = self.rows("SELECT id, node FROM nodes ORDER BY id", |row| {
            Ok((row.get(0)?, stored(row, 1)))
        })?;
        let mut nodes = Vec::new();
        for (id, node) in rows {
            nodes.resize_with(id, || {
                Err(Unreadable {
                    cause: "it is missing".into(),
                    text: String::new(),
                })
            });
            nodes.push(node);
        }
        Ok(nodes)
    }

    /// Oldest first, so that a grant comes after any that it lies inside.
    pub fn stored_grants(&self) -> Result<Vec<(GrantId, Stored<GrantRow>)>, Error> {
        self.rows("SELECT id, grant FROM grants ORDER BY id", |row| {
            Ok((row.get(0)?, stored(row, 1)))
        })
    }

    /// Only those that can be read.
    pub fn grants(&self) -> Result<Vec<(GrantId, GrantRow)>, Error> {
        Ok(self
            .stored_grants()?
            .into_iter()
            .filter_map(|(id, grant)| Some((id, grant.ok()?)))
            .collect())
    }

    /// Visits the unfinished jobs, oldest first, so that a job comes after those that it depends on.
    pub fn each_stored_job(
        &self,
        mut visit: impl FnMut(JobId, Stored<(Facts, Progress)>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let sql = "SELECT id, facts, progress FROM jobs LEFT JOIN submissions ON job = id
                   WHERE id IN (SELECT id FROM jobs WHERE state IN ('waiting', 'running')) ORDER BY id";
        self.rows(sql, |row| {
            let job = stored(row, 1).and_then(|facts| Ok((facts, stored(row, 2)?)));
            // Only the progress will be replaced, and the facts have the command, which is the owner's to see.
            let job = job.map_err(|unreadable| Unreadable {
                text: text_of(row, 2),
                ..unreadable
            });
            Ok(visit(row.get(0)?, job))
        })?
    }

    /// Only those that can be read.
    pub fn each_unfinished_job(
        &self,
        mut visit: impl FnMut(JobId, Facts, Progress) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.each_stored_job(|id, job| {
            job.map_or(Ok(()), |(facts, progress)| visit(id, facts, progress))
        })
    }

    fn job(&self, id: JobId) -> Result<job_rows::JobRow, Error> {
        self.read(|db| job_rows::find(db, id as i64).optional())?
            .ok_or_else(|| crate::unknown_job(id))
    }

    pub fn progress(&self, job: JobId) -> Result<Progress, Error> {
        self.job(job).map(|(_, _, progress)| progress)
    }

    /// The part of a list that has this line.
    pub fn lines(&self, list: ListId, number: u32) -> Result<Lines, Error> {
        let sql = "SELECT first, text FROM lines WHERE list = ? AND first <= ? ORDER BY first DESC LIMIT 1";
        self.read(|db| {
            db.prepare_cached(sql)?.query_row((list, number), |row| {
                Ok(Lines {
                    first: row.get(0)?,
                    text: row.get(1)?,
                })
            })
        })
    }

    /// Whether the last attempt at a task succeeded, if it has had one.
    pub fn last_attempt(&self, job: JobId, position: u32) -> Result<Option<bool>, Error> {
        let sql = "SELECT state = 'succeeded' FROM attempts WHERE job = ? AND position = ? ORDER BY attempt DESC LIMIT 1";
        self.read(|db| {
            db.prepare_cached(sql)?
                .query_row((job, position), |row| row.get(0))
                .optional()
        })
    }

    pub fn facts(&self, job: JobId) -> Result<Facts, Error> {
        self.job(job).map(|(_, facts, _)| facts)
    }

    pub fn work(&self, job: JobId) -> Result<(Facts, Work), Error> {
        let sql =
            "SELECT facts, digest, entries, lines FROM submissions JOIN environments ON digest = environment
                   WHERE job = ?";
        let read = |row: &Row| {
            let environment = Environment {
                digest: row.get(1)?,
                block: row.get::<_, Vec<u8>>(2)?.into(),
            };
            Ok((
                json(row, 0)?,
                Work {
                    environment,
                    lines: row.get(3)?,
                },
            ))
        };
        self.read(|db| db.prepare_cached(sql)?.query_row([job], read))
    }
}

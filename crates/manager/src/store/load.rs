//! What the engine reads back. None of it grows with the history.

use std::collections::{BTreeSet, HashMap};

use rusqlite::{OptionalExtension, Row};
use weir_api::admin::Token;
use weir_api::agent::GrantId;
use weir_api::{Error, JobId};
use weir_core::{PastUse, UseOf};

use super::{
    Counters, Environment, Facts, GrantRow, Lines, ListId, NodeRow, Progress, Reply, RequestRow, Store, Work,
    json,
};

impl Store {
    fn rows<T, C: FromIterator<T>>(
        &self,
        sql: &str,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<C, Error> {
        self.read(|db| db.prepare(sql)?.query_map([], read)?.collect())
    }

    pub fn counters(&self) -> Result<Counters, Error> {
        let read = |row: &Row| Ok(Counters { next_job: row.get(0)?, next_grant: row.get(1)? });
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
        self.read(|db| db.execute("UPDATE secrets SET identity = ?", [&pem])).map(|_| pem)
    }

    pub fn tokens(&self) -> Result<HashMap<String, Token>, Error> {
        self.rows("SELECT digest, token FROM tokens", |row| Ok((row.get(0)?, json(row, 1)?)))
    }

    pub fn reply(&self, key: &str) -> Result<Option<Reply>, Error> {
        let read = |row: &Row| Ok(Reply { digest: row.get(0)?, at: row.get(1)?, json: row.get(2)? });
        self.read(|db| {
            db.prepare_cached("SELECT digest, at, reply FROM replies WHERE key = ?")?
                .query_row([key], read)
                .optional()
        })
    }

    pub fn requests(&self, job: JobId) -> Result<Vec<(u16, RequestRow)>, Error> {
        let read = |row: &Row| Ok((row.get(0)?, json(row, 1)?));
        self.read(|db| {
            db.prepare_cached("SELECT part, request FROM requests WHERE job = ?")?
                .query_map([job], read)?
                .collect()
        })
    }

    pub fn groups(&self) -> Result<BTreeSet<String>, Error> {
        self.rows("SELECT name FROM made_groups", |row| row.get(0))
    }

    pub fn past_use(&self) -> Result<Vec<PastUse>, Error> {
        self.rows("SELECT group_name, kind, user, seconds, at, rate FROM past_use", |row| {
            let of = match row.get_ref(1)?.as_str()? {
                "group" => UseOf::Group,
                "own" => UseOf::OwnJobs,
                _ => UseOf::User(row.get(2)?),
            };
            Ok(PastUse { group: row.get(0)?, of, seconds: row.get(3)?, at: row.get(4)?, rate: row.get(5)? })
        })
    }

    /// In the order of their ids, which count up from 0.
    pub fn nodes(&self) -> Result<Vec<NodeRow>, Error> {
        self.rows("SELECT node FROM nodes ORDER BY id", |row| json(row, 0))
    }

    /// Oldest first, so that a grant comes after any that it lies inside.
    pub fn grants(&self) -> Result<Vec<(GrantId, GrantRow)>, Error> {
        self.rows("SELECT id, grant FROM grants ORDER BY id", |row| Ok((row.get(0)?, json(row, 1)?)))
    }

    /// Oldest first, so that a job comes after those that it depends on.
    pub fn each_unfinished_job(
        &self,
        mut visit: impl FnMut(JobId, Facts, Progress) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let sql = "SELECT id, facts, progress FROM jobs JOIN submissions ON job = id
                   WHERE id IN (SELECT id FROM jobs WHERE state IN ('waiting', 'running')) ORDER BY id";
        self.rows(sql, |row| Ok(visit(row.get(0)?, json(row, 1)?, json(row, 2)?)))?
    }

    pub fn progress(&self, job: JobId) -> Result<Progress, Error> {
        let sql = "SELECT progress FROM jobs WHERE id = ?";
        self.read(|db| db.prepare_cached(sql)?.query_row([job], |row| json(row, 0)).optional())?
            .ok_or_else(|| crate::unknown_job(job))
    }

    /// The part of a list that has this line.
    pub fn lines(&self, list: ListId, number: u32) -> Result<Lines, Error> {
        let sql = "SELECT first, text FROM lines WHERE list = ? AND first <= ? ORDER BY first DESC LIMIT 1";
        self.read(|db| {
            db.prepare_cached(sql)?
                .query_row((list, number), |row| Ok(Lines { first: row.get(0)?, text: row.get(1)? }))
        })
    }

    /// Whether the last attempt at a task succeeded, if it has had one.
    pub fn last_attempt(&self, job: JobId, position: u32) -> Result<Option<bool>, Error> {
        let sql = "SELECT state = 'succeeded' FROM attempts WHERE job = ? AND position = ? ORDER BY attempt DESC LIMIT 1";
        self.read(|db| db.prepare_cached(sql)?.query_row((job, position), |row| row.get(0)).optional())
    }

    pub fn facts(&self, job: JobId) -> Result<Facts, Error> {
        let sql = "SELECT facts FROM submissions WHERE job = ?";
        self.read(|db| db.prepare_cached(sql)?.query_row([job], |row| json(row, 0)).optional())?
            .ok_or_else(|| crate::unknown_job(job))
    }

    pub fn work(&self, job: JobId) -> Result<(Facts, Work), Error> {
        let sql =
            "SELECT facts, digest, entries, lines FROM submissions JOIN environments ON digest = environment
                   WHERE job = ?";
        let read = |row: &Row| {
            let environment = Environment { digest: row.get(1)?, block: row.get::<_, Vec<u8>>(2)?.into() };
            Ok((json(row, 0)?, Work { environment, lines: row.get(3)? }))
        };
        self.read(|db| db.prepare_cached(sql)?.query_row([job], read))
    }
}

//! The clock by which stored things grow old. It runs only while a manager does, and cannot be set,
//! so a machine that starts with the wrong date deletes nothing.

use rusqlite::Connection;
use weir_protocol::units::{Micros, uptime};

use crate::sql::run;

pub struct RetentionClock {
    at_opening: Micros,
    opened_at_uptime: Micros,
}

impl RetentionClock {
    /// Goes on from the last instant that was saved, or that a job was stamped with since.
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        let sql = "SELECT max(retention,
            coalesce((SELECT max(kept_since) FROM jobs WHERE has_output = 0 AND kept_since IS NOT NULL), 0),
            coalesce((SELECT max(kept_since) FROM jobs WHERE has_output = 1 AND kept_since IS NOT NULL), 0))
            FROM clocks";
        Ok(Self {
            at_opening: db.query_row(sql, [], |row| row.get(0))?,
            opened_at_uptime: uptime(),
        })
    }

    pub fn now(&self) -> Micros {
        self.at_opening + self.since_opening()
    }

    pub fn since_opening(&self) -> Micros {
        uptime() - self.opened_at_uptime
    }

    pub fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        run(db, "UPDATE clocks SET retention = ?", [self.now()])
    }
}

//! A store that several managers share. Each has a file of its own, which follows one journal of commits.

use weir_protocol::agent::{decode, encode};
use weir_protocol::{Code, Error};

use super::{FORMAT_VERSION, Record, Store};

/// The leader's end of the journal. After any failure it has stopped leading for good.
pub trait Journal: Send {
    /// Returns, once the commit is safe, the position that follows it.
    fn append(&self, commit: Vec<u8>) -> Result<u64, Error>;
    fn check_leading(&self) -> Result<(), Error>;
    /// Fails while the journal has too little room for new jobs. Work that was accepted goes on.
    fn check_room(&self) -> Result<(), Error> {
        Ok(())
    }
    /// Returns what callers are to be told.
    fn resign(&self, cause: &str) -> Error;
}

pub struct Standing {
    pub term: u64,
    pub journal: Option<String>,
    pub position: u64,
}

impl Store {
    pub fn standing(&self) -> Result<Standing, Error> {
        let read = |row: &rusqlite::Row| {
            Ok(Standing {
                term: row.get(0)?,
                journal: row.get(1)?,
                position: row.get(2)?,
            })
        };
        self.read(|db| {
            db.prepare_cached("SELECT term, journal, position FROM standing")?
                .query_row([], read)
        })
    }

    /// Ties the store to the start of a journal, or frees it.
    pub fn set_journal(&self, name: Option<&str>) -> Result<(), Error> {
        self.read(|db| db.execute("UPDATE standing SET journal = ?, position = 0", [name]))
            .map(drop)
    }

    pub fn has_failover(&self) -> bool {
        self.journal.is_some()
    }

    pub fn check_journal_room(&self) -> Result<(), Error> {
        self.journal
            .as_ref()
            .map_or(Ok(()), |journal| journal.check_room())
    }

    /// Begins a new term.
    pub fn lead(&mut self, journal: Box<dyn Journal>) -> Result<(), Error> {
        // What a power cut takes from the file is still in the journal.
        self.read(|db| db.execute_batch("PRAGMA synchronous = NORMAL"))?;
        self.journal = Some(journal);
        // By the clock as well, so that it is above that of any store that this one has replaced.
        self.commit(&[Record::Term(
            (self.standing()?.term + 1).max(weir_protocol::units::now()),
        )])
    }

    /// Even a turn with nothing to write fails for a former leader, so that it answers nobody.
    pub(super) fn commit_through(
        &self,
        journal: &dyn Journal,
        records: &[Record],
    ) -> Result<(), Error> {
        if records.is_empty() {
            return journal.check_leading();
        }
        // They are tried here first, as the journal must never have what no store can take.
        let append = || {
            journal
                .append([&FORMAT_VERSION.to_be_bytes()[..], &encode(&records)].concat())
                .map(Some)
        };
        self.write(records, append)
            .map_err(|error| journal.resign(&error.message))
    }

    /// Takes in the leader's commits, which end at `position`.
    pub fn follow(&self, commits: &[Vec<u8>], position: u64) -> Result<(), Error> {
        let mut records = Vec::new();
        for commit in commits {
            let known = commit
                .split_first_chunk()
                .filter(|(format, _)| u32::from_be_bytes(**format) <= FORMAT_VERSION);
            let read = known
                .ok_or("its format is newer".into())
                .and_then(|(_, rest)| {
                    decode::<Vec<Record>>(rest).map_err(|cause| cause.to_string())
                });
            records.extend(read.map_err(|cause| {
                Error::new(
                    Code::Conflict,
                    format!("cannot read the journal: {cause}"),
                    "run the leader's version of weir",
                )
            })?);
        }
        self.write(&records, || Ok(Some(position)))
    }
}

//! The connections that answer users' questions, so that scheduling never waits for one.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weir_protocol::Error;

use super::disk::log_path;
use super::{Books, LONGEST_LOG_BYTES, Recent, explain, ledger};
use crate::cluster::Cluster;
use crate::engine::Engine;

const MAX_READERS: u32 = 8;
/// One user's long questions leave the other readers for everyone else (R10). A client reads two pages at once.
const MAX_LONG_READS_OF_A_USER: usize = 3;
/// New reads wait at most this long for the log to be emptied. Only a backup reads for longer.
const LONGEST_WAIT_FOR_READERS: Duration = Duration::from_millis(500);
const PAUSE_AFTER_A_LONG_READ: Duration = Duration::from_secs(5);

pub struct Readers {
    path: PathBuf,
    idle: Arc<Mutex<Vec<Connection>>>,
    turns: Arc<Semaphore>,
    turns_of_users: Mutex<FxHashMap<String, Arc<Semaphore>>>,
}

impl Readers {
    pub fn new(path: PathBuf) -> Self {
        let turns = Semaphore::new(MAX_READERS as usize).into();
        Self {
            path,
            idle: Arc::default(),
            turns,
            turns_of_users: Mutex::default(),
        }
    }

    /// Whoever asks a question that grows with the history holds this while it is answered.
    pub async fn turn_of(&self, user: &str) -> OwnedSemaphorePermit {
        let turns = {
            let mut by_user = self.turns_of_users.lock().expect("no holder panics");
            by_user
                .entry(user.into())
                .or_insert_with(|| Semaphore::new(MAX_LONG_READS_OF_A_USER).into())
                .clone()
        };
        turns
            .acquire_owned()
            .await
            .expect("the semaphore is never closed")
    }

    pub(super) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        // The turn goes with the query, which runs on if the client hangs up.
        let turn = self.turns.clone().acquire_owned().await;
        let (path, idle) = (self.path.clone(), self.idle.clone());
        crate::blocking(move || {
            let _turn = turn;
            let spare = idle.lock().expect("no holder panics").pop();
            let connection = spare.map_or_else(|| open(&path), Ok);
            let result = connection.and_then(|connection| {
                let result = read(&connection);
                idle.lock().expect("no holder panics").push(connection);
                result
            });
            result.map_err(|cause| explain(&path, cause))
        })
        .await
    }

    /// Reads the store as it is at the moment when the engine says what it lacks, so that no task counts twice.
    pub async fn books<T: Send + 'static>(
        &self,
        engine: &Engine,
        recent: fn(&Cluster) -> Recent,
        read: impl FnOnce(Books) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (turn, fault) = (self.turns.clone().acquire_owned().await, |cause| {
            explain(&self.path, cause)
        });
        let db = open(&self.path).map_err(fault)?;
        let pin = move |cluster: &mut Cluster| {
            db.execute_batch("BEGIN")
                .and_then(|()| ledger::start(&db))
                .map(|_| (db, recent(cluster)))
        };
        let (db, recent) = engine.after_commit(pin).await?.map_err(fault)?;
        crate::blocking(move || Ok((read(Books { db: &db, recent }), turn)))
            .await?
            .0
            .map_err(fault)
    }

    /// SQLite reuses its log only at a moment when nobody reads, and overlapping readers never leave one. So once the
    /// log is long, this makes such a moment.
    pub async fn empty_log_if_long(&self, engine: &Engine) {
        let length = std::fs::metadata(log_path(&self.path)).map_or(0, |log| log.len());
        if length <= LONGEST_LOG_BYTES {
            return;
        }
        match tokio::time::timeout(
            LONGEST_WAIT_FOR_READERS,
            self.turns.acquire_many(MAX_READERS),
        )
        .await
        {
            Ok(_every_turn) => _ = engine.call(|_, store| store.empty_log()).await,
            Err(_) => tokio::time::sleep(PAUSE_AFTER_A_LONG_READ).await,
        }
    }
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )
}

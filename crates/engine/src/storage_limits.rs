//! Whose work the store may still take (R10). Each user has a bound of their own. Below the floor
//! of free disk, each also has a ration of what is left, so whoever writes most is stopped first
//! and the others go on.

use rustc_hash::FxHashMap;
use weir_config::Config;
use weir_core::SECOND;
use weir_protocol::units::{Micros, show_size};
use weir_protocol::{Code, Error, Reason, ReasonCode};
use weir_records::DiskRoom;

/// Submissions are charged as they come, so the disk need not be measured at every turn while it
/// has room.
const MEASURED_EVERY: Micros = SECOND / 10;
/// A job's record grows by about this much when it ends. Room is kept for that, so that any queue
/// can be cancelled.
const BYTES_TO_END_A_JOB: u64 = 256;
/// Below the floor a user may add one part in this many of what is left. As that shrinks so does
/// the next user's ration, so no number of users can fill the disk.
const RATIONS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    MaxStoredPerUser,
    DiskFloor,
}

impl Limit {
    /// Why a job of a user who is past the limit waits.
    pub fn why(self) -> Reason {
        let message = match self {
            Self::MaxStoredPerUser => {
                "its user's jobs take up all of the policy's `max_stored_per_user`"
            }
            Self::DiskFloor => {
                "the manager's disk is nearly full, and its user has had their part of what is left"
            }
        };
        Reason::new(ReasonCode::StorageLimit, message)
    }
}

#[derive(Default)]
pub struct StorageLimits {
    max_stored_per_user: u64,
    room: DiskRoom,
    measured_at: Micros,
    /// In bytes, by user.
    stored: FxHashMap<String, u64>,
    /// The same when the disk fell below its floor, for as long as it stays there.
    stored_at_floor: Option<FxHashMap<String, u64>>,
    /// The users who are past a limit. Their tasks that have started run on, and no more start.
    stopped: FxHashMap<String, Limit>,
}

impl StorageLimits {
    pub fn is_due(&self, now: Micros) -> bool {
        self.stored_at_floor.is_some() || now >= self.measured_at + MEASURED_EVERY
    }

    /// Takes a new measurement, and says whether the set of stopped users has changed.
    pub fn update(
        &mut self,
        bytes_by_user: FxHashMap<String, u64>,
        room: DiskRoom,
        config: &Config,
        unfinished_jobs: u64,
        now: Micros,
    ) -> bool {
        self.measured_at = now;
        self.max_stored_per_user = config.max_stored_per_user;
        self.stored = bytes_by_user;
        self.room = room;
        self.room.free = self
            .room
            .free
            .saturating_sub(unfinished_jobs * BYTES_TO_END_A_JOB);
        if self.room.free >= self.room.floor {
            self.stored_at_floor = None;
        } else if self.stored_at_floor.is_none() {
            let free = show_size(self.room.free);
            tracing::warn!(
                free,
                "the store's disk is nearly full, so whoever adds most to it will be stopped"
            );
            self.stored_at_floor = Some(self.stored.clone());
        }

        let with_limit = |user: &String| Some((user.clone(), self.limit_reached(user, 0)?));
        let stopped: FxHashMap<_, _> = self.stored.keys().filter_map(with_limit).collect();
        for (user, limit) in stopped
            .iter()
            .filter(|(user, _)| !self.stopped.contains_key(*user))
        {
            tracing::warn!(
                user,
                ?limit,
                "a user has stored too much, so no more of their tasks start"
            );
        }
        let has_changed = stopped != self.stopped;
        self.stopped = stopped;
        has_changed
    }

    /// The limit that the user would be past with `more` bytes. One who has been stopped must get
    /// well below it, or their whole queue would stop and start with every small change.
    fn limit_reached(&self, user: &str, more: u64) -> Option<Limit> {
        let with_margin = |limit: u64| {
            if self.stopped.contains_key(user) {
                limit - limit / 10
            } else {
                limit
            }
        };
        let stored = self.stored.get(user).copied().unwrap_or(0);
        let stored_at_floor = match &self.stored_at_floor {
            Some(then) => then.get(user).copied().unwrap_or(0),
            None => stored,
        };
        let added = stored.saturating_sub(stored_at_floor) + more;
        let is_below_floor = self.room.free.saturating_sub(more) < self.room.floor;
        if stored + more > with_margin(self.max_stored_per_user) {
            Some(Limit::MaxStoredPerUser)
        } else if is_below_floor && added >= with_margin(self.room.free / RATIONS) {
            Some(Limit::DiskFloor)
        } else {
            None
        }
    }

    pub fn stopped_by(&self, user: &str) -> Option<Limit> {
        self.stopped.get(user).copied()
    }

    /// Refuses work that would take the user past a limit.
    pub fn check(&self, user: &str, bytes: u64) -> Result<(), Error> {
        let Some(limit) = self.limit_reached(user, bytes) else {
            return Ok(());
        };
        let stored = show_size(self.stored.get(user).copied().unwrap_or(0));
        let purge = "`weir cancel` what you do not need, and `weir purge` jobs that have ended";
        Err(match limit {
            Limit::MaxStoredPerUser => {
                let most = show_size(self.max_stored_per_user);
                let message = format!(
                    "the jobs of user {user} take up {stored} in the manager's store, and the policy's \
                     `max_stored_per_user` is {most}"
                );
                Error::new(Code::OverLimit, message, purge)
            }
            Limit::DiskFloor if self.room.free == 0 => {
                let hint =
                    "ask an administrator to make free space there, or to `weir purge` old jobs";
                Error::new(Code::System, "the manager's disk is full", hint)
            }
            Limit::DiskFloor => {
                let message = format!(
                    "the manager's disk has only {} of free space, and user {user} would take more than one user's \
                     part of that",
                    show_size(self.room.free)
                );
                Error::new(
                    Code::OverLimit,
                    message,
                    format!("{purge}, or ask an administrator to make room"),
                )
            }
        })
    }

    /// Counts bytes that are on their way to the store, until the next measurement finds them
    /// there.
    pub fn charge(&mut self, user: &str, bytes: u64) {
        *self.stored.entry(user.into()).or_default() += bytes;
        self.room.free = self.room.free.saturating_sub(bytes);
    }
}

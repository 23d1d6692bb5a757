//! Follows each group's demand, quota and allocation through time, for accounting and the
//! dashboard.

use weir_core::{GroupStatus, SECOND};
use weir_engine::Now;
use weir_engine::queries::Shares;
use weir_protocol::units::{Micros, seconds};
use weir_records::{Reading, Record, add_totals};

use crate::clock;

/// Nobody could see a finer grain in the accounts than this.
const SHORTEST_PAUSE: Micros = 20_000;
/// Taking the rates uses at most one part in this many of the engine's time.
const PAUSE_OVER_COST: u64 = 100;
/// A crash loses at most this much of the readings.
const STORED_EVERY: Micros = 2 * SECOND;
/// A reading with many groups and users is large, and so is stored less often.
const STORED_EVERY_FOR_EACH_NAME: Micros = 10_000;
/// A clock that is set back by more than this was wrong by more than a time zone accounts for.
const LONGEST_STEP_BACK: Micros = 86_400 * SECOND;

#[derive(Default)]
pub struct Meter {
    totals: Reading,
    totals_as_of: Micros,
    /// How fast the totals grow, for each second.
    rates: Reading,
    are_rates_stale: bool,
    next_rates_at: Micros,
    stored_at: Micros,
    /// The readings at which the cluster became busy or idle, and which the store does not have
    /// yet.
    unstored: Vec<Reading>,
}

impl Meter {
    pub fn new(totals: Reading) -> Self {
        Self {
            totals,
            are_rates_stale: true,
            ..Self::default()
        }
    }

    pub fn note_change(&mut self) {
        self.are_rates_stale = true;
    }

    /// When [`Self::set_rates`] is next due.
    pub fn wake_at(&self) -> Option<Micros> {
        self.are_rates_stale.then_some(self.next_rates_at)
    }

    /// `began` is when the engine was asked for the shares.
    pub fn set_rates(&mut self, shares: Shares, began: Now) {
        let was_idle = self.is_idle();
        self.advance(began);
        self.rates = Reading::default();
        for group in shares
            .groups
            .iter()
            .filter(|group| !group.demand.is_empty())
        {
            let levels = group
                .demand
                .keys()
                .map(|name| (name.clone(), levels_of(group, name)));
            self.rates
                .groups
                .insert(group.name.clone(), levels.collect());
        }
        for user in shares.users {
            let quotas = user
                .quota
                .into_iter()
                .map(|(name, amount)| (name, [amount as f64]));
            self.rates
                .users
                .insert((user.group, user.user), quotas.collect());
        }
        if was_idle != self.is_idle() {
            self.unstored.truncate(1);
            self.unstored.push(self.totals.clone());
        }
        let cost = clock::steady() - began.steady;
        self.next_rates_at = began.steady + (cost * PAUSE_OVER_COST).max(SHORTEST_PAUSE);
        self.are_rates_stale = false;
    }

    fn is_idle(&self) -> bool {
        self.rates.groups.is_empty()
    }

    fn advance(&mut self, now: Now) {
        self.totals = self.read(now);
        self.totals_as_of = now.steady;
    }

    fn read(&self, now: Now) -> Reading {
        let mut reading = self.totals.clone();
        let passed = seconds(now.steady.saturating_sub(self.totals_as_of));
        add_totals(&mut reading.groups, &self.rates.groups, passed);
        add_totals(&mut reading.users, &self.rates.users, passed);
        // Readings stay in order if the clock is set back a little. One that was far ahead has been
        // put right, and waiting for it to catch up would leave out all that happens until then.
        let wall = now.on_the_wall(now.steady);
        let was_far_ahead = wall + LONGEST_STEP_BACK < reading.at;
        reading.at = if was_far_ahead {
            wall
        } else {
            wall.max(reading.at + 1)
        };
        reading
    }

    /// The readings that the store lacks, up to this moment.
    pub fn recent(&self, now: Now) -> Vec<Reading> {
        self.unstored
            .iter()
            .cloned()
            .chain([self.read(now)])
            .collect()
    }

    /// Returns nothing unless a reading is due, or this `is_last` before the manager stops.
    pub fn take_records(&mut self, now: Now, is_last: bool) -> Vec<Record> {
        let names = (self.totals.groups.len() + self.totals.users.len()) as u64;
        let every = STORED_EVERY.max(names * STORED_EVERY_FOR_EACH_NAME);
        let is_due = is_last || now.steady >= self.stored_at + every;
        if !is_due || (self.is_idle() && self.unstored.is_empty()) {
            return Vec::new();
        }
        self.advance(now);
        self.stored_at = now.steady;
        let latest = (!self.is_idle()).then(|| self.totals.clone());
        self.unstored
            .drain(..)
            .chain(latest)
            .map(Record::Reading)
            .collect()
    }
}

/// Demand, quota and allocated.
fn levels_of(group: &GroupStatus, resource: &str) -> [f64; 3] {
    [&group.demand, &group.quota, &group.allocated]
        .map(|amounts| amounts.get(resource).map_or(0.0, |&amount| amount as f64))
}

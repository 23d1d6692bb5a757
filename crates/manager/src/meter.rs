//! Follows demand, quota and held through time, for accounting and the dashboard.

use std::time::Instant;

use weir_core::SECOND;
use weir_protocol::units::{Micros, seconds};

use crate::broker::Broker;
use crate::clock;
use crate::store::{Reading, Record, add_totals};

const SHORTEST_PAUSE: Micros = 20_000;
/// Looking takes at most one part in this many of the engine's time.
const PAUSE_OVER_COST: u64 = 100;
/// A larger reading is stored less often.
const STORED_EVERY: Micros = 2 * SECOND;
const STORED_EVERY_FOR_EACH_NAME: Micros = 10_000;
/// More than a wrong time zone accounts for.
const LONGEST_STEP_BACK: Micros = 86_400 * SECOND;

#[derive(Default)]
pub struct Meter {
    /// As of `looked_at`.
    totals: Reading,
    rates: Reading,
    looked_at: Micros,
    next_look: Micros,
    is_stale: bool,
    stored_at: Micros,
    /// Those at which the cluster became busy or idle.
    unstored: Vec<Reading>,
}

impl Meter {
    pub fn new(totals: Reading) -> Self {
        Self {
            totals,
            is_stale: true,
            ..Self::default()
        }
    }

    pub fn note_change(&mut self) {
        self.is_stale = true;
    }

    pub fn wake_at(&self) -> Option<Micros> {
        self.is_stale.then_some(self.next_look)
    }

    pub fn look(&mut self, broker: &mut Broker) {
        if self.wake_at().is_none_or(|at| at > broker.now) {
            return;
        }
        let (began, was_idle) = (Instant::now(), self.is_idle());
        (self.totals, self.looked_at, self.is_stale) = (self.read(broker.now), broker.now, false);
        let groups = broker
            .groups()
            .into_iter()
            .filter(|group| !group.demand.is_empty())
            .map(|group| {
                let levels = |name: &String| {
                    [&group.demand, &group.quota, &group.allocated]
                        .map(|amounts| amounts.get(name).map_or(0.0, |&amount| amount as f64))
                };
                (
                    group.name.clone(),
                    group
                        .demand
                        .keys()
                        .map(|name| (name.clone(), levels(name)))
                        .collect(),
                )
            });
        self.rates.groups = groups.collect();
        let users = broker.user_quotas().into_iter();
        self.rates.users = users
            .map(|own| {
                (
                    (own.group, own.user),
                    own.quota
                        .into_iter()
                        .map(|(name, amount)| (name, [amount as f64]))
                        .collect(),
                )
            })
            .collect();
        if was_idle != self.is_idle() {
            self.unstored.truncate(1);
            self.unstored.push(self.totals.clone());
        }
        self.next_look =
            broker.now + (began.elapsed().as_micros() as u64 * PAUSE_OVER_COST).max(SHORTEST_PAUSE);
    }

    fn is_idle(&self) -> bool {
        self.rates.groups.is_empty()
    }

    fn read(&self, now: Micros) -> Reading {
        let (mut reading, passed) = (
            self.totals.clone(),
            seconds(now.saturating_sub(self.looked_at)),
        );
        add_totals(&mut reading.groups, &self.rates.groups, passed);
        add_totals(&mut reading.users, &self.rates.users, passed);
        // Readings stay in order if the clock is set back a little. One that was far ahead has been put right, and
        // waiting for it to catch up would leave out all that happens until then.
        let wall = clock::on_the_wall(now);
        let at = if wall + LONGEST_STEP_BACK < reading.at {
            wall
        } else {
            wall.max(reading.at + 1)
        };
        Reading { at, ..reading }
    }

    /// The readings that the store lacks, up to this moment.
    pub fn recent(&self, now: Micros) -> Vec<Reading> {
        self.unstored
            .iter()
            .cloned()
            .chain([self.read(now)])
            .collect()
    }

    pub fn take_records(&mut self, now: Micros, is_last: bool) -> Vec<Record> {
        let every = STORED_EVERY.max(
            (self.totals.groups.len() + self.totals.users.len()) as u64
                * STORED_EVERY_FOR_EACH_NAME,
        );
        if (now < self.stored_at + every && !is_last)
            || (self.is_idle() && self.unstored.is_empty())
        {
            return Vec::new();
        }
        (self.totals, self.looked_at, self.stored_at) = (self.read(now), now, now);
        let latest = (!self.is_idle()).then(|| self.totals.clone());
        self.unstored
            .drain(..)
            .chain(latest)
            .map(Record::Reading)
            .collect()
    }
}

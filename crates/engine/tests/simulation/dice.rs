//! The one source of chance.

use std::ops::Range;

use weir_protocol::units::Micros;

pub const MILLISECOND: Micros = 1_000;

pub struct Dice(fastrand::Rng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn one_in(&mut self, times: u64) -> bool {
        self.0.u64(..times) == 0
    }

    pub fn within(&mut self, range: Range<u64>) -> u64 {
        self.0.u64(range)
    }

    pub fn milliseconds(&mut self, range: Range<u64>) -> Micros {
        self.within(range) * MILLISECOND
    }

    pub fn any<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        self.0.choice(Vec::from_iter(items))
    }

    pub fn of<T, const N: usize>(&mut self, items: [T; N]) -> T {
        self.0.choice(items).expect("there is a choice")
    }
}

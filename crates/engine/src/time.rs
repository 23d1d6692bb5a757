//! The time of a turn, by two clocks.

use weir_core::SECOND;
use weir_protocol::units::{Micros, seconds};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Now {
    /// Began at the time of day, and is never set, so stepping the machine's clock ends no lease.
    /// All deadlines go by this clock.
    pub steady: Micros,
    /// The time of day, which users and the history go by.
    pub wall: Micros,
}

impl Now {
    /// An instant of the steady clock, as users' clocks now have it.
    pub fn on_the_wall(self, at: Micros) -> Micros {
        // The difference is rounded to whole seconds, so that the same instant reads the same
        // twice.
        let difference = (self.wall as f64 - self.steady as f64) / SECOND as f64;
        at.saturating_add_signed(difference.round() as i64 * SECOND as i64)
    }

    /// The same in seconds, as the HTTP API has instants.
    pub fn wall_seconds(self, at: Micros) -> f64 {
        seconds(self.on_the_wall(at))
    }
}

//! The manager's clocks.

use std::sync::LazyLock;

use weir_engine::Now;
use weir_protocol::units::{self, Micros, uptime};

/// The time of day and the machine's uptime, when the steady clock was first read.
static START: LazyLock<(Micros, Micros)> = LazyLock::new(|| (units::now(), uptime()));

/// See [`Now::steady`].
pub fn steady() -> Micros {
    let (time_of_day, uptime_then) = *START;
    time_of_day + (uptime() - uptime_then)
}

pub fn now() -> Now {
    Now {
        steady: steady(),
        wall: units::now(),
    }
}

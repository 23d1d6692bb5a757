//! The engine's clock. It starts at the time of day and is never set, so stepping the machine's clock ends no lease.

use std::sync::LazyLock;

use weir_protocol::units::{self, Micros, uptime};

static START: LazyLock<(Micros, Micros)> = LazyLock::new(|| (units::now(), uptime()));

pub fn now() -> Micros {
    let (time, then) = *START;
    time + (uptime() - then)
}

/// An instant as users' clocks now have it.
pub fn on_the_wall(at: Micros) -> Micros {
    // Whole seconds, so that the same instant reads the same twice.
    let step = ((units::now() as f64 - now() as f64) / 1e6).round() as i64;
    at.saturating_add_signed(step * 1_000_000)
}

pub fn seconds(at: Micros) -> f64 {
    units::seconds(on_the_wall(at))
}

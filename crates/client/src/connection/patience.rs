//! Repeats a request that is safe to repeat, while the cluster cannot answer it.

use std::time::{Duration, Instant};

use crate::failure::{broke_off, in_doubt, is_silence};
use weir_protocol::{Code, Error};

/// Longer than a restart of the manager, or a failover, takes.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);
/// A shorter outage is not worth a word.
const SPEAK_AFTER: Duration = Duration::from_secs(2);
/// The pause between tries is short, so that a command goes on as soon as the manager is back.
const PAUSE: Duration = Duration::from_millis(100);
/// The pause after a refusal as `busy`. Thousands of commands may be trying, and must leave room
/// for their user's other commands.
const PAUSE_MILLISECONDS_WHEN_BUSY: std::ops::Range<u64> = 200..1500;
/// A request that stayed open for this long had reached the cluster, so its failure begins a new
/// outage.
const NEW_OUTAGE_AFTER: Duration = Duration::from_secs(1);

/// How long a request is repeated while there is no manager to reach. Other failures get a minute
/// in either case.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Minute,
    UntilManagerIsBack,
}

/// Tries for as long as a restart of the cluster may take. `on_delay` hears of an outage that has
/// lasted a while.
pub async fn patiently<T>(
    request: impl AsyncFnMut() -> Result<T, Error>,
    on_delay: impl Fn(&Error),
) -> Result<T, Error> {
    with_patience(Patience::Minute, request, on_delay).await
}

pub async fn with_patience<T>(
    patience: Patience,
    mut request: impl AsyncFnMut() -> Result<T, Error>,
    on_delay: impl Fn(&Error),
) -> Result<T, Error> {
    let mut outage: Option<Outage> = None;
    let mut is_in_doubt = false;
    loop {
        let began = Instant::now();
        let error = match request().await {
            Err(error)
                if matches!(error.code, Code::NoCluster | Code::Unavailable | Code::Busy) =>
            {
                error
            }
            result => return result,
        };
        let is_silent = is_silence(&error);
        let may_have_arrived = broke_off(&error);
        if may_have_arrived {
            is_in_doubt = true;
            if !is_silent && began.elapsed() > NEW_OUTAGE_AFTER {
                outage = None;
            }
        }
        let since = if may_have_arrived {
            Instant::now()
        } else {
            began
        };
        let outage = outage.get_or_insert_with(|| Outage::new(since));
        let is_manager_away = error.code != Code::Busy && (is_silent || !may_have_arrived);
        if is_manager_away && patience == Patience::UntilManagerIsBack {
            outage.give_up_at = Instant::now() + LONGEST_OUTAGE;
        }
        if Instant::now() > outage.give_up_at {
            return Err(in_doubt(error, is_in_doubt));
        }
        if outage.speak_at.is_some_and(|at| Instant::now() > at) {
            outage.speak_at = None;
            on_delay(&error);
        }
        if error.code == Code::Busy {
            pause_when_busy().await;
        } else {
            tokio::time::sleep(PAUSE).await;
        }
    }
}

struct Outage {
    /// When the user is told of the outage, or `None` once that has been done.
    speak_at: Option<Instant>,
    give_up_at: Instant,
}

impl Outage {
    fn new(since: Instant) -> Self {
        Self {
            speak_at: Some(since + SPEAK_AFTER),
            give_up_at: since + LONGEST_OUTAGE,
        }
    }
}

pub async fn pause_when_busy() {
    let pause = fastrand::u64(PAUSE_MILLISECONDS_WHEN_BUSY);
    tokio::time::sleep(Duration::from_millis(pause)).await;
}

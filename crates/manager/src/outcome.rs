//! How an attempt's end, or a job's wait, is put to users.

use nix::sys::signal::Signal;
use weir_api::agent::Outcome;
use weir_api::{JobId, Reason, State};

/// As `timeout` gives.
const EXIT_TIME_LIMIT: i32 = 124;

/// As a shell would give it.
pub fn exit_code(outcome: &Outcome) -> Option<i32> {
    match *outcome {
        Outcome::Exited(code) | Outcome::Fault { code, .. } => Some(code),
        Outcome::Signalled(signal) => Some(128 + signal),
        Outcome::TimedOut => Some(EXIT_TIME_LIMIT),
        Outcome::OutOfMemory => Some(128 + Signal::SIGKILL as i32),
        Outcome::Lost | Outcome::Evicted | Outcome::Requeued | Outcome::Deleted | Outcome::CutOff => None,
    }
}

pub fn reason(outcome: &Outcome) -> Option<Reason> {
    Some(match outcome {
        Outcome::Exited(0) => return None,
        Outcome::Exited(code) => Reason::new(Reason::EXIT, format!("exit code {code}")),
        Outcome::Signalled(number) => {
            let name =
                Signal::try_from(*number).map_or(format!("signal {number}"), |signal| signal.to_string());
            Reason::new(Reason::SIGNAL, format!("killed by {name}"))
        }
        Outcome::Evicted => Reason::new("evicted", "stopped to make room for another job"),
        Outcome::Requeued => Reason::new("requeued", "stopped by its owner, to run again"),
        Outcome::Deleted => Reason::new("cancelled", "its pod was deleted"),
        Outcome::TimedOut => {
            Reason::new("time_limit", "stopped at its time limit; raise --time to give it longer")
        }
        Outcome::OutOfMemory => {
            Reason::new("out_of_memory", "killed as it ran out of memory; ask for more with --mem")
        }
        Outcome::CutOff => {
            Reason::new("cut_off", "stopped, as its node was out of touch for longer than its lease")
        }
        Outcome::Fault { cause, .. } => Reason::new("fault", cause),
        Outcome::Lost => {
            Reason::new("lost", "its node or its supervisor died under it; with --retries it would run again")
        }
    })
}

pub fn past_tense(state: State) -> &'static str {
    if state == State::Cancelled { "was cancelled" } else { state.name() }
}

pub fn held(job: JobId) -> Reason {
    Reason::new("held", format!("it is held until `weir release {job}`"))
}

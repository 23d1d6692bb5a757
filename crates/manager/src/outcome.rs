//! How an attempt's end, or a job's wait, is put to users.

use nix::sys::signal::Signal;
use weir_protocol::agent::Outcome;
use weir_protocol::{JobId, Reason, ReasonCode, State};

use crate::storage_limits::Limit;
use crate::store::Progress;

/// As `timeout` gives.
const EXIT_TIME_LIMIT: i32 = 124;

/// As a shell would give it.
pub fn exit_code(outcome: &Outcome) -> Option<i32> {
    match *outcome {
        Outcome::Exited(code) | Outcome::Fault { code, .. } => Some(code),
        Outcome::Signalled(signal) => Some(128 + signal),
        Outcome::TimedOut => Some(EXIT_TIME_LIMIT),
        Outcome::OutOfMemory => Some(128 + Signal::SIGKILL as i32),
        Outcome::Lost
        | Outcome::Evicted
        | Outcome::Requeued
        | Outcome::Deleted
        | Outcome::CutOff => None,
    }
}

pub fn reason(outcome: &Outcome) -> Option<Reason> {
    Some(match outcome {
        Outcome::Exited(0) => return None,
        Outcome::Exited(code) => Reason::new(ReasonCode::Exit, format!("exit code {code}")),
        Outcome::Signalled(number) => {
            let name = Signal::try_from(*number)
                .map_or(format!("signal {number}"), |signal| signal.to_string());
            Reason::new(ReasonCode::Signal, format!("killed by {name}"))
        }
        Outcome::Evicted => {
            Reason::new(ReasonCode::Evicted, "stopped to make room for another job")
        }
        Outcome::Requeued => {
            Reason::new(ReasonCode::Requeued, "stopped by its owner, to run again")
        }
        Outcome::Deleted => Reason::new(ReasonCode::Cancelled, "its pod was deleted"),
        Outcome::TimedOut => Reason::new(
            ReasonCode::TimeLimit,
            "stopped at its time limit; raise --time to give it longer",
        ),
        Outcome::OutOfMemory => {
            let message = "killed as it ran out of memory: it passed its --mem, or had none and was furthest over its \
                           part of a node that ran short; ask for more with --mem";
            Reason::new(ReasonCode::OutOfMemory, message)
        }
        Outcome::CutOff => Reason::new(
            ReasonCode::CutOff,
            "stopped, as its node was out of touch for longer than its lease",
        ),
        Outcome::Fault { cause, .. } => Reason::new(ReasonCode::Fault, cause),
        Outcome::Lost => Reason::new(
            ReasonCode::Lost,
            "its node or its supervisor died under it; with --retries it would run again",
        ),
    })
}

pub fn past_tense(state: State) -> &'static str {
    if state == State::Cancelled {
        "was cancelled"
    } else {
        state.name()
    }
}

pub fn held(job: JobId, progress: &Progress) -> Reason {
    match progress.held_by_admin {
        true => Reason::new(ReasonCode::HeldByAdmin, "an administrator has held it"),
        false => Reason::new(
            ReasonCode::Held,
            format!("it is held until `weir release {job}`"),
        ),
    }
}

pub fn preempted() -> Reason {
    Reason::new(
        ReasonCode::Preempted,
        "stopped to make room for another job, and not to be queued again",
    )
}

pub fn at_storage_limit(limit: Limit) -> Reason {
    let message = match limit {
        Limit::MaxStoredPerUser => {
            "its user's jobs take up all of the policy's `max_stored_per_user`"
        }
        Limit::DiskFloor => {
            "the manager's disk is nearly full, and its user has had their part of what is left"
        }
    };
    Reason::new(ReasonCode::StorageLimit, message)
}

//! The errors of a request that got no answer, and what they tell about repeating it.
//!
//! This is the one place that reads a message's words. All these errors have the code
//! `unavailable`, and some are made by a relay or a manager, which send only an error's JSON. That
//! JSON is public and has no field for the difference, and older releases would not send a new one.
//! So the beginnings below are part of the protocol, and the Python package matches them too.

use std::fmt::Display;

use weir_protocol::{Code, Error};

/// No manager took a connection.
pub const UNREACHABLE: &str = "cannot reach the manager";
/// The managers that took a connection are standing by.
pub const NO_LEADER: &str = "no manager is leading";
/// The directory did not say who the caller is.
pub const LOOK_UP_FAILED: &str = "cannot look up";
/// The cluster took the request, and answers neither that nor a probe of its health.
pub const SILENT: &str = "the cluster does not answer";

/// Whether the request may have got to a manager before this error.
pub fn broke_off(error: &Error) -> bool {
    let was_not_delivered = [UNREACHABLE, NO_LEADER, LOOK_UP_FAILED]
        .iter()
        .any(|beginning| error.message.starts_with(beginning));
    error.code == Code::Unavailable && !was_not_delivered
}

/// Whether the client gave up on a cluster that took the request and never answered.
pub fn is_silence(error: &Error) -> bool {
    error.message.starts_with(SILENT)
}

/// Adds a warning to the error with which a write is given up, if an earlier try may have made it.
pub fn in_doubt(mut error: Error, is_in_doubt: bool) -> Error {
    if is_in_doubt && !broke_off(&error) {
        error.hint += "; an earlier try may have been taken, so check `weir jobs` before you repeat a submission";
    }
    error
}

/// The error for a connection that broke during a request.
pub fn lost(cause: impl Display) -> Error {
    let message = format!("the connection to the cluster broke: {cause}");
    Error::new(
        Code::Unavailable,
        message,
        "check `weir jobs` before you repeat a submission",
    )
}

/// The error for an answer that cannot be read.
pub fn garbled(cause: impl Display) -> Error {
    let hint = "use the same version of weir as the manager does";
    Error::new(
        Code::System,
        format!("the cluster's answer makes no sense: {cause}"),
        hint,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_messages_are_understood() {
        for (message, may_have_arrived) in [
            ("cannot reach the manager at a:1: Connection refused", false),
            ("no manager is leading (a:1 is standing by)", false),
            ("this machine lost the manager: connection closed", true),
        ] {
            let error = Error::new(Code::Unavailable, message, "");
            assert_eq!(broke_off(&error), may_have_arrived, "{message}");
        }
    }
}

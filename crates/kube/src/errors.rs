//! Reads the errors of calls to the API server.

use weir_protocol::{Code, Error};

/// The HTTP status of the API server's answer, or `None` if there was no answer with one.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code).filter(|&code| code != 0),
        _ => None,
    }
}

pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        _ => error.to_string(),
    }
}

pub fn cannot(action: &str, error: &kube::Error) -> Error {
    let message = format!("cannot {action}: {}", describe(error));
    match status_code(error) {
        Some(401 | 403 | 404) => Error::new(
            Code::Forbidden,
            message,
            "apply deploy/kubernetes.yaml, and run as its service account",
        ),
        _ => Error::new(Code::Unavailable, message, "check the API server"),
    }
}

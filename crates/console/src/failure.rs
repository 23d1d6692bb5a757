//! How a command ends when it does not succeed.

use std::io::{self, Write};

use weir_protocol::Error;
use weir_protocol::text::printable;

/// A command's exit code, or why it failed.
pub type Outcome = Result<u8, Failure>;

#[derive(Debug)]
pub enum Failure {
    Error(Error),
    /// Whoever read our output has stopped, as `head` does. That needs no message.
    ClosedPipe,
}

impl Failure {
    /// Prints the error, and returns the exit code.
    pub fn report(self) -> u8 {
        let Self::Error(error) = self else {
            return 128 + nix::libc::SIGPIPE as u8;
        };
        // Messages quote users' text, and only a file's excerpt has line breaks of its own.
        let lines: Vec<_> = error.message.split('\n').map(printable).collect();
        let hint = if error.hint.is_empty() {
            String::new()
        } else {
            format!("hint: {}\n", printable(&error.hint))
        };
        let _ = write!(io::stderr(), "error: {}\n{hint}", lines.join("\n"));
        1
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// For errors in writing our own output.
impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Error::system("write the output", cause).into(),
        }
    }
}

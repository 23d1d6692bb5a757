//! The messages and the exit code with which a command ends early, in Slurm's style.

use std::io::{self, Write};

use weir_console::failure::Failure;
use weir_protocol::text::printable;

/// Slurm's commands exit with -1 when they cannot read their options.
pub const BAD_OPTION: u8 = 255;

#[derive(Debug)]
pub struct SlurmError {
    lines: Vec<Message>,
    code: u8,
    /// Whether the user has chosen the code, by a variable such as `SLURM_EXIT_ERROR`.
    is_code_chosen: bool,
}

#[derive(Debug)]
enum Message {
    /// Printed after the command's name, as in `sbatch: error: ...`.
    Named(String),
    Plain(String),
}

/// Prints `command: message` on standard error.
pub fn log_info(command: &str, message: &str) {
    print_to_stderr(&format!("{command}: {message}"));
}

/// Prints `command: error: message` on standard error, for an error that does not end the command.
pub fn log_error(command: &str, message: &str) {
    print_to_stderr(&format!("{command}: error: {message}"));
}

fn print_to_stderr(line: &str) {
    let line = format!("{}{}", printable(line), weir_console::terminal::line_end());
    // If standard error is closed, there is nowhere left to complain.
    let _ = io::stderr().write_all(line.as_bytes());
}

impl SlurmError {
    pub fn error(message: impl AsRef<str>) -> Self {
        Self::silent(1).and_error(message)
    }

    pub fn fatal(message: &str) -> Self {
        Self::info(format!("fatal: {message}"))
    }

    /// A message with the command's name, but no level.
    pub fn info(message: impl Into<String>) -> Self {
        Self::silent(1).and_info(message)
    }

    /// A message without the command's name.
    pub fn plain(line: impl Into<String>) -> Self {
        Self::silent(1).and_plain(line)
    }

    pub fn silent(code: u8) -> Self {
        Self {
            lines: Vec::new(),
            code,
            is_code_chosen: false,
        }
    }

    /// Refuses something that Weir does not do, and that would change what runs or what is shown.
    pub fn unsupported(what: &str) -> Self {
        Self::error(format!(
            "{what} is not supported by Weir; see its docs/slurm.md"
        ))
    }

    pub fn invalid(option: &str) -> Self {
        Self::error(format!("Invalid --{option} specification")).with_code(BAD_OPTION)
    }

    pub fn and_error(self, message: impl AsRef<str>) -> Self {
        self.and_info(format!("error: {}", message.as_ref()))
    }

    pub fn and_info(mut self, message: impl Into<String>) -> Self {
        self.lines.push(Message::Named(message.into()));
        self
    }

    pub fn and_plain(mut self, line: impl Into<String>) -> Self {
        self.lines.push(Message::Plain(line.into()));
        self
    }

    pub fn with_code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    /// Takes the exit code from an environment variable, which a script sets so as to tell the
    /// command's errors from its program's.
    pub fn with_code_from(self, variable: &str) -> Self {
        match crate::node::env_var(variable) {
            Some(code @ 1..) if self.code != 0 && !self.is_code_chosen => Self {
                code,
                is_code_chosen: true,
                ..self
            },
            _ => self,
        }
    }

    /// The messages on one line, without the command's name.
    pub fn cause(&self) -> String {
        let lines = self.lines.iter().map(|line| match line {
            Message::Named(text) => text.strip_prefix("error: ").unwrap_or(text),
            Message::Plain(text) => text,
        });
        lines.collect::<Vec<_>>().join("; ")
    }

    /// Prints the messages on standard error, and returns the exit code.
    pub fn report(self, command: &str) -> u8 {
        for line in &self.lines {
            match line {
                Message::Named(text) => log_info(command, text),
                Message::Plain(text) => print_to_stderr(text),
            }
        }
        self.code
    }
}

impl From<weir_protocol::Error> for SlurmError {
    fn from(error: weir_protocol::Error) -> Self {
        Self::error(error.to_string())
    }
}

impl From<Failure> for SlurmError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Error(error) => error.into(),
            Failure::ClosedPipe => Self::silent(failure.report()),
        }
    }
}

/// An I/O error here is one in writing the command's own output.
impl From<io::Error> for SlurmError {
    fn from(cause: io::Error) -> Self {
        Failure::from(cause).into()
    }
}

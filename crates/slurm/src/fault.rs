//! How a command ends when it does not go on.

use std::io::{self, Write};

use weir_console::failure::Failure;
use weir_protocol::text::printable;

#[derive(Debug)]
pub struct Fault {
    /// `{}` at the start of a line stands for the command's name.
    lines: Vec<String>,
    code: u8,
    /// The code is one that the user has asked for.
    is_code_chosen: bool,
}

impl Fault {
    pub fn error(message: impl AsRef<str>) -> Self {
        Self::silent(1).and_error(message)
    }

    pub fn fatal(message: &str) -> Self {
        Self::plain(format!("{{}}: fatal: {message}"))
    }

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

    /// For what would change what runs, or what is shown, and that Weir does not do.
    pub fn unsupported(what: &str) -> Self {
        Self::error(format!(
            "{what} is not supported by Weir; see its docs/slurm.md"
        ))
    }

    pub fn invalid(option: &str) -> Self {
        Self::error(format!("Invalid --{option} specification")).with_code(255)
    }

    pub fn and_error(self, message: impl AsRef<str>) -> Self {
        self.and_plain(format!("{{}}: error: {}", message.as_ref()))
    }

    pub fn and_plain(mut self, line: impl Into<String>) -> Self {
        self.lines.push(line.into());
        self
    }

    pub fn with_code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    /// As a script may have asked, so as to tell the command's errors from its program's.
    pub fn with_code_from(self, variable: &str) -> Self {
        match crate::node::variable(variable) {
            Some(code @ 1..) if self.code != 0 && !self.is_code_chosen => Self {
                code,
                is_code_chosen: true,
                ..self
            },
            _ => self,
        }
    }

    /// What it says, without the command's name.
    pub fn cause(&self) -> String {
        let lines = self
            .lines
            .iter()
            .map(|line| line.trim_start_matches("{}: error: "));
        lines.collect::<Vec<_>>().join("; ")
    }

    pub fn report(self, name: &str) -> u8 {
        for line in self.lines {
            let line = line
                .strip_prefix("{}")
                .map_or(line.clone(), |rest| format!("{name}{rest}"));
            let _ = io::stderr().write_all(
                format!("{}{}", printable(&line), weir_console::terminal::line_end()).as_bytes(),
            );
        }
        self.code
    }
}

impl From<weir_protocol::Error> for Fault {
    fn from(error: weir_protocol::Error) -> Self {
        Self::error(error.to_string())
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Error(error) => error.into(),
            Failure::ClosedPipe => Self::silent(failure.report()),
        }
    }
}

/// For errors in writing our own output.
impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Failure::from(cause).into()
    }
}

//! The user's terminal, while a task has it through `weir run`.

use std::io::{self, IsTerminal};
use std::sync::Mutex;

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};
use weir_protocol::TerminalSize;

/// The settings to restore, while the terminal is raw.
static SAVED_SETTINGS: Mutex<Option<Termios>> = Mutex::new(None);

/// The traditional size, for a terminal that reports none.
const DEFAULT_SIZE: TerminalSize = TerminalSize {
    rows: 24,
    columns: 80,
};

/// Whether all three streams are a terminal, and we are in its foreground.
pub fn is_ours() -> bool {
    io::stdout().is_terminal()
        && io::stderr().is_terminal()
        && tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp())
}

pub fn size() -> TerminalSize {
    match tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 => TerminalSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
        _ => DEFAULT_SIZE,
    }
}

/// In raw mode every key goes to the task, whose own terminal acts on it.
pub fn make_raw() {
    let Ok(saved) = tcgetattr(io::stdin()) else {
        return;
    };
    let mut raw = saved.clone();
    raw.make_raw();
    if tcsetattr(io::stdin(), OptionalActions::Drain, &raw).is_ok() {
        *SAVED_SETTINGS.lock().expect("no holder panics") = Some(saved);
    }
}

pub fn restore() {
    let mut saved = SAVED_SETTINGS.lock().expect("no holder panics");
    if let Some(settings) = saved.take() {
        // The terminal may have been hung up.
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &settings);
    }
}

/// What ends a line of our own.
pub fn line_end() -> &'static str {
    if SAVED_SETTINGS.lock().expect("no holder panics").is_some() {
        "\r\n"
    } else {
        "\n"
    }
}

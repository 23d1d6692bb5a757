//! The user's terminal, while a task has it through `weir run`.

use std::io::{self, IsTerminal};
use std::sync::Mutex;

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};
use weir_protocol::TerminalSize;

static USUAL: Mutex<Option<Termios>> = Mutex::new(None);

/// All three streams are a terminal, and we are in its foreground.
pub fn is_ours() -> bool {
    io::stdout().is_terminal()
        && io::stderr().is_terminal()
        && tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp())
}

pub fn size() -> TerminalSize {
    let size = tcgetwinsize(io::stdin())
        .ok()
        .filter(|size| size.ws_col > 0);
    size.map_or(
        TerminalSize {
            rows: 24,
            columns: 80,
        },
        |size| TerminalSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
    )
}

/// Every key then goes to the task, whose own terminal acts on it.
pub fn make_raw() {
    let Ok(usual) = tcgetattr(io::stdin()) else {
        return;
    };
    let mut raw = usual.clone();
    raw.make_raw();
    if tcsetattr(io::stdin(), OptionalActions::Drain, &raw).is_ok() {
        *USUAL.lock().expect("no holder panics") = Some(usual);
    }
}

pub fn restore() {
    // It may have been hung up.
    let _ = USUAL
        .lock()
        .expect("no holder panics")
        .take()
        .map(|usual| tcsetattr(io::stdin(), OptionalActions::Drain, &usual));
}

/// What ends a line of our own.
pub fn line_end() -> &'static str {
    if USUAL.lock().expect("no holder panics").is_some() {
        "\r\n"
    } else {
        "\n"
    }
}

//! Printing. Whatever passes through here is shown as text, and cannot steer the terminal.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;
pub use weir_console::note;
pub use weir_protocol::describe::elapsed;
use weir_protocol::text::printable;
pub use weir_protocol::units::{show_instant as instant, show_seconds as span};

/// The spaces between one column of a table and the next.
const COLUMN_GAP: usize = 2;
/// A table can have a row for every job in the history, so it is written in large pieces.
const TABLE_BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON: CPUs in cores, memory in bytes, times in seconds
    #[arg(long)]
    pub json: bool,
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

pub fn line(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(text))
}

pub fn table<const N: usize>(
    header: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let width = |cell: &String| {
        if cell.is_ascii() {
            cell.len()
        } else {
            cell.width()
        }
    };
    let mut rows: Vec<_> = rows.into_iter().collect();
    for cell in rows.iter_mut().flatten() {
        if let Cow::Owned(escaped) = printable(cell) {
            *cell = escaped;
        }
    }
    let header = header.map(|header| header.map(String::from));
    let mut widths = [0; N];
    for row in header.iter().chain(&rows) {
        for (cell, widest) in row.iter().zip(&mut widths) {
            *widest = width(cell).max(*widest);
        }
    }

    let spaces = " ".repeat(widths.into_iter().max().unwrap_or(0) + COLUMN_GAP);
    let mut out = BufWriter::with_capacity(TABLE_BUFFER_BYTES, io::stdout().lock());
    let mut text = String::new();
    for row in header.iter().chain(&rows) {
        text.clear();
        for (cell, widest) in row.iter().zip(widths) {
            text.push_str(cell);
            text.push_str(&spaces[width(cell)..widest + COLUMN_GAP]);
        }
        writeln!(out, "{}", text.trim_end_matches(' '))?;
    }
    out.flush()
}

//! Printing. Whatever passes through here is shown as text, and cannot steer the terminal.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;
pub use weir_console::note;
pub use weir_protocol::describe::elapsed;
use weir_protocol::text::printable;
pub use weir_protocol::units::{show_instant as instant, show_seconds as span};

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
    let escape = |cell: &mut String| {
        if let Cow::Owned(escaped) = printable(cell) {
            *cell = escaped;
        }
    };
    let width = |cell: &String| {
        if cell.is_ascii() {
            cell.len()
        } else {
            cell.width()
        }
    };
    let (header, mut rows) = (
        header.map(|header| header.map(String::from)),
        rows.into_iter().collect::<Vec<_>>(),
    );
    rows.iter_mut().flatten().for_each(escape);
    let rows = header.iter().chain(&rows);
    let widths = rows.clone().fold([0; N], |widths, row| {
        std::array::from_fn(|at| width(&row[at]).max(widths[at]))
    });
    let (mut out, mut text) = (
        BufWriter::with_capacity(1 << 16, io::stdout().lock()),
        String::new(),
    );
    let spaces = " ".repeat(widths.into_iter().max().unwrap_or(0) + 2);
    for row in rows {
        text.clear();
        for (cell, widest) in row.iter().zip(widths) {
            text.push_str(cell);
            text.push_str(&spaces[width(cell)..widest + 2]);
        }
        writeln!(out, "{}", text.trim_end_matches(' '))?;
    }
    out.flush()
}

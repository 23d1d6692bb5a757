//! Printing. Whatever passes through here is shown as text, and cannot steer the terminal.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use unicode_width::UnicodeWidthStr;
use weir_api::text::{OsText, printable};
use weir_api::units;
pub use weir_console::note;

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
    let width = |cell: &String| if cell.is_ascii() { cell.len() } else { cell.width() };
    let (header, mut rows) =
        (header.map(|header| header.map(String::from)), rows.into_iter().collect::<Vec<_>>());
    rows.iter_mut().flatten().for_each(escape);
    let rows = header.iter().chain(&rows);
    let widths =
        rows.clone().fold([0; N], |widths, row| std::array::from_fn(|at| width(&row[at]).max(widths[at])));
    let (mut out, mut text) = (BufWriter::with_capacity(1 << 16, io::stdout().lock()), String::new());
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

pub fn span(seconds: f64) -> String {
    units::show_duration(Duration::from_secs_f64(seconds.max(0.0)))
}

/// How long something has taken, or took.
pub fn elapsed(from: f64, until: Option<f64>) -> String {
    span(until.unwrap_or_else(|| units::seconds(units::now())) - from)
}

pub fn instant(seconds: f64) -> String {
    let timestamp = jiff::Timestamp::from_second(seconds as i64).unwrap_or_default();
    timestamp.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// As it would be typed.
pub fn command(arguments: &[OsText]) -> String {
    let quote = |argument: &OsText| shlex::try_quote(&argument.lossy()).unwrap_or_default().into_owned();
    arguments.iter().map(quote).collect::<Vec<_>>().join(" ")
}

//! Printing. Whatever passes through here is shown as text, and cannot steer the terminal.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use unicode_width::UnicodeWidthStr;
use weir_api::text::{OsText, printable};
use weir_api::units;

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

/// A remark beside the output proper. It is not worth failing for.
pub fn note(text: &str) {
    let _ = io::stderr()
        .write_all(format!("weir: {}{}", printable(text), crate::terminal::line_end()).as_bytes());
}

pub fn table<const N: usize>(
    header: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let escaped = |cell: String| match printable(&cell) {
        Cow::Owned(escaped) => escaped,
        Cow::Borrowed(_) => cell,
    };
    let width = |cell: &String| if cell.is_ascii() { cell.len() } else { cell.width() };
    let rows: Vec<_> = header
        .map(|header| header.map(String::from))
        .into_iter()
        .chain(rows)
        .map(|row| row.map(escaped))
        .collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let mut text = String::new();
    for row in &rows {
        for (cell, widest) in row.iter().zip(widths) {
            text.push_str(cell);
            text.extend(std::iter::repeat_n(' ', widest + 2 - width(cell)));
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    io::stdout().write_all(text.as_bytes())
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

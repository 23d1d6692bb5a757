//! The format of sacct, sshare and sacctmgr: `JobID,State%20`, padded or parsable.

use std::io::{self, BufWriter, Write};

use weir_protocol::text::printable;

use super::Text;
use crate::error::SlurmError;
use crate::getopt::Options;

/// Bounds the width that a user may ask for, and so the memory that a line takes.
const MAX_WIDTH: i32 = 4096;

pub struct Column<R> {
    pub name: &'static str,
    /// As in printf, a negative width aligns the text to the left.
    width: i32,
    value: fn(&R) -> Text<'_>,
}

pub const fn column<R>(name: &'static str, width: i32, value: fn(&R) -> Text<'_>) -> Column<R> {
    Column { name, width, value }
}

/// The columns that were chosen, each with its width.
pub struct Columns<R: 'static>(Vec<(&'static Column<R>, i32)>);

impl<R> Columns<R> {
    /// Reads words such as `State%20`. A name may be shortened, and then means the first column
    /// that starts with it.
    pub fn choose(words: &[&str], all: &'static [Column<R>]) -> Result<Self, SlurmError> {
        let key = |column: &Column<R>| column.name.to_lowercase().replace(' ', "");
        let mut chosen = Vec::new();
        for word in words {
            let (name, width) = crate::values::split_optional(word, '%');
            let name = name.to_lowercase();
            let exact = all.iter().find(|column| key(column) == name);
            let found = exact.or_else(|| all.iter().find(|column| key(column).starts_with(&name)));
            let Some(column) = found else {
                return Err(SlurmError::error(format!(
                    "Invalid field requested: \"{word}\""
                )));
            };
            let width = match width.and_then(|width| width.parse::<i32>().ok()) {
                None | Some(0) => column.width,
                Some(width) => width.clamp(-MAX_WIDTH, MAX_WIDTH),
            };
            chosen.push((column, width));
        }
        Ok(Self(chosen))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(column, _)| column.name == name)
    }

    pub fn print(&self, rows: &[R], options: &Options) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let parsable = options.last_of(&["parsable", "parsable2"]);
        let separator = options.get("delimiter").unwrap_or("|");
        let mut print_line = |cells: Vec<Text>, cut_mark: &str| {
            let cells = cells.iter().map(|cell| printable(cell));
            let Some((style, _)) = parsable else {
                let fitted = cells
                    .zip(&self.0)
                    .map(|(cell, &(_, width))| fit(&cell, width, cut_mark));
                return writeln!(out, "{}", fitted.collect::<String>());
            };
            let end = if style == "parsable" { separator } else { "" };
            writeln!(out, "{}{end}", cells.collect::<Vec<_>>().join(separator))
        };
        if !options.has("noheader") {
            let names = self.0.iter().map(|(column, _)| column.name.into());
            print_line(names.collect(), "")?;
            if parsable.is_none() {
                let rules = self
                    .0
                    .iter()
                    .map(|(_, width)| "-".repeat(width.unsigned_abs() as usize).into());
                print_line(rules.collect(), "")?;
            }
        }
        for row in rows {
            let cells = self.0.iter().map(|(column, _)| (column.value)(row));
            print_line(cells.collect(), "+")?;
        }
        out.flush()
    }
}

/// Pads a cell to a width, or cuts it and ends it with `cut_mark`. A space follows.
fn fit(cell: &str, width: i32, cut_mark: &str) -> String {
    let size = width.unsigned_abs() as usize;
    if cell.chars().count() > size {
        let kept = size - cut_mark.len();
        format!("{cell:.kept$}{cut_mark} ")
    } else if width < 0 {
        format!("{cell:<size$} ")
    } else {
        format!("{cell:>size$} ")
    }
}

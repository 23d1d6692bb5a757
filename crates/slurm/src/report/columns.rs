//! The format of sacct, sshare and sacctmgr: `JobID,State%20`, padded or parsable.

use std::io::{self, BufWriter, Write};

use weir_protocol::text::printable;

use super::Text;
use crate::fault::Fault;
use crate::getopt::Given;

const WIDEST: i32 = 4096;

pub struct Column<R> {
    pub name: &'static str,
    /// Negative to pad on the right.
    width: i32,
    value: fn(&R) -> Text<'_>,
}

pub const fn column<R>(name: &'static str, width: i32, value: fn(&R) -> Text<'_>) -> Column<R> {
    Column { name, width, value }
}

pub struct Columns<R: 'static>(Vec<(&'static Column<R>, i32)>);

impl<R> Columns<R> {
    /// A name may be shortened, and then means the first that starts so.
    pub fn choose(names: &[&str], all: &'static [Column<R>]) -> Result<Self, Fault> {
        let choose = |word: &&str| {
            let (name, width) = word.split_once('%').map_or((*word, None), |(name, width)| {
                (name, width.parse::<i32>().ok())
            });
            let (name, plain) = (name.to_lowercase(), |column: &Column<R>| {
                column.name.to_lowercase().replace(' ', "")
            });
            let column = all
                .iter()
                .find(|column| plain(column) == name)
                .or_else(|| all.iter().find(|column| plain(column).starts_with(&name)));
            let column = column
                .ok_or_else(|| Fault::error(format!("Invalid field requested: \"{word}\"")))?;
            Ok((
                column,
                width
                    .filter(|&width| width != 0)
                    .unwrap_or(column.width)
                    .clamp(-WIDEST, WIDEST),
            ))
        };
        names.iter().map(choose).collect::<Result<_, _>>().map(Self)
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        self.0
            .iter()
            .any(|(column, _)| names.contains(&column.name))
    }

    pub fn print(&self, rows: &[R], given: &Given) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let (style, separator) = (
            given
                .last_of(&["parsable", "parsable2"])
                .map(|(name, _)| name),
            given.get("delimiter").unwrap_or("|"),
        );
        let mut line = |cells: Vec<Text>, mark: &str| {
            let cells = cells.iter().map(|cell| printable(cell));
            let fit = |(cell, &(_, width)): (Text, &(_, i32))| match width.unsigned_abs() as usize {
                size if cell.chars().count() > size => {
                    format!("{cell:.0$}{mark} ", size - mark.len())
                }
                size if width < 0 => format!("{cell:<size$} "),
                size => format!("{cell:>size$} "),
            };
            match style {
                None => writeln!(out, "{}", cells.zip(&self.0).map(fit).collect::<String>()),
                Some(style) => writeln!(
                    out,
                    "{}{}",
                    cells.collect::<Vec<_>>().join(separator),
                    if style == "parsable" { separator } else { "" }
                ),
            }
        };
        if !given.has("noheader") {
            line(
                self.0
                    .iter()
                    .map(|(column, _)| column.name.into())
                    .collect(),
                "",
            )?;
            if style.is_none() {
                line(
                    self.0
                        .iter()
                        .map(|(_, width)| "-".repeat(width.unsigned_abs() as usize).into())
                        .collect(),
                    "",
                )?;
            }
        }
        rows.iter().try_for_each(|row| {
            line(
                self.0
                    .iter()
                    .map(|(column, _)| (column.value)(row))
                    .collect(),
                "+",
            )
        })?;
        out.flush()
    }
}

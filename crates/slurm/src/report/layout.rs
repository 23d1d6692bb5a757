//! The formats of squeue and sinfo: `-o "%.8i %j"` and `-O jobid,name:.20`.

use std::io::{self, BufWriter, Write};

use weir_protocol::text::printable;

use super::Text;
use crate::fault::Fault;

const WIDEST: usize = 4096;

pub struct Field<R> {
    /// A space if it has none.
    pub letter: char,
    pub name: &'static str,
    pub title: &'static str,
    pub value: fn(&R) -> Text<'_>,
}

pub const fn field<R>(
    letter: char,
    name: &'static str,
    title: &'static str,
    value: fn(&R) -> Text<'_>,
) -> Field<R> {
    Field {
        letter,
        name,
        title,
        value,
    }
}

pub struct Cell<R: 'static> {
    pub field: &'static Field<R>,
    /// 0 for as wide as it is.
    pub width: usize,
    is_right: bool,
    suffix: String,
}

pub struct Layout<R: 'static> {
    prefix: String,
    pub cells: Vec<Cell<R>>,
}

/// `.18` and what follows it.
fn size(text: &str) -> (usize, bool, &str) {
    let digits = text.strip_prefix('.').unwrap_or(text);
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    (
        digits[..digits.len() - rest.len()]
            .parse()
            .unwrap_or(0)
            .min(WIDEST),
        text.starts_with('.'),
        rest,
    )
}

impl<R> Layout<R> {
    pub fn short(format: &str, fields: &'static [Field<R>]) -> Result<Self, Fault> {
        if format == "%all" {
            let all = fields
                .iter()
                .filter(|field| field.letter != ' ')
                .map(|field| format!("%{}", field.letter));
            return Self::short(&all.collect::<Vec<_>>().join("|"), fields);
        }
        let mut parts = format.split('%');
        let prefix = parts.next().unwrap_or_default().into();
        let cell = |part: &str| {
            let (width, is_right, rest) = size(part.trim_start_matches('-'));
            let field = fields
                .iter()
                .find(|field| field.letter != ' ' && rest.starts_with(field.letter));
            let field = field.ok_or_else(|| {
                Fault::unsupported(&format!(
                    "The format %{}",
                    rest.chars().next().unwrap_or(' ')
                ))
            })?;
            Ok(Cell {
                field,
                width,
                is_right,
                suffix: rest[1..].into(),
            })
        };
        Ok(Self {
            prefix,
            cells: parts
                .filter(|part| !part.is_empty())
                .map(cell)
                .collect::<Result<_, Fault>>()?,
        })
    }

    pub fn long(format: &str, fields: &'static [Field<R>]) -> Result<Self, Fault> {
        let cell = |part: &str| {
            let (name, rest) = part.split_once(':').unwrap_or((part, "20"));
            let (width, is_right, suffix) = size(rest);
            let field = fields
                .iter()
                .find(|field| field.name.eq_ignore_ascii_case(name.trim()));
            Ok(Cell {
                field: field.ok_or_else(|| Fault::unsupported(&format!("The field {name}")))?,
                width,
                is_right,
                suffix: suffix.into(),
            })
        };
        Ok(Self {
            prefix: String::new(),
            cells: format
                .split(',')
                .filter(|part| !part.is_empty())
                .map(cell)
                .collect::<Result<_, Fault>>()?,
        })
    }

    /// Makes a column as wide as its widest value, if that is more.
    pub fn widen(&mut self, letter: char, rows: &[R]) {
        for cell in self
            .cells
            .iter_mut()
            .filter(|cell| cell.field.letter == letter && cell.width > 0)
        {
            cell.width = rows
                .iter()
                .map(|row| (cell.field.value)(row).chars().count())
                .fold(cell.width, usize::max);
        }
    }

    pub fn print(&self, rows: &[R], has_header: bool) -> io::Result<()> {
        let (mut out, spaces) = (
            BufWriter::with_capacity(1 << 16, io::stdout().lock()),
            [b' '; WIDEST],
        );
        for row in has_header
            .then_some(None)
            .into_iter()
            .chain(rows.iter().map(Some))
        {
            out.write_all(self.prefix.as_bytes())?;
            for Cell {
                field,
                width,
                is_right,
                suffix,
            } in &self.cells
            {
                let value = row.map_or(field.title.into(), field.value);
                let value = printable(&value);
                let end = (*width > 0 && value.len() > *width)
                    .then(|| value.char_indices().nth(*width))
                    .flatten();
                let value = &value[..end.map_or(value.len(), |(end, _)| end)];
                let padding = &spaces[..width.saturating_sub(value.chars().count())];
                let parts = if *is_right {
                    [padding, value.as_bytes()]
                } else {
                    [value.as_bytes(), padding]
                };
                parts
                    .into_iter()
                    .chain([suffix.as_bytes()])
                    .try_for_each(|part| out.write_all(part))?;
            }
            out.write_all(b"\n")?;
        }
        out.flush()
    }
}

/// By letters, such as `P,-t`. Numbers sort as numbers.
pub fn sort<R>(rows: &mut [R], keys: &str, fields: &[Field<R>]) -> Result<(), Fault> {
    for key in keys.split(',').filter(|key| !key.is_empty()).rev() {
        let letter = key.trim_start_matches(['+', '-', '#']);
        let field = fields
            .iter()
            .find(|field| letter.len() == 1 && letter.starts_with(field.letter));
        let field = field.ok_or_else(|| Fault::unsupported(&format!("Sorting by {key}")))?;
        let order = |row: &R| {
            let value = (field.value)(row);
            let numbers: Vec<_> = value
                .split(['_', ':', '-'])
                .map_while(|part| part.parse::<u64>().ok())
                .collect();
            (
                if field.letter == 'i' {
                    0
                } else {
                    numbers.len()
                },
                numbers,
                value.into_owned(),
            )
        };
        match key.starts_with('-') {
            true => rows.sort_by_cached_key(|row| std::cmp::Reverse(order(row))),
            false => rows.sort_by_cached_key(order),
        }
    }
    Ok(())
}

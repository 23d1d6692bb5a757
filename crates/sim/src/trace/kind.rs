//! Tells the kinds of file apart by their first lines. The name counts only where those say
//! nothing.

use std::path::Path;

use weir_protocol::Error;

use super::sacct_columns::{DUMP_HINT, header_separator};
use super::text::lines;

/// A log may have a title above it. A file that has shown no kind after this many lines is taken to
/// be none.
const MAX_TITLE_LINES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Scenario,
    Swf,
    Sacct,
}

/// A file's kind, and how many lines come before the one that shows it.
pub fn of(path: &Path, head: &str) -> Result<(Kind, usize), Error> {
    let name = path.display().to_string();
    let mut meaningful = lines(head)
        .enumerate()
        .filter(|(_, line)| !is_blank(line) && !is_comment(line))
        .peekable();
    let Some(&(first, _)) = meaningful.peek() else {
        return Err(Error::invalid(
            format!("{name} is empty"),
            "give a scenario, an SWF log or a sacct dump",
        ));
    };
    let is_text = |(_, line): &(usize, &str)| !line.contains('\0');
    let mut candidates = meaningful.take(MAX_TITLE_LINES + 1).take_while(is_text);
    let found = candidates.find_map(|(above, line)| Some((of_line(line.trim())?, above)));
    if let Some(found) = found {
        return Ok(found);
    }
    let lowercase = name.to_lowercase();
    match lowercase.trim_end_matches(".gz").rsplit('.').next() {
        Some("toml") => Ok((Kind::Scenario, 0)),
        Some("swf") => Ok((Kind::Swf, 0)),
        _ => Err(Error::invalid(
            format!(
                "{name}, line {}: this is not a scenario, an SWF log or a sacct dump",
                first + 1
            ),
            format!("give one as text, plain or gzipped; for Slurm, {DUMP_HINT}"),
        )),
    }
}

pub fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

/// A spreadsheet saves a blank row as its separators alone.
pub fn is_blank(line: &str) -> bool {
    line.chars()
        .all(|c| c.is_whitespace() || "|;,\"\u{1a}".contains(c))
}

/// The kind of file that a line shows. Whatever could be a row counts as one, however damaged, or
/// it would pass for a title and be lost.
fn of_line(line: &str) -> Option<Kind> {
    let numbers = line
        .split([' ', '\t', ',', ';'])
        .filter(|word| word.parse::<f64>().is_ok())
        .count();
    let cells = line
        .split('|')
        .filter(|cell| !cell.trim().is_empty())
        .count();
    if line.starts_with(';') && header_separator(line) != Some(';') {
        Some(Kind::Swf)
    } else if is_toml(line) {
        Some(Kind::Scenario)
    } else if cells > 3 || header_separator(line).is_some() {
        Some(Kind::Sacct)
    } else {
        (numbers > 3 || numbers == line.split_whitespace().count()).then_some(Kind::Swf)
    }
}

fn is_toml(line: &str) -> bool {
    let is_key = |key: &str| {
        let is_quoted_group = key.starts_with("groups.") && key.contains(['"', '\'']);
        let is_bare = key
            .chars()
            .all(|c| c.is_alphanumeric() || "_-.".contains(c));
        is_quoted_group || (is_bare && !key.is_empty())
    };
    let code = line.split('#').next().unwrap_or_default().trim();
    match code.strip_prefix('[') {
        Some(table) => is_key(table.trim_matches(['[', ']', ' '])),
        // Spreadsheets name their separator with `sep=`.
        None => code
            .split_once('=')
            .is_some_and(|(key, _)| is_key(key.trim()) && key != "sep"),
    }
}

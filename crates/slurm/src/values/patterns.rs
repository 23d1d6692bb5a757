//! File name patterns, such as `slurm-%A_%4a.out`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use weir_protocol::JobId;
use weir_protocol::text::OsText;

use super::split_digits;

/// Slurm's `NO_VAL`, which it shows as the index of a job that is not an array.
pub const NO_INDEX: u32 = u32::MAX - 1;
/// Slurm pads a number in a file name to no more digits than this.
const MAX_DIGITS: usize = 10;

/// What the placeholders of a pattern stand for.
#[derive(Clone, Copy, Default)]
pub struct Placeholders<'a> {
    pub job: JobId,
    pub array_job: JobId,
    pub index: Option<u32>,
    /// `None` for the batch script.
    pub step: Option<u32>,
    pub rank: u32,
    pub node_number: u32,
    pub node: &'a str,
    pub user: &'a str,
    pub name: &'a str,
}

/// Whether a pattern has a placeholder with one of these letters.
pub fn has_any(pattern: &OsText, letters: &str) -> bool {
    let text = pattern.lossy().replace("%%", "");
    text.split('%').skip(1).any(|after_percent| {
        let (_width, placeholder) = split_digits(after_percent);
        placeholder.starts_with(|c| letters.contains(c))
    })
}

pub fn expand(pattern: &OsText, values: Placeholders) -> PathBuf {
    let mut path = Vec::new();
    if pattern.0.contains(&b'\\') {
        // A backslash turns the placeholders off.
        path.extend(pattern.0.iter().filter(|&&byte| byte != b'\\'));
    } else {
        // A placeholder is ASCII, so it lies within one stretch of valid text.
        for chunk in pattern.0.utf8_chunks() {
            path.extend(expand_text(chunk.valid(), values).bytes());
            path.extend(chunk.invalid());
        }
    }
    OsString::from_vec(path).into()
}

fn expand_text(pattern: &str, values: Placeholders) -> String {
    let mut path = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        let (width, placeholder) = split_digits(after);
        let width = width.parse().unwrap_or(0).min(MAX_DIGITS);
        let padded = |number: u64| format!("{number:0width$}");
        let value = match placeholder.chars().next() {
            Some('%') => "%".into(),
            Some('j') => padded(values.job),
            Some('J') => match values.step {
                Some(step) => format!("{}.{step}", padded(values.job)),
                None => padded(values.job),
            },
            Some('A') => padded(values.array_job),
            Some('a') => padded(values.index.unwrap_or(NO_INDEX).into()),
            Some('s') => values
                .step
                .map_or("batch".into(), |step| padded(step.into())),
            Some('t') => padded(values.rank.into()),
            Some('n') => padded(values.node_number.into()),
            Some('N') => values.node.split('.').next().unwrap_or_default().into(),
            Some('u') => values.user.into(),
            Some('x') => values.name.into(),
            _ => {
                path.extend([before, "%"]);
                rest = after;
                continue;
            }
        };
        path.extend([before, &value]);
        rest = &placeholder[1..];
    }
    path + rest
}

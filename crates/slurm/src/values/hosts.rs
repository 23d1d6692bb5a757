//! Hostlists, such as `n[01-03,7],x`.

use std::cmp::Ordering;

use super::show_ranges;

/// A short list can name billions of hosts, so this bounds the memory that expanding one takes.
const MAX_HOSTS: usize = 100_000;
/// No host name is longer, and every expanded host gets a copy of the text.
const MAX_NAME_BYTES: usize = 256;
/// Bounds the zeros that pad each number of a range.
const MAX_DIGITS: usize = 16;

/// Returns `None` if the list is malformed, or names too many hosts.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut hosts = Vec::new();
    for mut item in super::ids::split(list) {
        let mut names = vec![String::new()];
        while let Some((prefix, rest)) = item.split_once('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = expand_ranges(ranges, (MAX_HOSTS - hosts.len()) / names.len())?;
            if names[0].len() + prefix.len() > MAX_NAME_BYTES || prefix.contains(']') {
                return None;
            }
            let mut longer = Vec::new();
            for name in &names {
                longer.extend(
                    numbers
                        .iter()
                        .map(|number| format!("{name}{prefix}{number}")),
                );
            }
            names = longer;
            item = rest;
        }
        if item.len() > MAX_NAME_BYTES || item.contains(']') || hosts.len() >= MAX_HOSTS {
            return None;
        }
        hosts.extend(names.into_iter().map(|name| name + item));
    }
    Some(hosts)
}

/// Expands `01-03,7`, keeping the leading zeros. Returns `None` for more than `most` numbers.
fn expand_ranges(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (from, to) = range.split_once('-').unwrap_or((range, range));
        let first: u32 = from.parse().ok()?;
        let last: u32 = to.parse().ok()?;
        let width = from.len();
        let span = last.checked_sub(first)? as usize;
        if width > MAX_DIGITS || span >= most - numbers.len() {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// Splits a name into its prefix, and the number at its end with the count of that number's digits.
fn split(name: &str) -> (&str, Option<(u32, usize)>) {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &name[prefix.len()..];
    match digits.parse() {
        Ok(number) if digits.len() <= MAX_DIGITS => (prefix, Some((number, digits.len()))),
        _ => (name, None),
    }
}

/// Orders names as Slurm lists them, with `n9` before `n10`.
pub fn compare(a: &str, b: &str) -> Ordering {
    split(a).cmp(&split(b))
}

/// Makes a hostlist. The names keep their order, as a job's first node is the one that runs its
/// script.
pub fn compress<T: AsRef<str>>(names: &[T]) -> String {
    let mut parts = Vec::new();
    let mut rest = names;
    while let Some(first) = rest.first().map(AsRef::as_ref) {
        let (prefix, number) = split(first);
        let width = match number {
            Some((_, digits)) if first[prefix.len()..].starts_with('0') => digits,
            _ => 1,
        };
        // A name joins the brackets if it has the same prefix and the same padding.
        let number_if_alike = |name: &T| {
            let (own_prefix, number) = split(name.as_ref());
            let (number, digits) = number?;
            let is_alike = own_prefix == prefix && digits == width.max(number.to_string().len());
            is_alike.then_some(u64::from(number))
        };
        let numbers: Vec<_> = rest.iter().map_while(number_if_alike).collect();
        rest = &rest[numbers.len().max(1)..];
        if numbers.len() < 2 {
            parts.push(first.into());
        } else {
            let ranges = show_ranges(numbers, width, usize::MAX);
            parts.push(format!("{prefix}[{ranges}]"));
        }
    }
    parts.join(",")
}

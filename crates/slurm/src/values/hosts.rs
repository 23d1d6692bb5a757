//! Host lists, such as `n[01-03,7],x`.

use super::show_ranges;

const MAX_HOSTS: usize = 100_000;
const MAX_NAME_BYTES: usize = 256;

/// `None` if it is malformed, or names too many.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut hosts = Vec::new();
    for mut item in super::ids::split(list) {
        let mut names = vec![String::new()];
        while let Some((start, rest)) = item.split_once('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges, (MAX_HOSTS - hosts.len()) / names.len())?;
            (names[0].len() + start.len() <= MAX_NAME_BYTES && !start.contains(']'))
                .then_some(())?;
            names = names
                .iter()
                .flat_map(|name| {
                    numbers
                        .iter()
                        .map(move |number| format!("{name}{start}{number}"))
                })
                .collect();
            item = rest;
        }
        (item.len() <= MAX_NAME_BYTES && !item.contains(']') && hosts.len() < MAX_HOSTS)
            .then_some(())?;
        hosts.extend(names.into_iter().map(|name| name + item));
    }
    Some(hosts)
}

fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (from, to) = range.split_once('-').unwrap_or((range, range));
        let (first, last, width): (u32, u32, _) =
            (from.parse().ok()?, to.parse().ok()?, from.len());
        (width <= 16 && (last.checked_sub(first)? as usize) < most - numbers.len()).then_some(())?;
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// A name as its stem, and the number at its end with that number's digits.
pub fn split(name: &str) -> (&str, Option<(u32, usize)>) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    name[stem.len()..]
        .parse()
        .ok()
        .filter(|_| name.len() - stem.len() <= 16)
        .map_or((name, None), |number| {
            (stem, Some((number, name.len() - stem.len())))
        })
}

/// It keeps their order, as a job's first node is the one that runs its script.
pub fn compress<T: AsRef<str>>(names: &[T]) -> String {
    let (mut parts, mut rest) = (Vec::new(), names);
    while let Some(first) = rest.first().map(AsRef::as_ref) {
        let (stem, number) = split(first);
        let width = number
            .filter(|_| first[stem.len()..].starts_with('0'))
            .map_or(1, |(_, digits)| digits);
        let alike = |name: &T| match split(name.as_ref()) {
            (own, Some((number, digits)))
                if own == stem && digits == width.max(number.to_string().len()) =>
            {
                Some(u64::from(number))
            }
            _ => None,
        };
        let numbers: Vec<_> = rest.iter().map_while(alike).collect();
        rest = &rest[numbers.len().max(1)..];
        parts.push(if numbers.len() < 2 {
            first.into()
        } else {
            format!("{stem}[{}]", show_ranges(numbers, width, usize::MAX))
        });
    }
    parts.join(",")
}

//! Values as Slurm spells them.

pub mod gpu_binding;
pub mod hosts;
pub mod ids;
pub mod patterns;
pub mod time;

use nix::sys::signal::Signal;

/// MiB, rounded up, from a whole number with K, M, G or T.
pub fn mebibytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let number: u64 = number.parse().ok().filter(|&number| number < 1 << 40)?;
    let size = match unit.to_ascii_uppercase().as_str() {
        "K" | "KB" => number.div_ceil(1024),
        "" | "M" | "MB" => number,
        "G" | "GB" => number << 10,
        "T" | "TB" => number << 20,
        _ => return None,
    };
    (size < 1 << 40).then_some(size)
}

/// In a larger unit only if that loses nothing.
pub fn show_mebibytes(size: u64) -> String {
    let (mut size, mut units) = (size as f64, ["M", "G", "T", "P"].as_slice());
    while size >= 1024.0 && size % 512.0 == 0.0 && units.len() > 1 {
        (size, units) = (size / 1024.0, &units[1..]);
    }
    if size == 0.0 {
        "0".into()
    } else {
        format!(
            "{size:.*}{}",
            if size.fract() == 0.0 { 0 } else { 2 },
            units[0]
        )
    }
}

/// A number, or a name with or without `SIG`.
pub fn signal(text: &str) -> Option<u8> {
    let name = text.to_ascii_uppercase();
    let named = || {
        format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name))
            .parse()
            .ok()
    };
    text.parse::<i32>()
        .map_or_else(|_| named(), |number| Signal::try_from(number).ok())
        .map(|signal| signal as u8)
}

/// A generic resource: `gpu`, `gpu:2` or `gpu:a100:2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gres {
    pub name: String,
    pub kind: Option<String>,
    pub count: u32,
}

pub fn gres(text: &str) -> Option<Gres> {
    let text = text.to_lowercase();
    let mut parts: Vec<_> = text
        .trim_start_matches("gres:")
        .trim_start_matches("gres/")
        .split(':')
        .collect();
    let count = parts
        .pop_if(|last| last.bytes().all(|byte| byte.is_ascii_digit()))
        .map_or(Some(1), |count| count.parse().ok())?;
    match parts[..] {
        [name] if !name.is_empty() => Some(Gres {
            name: name.into(),
            kind: None,
            count,
        }),
        [name, kind] if !name.is_empty() && !kind.is_empty() => Some(Gres {
            name: name.into(),
            kind: Some(kind.into()),
            count,
        }),
        _ => None,
    }
}

/// `4(x2),3`.
pub fn show_counts(counts: &[u32]) -> String {
    let run = |same: &[u32]| {
        if same.len() == 1 {
            same[0].to_string()
        } else {
            format!("{}(x{})", same[0], same.len())
        }
    };
    counts
        .chunk_by(|a, b| a == b)
        .map(run)
        .collect::<Vec<_>>()
        .join(",")
}

/// `1-3,5`. It stops short, with `...`, once it is longer than `longest`.
pub fn show_ranges(numbers: impl IntoIterator<Item = u64>, width: usize, longest: usize) -> String {
    let (mut numbers, mut text) = (numbers.into_iter().peekable(), String::new());
    while let Some(first) = numbers.next() {
        if text.len() > longest {
            return text + "...";
        }
        let mut last = first;
        while let Some(next) = numbers.next_if_eq(&(last + 1)) {
            last = next;
        }
        let (comma, end) = (
            if text.is_empty() { "" } else { "," },
            if last > first {
                format!("-{last:0width$}")
            } else {
                String::new()
            },
        );
        text += &format!("{comma}{first:0width$}{end}");
    }
    text
}

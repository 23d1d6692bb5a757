//! Numbers of bytes as people read them.

/// Each unit is this many of the one before.
const UNIT_RATIO: f64 = 1024.0;
/// The last unit is large enough for any `u64`.
const UNITS: [char; 7] = ['B', 'K', 'M', 'G', 'T', 'P', 'E'];
/// With one decimal, a number from here up would be shown as 1024, so it takes the next unit.
const ROUNDS_TO_NEXT_UNIT: f64 = UNIT_RATIO - 0.05;

/// A size in binary units, with at most one decimal: "512B", "1.5K", "4G".
pub fn show_size(bytes: u64) -> String {
    let mut number = bytes as f64;
    let mut unit = 0;
    while number >= ROUNDS_TO_NEXT_UNIT {
        number /= UNIT_RATIO;
        unit += 1;
    }
    let digits = format!("{number:.1}");
    let digits = digits.strip_suffix(".0").unwrap_or(&digits);
    format!("{digits}{}", UNITS[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_takes_the_next_unit_as_soon_as_it_rounds_to_one() {
        for (bytes, shown) in [
            (0, "0B"),
            (1_023, "1023B"),
            (1_024, "1K"),
            (1_075, "1K"),
            (1_076, "1.1K"),
            (1_280, "1.2K"),
            (10_240, "10K"),
            (1_048_524, "1023.9K"),
            (1_048_525, "1M"),
            (3 << 29, "1.5G"),
            ((1 << 40) - 1, "1T"),
            (1 << 50, "1P"),
            (u64::MAX, "16E"),
        ] {
            assert_eq!(show_size(bytes), shown, "{bytes}");
        }
    }
}

//! Time limits, spans and instants.

use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use weir_protocol::limits::MAX_DURATION_SECONDS;
use weir_protocol::units;

// Lengths of time, in seconds.
pub const MINUTE: u64 = 60;
pub const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
const WEEK: u64 = 7 * DAY;

/// The format of the line that squeue and sinfo print above a long listing.
pub const HEADER_FORMAT: &str = "%a %b %d %H:%M:%S %Y";
/// Slurm's format for an instant, unless `SLURM_TIME_FORMAT` gives another.
const DEFAULT_FORMAT: &str = "%Y-%m-%dT%H:%M:%S";

/// The local time zone, which is looked up only once.
static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

/// Reads digits only, where `parse` would also take a sign.
fn number(text: &str) -> Option<u64> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse::<u32>().ok().map(u64::from)
}

/// Reads a time limit as seconds, rounded up to a minute. 0 is no limit.
pub fn limit(text: &str) -> Option<u64> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_ascii_lowercase().as_str()) {
        return Some(0);
    }
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let parts = clock.split(':').map(number).collect::<Option<Vec<_>>>()?;
    let (hours, minutes, seconds) = match (days, &parts[..]) {
        (None, &[minutes]) => (0, minutes, 0),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (Some(_), &[hours]) => (hours, 0, 0),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        _ => return None,
    };
    let total = days.unwrap_or(0) * DAY + hours * HOUR + minutes * MINUTE + seconds;
    let rounded = total.next_multiple_of(MINUTE);
    (rounded <= MAX_DURATION_SECONDS).then_some(rounded)
}

/// Splits a length of time into days, hours, minutes and seconds.
fn split_span(total: u64) -> [u64; 4] {
    [
        total / DAY,
        total % DAY / HOUR,
        total % HOUR / MINUTE,
        total % MINUTE,
    ]
}

/// Shows a length of time as squeue does: `5:00`, `1:30:00` or `1-02:00:00`.
pub fn short_span(total: u64) -> String {
    match split_span(total) {
        [0, 0, minutes, seconds] => format!("{minutes}:{seconds:02}"),
        [0, hours, minutes, seconds] => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => span(total),
    }
}

/// Shows a length of time as sacct and scontrol do: `00:05:00` or `1-02:00:00`.
pub fn span(total: u64) -> String {
    match split_span(total) {
        [0, hours, minutes, seconds] => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        [days, hours, minutes, seconds] => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
    }
}

pub fn now() -> f64 {
    units::seconds(units::now())
}

pub fn formatted(at: f64, format: &str) -> String {
    Timestamp::from_second(at as i64)
        .unwrap_or_default()
        .to_zoned_datetime(ZONE.clone())
        .strftime(format)
        .to_string()
}

/// Shows an instant, or `otherwise` if there is none.
pub fn show(at: Option<f64>, otherwise: &str) -> String {
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(chosen_format);
    match at {
        Some(at) => formatted(at, CHOSEN.as_deref().unwrap_or(DEFAULT_FORMAT)),
        None => otherwise.into(),
    }
}

/// `SLURM_TIME_FORMAT`, if that is a format of strftime.
fn chosen_format() -> Option<String> {
    let format = std::env::var("SLURM_TIME_FORMAT").ok()?;
    let sample = Timestamp::UNIX_EPOCH.to_zoned_datetime(ZONE.clone());
    let is_valid = format.contains('%') && jiff::fmt::strtime::format(&format, &sample).is_ok();
    is_valid.then_some(format)
}

/// Reads an instant as seconds since the epoch. With `is_ahead`, a time of day that has passed is
/// tomorrow's.
pub fn instant(text: &str, is_ahead: bool) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    match text.strip_prefix("now") {
        Some("") => return Some(now()),
        Some(offset) => return Some(now() + relative(offset)?),
        None => {}
    }
    let today = Timestamp::now().to_zoned_datetime(ZONE.clone()).date();
    if let Some(time) = time_of_day(&text) {
        return match local_instant(today, time) {
            Some(at) if !is_ahead || at > now() => Some(at),
            _ => local_instant(today.tomorrow().ok()?, time),
        };
    }
    let (date, time) = match text.as_str() {
        "today" => (today, Time::midnight()),
        "tomorrow" => (today.tomorrow().ok()?, Time::midnight()),
        _ => date_and_time(&text, today)?,
    };
    local_instant(date, time)
}

fn local_instant(date: Date, time: Time) -> Option<f64> {
    let zoned = date
        .to_datetime(time)
        .to_zoned_datetime(ZONE.clone())
        .ok()?;
    Some(zoned.timestamp().as_second() as f64)
}

/// Reads `2027-01-02t03:04` or `01/02/27-03:04`. With no time, the date means its midnight.
fn date_and_time(text: &str, today: Date) -> Option<(Date, Time)> {
    let is_iso = text
        .split_once('-')
        .is_some_and(|(year, _)| year.len() == 4 && !year.contains(['/', '.']));
    let separators = if is_iso { ['t', ' '] } else { ['-', ' '] };
    let (date, time) = match text.split_once(separators) {
        Some((date, time)) => (date, time_of_day(time)?),
        None => (text, Time::midnight()),
    };
    let date = if is_iso {
        date.parse().ok()?
    } else {
        month_first(date, today)?
    };
    Some((date, time))
}

/// Reads `+90`, `+1hour` or `-2days` as seconds.
fn relative(text: &str) -> Option<f64> {
    if !text.starts_with(['+', '-']) {
        return None;
    }
    let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let count: i32 = count.trim().parse().ok()?;
    let units = [
        ("seconds", 1),
        ("minutes", MINUTE),
        ("hours", HOUR),
        ("days", DAY),
        ("weeks", WEEK),
    ];
    let (_, length) = units.into_iter().find(|(name, _)| name.starts_with(unit))?;
    Some(f64::from(count) * length as f64)
}

/// Reads `HH:MM[:SS]` with an optional `am` or `pm`, or one of Slurm's names for an hour.
fn time_of_day(text: &str) -> Option<Time> {
    let named = [
        ("midnight", 0),
        ("elevenses", 11),
        ("noon", 12),
        ("fika", 15),
        ("teatime", 16),
    ];
    if let Some((_, hour)) = named.into_iter().find(|&(name, _)| name == text) {
        return Time::new(hour, 0, 0, 0).ok();
    }
    let clock = text.trim_end_matches("am").trim_end_matches("pm").trim();
    let parts = clock
        .split(':')
        .map(|part| i8::try_from(number(part)?).ok())
        .collect::<Option<Vec<_>>>()?;
    let (&[hour, minute] | &[hour, minute, _]) = &parts[..] else {
        return None;
    };
    let hour = if text.ends_with("pm") {
        hour % 12 + 12
    } else if text.ends_with("am") {
        hour % 12
    } else {
        hour
    };
    Time::new(hour, minute, parts.get(2).copied().unwrap_or(0), 0).ok()
}

/// Reads `MM/DD[/YY]`, `MM.DD[.YY]` or `MMDD[YY]`.
fn month_first(text: &str, today: Date) -> Option<Date> {
    let parts: Vec<_> = if text.contains(['/', '.']) {
        text.split(['/', '.']).map(number).collect::<Option<_>>()?
    } else {
        let pair_at = |at| number(text.get(at..at + 2)?);
        (0..text.len())
            .step_by(2)
            .map(pair_at)
            .collect::<Option<_>>()?
    };
    let (&[month, day] | &[month, day, _]) = &parts[..] else {
        return None;
    };
    let year = parts
        .get(2)
        .map_or(today.year(), |year| 2000 + (year % 100) as i16);
    Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
}

//! Time limits, spans and instants.

use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use weir_protocol::limits::MAX_DURATION_SECONDS;
use weir_protocol::units;

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

fn number(text: &str) -> Option<u64> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse::<u32>().ok().map(u64::from))?
}

/// A time limit in seconds, rounded up to a minute. 0 is no limit.
pub fn limit(text: &str) -> Option<u64> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_ascii_lowercase().as_str()) {
        return Some(0);
    }
    let (days, clock) = text
        .split_once('-')
        .map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts = clock.split(':').map(number).collect::<Option<Vec<_>>>()?;
    let (hours, minutes, seconds) = match (days, &parts[..]) {
        (None, &[minutes]) => (0, minutes, 0),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (Some(_), &[hours]) => (hours, 0, 0),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        _ => return None,
    };
    let total = ((days.map_or(Some(0), number)? * 24 + hours) * 60 + minutes) * 60 + seconds;
    Some(total.next_multiple_of(60)).filter(|&total| total <= MAX_DURATION_SECONDS)
}

/// As squeue has it: `5:00`, `1:30:00` or `1-02:00:00`.
pub fn short_span(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!(
            "{}:{:02}:{:02}",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        ),
        _ => span(seconds),
    }
}

/// As sacct and scontrol have it: `00:05:00` or `1-02:00:00`.
pub fn span(seconds: u64) -> String {
    let days = if seconds < 86_400 {
        String::new()
    } else {
        format!("{}-", seconds / 86_400)
    };
    format!(
        "{days}{:02}:{:02}:{:02}",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    )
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

/// By `SLURM_TIME_FORMAT`, if that is a format of strftime.
pub fn show(at: Option<f64>, otherwise: &str) -> String {
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| {
        let is_sound = |format: &String| {
            format.contains('%')
                && jiff::fmt::strtime::format(
                    format,
                    &Timestamp::UNIX_EPOCH.to_zoned_datetime(ZONE.clone()),
                )
                .is_ok()
        };
        std::env::var("SLURM_TIME_FORMAT").ok().filter(is_sound)
    });
    at.map_or(otherwise.into(), |at| {
        formatted(at, CHOSEN.as_deref().unwrap_or("%Y-%m-%dT%H:%M:%S"))
    })
}

/// Seconds since the epoch. With `is_ahead`, a time of day that has passed is tomorrow's.
pub fn instant(text: &str, is_ahead: bool) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(offset) = text.strip_prefix("now") {
        return Some(
            now()
                + if offset.is_empty() {
                    0.0
                } else {
                    relative(offset)?
                },
        );
    }
    let today = Timestamp::now().to_zoned_datetime(ZONE.clone()).date();
    let at = |date: Date, time: Time| {
        Some(
            date.to_datetime(time)
                .to_zoned_datetime(ZONE.clone())
                .ok()?
                .timestamp()
                .as_second() as f64,
        )
    };
    if let Some(time) = time_of_day(&text) {
        return at(today, time)
            .filter(|&at| !is_ahead || at > now())
            .or_else(|| at(today.tomorrow().ok()?, time));
    }
    let (date, time) = match text.as_str() {
        "today" => (today, None),
        "tomorrow" => (today.tomorrow().ok()?, None),
        _ => {
            let is_iso = text
                .split_once('-')
                .is_some_and(|(year, _)| year.len() == 4 && !year.contains(['/', '.']));
            let (date, time) = text
                .split_once(if is_iso { ['t', ' '] } else { ['-', ' '] })
                .map_or((text.as_str(), None), |(date, time)| (date, Some(time)));
            (
                if is_iso {
                    date.parse().ok()?
                } else {
                    month_first(date, today)?
                },
                time,
            )
        }
    };
    at(date, time.map_or(Some(Time::midnight()), time_of_day)?)
}

/// `+90`, `+1hour` or `-2days`.
fn relative(text: &str) -> Option<f64> {
    let (count, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let units = [
        ("seconds", 1),
        ("minutes", 60),
        ("hours", 3600),
        ("days", 86_400),
        ("weeks", 604_800),
    ];
    let (_, length) = units.into_iter().find(|(name, _)| name.starts_with(unit))?;
    count
        .starts_with(['+', '-'])
        .then(|| Some(f64::from(count.trim().parse::<i32>().ok()?) * f64::from(length)))?
}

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
    let hour = if text.ends_with('m') {
        hour % 12 + if text.ends_with("pm") { 12 } else { 0 }
    } else {
        hour
    };
    Time::new(hour, minute, parts.get(2).copied().unwrap_or(0), 0).ok()
}

/// `MM/DD[/YY]`, `MM.DD[.YY]` or `MMDD[YY]`.
fn month_first(text: &str, today: Date) -> Option<Date> {
    let parts: Vec<_> = match text.contains(['/', '.']) {
        true => text.split(['/', '.']).map(number).collect::<Option<_>>()?,
        false => (0..text.len())
            .step_by(2)
            .map(|at| number(text.get(at..at + 2)?))
            .collect::<Option<_>>()?,
    };
    let (&[month, day] | &[month, day, _]) = &parts[..] else {
        return None;
    };
    let year = parts
        .get(2)
        .map_or(today.year(), |year| 2000 + (year % 100) as i16);
    Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
}

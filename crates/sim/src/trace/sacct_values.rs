//! The values in a sacct dump. Times and spans come out in seconds.

use jiff::Timestamp;
use jiff::civil::DateTime;
use weir_protocol::Error;

use super::bad_value;
use super::jobs::UNIX_TIMES;

/// A column's name, and the text in it.
type Cell<'a> = (&'static str, &'a str);

/// What sacct prints in place of a time or a span.
const NO_VALUE: [&str; 6] = [
    "",
    "Unknown",
    "None",
    "INVALID",
    "UNLIMITED",
    "Partition_Limit",
];
/// The formats that are read besides ISO 8601. None of them leaves it open which number is the
/// month.
const DATE_FORMATS: [&str; 7] = [
    "%Y/%m/%d %H:%M:%S",
    "%Y/%m/%dT%H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d %b %Y %H:%M:%S",
    "%d-%b-%Y %H:%M:%S",
    "%b %d, %Y %H:%M:%S",
    "%a %b %d %H:%M:%S %Y",
];

fn has_no_value(text: &str) -> bool {
    NO_VALUE.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Checks an id, such as `7`, `7_2`, `7_[3-9%2]`, `7+1` or `7.batch`.
pub fn job_id((column, text): Cell<'_>) -> Result<&str, Error> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    if rest.len() == text.len() || !(rest.is_empty() || rest.starts_with(['_', '+', '.'])) {
        return Err(bad_value(
            column,
            text,
            "a job's id",
            "correct or remove the line",
        ));
    }
    Ok(text)
}

pub fn cpus((column, text): Cell) -> Result<f64, Error> {
    let hint = "write it in digits; `sacct --noconvert` does";
    let count = if text.is_empty() {
        Some(0.0)
    } else {
        whole(text)
    };
    count.ok_or_else(|| bad_value(column, text, "a count of CPUs", hint))
}

/// Reads a whole number, to which a spreadsheet may have added `.0`. More zeros than that could be
/// thousands.
fn whole(text: &str) -> Option<f64> {
    text.strip_suffix(".0")
        .unwrap_or(text)
        .parse::<i64>()
        .ok()
        .map(|number| number as f64)
}

pub fn span((column, text): Cell) -> Result<Option<f64>, Error> {
    let (seconds, hint) = match column {
        _ if has_no_value(text) => return Ok(None),
        "ElapsedRaw" => (whole(text), "write whole seconds"),
        "TimelimitRaw" => (
            whole(text).map(|minutes| minutes * 60.0),
            "write whole minutes",
        ),
        _ => (
            clock_span(text),
            "write it as sacct does, such as 01:30:00 or 2-12:00:00",
        ),
    };
    seconds
        .map(Some)
        .ok_or_else(|| bad_value(column, text, "a duration", hint))
}

/// `D-HH:MM:SS`, `HH:MM:SS` or `MM:SS`.
fn clock_span(text: &str) -> Option<f64> {
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(days), clock),
        None => (None, text),
    };
    let mut parts = clock.rsplit(':');
    let seconds: f64 = parts.next()?.parse().ok()?;
    let minutes = parts.next()?;
    let hours = parts.next();
    if parts.next().is_some() || (days.is_some() && hours.is_none()) {
        return None;
    }
    let count = |part: Option<&str>| part.unwrap_or("0").parse::<u32>().ok().map(f64::from);
    let minutes = count(Some(minutes))?;
    if !(0.0..60.0).contains(&seconds) || (minutes >= 60.0 && hours.is_some()) {
        return None;
    }
    let hours = count(days)? * 24.0 + count(hours)?;
    Some((hours * 60.0 + minutes) * 60.0 + seconds)
}

/// A time without a zone is taken as it reads, since a dump does not say where it was made.
pub fn instant((column, text): Cell) -> Result<Option<f64>, Error> {
    if has_no_value(text) {
        return Ok(None);
    }
    let seconds = if text.contains(':') {
        date(text)
    } else {
        whole(text).filter(|time| UNIX_TIMES.contains(time))
    };
    let hint = "write it as 2024-01-31T09:30:00; sacct does with SLURM_TIME_FORMAT=standard";
    seconds.map(Some).ok_or_else(|| {
        bad_value(
            column,
            text,
            "a date and time that reads one way only",
            hint,
        )
    })
}

fn date(text: &str) -> Option<f64> {
    let has_zone = text
        .rsplit_once(['Z', 'z', '+', '-'])
        .is_some_and(|(before, _)| before.contains(':'));
    if has_zone {
        return Some(text.parse::<Timestamp>().ok()?.as_duration().as_secs_f64());
    }
    let spelled = || {
        DATE_FORMATS
            .iter()
            .find_map(|format| DateTime::strptime(format, text).ok())
    };
    let since_epoch = text
        .parse()
        .ok()
        .or_else(spelled)?
        .duration_since(DateTime::constant(1970, 1, 1, 0, 0, 0, 0));
    // A year of two digits is read as the first century's.
    Some(since_epoch.as_secs_f64()).filter(|&seconds| seconds >= 0.0)
}

//! The policies that can be simulated.

use std::fmt;
use std::str::FromStr;

use weir_protocol::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Weir,
    /// The plain queue: first come, first served.
    Fifo,
    /// That queue, with EASY backfilling.
    Easy,
}

impl Policy {
    pub const ALL: [Self; 3] = [Self::Weir, Self::Easy, Self::Fifo];
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Weir => "weir",
            Self::Fifo => "fifo",
            Self::Easy => "easy",
        })
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = Self::ALL
            .into_iter()
            .find(|policy| policy.to_string().eq_ignore_ascii_case(text));
        known.ok_or_else(|| {
            Error::invalid(
                format!("there is no policy `{text}`"),
                "use weir, fifo or easy",
            )
        })
    }
}

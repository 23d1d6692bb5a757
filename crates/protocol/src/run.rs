//! What to run. One type carries it from the client to the supervisor.

use serde::de::{Error as _, MapAccess};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use crate::text::OsText;
use crate::units::{self, Micros};

/// Declares `Run` with the means to go through its fields one by one, which the flat encodings of
/// `Submission` and `Program` and the check of a supervisor's version need. A new field is thus
/// written only in the declaration.
///
/// Each field begins with `#[since(N)]`, the least version of a supervisor that acts on it. A new
/// field's default must mean what older supervisors do, as they still get runs that leave it so.
macro_rules! with_field_access {
    (
        $(#[$attribute:meta])*
        pub struct Run {
            $(#[since($version:literal)] $(#[$field_attribute:meta])* pub $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        pub struct Run { $($(#[$field_attribute])* pub $field: $type,)* }

        impl Run {
            pub(crate) const FIELDS: &[&str] = &[$(stringify!($field)),*];

            const FIELD_VERSIONS: &[u32] = &[$($version),*];

            /// The least version of a supervisor that acts on every field that is set.
            pub(crate) fn least_version(&self) -> u32 {
                let default = Self::default();
                let mut least = 1;
                $(if self.$field != default.$field {
                    least = least.max($version);
                })*
                least
            }

            /// Reads the map's next value into the field with this name.
            pub(crate) fn read_field<'de, M: MapAccess<'de>>(
                &mut self,
                name: &str,
                map: &mut M,
            ) -> Result<(), M::Error> {
                match name {
                    $(stringify!($field) => self.$field = map.next_value()?,)*
                    _ => return Err(M::Error::unknown_field(name, Self::FIELDS)),
                }
                Ok(())
            }

            fn write_fields_except<M: SerializeMap>(
                &self,
                left_out: &str,
                map: &mut M,
            ) -> Result<(), M::Error> {
                $(if stringify!($field) != left_out {
                    map.serialize_entry(stringify!($field), &self.$field)?;
                })*
                Ok(())
            }
        }
    };
}

with_field_access! {
    /// What each task of a job runs, and how. The environment is apart, as it is bulky and is
    /// stored apart. The fields' comments appear in the OpenAPI document, under `Submission`.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    #[serde(default)]
    pub struct Run {
        #[since(1)]
        /// The program and its arguments. No shell reads them. With `lines` it may be empty.
        pub command: Vec<OsText>,
        #[since(1)]
        /// An absolute path.
        #[schema(required = true)]
        pub folder: OsText,
        #[since(1)]
        pub umask: Option<u32>,
        #[since(1)]
        pub output: Output,
        #[since(1)]
        /// Standard error goes where standard output does, so that their order is kept.
        pub one_stream: bool,
        #[since(1)]
        // The limit is in seconds, as every duration in JSON is.
        pub time_limit: Option<f64>,
        #[since(1)]
        /// Give an attached task a terminal of this size, and not pipes.
        pub terminal: Option<TerminalSize>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    /// Kept by Weir, for `weir logs`.
    #[default]
    Kept,
    None,
    /// Written to the file that the pattern names.
    File(OsText),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    #[schema(maximum = 65_535)]
    pub rows: u16,
    #[schema(maximum = 65_535)]
    pub columns: u16,
}

impl Run {
    /// The newest supervisor's version that a field names, or `version` if that is newer.
    pub(crate) const fn newest_version_from(mut version: u32) -> u32 {
        let mut versions = Self::FIELD_VERSIONS;
        while let [first, rest @ ..] = versions {
            if *first > version {
                version = *first;
            }
            versions = rest;
        }
        version
    }

    /// The time limit, which the manager's intake has validated.
    pub fn time_limit_micros(&self) -> Option<Micros> {
        self.time_limit
            .map(|seconds| (seconds * 1e6).round() as Micros)
    }

    /// Any limit up to [`crate::limits::MAX_DURATION_SECONDS`] is read back exactly.
    pub fn set_time_limit(&mut self, limit: Option<Micros>) {
        self.time_limit = limit.map(units::seconds);
    }

    /// Writes the fields as the agent protocol has them, with the time limit in microseconds.
    pub(crate) fn serialize_for_agent<S: Serializer>(
        &self,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(Self::FIELDS.len()))?;
        self.write_fields_except("time_limit", &mut map)?;
        map.serialize_entry("time_limit", &self.time_limit_micros())?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::limits::MAX_DURATION_SECONDS;

    #[test]
    fn only_the_first_releases_fields_claim_version_1() {
        let released = [
            "command",
            "folder",
            "umask",
            "output",
            "one_stream",
            "time_limit",
            "terminal",
        ];
        for (name, &version) in Run::FIELDS.iter().zip(Run::FIELD_VERSIONS) {
            assert_eq!(version <= 1, released.contains(name), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_time_limit_is_read_back_exactly(limit in 0..=MAX_DURATION_SECONDS * 1_000_000) {
            let mut run = Run::default();
            run.set_time_limit(Some(limit));
            prop_assert_eq!(run.time_limit_micros(), Some(limit));
        }
    }
}

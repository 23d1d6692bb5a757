//! What to run. One type carries it from the client to the supervisor.

use serde::de::{Error as _, MapAccess};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use crate::text::OsText;
use crate::units::{self, Micros};
use crate::{Output, TerminalSize};

/// Declares `Run` with the means to read and write its fields one by one, which the flat encodings
/// of `Submission` and `Program` need. A new field is thus written only in the declaration.
macro_rules! with_field_access {
    (
        $(#[$attribute:meta])*
        pub struct Run { $($(#[$field_attribute:meta])* pub $field:ident: $type:ty,)* }
    ) => {
        $(#[$attribute])*
        pub struct Run { $($(#[$field_attribute])* pub $field: $type,)* }

        impl Run {
            pub(crate) const FIELDS: &[&str] = &[$(stringify!($field)),*];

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
        /// The program and its arguments. No shell reads them. With `lines` it may be empty.
        pub command: Vec<OsText>,
        /// An absolute path.
        #[schema(required = true)]
        pub folder: OsText,
        pub umask: Option<u32>,
        pub output: Output,
        /// Standard error goes where standard output does, so that their order is kept.
        pub one_stream: bool,
        // The limit is in seconds, as every duration in JSON is.
        pub time_limit: Option<f64>,
        /// Give an attached task a terminal of this size, and not pipes.
        pub terminal: Option<TerminalSize>,
    }
}

impl Run {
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

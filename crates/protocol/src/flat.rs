//! Reads a struct whose [`Run`] is spread among its own fields.
//!
//! serde's `flatten` is used only for writing. In reading it buffers the values, so an error loses
//! its path and the list of expected fields, and JSON text that is not UTF-8 is refused. Here each
//! value is read straight from the input.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::StrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};

use crate::Run;

/// A struct with a `run` field that its derived reader skips.
pub(crate) trait HasRun: Sized {
    const DENIES_UNKNOWN_FIELDS: bool;

    /// The derived reader, which knows every field but `run`.
    fn read_own_fields<'de, D: Deserializer<'de>>(fields: D) -> Result<Self, D::Error>;

    fn set_run(&mut self, run: Run);
}

pub(crate) fn deserialize<'de, T: HasRun, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    input.deserialize_map(FlatVisitor(PhantomData))
}

struct FlatVisitor<T>(PhantomData<T>);

impl<'de, T: HasRun> Visitor<'de> for FlatVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<T, M::Error> {
        let mut fields = OwnFields {
            map,
            names: FieldNames {
                own: &[],
                denies_unknown: T::DENIES_UNKNOWN_FIELDS,
            },
            run: Run::default(),
            is_read: [false; Run::FIELDS.len()],
        };
        let mut value = T::read_own_fields(&mut fields)?;
        value.set_run(fields.run);
        Ok(value)
    }
}

/// Shows the derived reader only the struct's own fields, and reads those of `Run` on the way.
struct OwnFields<M> {
    map: M,
    names: FieldNames,
    run: Run,
    /// Which of `Run::FIELDS` have come, so that a repeated one is refused.
    is_read: [bool; Run::FIELDS.len()],
}

impl<'de, M: MapAccess<'de>> Deserializer<'de> for &mut OwnFields<M> {
    type Error = M::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, M::Error> {
        self.names.own = fields;
        visitor.visit_map(self)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, M::Error> {
        visitor.visit_map(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, M: MapAccess<'de>> MapAccess<'de> for OwnFields<M> {
    type Error = M::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, M::Error> {
        while let Some(field) = self.map.next_key_seed(self.names)? {
            match field {
                Field::Own(name) => return seed.deserialize(StrDeserializer::new(name)).map(Some),
                Field::OfRun(index) => {
                    let name = Run::FIELDS[index];
                    if self.is_read[index] {
                        return Err(Error::duplicate_field(name));
                    }
                    self.is_read[index] = true;
                    self.run.read_field(name, &mut self.map)?;
                }
                Field::Unknown => {
                    self.map.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, M::Error> {
        self.map.next_value_seed(seed)
    }
}

enum Field {
    Own(&'static str),
    /// An index into `Run::FIELDS`.
    OfRun(usize),
    Unknown,
}

/// Reads a key. An unknown one is refused while it is being read, so that the error's path has it.
#[derive(Clone, Copy)]
struct FieldNames {
    own: &'static [&'static str],
    denies_unknown: bool,
}

impl<'de> DeserializeSeed<'de> for FieldNames {
    type Value = Field;

    fn deserialize<D: Deserializer<'de>>(self, key: D) -> Result<Field, D::Error> {
        key.deserialize_identifier(self)
    }
}

impl Visitor<'_> for FieldNames {
    type Value = Field;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a field's name")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<Field, E> {
        if let Some(index) = Run::FIELDS.iter().position(|name| *name == key) {
            return Ok(Field::OfRun(index));
        }
        if let Some(name) = self.own.iter().find(|name| **name == key) {
            return Ok(Field::Own(name));
        }
        if !self.denies_unknown {
            return Ok(Field::Unknown);
        }
        let expected = [Run::FIELDS, self.own].concat().join("`, `");
        Err(E::custom(format!(
            "unknown field `{key}`, expected one of `{expected}`"
        )))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::Submission;
    use crate::agent::{Program, decode, encode};

    #[test]
    fn a_submission_is_one_flat_object() {
        let body = r#"{"command": ["a\udcff"], "name": "n", "time_limit": 1.5}"#;
        let submission: Submission = serde_json::from_str(body).unwrap();
        assert_eq!(submission.run.command[0].0, b"a\xed\xb3\xbf");
        let written = serde_json::to_value(&submission).unwrap();
        assert_eq!(written["name"], "n");
        assert_eq!(written["time_limit"], 1.5);
        assert_eq!(written.get("run"), None);
    }

    #[test]
    fn a_submission_refuses_unknown_and_repeated_fields() {
        for (body, words) in [
            (r#"{"run": {}}"#, "unknown field `run`"),
            (r#"{"comand": []}"#, "`command`"),
            (r#"{"nme": ""}"#, "`name`"),
            (r#"{"umask": 1, "umask": 2}"#, "duplicate field `umask`"),
        ] {
            let error = serde_json::from_str::<Submission>(body).unwrap_err();
            assert!(error.to_string().contains(words), "{body}: {error}");
        }
    }

    #[test]
    fn a_program_is_flat_with_its_limit_in_microseconds_and_may_gain_fields() {
        let known = json!({
            "job": 7, "user": "ann", "command": ["true"], "folder": "/", "umask": 18,
            "output": {"file": "out"}, "many_tasks": false, "one_stream": true,
            "gang": {"size": 1, "nodes": ["a"], "address": "a", "port": 1, "is_led": false},
            "time_limit": 1_500_001, "grace": 5, "attached": true, "is_job_manager": false,
            "terminal": {"rows": 24, "columns": 80},
        });
        let mut sent = known.clone();
        sent["environment"] = json!("A=b\0");
        sent["from_a_newer_manager"] = json!([1]);
        let program: Program = decode(&encode(&sent)).unwrap();
        assert_eq!(program.run.time_limit, Some(1.500_001));

        /// JSON has no bytes, so the environment is read apart.
        #[derive(serde::Deserialize)]
        struct Written {
            environment: bytes::Bytes,
            #[serde(flatten)]
            rest: Value,
        }
        let written: Written = decode(&encode(&program)).unwrap();
        assert_eq!(written.environment, "A=b\0");
        for (name, value) in known.as_object().unwrap() {
            assert_eq!(written.rest.get(name), Some(value), "{name}");
        }
    }
}

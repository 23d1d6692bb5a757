//! Text from the operating system, which need not be UTF-8.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize, Serializer};
use utoipa::openapi::{ArrayBuilder, Object, OneOfBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

/// An argument, path or variable. It travels as a string, or as a list of bytes if it is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "bytes::Bytes")]
pub struct OsText(pub Vec<u8>);

impl OsText {
    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }

    /// The name in a `NAME=value` entry.
    pub fn variable(&self) -> &[u8] {
        self.0
            .split(|&byte| byte == b'=')
            .next()
            .unwrap_or_default()
    }

    pub fn lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

impl PartialSchema for OsText {
    fn schema() -> RefOr<Schema> {
        let byte = Object::builder()
            .schema_type(Type::Integer)
            .minimum(Some(0))
            .maximum(Some(255));
        let either = OneOfBuilder::new()
            .item(String::schema())
            .item(ArrayBuilder::new().items(byte));
        either
            .description(Some("Text, or a list of bytes if it is not UTF-8."))
            .into()
    }
}

impl ToSchema for OsText {}

impl From<bytes::Bytes> for OsText {
    fn from(bytes: bytes::Bytes) -> Self {
        Self(bytes.into())
    }
}

impl From<OsString> for OsText {
    fn from(text: OsString) -> Self {
        Self(text.into_vec())
    }
}

impl From<&str> for OsText {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for OsText {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.serialize_bytes(&self.0),
        }
    }
}

//! As much of etcd's `rpc.proto` as Weir uses, written out so that building needs no protoc.

use prost::{Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pair {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes, tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

/// One key, or with `end` those up to that. Reading and deleting both take one.
#[derive(Clone, PartialEq, Message)]
pub struct Keys {
    #[prost(string, tag = "1")]
    pub first: String,
    #[prost(string, tag = "2")]
    pub end: String,
}

/// A read outside a transaction.
#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(string, tag = "1")]
    pub first: String,
    #[prost(string, tag = "2")]
    pub end: String,
    /// 0 for the latest.
    #[prost(int64, tag = "4")]
    pub revision: i64,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Put {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub lease: i64,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Verb {
    #[prost(message, tag = "1")]
    Read(Keys),
    #[prost(message, tag = "2")]
    Put(Put),
    #[prost(message, tag = "3")]
    Delete(Keys),
}

#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(oneof = "Verb", tags = "1, 2, 3")]
    pub verb: Option<Verb>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Expected {
    /// 0 for a key that is not there.
    #[prost(int64, tag = "4")]
    Version(i64),
    #[prost(bytes, tag = "7")]
    Value(Vec<u8>),
    #[prost(int64, tag = "8")]
    Lease(i64),
}

/// Always for equality, which is the default.
#[derive(Clone, PartialEq, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(string, tag = "3")]
    key: String,
    #[prost(oneof = "Expected", tags = "4, 7, 8")]
    expected: Option<Expected>,
}

impl Compare {
    pub fn new(key: String, expected: Expected) -> Self {
        let target = match expected {
            Expected::Version(_) => 0,
            Expected::Value(_) => 3,
            Expected::Lease(_) => 4,
        };
        Self {
            target,
            key,
            expected: Some(expected),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Transaction {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Found {
    #[prost(message, repeated, tag = "2")]
    pub pairs: Vec<Pair>,
    #[prost(int64, tag = "4")]
    pub count: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub found: Option<Found>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Outcome {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub responses: Vec<Response>,
}

/// A new lease's seconds, the id of one to renew or revoke, or the revision to compact to.
#[derive(Clone, PartialEq, Message)]
pub struct Number {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Leased {
    #[prost(int64, tag = "2")]
    pub id: i64,
    /// Not above 0 if it has expired.
    #[prost(int64, tag = "3")]
    pub seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Password {
    #[prost(string, tag = "1")]
    pub user: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Authenticated {
    #[prost(string, tag = "2")]
    pub token: String,
}

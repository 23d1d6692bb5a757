//! What Weir's parts say to each other, and the client that says it. Nothing here knows the scheduler.

pub mod admin;
pub mod agent;
mod array;
mod client;
mod cluster;
mod connection;
mod control;
pub mod describe;
mod error;
pub mod grants;
mod home;
mod job_manager;
mod jobs;
pub mod limits;
pub mod output;
mod pattern;
mod remote;
mod resources;
mod route;
pub mod serving;
pub mod soft_limits;
pub mod text;
pub mod units;
pub mod usage;
pub mod users;

pub use array::Array;
pub use client::{AttachQuery, Client, WaitQuery};
pub use cluster::*;
pub use connection::{
    Connector, KEY_HEADER, Key, Patience, REVISION, REVISION_HEADER, Stream, patiently,
    report_silence_with, with_patience,
};
pub use control::*;
pub use error::{Code, Error};
pub use home::{
    Daemon, Elsewhere, Home, MACHINE_SOCKET, MEMBER_LINK, MEMBER_MARK, Machine, short_path,
    write_private,
};
pub use job_manager::JobManager;
pub use jobs::*;
pub use pattern::{LINE_PLACEHOLDER, PatternValues, expand_pattern};
pub use remote::{BUILT_IN_NAME, Remote, digest, new_secret, tls_provider};
pub use resources::{Labels, Resources};
pub use route::{MANAGERS_HEADER, Reached, Route};

//! What Weir's parts say to each other, and the client that says it. Nothing here knows the scheduler.

pub mod agent;
mod array;
mod client;
mod cluster;
mod error;
mod home;
mod jobs;
pub mod limits;
pub mod output;
mod pattern;
mod resources;
pub mod text;
pub mod units;

pub use array::Array;
pub use client::{Client, Connector};
pub use cluster::*;
pub use error::{Code, Error};
pub use home::{Home, MACHINE_SOCKET, short_path};
pub use jobs::*;
pub use pattern::{LINE_PLACEHOLDER, PatternValues, expand_pattern};
pub use resources::{Labels, Resources};

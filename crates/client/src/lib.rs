//! Finds a cluster, connects to it and calls it. The server's side of a connection is in `serving`.

mod client;
mod connection;
mod home;
mod job_manager;
mod remote;
mod route;
pub mod serving;
pub mod users;

pub use client::{AttachQuery, Client, WaitQuery};
pub use connection::{
    Connector, KEY_HEADER, Key, Patience, REVISION, REVISION_HEADER, Stream, patiently,
    report_silence_with, with_patience,
};
pub use home::{
    Daemon, Elsewhere, Home, MACHINE_SOCKET, MEMBER_LINK, MEMBER_MARK, Machine, short_path,
    write_private,
};
pub use job_manager::JobManager;
pub use remote::{BUILT_IN_NAME, Remote, broke_off, digest, in_doubt, new_secret, tls_provider};
pub use route::{MANAGERS_HEADER, Reached, Route};
// A program that calls a cluster needs only this crate.
pub use weir_protocol::*;
